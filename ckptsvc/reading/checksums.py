"""Checking recorded CRCs against reads that come in any order, from any thread.

CRC-32 is linear: the CRC of a range is the XOR of its pieces' CRCs, each advanced by the number of bytes that follow
it. So an extent needs one running value and a record of which bytes went in, and no piece is kept.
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

_SMALL_GAPS = 64 << 10
_GAP_BLOCK = 1 << 20
_LOT_BYTES, _REQUEST_BYTES = 16 << 20, 4 << 10
_MOST_OPEN = 16 << 10
PartialChecksum = tuple[
    File, int, int, int, int
]  # the extent's index, start, stop, and the CRC advanced to the extent's end


class UnreadBytes(Enum):
    """What to do about an extent that was read only in part."""

    READ = "read the rest"
    READ_IF_CHEAP = "read the rest unless it is the larger part"
    SKIP = "leave it unchecked"


class ChecksumVerifier:
    """Raises as soon as an extent is complete and wrong."""

    def __init__(self, checksums: Mapping[File, Checksums]) -> None:
        self._checksums = checksums
        self._lock = threading.Lock()
        self._open: dict[tuple[File, int], _Tally] = {}
        self._passed: dict[File, bytearray] = {}
        self._crowded_from = _MOST_OPEN
        self.checked_bytes = 0
        self.unchecked_bytes = 0

    def count(self, file: File, offset: int, data: memoryview) -> None:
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
        """Count what a ChecksumRecorder noted elsewhere."""
        with self._lock:
            self.unchecked_bytes += unchecked_bytes
            for file, index, start, stop, crc in pieces:
                self._add(file, index, self._checksums[file][index], start, stop, crc)

    def expect_all(self) -> None:
        """Open the extents that no read has touched, so that `finish` reads them too."""
        for file, checksums in self._checksums.items():
            passed = self._passed.get(file) or bytes(len(checksums))
            for index in range(len(checksums)):
                if not passed[index] and checksums[index].start < checksums[index].stop:
                    self._open.setdefault((file, index), _Tally(checksums[index]))

    def reject(self, file: File, extent: Extent, crc: int) -> None:
        """An extent is complete and wrong. If a subclass returns instead, the extent counts as settled."""
        raise damaged(
            file,
            f"is corrupt: bytes {extent.start:,} to {extent.stop:,} fail their checksum "
            f"(CRC-32 {crc:08x}, recorded {extent.crc:08x})",
            "checksum_mismatch",
        )

    def thin_out(self, reader: Reader) -> None:
        """Settle the oldest blocks if many are open, as `finish` would later: each row of a tensor can leave two."""
        if len(self._open) < self._crowded_from:
            return
        with self._lock:
            blocks = [(file, tally) for (file, _), tally in self._open.items() if self._checksums[file].is_blockwise]
            oldest = [(file, *gap) for file, tally in blocks[: len(blocks) // 2] for gap in tally.gaps()]
            self._crowded_from = len(self._open) + _MOST_OPEN  # so that no other thread begins the same
        self._read_gaps(reader, oldest)
        self._crowded_from = max(_MOST_OPEN, len(self._open) * 3 // 2)

    def finish(self, reader: Reader, gaps: UnreadBytes) -> None:
        """Settle the extents that are still open, once all reads have ended."""
        wanted = []
        for (file, _), tally in self._open.items():
            cheap = tally.lacking <= max(tally.counted, _SMALL_GAPS)
            if (
                gaps is UnreadBytes.READ
                or (gaps is UnreadBytes.READ_IF_CHEAP and cheap)
                or self._checksums[file].is_blockwise
            ):
                wanted.append((file, tally))
            else:
                self.unchecked_bytes += tally.counted
        self._read_gaps(reader, ((file, *gap) for file, tally in wanted for gap in tally.gaps()))
        self._open.clear()

    def _read_gaps(self, reader: Reader, gaps: Iterable[tuple[File, int, int]]) -> None:
        for lot in _lots(gaps):
            reader.prefetch(lot)
            block = memoryview(bytearray(max(size for _, _, size in lot)))
            for file, offset, size in lot:
                reader.read_into(file, offset, block[:size])
                self.count(file, offset, block[:size])

    def _add(self, file: File, index: int, extent: Extent, start: int, stop: int, crc: int) -> None:
        passed = self._passed.get(file)
        if passed is None:
            passed = self._passed[file] = bytearray(len(self._checksums[file]))
        if passed[index]:
            return
        if stop - start == extent.stop - extent.start:
            self._open.pop((file, index), None)
        else:
            tally = self._open.get((file, index))
            if tally is None:
                tally = self._open[file, index] = _Tally(extent)
            tally.add(start, stop, crc)
            if tally.lacking:
                return
            crc = self._open.pop((file, index)).crc
        if crc != extent.crc:
            self.reject(file, extent, crc)
        passed[index] = 1
        self.checked_bytes += extent.stop - extent.start


class ChecksumRecorder(ChecksumVerifier):
    """Notes the CRCs of what one process reads, for an ChecksumVerifier in another to merge. It judges nothing."""

    def __init__(self, checksums: Mapping[File, Checksums]) -> None:
        super().__init__(checksums)
        self.pieces: list[PartialChecksum] = []

    def _add(self, file: File, index: int, extent: Extent, start: int, stop: int, crc: int) -> None:
        self.pieces.append((file, index, start, stop, crc))


def _lots(gaps: Iterable[tuple[File, int, int]]) -> Iterator[list[tuple[File, int, int]]]:
    """As (file, offset, size), and as many at a time as a bucket's reader fetches at once."""
    lot, filled = [], 0
    for file, start, stop in gaps:
        for offset in range(start, stop, _GAP_BLOCK):
            lot.append((file, offset, min(_GAP_BLOCK, stop - offset)))
            if (filled := filled + lot[-1][2] + _REQUEST_BYTES) >= _LOT_BYTES:
                yield lot
                lot, filled = [], 0
    if lot:
        yield lot


class _Tally:
    __slots__ = ("_edges", "_extent", "counted", "crc")

    def __init__(self, extent: Extent) -> None:
        self._extent = extent
        self._edges = array("q")  # start, stop, start, stop, ... of the counted ranges, merged
        self.counted = 0
        self.crc = 0

    @property
    def lacking(self) -> int:
        return self._extent.stop - self._extent.start - self.counted

    def add(self, start: int, stop: int, crc: int) -> None:
        """A piece that overlaps a counted one, as a tied weight does, is dropped. What it adds is then a gap."""
        edges = self._edges
        at = bisect_right(edges, start)
        if at % 2 or (at < len(edges) and edges[at] < stop):
            return
        joins_before = at > 0 and edges[at - 1] == start
        joins_after = at < len(edges) and edges[at] == stop
        edges[at - joins_before : at + joins_after] = array("q", (start, stop)[joins_before : 2 - joins_after])
        self.counted += stop - start
        self.crc ^= crc

    def gaps(self) -> Iterator[tuple[int, int]]:
        edges = [self._extent.start, *self._edges, self._extent.stop]
        return ((start, stop) for start, stop in zip(edges[::2], edges[1::2], strict=True) if start < stop)
