"""Reading the items of a large state dict with one regular expression each, instead of 40 pickle operations.

It knows three values as `torch.save` writes them: a plain tensor, a `torch.Size`, and a module's `{"version": 1}`.
"""

from __future__ import annotations

import re
import struct
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from .inert import PERSISTENT_ID, Name, Opaque
from .pickling import Call, Unshared
from .unpickle import Interpreter
from .values import REBUILD_V2, Storage, StoredTensor

_GET = rb"(?:h.|j....)"
_COUNT = rb"(?:K.|M..|J...[\0-\x7f])"
_COUNTS = rb"(%b(?:\x85|%b(?:\x86|%b\x87))|\(%b{4,8}t)r...." % ((_COUNT,) * 4)
_TENSOR = re.compile(
    rb"(%b\(\(%b%b)X(.)\0\0\0([0-9]{1,9})r(....)(?:X(\x03\0\0\0cpu|\x06\0\0\0cuda:[0-9])r....|(%b))"
    rb"(%b)tr....Q(%b)%b%b\x89(%b)\)Rr....tr....Rr(....)" % (*[_GET] * 4, _COUNT, _COUNT, _COUNTS, _COUNTS, _GET),
    re.DOTALL,
)
_SIZE = re.compile(rb"(%b)%b\x85r....Rr(....)" % (_GET, _COUNTS), re.DOTALL)
_VERSION = re.compile(rb"\}r(....)(%b)K(.)s" % _GET, re.DOTALL)
_GETS = re.compile(_GET, re.DOTALL)
_NUMBERS = re.compile(rb"K(.)|M(..)|J(....)", re.DOTALL)
_OPERATION = struct.Struct("<BI")
_index = struct.Struct("<I").pack
_TEXT, _LONG_GET, _LONG_PUT, _EMPTY_DICT = b"Xjr}"
_OPERATIONS_IN_AN_ITEM = 12  # what one counts towards the limit, by the time and memory that it takes
_MOST_CACHED = 1024
_SIZE_CLASS = Name("torch", "Size")

_Found = tuple[Any, int, int]  # a value, the position after it, and the memo's new size


@dataclass(slots=True)
class _Rebuild(Call):
    """The call that rebuilds a tensor that is `like` another, from a storage of its own."""

    like: Opaque
    storage: Storage

    def reduce(self) -> tuple[Name, tuple[Any, ...]]:
        return self.like.maker, (self.storage, *self.like.arguments[1:])


class ItemReader:
    """A shortcut for `unpickle`, for one pickle. It puts keys and values on the stack.

    A memo entry never changes, so records that differ only in their storage's key and memo numbers are decoded once.
    A `verbatim` tree is only pickled again, so it gets smaller values that load as the same objects.
    """

    def __init__(self, verbatim: bool = False) -> None:
        self._verbatim = verbatim
        self._versions: dict[int, Unshared] = {}
        self._sizes: dict[tuple[bytes, ...], Any] = {}
        # The fields of the persistent id before and after the key, and a tensor that is like the others.
        self._tensors: dict[tuple[bytes, ...], tuple[tuple[Any, ...], tuple[Any, ...], Any]] = {}

    def __call__(self, pickle: Interpreter, position: int) -> tuple[int, int]:
        data, stack, memo, needed, first = pickle.data, pickle.stack, pickle.memo, pickle.needed, len(pickle.stack)
        size, last = pickle.memo_size, len(data) - 10
        while position < last:
            operation, argument = _OPERATION.unpack_from(data, position)
            start, size_after_key = position + 5, size
            if operation == _TEXT:
                end = start + argument
                if end > last or _OPERATION.unpack_from(data, end) != (_LONG_PUT, size):
                    break
                key, start, size_after_key = data[start:end].decode("utf-8", "surrogatepass"), end + 5, size + 1
            elif operation == _LONG_GET:
                key = memo[argument]
            else:
                break
            try:
                found = self._read_value(pickle, start, size_after_key)
            except KeyError:  # a reference into the item itself
                break
            if found is None or needed.find(1, size_after_key, found[2]) >= 0:
                break
            if operation == _TEXT and needed[size]:
                memo[size] = key
            value, position, size = found
            stack += (key, value)
        pickle.memo_size = size
        return position, (len(stack) - first) // 2 * _OPERATIONS_IN_AN_ITEM

    def _read_value(self, pickle: Interpreter, position: int, size: int) -> _Found | None:
        """None if the interpreter has to read it."""
        data = pickle.data
        if data[position] == _EMPTY_DICT:
            if (match := _VERSION.match(data, position)) and match[1] == _index(size):
                name = pickle.memo[_number(match[2])]
                if type(name) is str and name == "version":
                    return self._version(name, match[3][0]), match.end(), size + 1
        elif match := _SIZE.match(data, position):
            if match[3] == _index(size + 2):
                return self._size(pickle, match.group(1, 2)), match.end(), size + 3
        elif match := _TENSOR.match(data, position):
            length, key, first, known_device, last = match.group(2, 3, 4, 6, 12)
            end = size + (7 if known_device else 8)
            if first == _index(size) and last == _index(end - 1) and length[0] == len(key):
                return self._tensor(pickle, key.decode(), match.group(1, 5, 6, 7, 8, 9, 10, 11)), match.end(), end
        return None

    def _is_verbatim(self, value: Any, maker: Name) -> bool:
        return self._verbatim and type(value) is Opaque and type(value.maker) is Name and value.maker == maker

    def _version(self, name: str, number: int) -> Any:
        if not self._verbatim:
            return {name: number}
        return self._versions.get(number) or self._versions.setdefault(number, Unshared(name, number))

    def _size(self, pickle: Interpreter, record: tuple[bytes, ...]) -> Any:
        if (value := self._sizes.get(record)) is None:
            value = pickle.call(pickle.memo[_number(record[0])], ((*_numbers(record[1]),),))
            if (type(value) is tuple or self._is_verbatim(value, _SIZE_CLASS)) and len(self._sizes) < _MOST_CACHED:
                self._sizes[record] = value
        return value

    def _tensor(self, pickle: Interpreter, key: str, record: tuple[bytes, ...]) -> Any:
        if similar := self._tensors.get(record):
            before, after, tensor = similar
            if type(storage := pickle.call(PERSISTENT_ID, (*before, key, *after))) is Storage:
                return _Rebuild(tensor, storage) if self._verbatim else StoredTensor(storage, *tensor[1:])
        head, device, known_device, count, offset, shape, strides, hooks = record
        rebuild, kind, class_ = (pickle.memo[_number(get)] for get in _GETS.findall(head))
        after = (pickle.memo[_number(known_device)] if known_device else device[4:].decode(), _number(count))
        no_hooks = pickle.call(pickle.memo[_number(hooks)], ())
        storage = pickle.call(PERSISTENT_ID, (kind, class_, key, *after))
        value = pickle.call(
            rebuild, (storage, _number(offset), (*_numbers(shape),), (*_numbers(strides),), False, no_hooks)
        )
        if (type(value) is StoredTensor or self._is_verbatim(value, REBUILD_V2)) and len(self._tensors) < _MOST_CACHED:
            self._tensors[record] = (kind, class_), after, value
        return value


@lru_cache(maxsize=1024)
def _number(operation: bytes) -> int:
    return int.from_bytes(operation[1:], "little")


@lru_cache(maxsize=1024)
def _numbers(operations: bytes) -> list[int]:
    return [int.from_bytes(b"".join(found), "little") for found in _NUMBERS.findall(operations)]
