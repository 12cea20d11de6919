"""Reading a range of a tensor's elements in bounded memory.

numpy is imported only for a cast or for short runs of elements. A plain conversion needs neither, and the import would
be a large part of its time.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING

from ..catalog import Concatenated, DType, EvenSplit, SingleFile, Tensor
from ..catalog.boxes import coordinates, dot, span
from ..catalog.view_layouts import Composite, PermutedRows, Strided, Subrange, View
from ..storage import File, Reader
from .checksums import ChecksumVerifier
from .coalescing import ElementRange, coalesce
from .computed import Computed, PreparedArrays
from .read_ahead import LONG_RUN_BYTES, ReadAheadCache, run_numel, segments_of
from .source_order import Key, SourceBlock

if TYPE_CHECKING:
    from .operands import Operands

BLOCK_BYTES = 1 << 20
_EXPECTED_INPUT_BYTES = 8 << 20


class _Coalesced:
    """The ranges that `expect` has read. They are indexed only if they are asked for, as few callers do."""

    def __init__(self) -> None:
        self.hold((), ())

    def hold(self, ranges: Sequence[ElementRange], data: Sequence[bytearray | None]) -> None:
        self._ranges, self._data = ranges, data  # the ranges keep their tensors alive, so no id is reused
        self._by_id: dict[int, list[tuple[int, int, bytearray]]] | None = None

    def of(self, tensor: Tensor) -> Sequence[tuple[int, int, bytearray]]:
        if self._by_id is None:
            self._by_id = {}
            for (held, start, stop), data in zip(self._ranges, self._data, strict=True):
                if data is not None:
                    self._by_id.setdefault(id(held), []).append((start, stop, data))
        return self._by_id.get(id(tensor), ())


class TensorReader:
    """For one thread at a time. With a verifier, every byte read is counted towards the file's checksums."""

    def __init__(self, reader: Reader, verifier: ChecksumVerifier | None = None) -> None:
        self.reader = reader
        self._verifier = verifier
        self._read_ahead = ReadAheadCache() if verifier is None else verifier.read_ahead
        self._cast_buffer: memoryview | None = None
        self._coalesced = _Coalesced()

    def expect(self, ranges: Iterable[ElementRange]) -> list[bytearray | None]:
        """A hint that these (tensor, start, stop) are read next. Their bytes may be held until the next hint.

        Returns the stored bytes of each range that has been read already, and None for the others.
        """
        self._coalesced.hold((), ())
        expected = list(ranges)
        count = len(expected)
        if {type(tensor.layout) for tensor, _, _ in expected} != {EvenSplit}:
            expected = list(map(_without_subrange, expected))
            expected += _inputs(expected)
        coalesced, separate = coalesce(expected)
        self.reader.prefetch(chain(*(read.ranges() for read in coalesced), _byte_ranges(separate)))
        held: list[bytearray | None] = [None] * len(expected)
        for read in coalesced:
            for number, data in read.gather(self._read_bytes):
                held[number] = data
        self._coalesced.hold(expected, held)
        return held[:count]

    def read_block(self, block: SourceBlock[Key]) -> Iterator[tuple[Key, int, memoryview]]:
        """The block's pieces, as stored. Their data is valid until the next call."""
        return block.pieces(self.reader.read_all(block.ranges()), self._count)

    def read_into(self, tensor: Tensor, start: int, out: memoryview, dtype: DType) -> int:
        """Fill the bytes of `out` with elements from `start` on. Returns how many finite ones became infinite."""
        count = len(out) // dtype.size
        tensor, start, _ = elements = _without_subrange((tensor, start, start + count))
        if not self._coalesced.of(tensor):
            self.reader.prefetch(_byte_ranges((elements,)))
        if dtype is tensor.dtype:
            self._gather(tensor, start, out)
            return 0
        from .casts import cast

        # A large computed tensor prefetches its own inputs, so a bucket's large blocks must reach it in large parts.
        block_bytes = 8 * BLOCK_BYTES if len(out) > BLOCK_BYTES and _is_computed(tensor) else BLOCK_BYTES
        if self._cast_buffer is None or len(self._cast_buffer) < block_bytes:
            self._cast_buffer = memoryview(bytearray(block_bytes))
        per_block = block_bytes // tensor.dtype.size
        overflows = 0
        for first in range(0, count, per_block):
            last = min(count, first + per_block)
            stored = self._cast_buffer[: (last - first) * tensor.dtype.size]
            self._gather(tensor, start + first, stored)
            overflows += cast(stored, tensor.dtype, out[first * dtype.size : last * dtype.size], dtype)
        return overflows

    def read(self, tensor: Tensor, start: int, stop: int, dtype: DType) -> bytearray:
        out = bytearray((stop - start) * dtype.size)
        self.read_into(tensor, start, memoryview(out), dtype)
        return out

    def _gather(self, tensor: Tensor, start: int, out: memoryview) -> None:
        """Fill `out` in the tensor's own dtype. A view calls this again for its sources."""
        if not out:
            return
        if isinstance(tensor.layout, Computed):
            self._operands.run(tensor.layout.compute, start, out)
        elif (view := _as_view(tensor)) is None:
            self._read_stored(tensor, start, out)
        elif segments := segments_of(view):
            self._read_ahead.read(view, start, out, segments, self._assemble)
        else:
            self._assemble(view, start, out)

    @cached_property
    def _operands(self) -> Operands:
        from .operands import Operands

        prepared = PreparedArrays() if self._verifier is None else self._verifier.prepared
        inner = TensorReader(self.reader, self._verifier)
        inner._coalesced = self._coalesced
        return Operands(inner.read_into, prepared.get)

    def _assemble(self, view: Tensor, start: int, out: memoryview) -> None:
        layout, size = view.layout, view.dtype.size
        stop = start + len(out) // size
        if isinstance(layout, Composite):
            for box, source, first, last in layout.parts(start, stop):
                begin, end = (box.position(index, layout.frame) - start for index in (first, last - 1))
                if end - begin == last - 1 - first:
                    self._gather(source, first, out[begin * size : (end + 1) * size])
                else:
                    from .strided import scatter

                    scatter((source, first, last), box, layout.frame, start, out, self._gather)
        elif (runs := _long_runs(view, start, stop)) is not None:
            done = 0
            for source, first, last in runs:
                self._gather(source, first, out[done : (done := done + (last - first) * size)])
        else:
            from .strided import gather_rows, gather_strided

            if isinstance(layout, Strided):
                gather_strided(layout, start, out, self._gather, self._prefetch)
            else:
                assert isinstance(layout, PermutedRows)
                gather_rows(layout, start, out, self._gather, self._prefetch)

    def _read_stored(self, tensor: Tensor, start: int, out: memoryview) -> None:
        size = tensor.dtype.size
        stop = start + len(out) // size
        for first, last, data in self._coalesced.of(tensor):
            if first <= start and stop <= last:
                out[:] = memoryview(data)[(start - first) * size : (stop - first) * size]
                return
        for first, last, file, offset, _, _ in tensor.fragments(start, stop):
            self._read_bytes(file, offset, out[(first - start) * size : (last - start) * size])

    def _read_bytes(self, file: File, offset: int, out: memoryview) -> None:
        self.reader.read_into(file, offset, out)
        self._count(file, offset, out)

    def _count(self, file: File, offset: int, data: memoryview) -> None:
        if self._verifier is not None:
            self._verifier.count(file, offset, data)
            self._verifier.limit_memory(self.reader)

    def _prefetch(self, ranges: Iterable[ElementRange]) -> None:
        self.reader.prefetch(_byte_ranges(ranges))


def _as_view(tensor: Tensor) -> Tensor | None:
    """A tensor that was saved with strides is read as a view of its storage. None for one that is stored in order."""
    layout = tensor.layout
    if type(layout) is EvenSplit or type(layout) is Concatenated:  # the usual case, and faster than isinstance
        return None
    if type(layout) is SingleFile:
        if layout.strides is None:
            return None
        storage = Tensor((span(tensor.shape, layout.strides),), tensor.dtype, SingleFile(layout.file, layout.offset))
        return Tensor(tensor.shape, tensor.dtype, Strided(tensor.shape, storage, 0, layout.strides))
    return tensor if isinstance(layout, View) else None


def _inputs(ranges: Iterable[ElementRange]) -> list[ElementRange]:
    """What the small computed ranges among these read, so that it is coalesced and prefetched together."""
    inputs, room = [], _EXPECTED_INPUT_BYTES
    pending = [elements for elements in ranges if _is_computed(elements[0])][::-1]
    while pending:
        tensor, start, stop = elements = pending.pop()
        if not isinstance(layout := tensor.layout, Computed):
            inputs.append(elements)
        elif (size := (stop - start) * sum(input.dtype.size for input in layout.aligned)) <= room:
            room -= size
            pending += (_without_subrange((input, start, stop)) for input in layout.aligned)
    return inputs


def _is_computed(tensor: Tensor) -> bool:
    return isinstance(tensor.layout, Computed)


def _without_subrange(elements: ElementRange) -> ElementRange:
    tensor, start, stop = elements
    layout = tensor.layout
    return (layout.source, layout.start + start, layout.start + stop) if type(layout) is Subrange else elements


def _long_runs(view: Tensor, start: int, stop: int) -> Iterable[ElementRange] | None:
    """The source ranges that make up a range of a view, in order. None if they should not be read one by one."""
    layout, size = view.layout, view.dtype.size
    if isinstance(layout, Subrange):
        return [_without_subrange((view, start, stop))]
    if segments_of(view):
        return None
    if isinstance(layout, PermutedRows) and view.numel // view.shape[0] * size >= LONG_RUN_BYTES:
        return ((layout.source, *run) for run in layout.runs(start, stop))
    if isinstance(layout, Strided) and (run := run_numel(layout)) * size >= LONG_RUN_BYTES:
        return (_run_of(layout, max(start, at), min(stop, at + run)) for at in range(start - start % run, stop, run))
    return None


def _run_of(view: Strided, start: int, stop: int) -> ElementRange:
    first = view.start + dot(coordinates(start, view.shape), view.strides)
    return view.source, first, first + stop - start


def _byte_ranges(ranges: Iterable[ElementRange]) -> Iterator[tuple[File, int, int]]:
    """The (file, offset, size) to prefetch. Short runs are left out: the code that gathers them gives its own hints."""
    for tensor, start, stop in ranges:
        if start == stop or _is_computed(tensor):
            continue
        if (view := _as_view(tensor)) is None:
            for first, last, file, offset, _, _ in tensor.fragments(start, stop):
                yield file, offset, (last - first) * tensor.dtype.size
        elif isinstance(view.layout, Composite):
            yield from _byte_ranges((source, first, last) for _, source, first, last in view.layout.parts(start, stop))
        else:
            yield from _byte_ranges(_long_runs(view, start, stop) or ())
