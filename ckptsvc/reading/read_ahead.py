"""Reading transposed and permuted views in large segments.

A small block of a transposed matrix has a few elements from every row of its source. Reading block by block would pass
over the source once for each block. So a large segment of the view is assembled at once, and blocks are copied from it.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ..catalog import Tensor
from ..catalog.view_layouts import PermutedRows, Strided, is_reordered

_LARGEST_SEGMENT = 32 << 20
_SMALLEST_SEGMENT = 256 << 10
_MAX_SEGMENTS = 6  # `stats` reads three tensors side by side, and its threads can be in two segments of each
LONG_RUN_BYTES = 64 << 10  # contiguous runs of this size are read one by one, straight into the output

ReadElements = Callable[[Tensor, int, memoryview], None]  # fills the buffer with the elements from a position on


class Segments(NamedTuple):
    """How a view is divided: into periods, and each period into segments of `numel` elements, the last maybe fewer.

    A period is as much as is reordered within itself. For a stack of transposed matrices, it is one matrix.
    """

    period: int
    numel: int

    def overlapping(self, start: int, stop: int) -> Iterator[tuple[int, int]]:
        while start < stop:
            first = start - start % self.period % self.numel
            start = min(first + self.numel, first - first % self.period + self.period)
            yield first, start


def segments_of(view: Tensor) -> Segments | None:
    """None if the view gains nothing from reading ahead."""
    layout, size = view.layout, view.dtype.size
    if isinstance(layout, PermutedRows):
        dim: int | None = 0
        # Very long rows are read one by one, and the source reads ahead within each.
        is_worthwhile = is_reordered(layout.source) and math.prod(view.shape[1:]) * size <= _LARGEST_SEGMENT // 4
    elif isinstance(layout, Strided):
        dim = layout.first_transposed_dim
        is_worthwhile = dim is not None and (run_numel(layout) * size < LONG_RUN_BYTES or is_reordered(layout.source))
    else:
        return None
    if dim is None or not is_worthwhile or (period := math.prod(view.shape[dim:])) * size < _SMALLEST_SEGMENT:
        return None
    rows, largest = view.shape[dim], _LARGEST_SEGMENT // size
    if (row := period // rows) > largest:
        return Segments(period, largest)
    # Of equal size, because a small last segment would cost as many reads as a large one.
    return Segments(period, math.ceil(rows / math.ceil(rows / (largest // row))) * row)


def run_numel(layout: Strided) -> int:
    """How many consecutive elements of the view are also consecutive in its source."""
    run = 1
    for size, stride in zip(reversed(layout.shape), reversed(layout.strides), strict=True):
        if size > 1 and stride != run:
            break
        run *= size
    return run


class _CachedSegment:
    def __init__(self, size: int) -> None:
        self.unused_bytes = size
        self.data: memoryview | None = None
        self.lock = threading.Lock()


class ReadAheadCache:
    """Threads may share it. A segment is dropped once all of it has been handed out, or when there are too many."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._segments: dict[tuple[Tensor, int], _CachedSegment] = {}  # the most recently used comes last
        self._is_unused = True

    def read(self, view: Tensor, start: int, out: memoryview, segments: Segments, assemble: ReadElements) -> None:
        size = view.dtype.size
        stop = start + len(out) // size
        is_first_read, self._is_unused = self._is_unused, False
        if is_first_read and len(out) < _SMALLEST_SEGMENT:  # it may be the only one, as for a small HTTP range
            assemble(view, start, out)
            return
        for first, last in segments.overlapping(start, stop):
            begin, end = max(start, first), min(stop, last)
            target = out[(begin - start) * size : (end - start) * size]
            if (begin, end) == (first, last):
                assemble(view, first, target)
                continue
            segment = self._use((view, first), (last - first) * size, len(target))
            with segment.lock:
                if segment.data is None:
                    data = memoryview(bytearray((last - first) * size))
                    assemble(view, first, data)
                    segment.data = data
            target[:] = segment.data[(begin - first) * size : (end - first) * size]

    def _use(self, key: tuple[Tensor, int], segment_bytes: int, used_bytes: int) -> _CachedSegment:
        with self._lock:
            segment = self._segments.pop(key, None) or _CachedSegment(segment_bytes)
            segment.unused_bytes -= used_bytes
            if segment.unused_bytes > 0:
                self._segments[key] = segment
            if len(self._segments) > _MAX_SEGMENTS:
                del self._segments[next(iter(self._segments))]
        return segment
