"""Serving any range of a zip file that is never written. Its headers hold the CRCs of data that comes later."""

from __future__ import annotations

from collections import deque

from zlib_ng.zlib_ng import crc32

from ..planned import CrcRecords, PlannedFile
from ..reading import TensorReader


class RecordWriter:
    """For one request. It computes the CRCs that a range needs a block at a time, so the request can be cancelled.

    `known` is shared by all requests for the file.
    """

    def __init__(self, file: PlannedFile, records: CrcRecords, known: dict[int, int]) -> None:
        self._file, self._records, self._known = file, records, known
        self._pending: deque[int] = deque()
        self._done = self._crc = 0  # of the first pending range

    def prepare(self, start: int, stop: int, size: int, reader: TensorReader) -> bool:
        """Read about `size` bytes towards the CRCs in this range. Returns whether all of them are known."""
        records, pending = self._records, self._pending
        if not pending:
            pending.extend(index for index in records.needed_for(start, stop) if index not in self._known)
        while pending and size > 0:
            first, last = records.starts[pending[0]] + self._done, records.stops[pending[0]]
            block = memoryview(bytearray(min(last - first, size + -size % 8)))
            self._file.fill(first, block, reader)
            self._done, self._crc, size = self._done + len(block), crc32(block, self._crc), size - len(block)
            if first + len(block) == last:
                self._known[pending.popleft()] = self._crc
                self._done = self._crc = 0
        return not pending

    def write(self, start: int, block: memoryview) -> None:
        """Put the records over the zeros that `PlannedFile.fill` left for them."""
        for offset, record in self._records.render_range(start, start + len(block), self._known):
            first, last = max(start, offset), min(start + len(block), offset + len(record))
            if first < last:
                block[first - start : last - start] = record[first - offset : last - offset]
