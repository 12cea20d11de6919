"""Reading the items of a large state dict with one regular expression each, instead of 40 pickle operations.

It knows three values as `torch.save` writes them: a plain tensor, a `torch.Size`, and a module's `{"version": 1}`.
"""

from __future__ import annotations

import re
from functools import lru_cache
from typing import Any

from .inert import PERSISTENT_ID
from .unpickle import Interpreter

_GET = rb"(?:h.|j....)"
_COUNT = rb"(?:K.|M..|J...[\0-\x7f])"
_COUNTS = rb"(%b(?:\x85|%b(?:\x86|%b\x87))|\(%b{4,8}t)r...." % ((_COUNT,) * 4)
_TENSOR = re.compile(
    rb"(%b)\(\((%b)(%b)X(.)\0\0\0([0-9]{1,9})r(....)(?:X(\x03\0\0\0cpu|\x06\0\0\0cuda:[0-9])r....|(%b))"
    rb"(%b)tr....Q(%b)%b%b\x89(%b)\)Rr....tr....Rr(....)" % (*[_GET] * 4, _COUNT, _COUNT, _COUNTS, _COUNTS, _GET),
    re.DOTALL,
)
_SIZE = re.compile(rb"(%b)%b\x85r....Rr(....)" % (_GET, _COUNTS), re.DOTALL)
_VERSION = re.compile(rb"\}r(....)(%b)K(.)s" % _GET, re.DOTALL)
_NUMBERS = re.compile(rb"K(.)|M(..)|J(....)", re.DOTALL)
_TEXT_OPERATION, _LONG_GET = b"Xj"
_OPERATIONS_IN_AN_ITEM = 12  # what one counts towards the limit, by the time and memory that it takes


def read_items(pickle: Interpreter, position: int) -> tuple[int, int]:
    """A shortcut for `unpickle`. It puts keys and values on the stack."""
    data, stack, memo, first = pickle.data, pickle.stack, pickle.memo, len(pickle.stack)
    while len(data) - position > 10:
        size, operation = pickle.memo_size, data[position]
        if operation == _TEXT_OPERATION:
            end = position + 5 + int.from_bytes(data[position + 1 : position + 5], "little")
            if data[end : end + 5] != b"r" + size.to_bytes(4, "little"):
                break
            key, start, size = data[position + 5 : end].decode("utf-8", "surrogatepass"), end + 5, size + 1
        elif operation == _LONG_GET:
            key, start = memo[int.from_bytes(data[position + 1 : position + 5], "little")], position + 5
        else:
            break
        try:
            found = _read_value(pickle, start, size)
        except KeyError:  # a reference into the item itself
            break
        if found is None:
            break
        if size > pickle.memo_size and pickle.is_needed(size - 1):
            memo[size - 1] = key
        value, position, pickle.memo_size = found
        stack += (key, value)
    return position, (len(stack) - first) // 2 * _OPERATIONS_IN_AN_ITEM


def _read_value(pickle: Interpreter, position: int, size: int) -> tuple[Any, int, int] | None:
    """The value, the position after it and the memo's new size. None if the interpreter has to read it."""
    data, memo, number = pickle.data, pickle.memo, int.from_bytes
    if match := _TENSOR.match(data, position):
        rebuild, kind, class_, length, key, first, device, known, count, offset, shape, strides, hooks, last = (
            match.groups()
        )
        end = size + (7 if known else 8)
        if (number(first, "little"), number(last, "little") + 1, length[0]) != (size, end, len(key)):
            return None
        if pickle.next_needed(size, end) < end:
            return None
        device = memo[_number(known)] if known else device[4:].decode()
        identity = (memo[_number(kind)], memo[_number(class_)], key.decode(), device, _number(count))
        rebuild, hooks = memo[_number(rebuild)], pickle.call(memo[_number(hooks)], ())
        storage = pickle.call(PERSISTENT_ID, identity)
        arguments = (storage, _number(offset), (*_numbers(shape),), (*_numbers(strides),), False, hooks)
        return pickle.call(rebuild, arguments), match.end(), end
    if match := _SIZE.match(data, position):
        if number(match[3], "little") == size + 2 and pickle.next_needed(size, size + 3) == size + 3:
            return pickle.call(memo[_number(match[1])], ((*_numbers(match[2]),),)), match.end(), size + 3
    elif (match := _VERSION.match(data, position)) and number(match[1], "little") == size:
        name = memo[_number(match[2])]
        if type(name) is str and name == "version" and not pickle.is_needed(size):
            return {name: match[3][0]}, match.end(), size + 1
    return None


@lru_cache(maxsize=1024)
def _number(operation: bytes) -> int:
    return int.from_bytes(operation[1:], "little")


@lru_cache(maxsize=1024)
def _numbers(operations: bytes) -> list[int]:
    return [int.from_bytes(b"".join(found), "little") for found in _NUMBERS.findall(operations)]
