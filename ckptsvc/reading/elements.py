"""Reading a range of a tensor's elements in bounded memory.

numpy is imported only for a cast, strides or boxes: a plain conversion needs none, and start-up is part of its time.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import chain

from ..catalog import DType, Fragment, Tensor
from ..storage import File, Reader
from .checksums import ChecksumVerifier
from .coalescing import ElementRange, plan_bands

BLOCK_BYTES = 1 << 20


class TensorReader:
    """For one thread at a time. With an verifier, every byte read is counted towards the file's checksums."""

    def __init__(self, reader: Reader, verifier: ChecksumVerifier | None = None) -> None:
        self.reader = reader
        self._verifier = verifier
        self._stored: memoryview | None = None
        self._boxed: memoryview | None = None
        self._ahead: dict[
            int, list[tuple[ElementRange, memoryview]]
        ] = {}  # by the id of a tensor, which the span keeps alive

    def expect(self, spans: Iterable[ElementRange]) -> None:
        """A hint that these (tensor, start, stop) are read next. Up to all their bytes are held until the next hint."""
        self._ahead = {}
        bands, alone = plan_bands(spans)
        ranges = chain(*(band.ranges() for band in bands), (held for span in alone for held in _stored_ranges(*span)))
        self.reader.prefetch(ranges)
        for band in bands:
            for span, data in band.gather(self._read_bytes):
                self._ahead.setdefault(id(span[0]), []).append((span, data))

    def read_into(self, tensor: Tensor, start: int, out: memoryview, dtype: DType) -> int:
        """Fill the bytes of `out` with elements from `start` on. Returns how many finite ones became infinite."""
        if id(tensor) not in self._ahead:
            self.reader.prefetch(_stored_ranges(tensor, start, start + len(out) // dtype.size))
        if dtype is tensor.dtype:
            self._gather(tensor, start, out)
            return 0
        from .casts import cast

        if self._stored is None:
            self._stored = memoryview(bytearray(BLOCK_BYTES))
        count = len(out) // dtype.size
        per_block = BLOCK_BYTES // tensor.dtype.size
        overflows = 0
        for first in range(0, count, per_block):
            last = min(count, first + per_block)
            stored = self._stored[: (last - first) * tensor.dtype.size]
            self._gather(tensor, start + first, stored)
            overflows += cast(stored, tensor.dtype, out[first * dtype.size : last * dtype.size], dtype)
        return overflows

    def read(self, tensor: Tensor, start: int, stop: int, dtype: DType) -> bytearray:
        out = bytearray((stop - start) * dtype.size)
        self.read_into(tensor, start, memoryview(out), dtype)
        return out

    def _gather(self, tensor: Tensor, start: int, out: memoryview) -> None:
        size = tensor.dtype.size
        stop = start + len(out) // size
        for (_, first, last), data in self._ahead.get(id(tensor), ()):
            if first <= start and stop <= last:
                out[:] = data[(start - first) * size : (stop - first) * size]
                return
        for fragment in tensor.fragments(start, stop):
            if fragment.box is None:
                self._read_fragment(
                    fragment, tensor, out[(fragment.start - start) * size : (fragment.stop - start) * size]
                )
            else:
                self._gather_box(fragment, tensor, start, out)

    def _gather_box(self, fragment: Fragment, tensor: Tensor, start: int, out: memoryview) -> None:
        """Columns are read in the order in which they are stored, a block at a time, and put in place in memory."""
        from .strided import scatter

        if self._boxed is None:
            self._boxed = memoryview(bytearray(BLOCK_BYTES))
        size = tensor.dtype.size
        for first in range(fragment.start, fragment.stop, BLOCK_BYTES // size):
            last = min(fragment.stop, first + BLOCK_BYTES // size)
            skipped = (first - fragment.start) * size if fragment.strides is None else 0
            block = fragment._replace(start=first, stop=last, offset=fragment.offset + skipped)
            values = self._boxed[: (last - first) * size]
            self._read_fragment(block, tensor, values)
            scatter(block, values, tensor, start, out)

    def _read_fragment(self, fragment: Fragment, tensor: Tensor, out: memoryview) -> None:
        if fragment.strides is None:
            self._read_bytes(fragment.file, fragment.offset, out)
        else:
            from .strided import gather_strided

            shape = fragment.box.shape if fragment.box else tensor.shape
            gather_strided(fragment, shape, tensor.dtype.size, out, self._read_bytes)

    def _read_bytes(self, file: File, offset: int, out: memoryview) -> None:
        self.reader.read_into(file, offset, out)
        if self._verifier is not None:
            self._verifier.count(file, offset, out)
            self._verifier.thin_out(self.reader)


def _stored_ranges(tensor: Tensor, start: int, stop: int) -> Iterator[tuple[File, int, int]]:
    """(file, offset, size) of each fragment, but for scattered ones, which are read a span at a time anyway."""
    for fragment in tensor.fragments(start, stop):
        if fragment.strides is None:
            yield fragment.file, fragment.offset, (fragment.stop - fragment.start) * tensor.dtype.size
