"""The part of reading views that needs numpy: gathering and scattering short runs of elements."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..catalog import Box, Tensor, row_major_strides
from ..catalog.boxes import Shape, boxes_of_range, dot, span
from ..catalog.view_layouts import PermutedRows, Strided
from .coalescing import ElementRange
from .read_ahead import ReadElements

_LARGEST_READ = 1 << 20
_SHORT_RUN_BYTES = 512  # a separate read for each of these is slower than reading the data between them too
_LARGEST_GAP = 32 << 10  # reading this many bytes takes about as long as starting another read
_MAX_PREFETCH_FACTOR = 8  # from a bucket, one request for 8 times the data is faster than many small ones

Prefetch = Callable[[Iterable[ElementRange]], None]


def gather_strided(view: Strided, start: int, out: memoryview, read: ReadElements, prefetch: Prefetch) -> None:
    flat = np.frombuffer(out, f"u{view.source.dtype.size}")
    done = 0
    for box in boxes_of_range(view.shape, start, start + len(flat)):
        # In the source's order of dimensions, so that the source is read from front to back.
        dims = sorted((dim for dim, size in enumerate(box.shape) if size > 1), key=lambda dim: -view.strides[dim])
        target = flat[done : done + box.numel].reshape([box.shape[dim] for dim in sorted(dims)] or [1])
        target = target.transpose([sorted(dims).index(dim) for dim in dims] or [0])
        strides = tuple(view.strides[dim] for dim in dims) or (1,)
        _fill(target, view.source, view.start + dot(box.corner, view.strides), strides, read, prefetch)
        done += box.numel


def _fill(
    out: NDArray[Any], source: Tensor, start: int, strides: Shape, read: ReadElements, prefetch: Prefetch
) -> None:
    """`strides` are in descending order. A row is `out[i]`."""
    size, stride, row_span = out.itemsize, strides[0], span(out.shape[1:], strides[1:])
    if row_span * size > _LARGEST_READ or not all(_is_dense(out, strides, dim) for dim in range(1, out.ndim)):
        for index, row in enumerate(out):
            _fill(row, source, start + index * stride, strides[1:], read, prefetch)
        return
    is_dense = _is_dense(out, strides, 0)
    pitch = stride if is_dense else row_span  # the distance between rows in the buffer
    rows_at_once = max(1, _LARGEST_READ // max(size, pitch * size))
    for first in range(0, len(out), rows_at_once):
        rows, begin = out[first : first + rows_at_once], start + first * stride
        end = begin + span(rows.shape, strides)
        buffer = np.empty(((len(rows) - 1) * pitch + row_span) * size, np.uint8).data
        starts, numel = ([begin], end - begin) if is_dense else (range(begin, end, stride), row_span)
        as_one = stride <= row_span * _MAX_PREFETCH_FACTOR
        prefetch([(source, begin, end)] if as_one else ((source, at, at + numel) for at in starts))
        for index, at in enumerate(starts):
            read(source, at, buffer[index * numel * size : (index + 1) * numel * size])
        rows[...] = np.ndarray(rows.shape, rows.dtype, buffer, strides=[s * size for s in (pitch, *strides[1:])])


def _is_dense(out: NDArray[Any], strides: Shape, dim: int) -> bool:
    """Whether the gaps between the entries of this dimension are cheaper to read than to skip."""
    run = span(out.shape[dim + 1 :], strides[dim + 1 :]) * out.itemsize
    gap = strides[dim] * out.itemsize - run
    return gap <= _LARGEST_GAP and (gap <= run or run < _SHORT_RUN_BYTES)


def gather_rows(view: PermutedRows, start: int, out: memoryview, read: ReadElements, prefetch: Prefetch) -> None:
    """Read the rows in the source's order, joining neighbours into one read, and reorder them in memory."""
    source, size = view.source, view.source.dtype.size
    width = source.numel // source.shape[0]
    rows, skipped = divmod(start, width)
    wanted = np.array(view.order[rows : -(-(start + len(out) // size) // width)])
    ascending = np.sort(wanted)
    runs = np.split(ascending, np.flatnonzero(np.diff(ascending) != 1) + 1)
    ranges = [(source, int(run[0]) * width, (int(run[-1]) + 1) * width) for run in runs]
    stored = np.empty((len(wanted), width * size), np.uint8)
    buffer, done = stored.reshape(-1).data, 0
    prefetch(ranges)
    for _, first, last in ranges:
        read(source, first, buffer[done : (done := done + (last - first) * size)])
    out[:] = stored[np.searchsorted(ascending, wanted)].reshape(-1)[skipped * size :][: len(out)].data


def scatter(part: ElementRange, box: Box, frame: Shape, start: int, out: memoryview, read: ReadElements) -> None:
    """Copy a range of the tensor that fills `box` to its places in `out`, which holds `frame` from element `start`."""
    source, first, last = part
    size, strides = source.dtype.size, row_major_strides(frame)
    buffer = np.empty(min(last - first, _LARGEST_READ // size), f"u{size}")
    for begin in range(first, last, len(buffer)):
        values, done = buffer[: last - begin], 0
        read(source, begin, values.view(np.uint8).data)
        for block in boxes_of_range(box.shape, begin, begin + len(values)):
            offset = (dot(box.corner, strides) + dot(block.corner, strides) - start) * size
            target: NDArray[Any] = np.ndarray(block.shape, values.dtype, out, offset, [s * size for s in strides])
            target[...] = values[done : (done := done + block.numel)].reshape(block.shape)
