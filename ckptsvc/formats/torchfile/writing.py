"""Planning a `torch.save` file: an uncompressed zip with a pickle, and one member for each storage."""

from __future__ import annotations

import struct
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from operator import sub
from typing import Any, NamedTuple, overload

from zlib_ng.zlib_ng import crc32

from ...catalog import DType, Tensor
from ...planned import Entry, PlannedFile
from .new_tensors import NewStorage, Runs
from .pickling import dumps
from .values import Storage

CopyStorage = Callable[[Storage], NewStorage]

_ALIGNMENT = 64
_LOCAL = struct.Struct("<4sHHHHHLLLHH")
_CENTRAL = struct.Struct("<4sHHHHHHLLLHHHHHLL")
_END_BYTES = 56 + 20 + 22  # the three records after the central directory
_ENTRIES_AT_ONCE = 4096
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
    if max(values) < _ZIP64_FROM:
        return b""
    wide = [value for value in values if value >= _ZIP64_FROM]
    return struct.pack(f"<HH{len(wide)}Q", 1, 8 * len(wide), *wide)


class _Archive:
    """One zip. Its offsets count from `base`, which is where it begins in the file."""

    def __init__(self, base: int, folder: str, small: Mapping[str, bytes]) -> None:
        self.base = base
        self._folder = folder
        self._members: list[_Member] = []
        self._small_count = len(small)
        members = ((self.add(name, len(data), crc32(data)).local_header(), data) for name, data in small.items())
        self.head = b"".join(chain.from_iterable(members))

    def add(self, name: str, size: int, crc: int = 0) -> _Member:
        offset = self._members[-1].stop if self._members else 0
        self._members.append(_Member(f"{self._folder}/{name}".encode(), offset, size, crc))
        return self._members[-1]

    @property
    def size(self) -> int:
        last = self._members[-1]
        if last.stop >= _ZIP64_FROM:  # some headers have a zip64 field
            return last.stop + sum(map(len, self._directory()))
        return last.stop + sum(_CENTRAL.size + len(member.name) for member in self._members) + _END_BYTES

    def render(self, crcs: Iterator[int]) -> Iterator[tuple[int, bytes]]:
        """Takes one CRC for each storage."""
        if self.base:  # the first archive's head is the planned file's
            yield self.base, self.head
        for storage in range(len(self._members) - self._small_count):
            yield self.render_header(storage, next(crcs))
        offset = self.base + self._members[-1].stop
        for record in self._directory():
            yield offset, record
            offset += len(record)

    def render_header(self, storage: int, crc: int) -> tuple[int, bytes]:
        member = self._members[self._small_count + storage]
        member.crc = crc
        return self.base + member.header_offset, member.local_header()

    def _directory(self) -> Iterator[bytes]:
        count, start, size = len(self._members), self._members[-1].stop, 0
        for at in range(0, count, _ENTRIES_AT_ONCE):
            yield (entries := b"".join([m.central_header() for m in self._members[at : at + _ENTRIES_AT_ONCE]]))
            size += len(entries)
        versions = (_ZIP64_VERSION, _ZIP64_VERSION)
        end64 = struct.pack("<4sQHHLLQQQQ", b"PK\x06\x06", 44, *versions, 0, 0, count, count, size, start)
        locator = struct.pack("<4sLQL", b"PK\x06\x07", 0, start + size, 1)
        narrow = (min(count, 0xFFFF), min(count, 0xFFFF), size, _32_bit_field(start))
        yield end64 + locator + struct.pack("<4sHHHHLLH", b"PK\x05\x06", 0, 0, *narrow, 0)


@dataclass
class _ZipRecords:
    """The members' headers and the central directories, which hold the members' CRCs."""

    archives: list[_Archive]
    starts: Sequence[int]
    stops: Sequence[int]
    file_size: int

    def render(self, crcs: Mapping[int, int]) -> Iterator[tuple[int, bytes]]:
        in_order = (crcs.get(index, 0) for index in range(len(self.starts)))
        for archive in self.archives:
            yield from archive.render(in_order)

    def needed_for(self, start: int, stop: int) -> range:
        """A storage's header lies just before it, and the directory after the last one."""
        if len(self.archives) > 1 or not self.stops or stop > self.stops[-1]:
            return range(len(self.stops))
        return range(bisect_right(self.starts, start), bisect_left(self.stops, stop) + 1)

    def render_range(self, start: int, stop: int, crcs: Mapping[int, int]) -> Iterator[tuple[int, bytes]]:
        if len(needed := self.needed_for(start, stop)) == len(self.stops):
            return self.render(crcs)
        return (self.archives[0].render_header(index, crcs[index]) for index in needed)


class PickledTree(NamedTuple):
    """It may be given as the root of several archives, to pickle a large tree only once."""

    data: bytes
    keys: dict[NewStorage, str]

    @classmethod
    def of(cls, root: Any, copy_storage: CopyStorage | None) -> PickledTree:
        keys: dict[NewStorage, str] = {}

        def persistent_id(value: Any) -> tuple[Any, ...] | None:
            storage = copy_storage(value) if copy_storage and type(value) is Storage else value
            if type(storage) is not NewStorage:
                return None
            return storage.persistent_id(keys.setdefault(storage, str(len(keys))))

        return cls(dumps(root, persistent_id), keys)


@dataclass(slots=True)
class _Run:
    """A `PlannedTensor` that is a part of a storage."""

    name: str
    dtype: DType
    source: Tensor
    start: int
    numel: int

    @property
    def entry(self) -> Entry:
        return Entry(self.name, self.dtype, (self.numel,))


class _Outputs(Sequence[_Run]):
    """Kept in columns, because a stage 3 rank has a run for each state of every parameter."""

    def __init__(self) -> None:
        self._columns: tuple[Any, ...] = ([], [], [], array("q"), array("q"))  # the fields of `_Run`

    def add(self, name: str, dtype: DType, runs: Runs) -> None:
        count = len(runs.sources)
        added = ([name] * count, [dtype] * count, runs.sources, runs.starts, map(sub, runs.stops, runs.starts))
        for column, values in zip(self._columns, added, strict=True):
            column.extend(values)

    def __len__(self) -> int:
        return len(self._columns[0])

    @overload
    def __getitem__(self, index: int) -> _Run: ...

    @overload
    def __getitem__(self, index: slice) -> list[_Run]: ...

    def __getitem__(self, index: int | slice) -> _Run | list[_Run]:
        fields = [column[index] for column in self._columns]
        return list(map(_Run, *fields)) if isinstance(index, slice) else _Run(*fields)


class Archives:
    """Plans a file that holds one or more `torch.save` archives, one after another."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._archives: list[_Archive] = []
        self._outputs = _Outputs()
        self._offsets, self._starts, self._stops = array("q"), array("q"), array("q")
        self.size = 0

    def add(
        self,
        folder: str,
        root: Any,
        copy_storage: CopyStorage | None = None,
        more_members: Mapping[str, bytes] | None = None,
    ) -> tuple[int, int]:
        """Returns the archive's offset and size. `copy_storage` handles the parts of `root` read from another file."""
        pickled = root if type(root) is PickledTree else PickledTree.of(root, copy_storage)
        keys = dict(pickled.keys)
        small = {"data.pkl": pickled.data, "byteorder": b"little", "version": b"3\n", **(more_members or {})}
        small |= {f"data/{keys.pop(storage)}": storage.literal for storage in list(keys) if storage.literal is not None}
        archive = _Archive(self.size + -self.size % _ALIGNMENT, folder, small)
        for storage, key in keys.items():
            dtype = storage.dtype
            member = archive.add(f"data/{key}", storage.length * dtype.size)
            self._starts.append(archive.base + member.start)
            self._stops.append(archive.base + member.stop)
            if storage.length:
                self._outputs.add(storage.name or self._name, dtype, storage.runs)
                self._offsets.extend([self._starts[-1] + at * dtype.size for at in storage.runs.positions])
        self._archives.append(archive)
        self.size = archive.base + archive.size
        return archive.base, self.size - archive.base

    def plan(self) -> PlannedFile:
        records = _ZipRecords(self._archives, self._starts, self._stops, self.size)
        return PlannedFile(self._name, self._archives[0].head, self._outputs, self._offsets, records)


def plan_torch_file(name: str, root: Any, copy_storage: CopyStorage | None = None) -> PlannedFile:
    """What `torch.save(root, name)` would write."""
    archives = Archives(name)
    archives.add(name.rpartition("/")[2].removesuffix(".pt"), root, copy_storage)
    return archives.plan()
