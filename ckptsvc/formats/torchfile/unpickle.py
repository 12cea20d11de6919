"""A pickle interpreter that builds only inert values.

Python's own unpickler is not used even with its imports turned off: a few crafted bytes make it allocate gigabytes for
its memo, or overflow the C stack while it hashes a key. Here a global is a `Name` and calling one yields an `Opaque`,
unless the caller's table has a function of our own for it. It knows protocols 2 to 5, as Python 3 writes them.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Callable, Mapping
from itertools import islice
from typing import Any

from ... import limits
from ...storage import File, damaged
from ..errors import unsupported
from .inert import PERSISTENT_ID, Name, Opaque, make_walkable, safe_keys


class Truncated(Exception):
    """The bytes end before the pickle does."""


# Each takes the call's arguments, and raises TypeError or ValueError to leave the call opaque.
Builders = Mapping[Name, Callable[..., Any]]
# Called after each MARK and BUILD, to read whole records at once. It returns the position after those that it read, and
# how many operations they count as. It must leave to the interpreter any record with a memo entry that is needed later.
Shortcut = Callable[["Interpreter", int], tuple[int, int]]

_NUMBERS = {ord("K"): "<B", ord("M"): "<H", ord("J"): "<i", ord("G"): ">d"}
_TEXT_LENGTHS = {ord("X"): "<I", 0x8C: "<B", 0x8D: "<Q"}
_BYTES_LENGTHS = {ord("B"): "<I", ord("C"): "<B", 0x8E: "<Q", 0x96: "<Q"}
_INTEGER_LENGTHS = {0x8A: "<B", 0x8B: "<I"}
_EXTENSIONS = {0x82: "<B", 0x83: "<H", 0x84: "<I"}
_MEMO_PUT, _MEMO_GET = {ord("q"): "<B", ord("r"): "<I"}, {ord("h"): "<B", ord("j"): "<I"}
_LENGTHS = _TEXT_LENGTHS | _BYTES_LENGTHS | _INTEGER_LENGTHS
_FORMATS = _NUMBERS | _LENGTHS | _EXTENSIONS | _MEMO_PUT | _MEMO_GET | {0x80: "<B", 0x95: "<Q"}
_ARGUMENTS = [struct.Struct(_FORMATS[code]) if code in _FORMATS else None for code in range(256)]
_CONSTANTS = {ord("N"): None, 0x88: True, 0x89: False, ord(")"): ()}
_OLDER_OPERATIONS = b"FILPSTUVdgilop"
_SET, _FROZENSET = Name("__builtin__", "set"), Name("__builtin__", "frozenset")
_NEW_WITH_KEYWORDS = Name("copyreg", "__newobj_ex__")
_LONG_GET = re.compile(rb"j(?=(...[\x00-\x1f]))", re.DOTALL)
_MOST_INDICES_SOUGHT = 1 << 29  # those that this pattern matches
_SMALL_NUMBERS = re.compile(rb"(?:K.){1,1000}", re.DOTALL)
_SMALL_PICKLE = _SEARCHED_AT_ONCE = 1 << 20
_MEMO_LOOKAHEAD = 1 << 14
_LONGEST_INTEGER = 1024
_MOST_ARGUMENTS = 16


def unpickle(
    data: bytes,
    position: int,
    builders: Builders,
    file: File,
    most_operations: int | None = None,
    shortcut: Shortcut | None = None,
) -> tuple[Any, int]:
    """The value of the pickle at `position`, and the position after it."""
    try:
        value, end = Interpreter(data, builders, file).run(
            position, most_operations or limits.PICKLE_OPERATIONS, shortcut
        )
    except struct.error:
        raise Truncated from None
    except (LookupError, TypeError, ValueError) as error:  # from an empty stack, or the wrong values on it
        raise damaged(file, f"holds a malformed pickle ({type(error).__name__})") from None
    make_walkable(value, file)
    return value, end


class Interpreter:
    def __init__(self, data: bytes, builders: Builders, file: File) -> None:
        self.data = data
        self._builders = builders
        self._file = file
        self.stack: list[Any] = []
        self._marks: list[int] = []
        self.memo: dict[int, Any] = {}  # only the entries that may be needed later
        self.memo_size = 0  # up to date only while a shortcut runs
        self.needed: bytes | bytearray = b""  # 1 for each memo entry that may be needed later

    def open_container(self) -> tuple[Any, int]:
        """The value below the last mark, which is being filled, and the number of values above that mark."""
        mark = self._marks[-1] if self._marks else 0
        return (self.stack[mark - 1], len(self.stack) - mark) if 0 < mark <= len(self.stack) else (None, 0)

    def next_needed(self, start: int) -> int:
        """The first memo entry from `start` on that may be needed later, or else the one where the search ended."""
        stop = start + _MEMO_LOOKAHEAD
        found = self.needed.find(1, start, stop)
        return stop if found < 0 else found

    def run(self, position: int, most_operations: int, shortcut: Shortcut | None) -> tuple[Any, int]:
        """The operations that make up most of a state dict are handled here, the commonest first."""
        data, stack, marks = self.data, self.stack, self._marks
        size = len(data)
        memo, memo_size = self.memo, 0
        needed = self.needed = _may_be_needed(data, most_operations, _SMALL_PICKLE if shortcut is None else 0)
        operations = iter(range(most_operations))

        def take_shortcut(shortcut: Shortcut, position: int, memo_size: int) -> tuple[int, int]:
            self.memo_size = memo_size
            position, count = shortcut(self, position)
            next(islice(operations, count, count), None)
            return position, self.memo_size

        for _ in operations:
            if position >= size:
                raise Truncated
            code = data[position]
            position += 1
            if (layout := _ARGUMENTS[code]) is not None:
                (argument,) = layout.unpack_from(data, position)
                position += layout.size
                if code in _MEMO_GET:
                    stack.append(memo[argument])
                elif code in _MEMO_PUT:
                    if argument != memo_size:  # every pickler numbers its memo in order
                        raise ValueError
                    if needed[memo_size]:
                        memo[memo_size] = stack[-1]
                    memo_size += 1
                elif code in _NUMBERS:
                    stack.append(argument)
                elif code in _LENGTHS:
                    if position + argument > size:
                        raise Truncated
                    stack.append(_decode(code, data[position : position + argument]))
                    position += argument
                elif code in _EXTENSIONS:  # PROTO and FRAME, which remain, change nothing here
                    stack.append(Name("copyreg", f"extension {argument}"))
            elif code == 0x94:  # MEMOIZE
                if needed[memo_size]:
                    memo[memo_size] = stack[-1]
                memo_size += 1
            elif code in _CONSTANTS:
                stack.append(_CONSTANTS[code])
            elif 0x85 <= code <= 0x87:  # TUPLE1 to TUPLE3
                stack[0x84 - code :] = [tuple(stack[0x84 - code :])]
            elif code in (0x52, 0x81):  # REDUCE, NEWOBJ
                arguments = stack.pop()
                stack[-1] = self.call(stack[-1], arguments, code == 0x81)
            elif code == 0x28:  # MARK
                marks.append(len(stack))
                if len(marks) > limits.NESTING:
                    raise limits.exceeded(self._file, "levels of nesting", limits.NESTING)
                if run := _SMALL_NUMBERS.match(data, position):  # in stage 2 every rank lists one for each tensor
                    stack += run[0][1::2]
                    position = run.end()
                    next(islice(operations, len(run[0]) // 2 - 1, None), None)  # each number counts as an operation
                elif shortcut:
                    position, memo_size = take_shortcut(shortcut, position, memo_size)
            elif code == 0x74:  # TUPLE
                stack.append(tuple(self._since_mark()))
            elif code == 0x51:  # BINPERSID
                stack[-1] = self.call(PERSISTENT_ID, stack[-1])
            elif code == 0x7D:  # EMPTY_DICT
                stack.append({})
            elif code == 0x75:  # SETITEMS
                self._set_items(self._since_mark())
            elif code == 0x62:  # BUILD; the attributes of a dict or a tensor are of no use to us
                state = stack.pop()
                if type(stack[-1]) is Opaque:
                    stack[-1].state = state
                if shortcut:
                    position, memo_size = take_shortcut(shortcut, position, memo_size)
            elif code == 0x2E:  # STOP
                return stack.pop(), position
            else:
                position = self._run_rare(data[position - 1 : position], position)
        raise limits.exceeded(self._file, "pickle operations", most_operations)

    def _run_rare(self, operation: bytes, position: int) -> int:
        """Sets and keyword arguments are recorded in their protocol 2 form, so that they can be pickled again."""
        stack = self.stack
        if operation == b"]":  # EMPTY_LIST
            stack.append([])
        elif operation in b"ae":  # APPEND, APPENDS
            items = [stack.pop()] if operation == b"a" else self._since_mark()
            _items_of(stack[-1]).extend(items)
        elif operation == b"s":  # SETITEM
            self._set_items([stack.pop(-2), stack.pop()])
        elif operation == b"\x8f":  # EMPTY_SET
            stack.append(Opaque(_SET, ([],)))
        elif operation == b"\x90":  # ADDITEMS
            items = self._since_mark()
            _members_of(stack[-1]).extend(items)
        elif operation == b"\x91":  # FROZENSET
            stack.append(Opaque(_FROZENSET, (self._since_mark(),)))
        elif operation == b"c":  # GLOBAL
            module, position = self._line(position)
            name, position = self._line(position)
            stack.append(_name(module, name))
        elif operation == b"\x93":  # STACK_GLOBAL
            stack.append(_name(stack.pop(-2), stack.pop()))
        elif operation == b"\x92":  # NEWOBJ_EX
            stack.append(Opaque(_NEW_WITH_KEYWORDS, (stack.pop(-3), stack.pop(-2), stack.pop())))
        elif operation == b"0":  # POP
            stack.pop()
        elif operation == b"1":  # POP_MARK
            self._since_mark()
        elif operation == b"2":  # DUP
            stack.append(stack[-1])
        elif operation in _OLDER_OPERATIONS and self.data[0] != 0x80:
            raise unsupported(self._file.path, "pickle protocol 0 or 1")
        else:
            raise damaged(self._file, f"holds a malformed pickle (operation 0x{operation.hex()} at {position - 1:,})")
        return position

    def call(self, maker: Any, arguments: Any, bare: bool = False) -> Any:
        builder = self._builders.get(maker) if type(maker) is Name else None
        if builder and type(arguments) is tuple and len(arguments) <= _MOST_ARGUMENTS:
            try:
                return builder(*arguments)
            except (TypeError, ValueError):
                pass
        return Opaque(maker, arguments, bare=bare)

    def _set_items(self, items: list[Any]) -> None:
        target = self.stack[-1]
        if len(items) % 2 or type(target) is list:
            raise ValueError
        if type(target) is dict:
            target.update(zip(safe_keys(items[::2]), items[1::2], strict=True))
        else:
            _items_of(target).extend(items)
            target.keyed = True

    def _since_mark(self) -> list[Any]:
        mark = self._marks.pop()
        items = self.stack[mark:]
        del self.stack[mark:]
        return items

    def _line(self, position: int) -> tuple[str, int]:
        end = self.data.find(b"\n", position)
        if end < 0:
            raise Truncated
        return self.data[position:end].decode(), end + 1


def _may_be_needed(data: bytes, most_operations: int, small_size: int) -> bytes | bytearray:
    """Which memo entries may be used later. Keeping all of them would keep every call's arguments in memory.

    Any bytes that look like a GET operation count as one.
    """
    size = min(len(data), most_operations)
    if len(data) < small_size or data.count(b"j") > most_operations // 4:
        return b"\1" * size
    size = min(size, sum(map(data.count, (b"\x94", b"q", b"r"))))  # each entry is made by one of these
    if size > _MOST_INDICES_SOUGHT:
        return b"\1" * size
    needed = bytearray(max(size, 256))
    needed[:256] = b"\1" * 256
    for start in range(0, len(data), _SEARCHED_AT_ONCE):
        for found in set(_LONG_GET.findall(data, start, start + _SEARCHED_AT_ONCE + 4)):
            if (index := int.from_bytes(found, "little")) < size:
                needed[index] = 1
    return needed


def _items_of(container: Any) -> list[Any]:
    if type(container) is Opaque:
        container.contents = container.contents or []
        container = container.contents
    if type(container) is not list:
        raise TypeError
    return container


def _members_of(value: Any) -> list[Any]:
    match value:
        case Opaque(Name("__builtin__", "set"), (list() as members,)):
            return members
    raise TypeError


def _name(module: Any, name: Any) -> Name:
    """The empty module name is reserved for ckptsvc's own markers."""
    if type(module) is not str or type(name) is not str or not module or len(module) + len(name) > limits.NAME_LENGTH:
        raise ValueError
    return Name(module, name)


def _decode(code: int, raw: bytes) -> Any:
    if code in _TEXT_LENGTHS:
        return raw.decode("utf-8", "surrogatepass")
    if code in _INTEGER_LENGTHS:
        return int.from_bytes(raw, "little", signed=True) if len(raw) <= _LONGEST_INTEGER else Opaque(Name("", "int"))
    return raw
