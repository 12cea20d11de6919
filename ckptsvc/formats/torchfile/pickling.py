"""Writing a pickle without torch or DeepSpeed installed. Classes are given as `Name`, and objects as `Opaque`."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

from ...errors import ExportRefused
from .inert import STAND_IN, Name, Opaque

_CONSTANTS = {None: b"N", True: b"\x88", False: b"\x89"}
_with_number = struct.Struct("<cI").pack


class Call:
    """A value that is pickled as one function call. It is expanded only while it is written, to save memory."""

    __slots__ = ()

    def reduce(self) -> tuple[Name, tuple[Any, ...]]:
        """The function and its arguments."""
        raise NotImplementedError


class Unshared:
    """Stands for many equal dicts, to save memory. Each use of it is pickled as a dict of its own."""

    __slots__ = ("items",)

    def __init__(self, *items: Any) -> None:
        self.items = items  # keys and values in turn


def dumps(root: Any, persistent_id: Callable[[Any], tuple[Any, ...] | None]) -> bytes:
    """Protocol 2, as torch.save writes. `persistent_id` works as in `pickle.Pickler`."""
    writer = _Writer(persistent_id)
    try:
        writer.save(root)
    except RecursionError:
        raise _cannot_pickle("a tuple or an argument that contains itself") from None
    return writer.finish()


def ordered_dict(entries: dict[Any, Any], attributes: Any = None) -> Opaque:
    contents = [*chain.from_iterable(entries.items())]
    return Opaque(Name("collections", "OrderedDict"), (), attributes, contents, keyed=True)


def instance(module: str, name: str, attributes: dict[str, Any]) -> Opaque:
    return Opaque(Name(module, name), (), attributes, bare=True)


def _cannot_pickle(what: str) -> ExportRefused:
    return ExportRefused(
        f"The client state holds {what}, which cannot be copied. Save the checkpoint without it.",
        "client_state_unsupported",
    )


class _Writer:
    def __init__(self, persistent_id: Callable[[Any], tuple[Any, ...] | None]) -> None:
        self.out = bytearray(b"\x80\x02")
        self._persistent_id = persistent_id
        self._memo: dict[int, int] = {}  # by id
        self._memoized: list[Any] = []  # holding a value keeps its id from being reused

    def finish(self) -> bytes:
        self._memo.clear()
        self.out += b"."
        return bytes(self.out)

    def save(self, value: Any) -> None:
        kind, out = type(value), self.out
        if value is None or kind is bool:
            out += _CONSTANTS[value]
        elif kind is int:
            self._integer(value)
        elif kind is float:
            out += b"G" + struct.pack(">d", value)
        elif id(value) in self._memo:
            out += _with_number(b"j", self._memo[id(value)])
        elif kind is str:
            raw = value.encode("utf-8", "surrogatepass")
            out += _with_number(b"X", len(raw)) + raw
            self._memoize(value)
        elif kind is Unshared:
            out += b"}" + _with_number(b"r", len(self._memoized))
            self._memoized.append(None)
            self._fill(value.items, keyed=True)
        elif (identity := self._persistent_id(value)) is not None:
            self._temporary_tuple(identity)
            out += b"Q"
        elif isinstance(value, Call):
            function, arguments = value.reduce()
            self.save(function)
            self._temporary_tuple(arguments)
            out += b"R"
        elif kind in (list, dict):
            out += b"]" if kind is list else b"}"
            self._memoize(value)
            self._fill(value if kind is list else [item for pair in value.items() for item in pair], kind is dict)
        elif kind is Opaque:
            self._object(value)
        else:
            self._immutable(value)
            self._memoize(value)

    def _temporary_tuple(self, items: tuple[Any, ...]) -> None:
        """Write a tuple, and the tuples in it, without memoizing them."""
        out, memo = self.out, self._memo
        out += b"("
        for item in items:
            if type(item) is int:
                self._integer(item)
            elif type(item) is tuple:
                self._temporary_tuple(item)
            elif id(item) in memo:
                out += _with_number(b"j", memo[id(item)])
            else:
                self.save(item)
        out += b"t"

    def _integer(self, value: int) -> None:
        if 0 <= value < 256:
            self.out += b"K%c" % value
        elif -(1 << 31) <= value < 1 << 31:
            self.out += b"J" + struct.pack("<i", value)
        else:
            raw = value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True)
            self.out += (b"\x8a" + bytes([len(raw)]) if len(raw) < 256 else b"\x8b" + struct.pack("<I", len(raw))) + raw

    def _immutable(self, value: Any) -> None:
        kind = type(value)
        if kind is tuple:
            self.out += b"("
            for item in value:
                self.save(item)
            self.out += b"t"
        elif kind is Name and value.module and "\n" not in value.module + value.name:
            self.out += f"c{value.module}\n{value.name}\n".encode()
        elif kind is bytes:
            self.save(Opaque(Name("_codecs", "encode"), (value.decode("latin-1"), "latin1")))
        elif kind is not Name and isinstance(value, type | type(len)):
            self.save(Name(value.__module__, value.__qualname__))
        elif kind.__module__.partition(".")[0] == "numpy":  # arrays in the runtime's client state
            self.save(Opaque(*value.__reduce__()))
        else:
            raise _cannot_pickle(f"a value of the kind {value.name if kind is Name else kind.__name__}")

    def _object(self, value: Opaque) -> None:
        if value.maker == STAND_IN:
            self.save(value.arguments[0])
            return
        self.save(value.maker)
        self.save(value.arguments)
        self.out += b"\x81" if value.bare else b"R"
        self._memoize(value)
        self._fill(value.contents, value.keyed)
        if value.state is not None:
            self.save(value.state)
            self.out += b"b"

    def _fill(self, items: Sequence[Any], keyed: bool) -> None:
        if items:
            self.out += b"("
            for item in items:
                self.save(item)
            self.out += b"u" if keyed else b"e"

    def _memoize(self, value: Any) -> None:
        number = self._memo.setdefault(id(value), len(self._memoized))
        if number == len(self._memoized):
            self._memoized.append(value)
        self.out += _with_number(b"r", number)
