"""Checking recorded CRCs against reads that come in any order, from any thread.

CRC-32 is linear: the CRC of a range is the XOR of the CRCs of its parts, each advanced by the number of bytes that
follow it. So an extent needs only one running value and a list of the ranges read so far. No data is kept.
"""

from __future__ import annotations

import threading
from array import array
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping
from enum import Enum

from zlib_ng.zlib_ng import crc32, crc32_combine

from ..catalog import Checksums, Extent
from ..storage import File, Reader, damaged
from .computed import PreparedArrays
from .read_ahead import ReadAheadCache

_ALWAYS_CHEAP_BYTES = 64 << 10
_LARGEST_READ = 1 << 20
_BATCH_BYTES, _REQUEST_COST_BYTES = 16 << 20, 4 << 10
_MAX_INCOMPLETE = 16 << 10
# The file, the extent's index, the start and stop of a read, and its CRC advanced to the extent's end.
PartialChecksum = tuple[File, int, int, int, int]


class UnreadBytes(Enum):
    """What to do at the end about an extent that was read only in part. Its CRC needs all of its bytes."""

    READ = "read the rest"
    READ_IF_CHEAP = "read the rest unless it is the larger part"
    SKIP = "leave it unchecked"


class ChecksumVerifier:
    """One for each operation, shared by its threads. Raises as soon as an extent is fully read and its CRC is wrong."""

    def __init__(self, checksums: Mapping[File, Checksums]) -> None:
        self._checksums = checksums
        self._lock = threading.Lock()
        self._incomplete: dict[tuple[File, int], _RunningCrc] = {}
        self._checked: dict[File, bytearray] = {}  # a flag for each extent
        self._incomplete_limit = _MAX_INCOMPLETE
        self.checked_bytes = 0
        self.unchecked_bytes = 0
        # They belong here because only the readers that share this verifier may use data that it has counted.
        self.read_ahead = ReadAheadCache()
        self.prepared = PreparedArrays()

    def count(self, file: File, offset: int, data: memoryview) -> None:
        """Add data that was read from `file` to the CRCs of the extents that it overlaps."""
        stop = offset + len(data)
        unrecorded = len(data)
        if checksums := self._checksums.get(file):
            for index in checksums.touching(offset, stop):
                extent = checksums[index]
                first, last = max(offset, extent.start), min(stop, extent.stop)
                crc = crc32_combine(crc32(data[first - offset : last - offset]), 0, extent.stop - last)
                unrecorded -= last - first
                with self._lock:
                    self._add(file, index, extent, first, last, crc)
        if unrecorded:
            with self._lock:
                self.unchecked_bytes += unrecorded

    def merge(self, pieces: Iterable[PartialChecksum], unchecked_bytes: int) -> None:
        """Add what a ChecksumRecorder in another process has recorded."""
        with self._lock:
            self.unchecked_bytes += unchecked_bytes
            for file, index, start, stop, crc in pieces:
                self._add(file, index, self._checksums[file][index], start, stop, crc)

    def include_untouched(self) -> None:
        """Make `finish` also read and check the extents that no read has touched."""
        for file, checksums in self._checksums.items():
            checked = self._checked.get(file) or bytes(len(checksums))
            for index in range(len(checksums)):
                if not checked[index] and checksums[index].start < checksums[index].stop:
                    self._incomplete.setdefault((file, index), _RunningCrc(checksums[index]))

    def on_mismatch(self, file: File, extent: Extent, crc: int) -> None:
        """A subclass may return instead of raising. The extent then counts as checked."""
        raise damaged(file, describe_mismatch(extent, crc), "checksum_mismatch")

    def limit_memory(self, reader: Reader) -> None:
        """Complete the oldest blocks once many are incomplete. Each partition that is read can leave two."""
        if len(self._incomplete) < self._incomplete_limit:
            return
        with self._lock:
            blocks = [(file, crc) for (file, _), crc in self._incomplete.items() if self._checksums[file].is_blockwise]
            oldest = [(file, *unread) for file, crc in blocks[: len(blocks) // 2] for unread in crc.unread_ranges()]
            self._incomplete_limit = len(self._incomplete) + _MAX_INCOMPLETE  # so that no other thread starts too
        self._read_and_count(reader, oldest)
        self._incomplete_limit = max(_MAX_INCOMPLETE, len(self._incomplete) * 3 // 2)

    def finish(self, reader: Reader, unread: UnreadBytes) -> None:
        """Check or give up the incomplete extents. Call it after all reads have ended."""
        wanted = []
        for (file, _), crc in self._incomplete.items():
            cheap = unread is UnreadBytes.READ_IF_CHEAP and crc.unread <= max(crc.counted, _ALWAYS_CHEAP_BYTES)
            if unread is UnreadBytes.READ or cheap or self._checksums[file].is_blockwise:
                wanted.append((file, crc))
            else:
                self.unchecked_bytes += crc.counted
        self._read_and_count(reader, ((file, *rest) for file, crc in wanted for rest in crc.unread_ranges()))
        self._incomplete.clear()

    def _read_and_count(self, reader: Reader, ranges: Iterable[tuple[File, int, int]]) -> None:
        for batch in _batches(ranges):
            reader.prefetch(batch)
            buffer = memoryview(bytearray(max(size for _, _, size in batch)))
            for file, offset, size in batch:
                reader.read_into(file, offset, buffer[:size])
                self.count(file, offset, buffer[:size])

    def _add(self, file: File, index: int, extent: Extent, start: int, stop: int, crc: int) -> None:
        checked = self._checked.get(file)
        if checked is None:
            checked = self._checked[file] = bytearray(len(self._checksums[file]))
        if checked[index]:
            return
        if stop - start == extent.stop - extent.start:
            self._incomplete.pop((file, index), None)
        else:
            running = self._incomplete.get((file, index))
            if running is None:
                running = self._incomplete[file, index] = _RunningCrc(extent)
            running.add(start, stop, crc)
            if running.unread:
                return
            crc = self._incomplete.pop((file, index)).value
        if crc != extent.crc:
            self.on_mismatch(file, extent, crc)
        checked[index] = 1
        self.checked_bytes += extent.stop - extent.start


class ChecksumRecorder(ChecksumVerifier):
    """Records the CRCs of what one process reads, without checking them. A verifier in another process merges them."""

    def __init__(self, checksums: Mapping[File, Checksums]) -> None:
        super().__init__(checksums)
        self.pieces: list[PartialChecksum] = []

    def _add(self, file: File, index: int, extent: Extent, start: int, stop: int, crc: int) -> None:
        self.pieces.append((file, index, start, stop, crc))


def describe_mismatch(extent: Extent, crc: int) -> str:
    """The text that follows the file's name in a message."""
    return (
        f"is corrupt: bytes {extent.start:,} to {extent.stop:,} fail their checksum "
        f"(CRC-32 {crc:08x}, recorded {extent.crc:08x})"
    )


def _batches(ranges: Iterable[tuple[File, int, int]]) -> Iterator[list[tuple[File, int, int]]]:
    """Turn (file, start, stop) into lists of (file, offset, size) that are small enough to prefetch from a bucket."""
    batch, filled = [], 0
    for file, start, stop in ranges:
        for offset in range(start, stop, _LARGEST_READ):
            batch.append((file, offset, min(_LARGEST_READ, stop - offset)))
            if (filled := filled + batch[-1][2] + _REQUEST_COST_BYTES) >= _BATCH_BYTES:
                yield batch
                batch, filled = [], 0
    if batch:
        yield batch


class _RunningCrc:
    """The CRC of the parts of one extent that have been read so far."""

    __slots__ = ("_edges", "_extent", "counted", "value")

    def __init__(self, extent: Extent) -> None:
        self._extent = extent
        self._edges = array("q")  # start, stop, start, stop, ... of the counted ranges, merged
        self.counted = 0
        self.value = 0

    @property
    def unread(self) -> int:
        return self._extent.stop - self._extent.start - self.counted

    def add(self, start: int, stop: int, crc: int) -> None:
        """A range that overlaps a counted one, as a tied weight does, is ignored. Its new bytes stay unread."""
        edges = self._edges
        at = bisect_right(edges, start)
        if at % 2 or (at < len(edges) and edges[at] < stop):
            return
        joins_before = at > 0 and edges[at - 1] == start
        joins_after = at < len(edges) and edges[at] == stop
        edges[at - joins_before : at + joins_after] = array("q", (start, stop)[joins_before : 2 - joins_after])
        self.counted += stop - start
        self.value ^= crc

    def unread_ranges(self) -> Iterator[tuple[int, int]]:
        edges = [self._extent.start, *self._edges, self._extent.stop]
        return ((start, stop) for start, stop in zip(edges[::2], edges[1::2], strict=True) if start < stop)
