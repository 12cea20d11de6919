"""Planning a `torch.save` file: an uncompressed zip with a pickle, and one member for each storage."""

from __future__ import annotations

import struct
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from zlib_ng.zlib_ng import crc32

from ...planned import Entry, Output, PlannedFile
from .new_tensors import NewStorage
from .pickling import dumps
from .values import Storage

_ALIGNMENT = 64
_LOCAL = struct.Struct("<4sHHHHHLLLHH")
_CENTRAL = struct.Struct("<4sHHHHHHLLLHHHHHLL")
_ZIP64_VERSION = 45
_DATE = 0x21  # 1 January 1980, so that the output is reproducible
_IN_ZIP64 = 0xFFFFFFFF  # in a 32-bit field, says that the value is in the zip64 field
_ZIP64_FROM = _IN_ZIP64


@dataclass(slots=True)
class _Member:
    name: bytes
    header_offset: int
    size: int
    crc: int = 0
    start: int = field(init=False)  # of its data, after the header, any zip64 field, and padding

    def __post_init__(self) -> None:
        unpadded = self.header_offset + _LOCAL.size + len(self.name) + 20 * (self.size >= _ZIP64_FROM) + 4
        self.start = unpadded + -unpadded % _ALIGNMENT

    @property
    def stop(self) -> int:
        return self.start + self.size

    def local_header(self) -> bytes:
        extra = _zip64_field(self.size, self.size)
        padding = self.start - self.header_offset - _LOCAL.size - len(self.name) - len(extra) - 4
        extra += struct.pack("<2sH", b"FB", padding) + b"Z" * padding
        return _LOCAL.pack(b"PK\x03\x04", *self._common(), len(extra)) + self.name + extra

    def central_header(self) -> bytes:
        extra = _zip64_field(self.size, self.size, self.header_offset)
        place = _32_bit_field(self.header_offset)
        return (
            _CENTRAL.pack(b"PK\x01\x02", _ZIP64_VERSION, *self._common(), len(extra), 0, 0, 0, 0, place)
            + self.name
            + extra
        )

    def _common(self) -> tuple[int, ...]:
        size = _32_bit_field(self.size)
        return _ZIP64_VERSION, 0, 0, 0, _DATE, self.crc, size, size, len(self.name)


def _32_bit_field(value: int) -> int:
    return value if value < _ZIP64_FROM else _IN_ZIP64


def _zip64_field(*values: int) -> bytes:
    wide = [value for value in values if value >= _ZIP64_FROM]
    return struct.pack(f"<HH{len(wide)}Q", 1, 8 * len(wide), *wide) if wide else b""


class _ZipRecords:
    """The members' headers and the central directory, which hold the members' CRCs."""

    def __init__(self, members: Sequence[_Member], in_head: int) -> None:
        """The first `in_head` members are in the planned file's head, with their headers."""
        self._members = members
        self._in_head = in_head
        self.starts: Sequence[int] = array("q", (member.start for member in members[in_head:]))
        self.stops: Sequence[int] = array("q", (member.stop for member in members[in_head:]))
        self.file_size = members[-1].stop + len(self._directory())

    def render(self, crcs: Mapping[int, int]) -> Iterator[tuple[int, bytes]]:
        for index, member in enumerate(self._members[self._in_head :]):
            member.crc = crcs.get(index, 0)
            yield member.header_offset, member.local_header()
        yield self._members[-1].stop, self._directory()

    def _directory(self) -> bytes:
        entries = b"".join(member.central_header() for member in self._members)
        count, start = len(self._members), self._members[-1].stop
        versions = (_ZIP64_VERSION, _ZIP64_VERSION)
        end64 = struct.pack("<4sQHHLLQQQQ", b"PK\x06\x06", 44, *versions, 0, 0, count, count, len(entries), start)
        locator = struct.pack("<4sLQL", b"PK\x06\x07", 0, start + len(entries), 1)
        narrow = (min(count, 0xFFFF), min(count, 0xFFFF), len(entries), _32_bit_field(start))
        return entries + end64 + locator + struct.pack("<4sHHHHLLH", b"PK\x05\x06", 0, 0, *narrow, 0)


def plan_torch_file(name: str, root: Any, copy_storage: Callable[[Storage], NewStorage]) -> PlannedFile:
    """What `torch.save(root, name)` would write. `copy_storage` handles the parts of `root` read from another file."""
    keys: dict[NewStorage, str] = {}

    def persistent_id(value: Any) -> tuple[Any, ...] | None:
        storage = copy_storage(value) if type(value) is Storage else value
        return storage.persistent_id(keys.setdefault(storage, str(len(keys)))) if type(storage) is NewStorage else None

    folder = name.rpartition("/")[2].removesuffix(".pt")
    members: list[_Member] = []
    head = bytearray()
    small = {"data.pkl": dumps(root, persistent_id), "byteorder": b"little", "version": b"3\n"}
    small |= {f"data/{keys.pop(storage)}": storage.literal for storage in list(keys) if storage.literal is not None}
    for member, data in small.items():
        members.append(_Member(f"{folder}/{member}".encode(), len(head), len(data), crc32(data)))
        head += members[-1].local_header() + data
    outputs, offsets = [], array("q")
    for storage, key in keys.items():
        dtype = storage.dtype
        members.append(_Member(f"{folder}/data/{key}".encode(), members[-1].stop, storage.length * dtype.size))
        for position, source, start, stop in storage.runs:
            if start < stop:
                outputs.append(Output(Entry(name, dtype, (stop - start,)), source, start))
                offsets.append(members[-1].start + position * dtype.size)
    return PlannedFile(name, bytes(head), outputs, offsets, _ZipRecords(members, len(small)))
