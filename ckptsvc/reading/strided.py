"""Gathering a tensor that was saved transposed, channels-last, sliced or expanded, and scattering a box of one."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..catalog import Fragment, Tensor, row_major_strides
from ..catalog.boxes import boxes_of_range, dot
from ..storage import File
from .coalescing import ReadBytes

_LARGEST_READ = 4 << 20
_ALWAYS_WORTH_READING = 64 << 10
_MOST_READ_PER_BYTE_USED = 64


def gather_strided(
    fragment: Fragment, shape: tuple[int, ...], item_size: int, out: memoryview, read: ReadBytes
) -> None:
    assert fragment.strides is not None
    strides = tuple(stride * item_size for stride in fragment.strides)
    flat = np.frombuffer(out, f"u{item_size}")
    done = 0
    for corner, box in boxes_of_range(shape, fragment.start, fragment.stop):
        offset = fragment.offset + dot(corner, strides)
        count = math.prod(box)
        _fill(flat[done : done + count].reshape(box), fragment.file, offset, strides, read)
        done += count


def scatter(fragment: Fragment, values: memoryview, tensor: Tensor, start: int, out: memoryview) -> None:
    """Put the `values` of a box's fragment in their places in `out`, which holds the tensor from element `start` on."""
    assert fragment.box is not None
    size, strides = tensor.dtype.size, row_major_strides(tensor.shape)
    flat = np.frombuffer(values, f"u{size}")
    first = dot(fragment.box.corner, strides) - start
    done = 0
    for box in boxes_of_range(fragment.box.shape, fragment.start, fragment.stop):
        offset = (first + dot(box.corner, strides)) * size
        target: NDArray[Any] = np.ndarray(box.shape, flat.dtype, out, offset, [stride * size for stride in strides])
        target[...] = flat[done : done + box.numel].reshape(box.shape)
        done += box.numel


def _fill(out: NDArray[Any], file: File, offset: int, strides: tuple[int, ...], read: ReadBytes) -> None:
    """Read the span that holds a box, or halve the box where the span is too long or mostly other data."""
    span = sum((size - 1) * stride for size, stride in zip(out.shape, strides, strict=True)) + out.itemsize
    if span <= min(_LARGEST_READ, max(_ALWAYS_WORTH_READING, out.nbytes * _MOST_READ_PER_BYTE_USED)):
        stored = bytearray(span)
        read(file, offset, memoryview(stored))
        out[...] = np.ndarray(out.shape, out.dtype, stored, strides=strides)
        return
    axis = max(range(out.ndim), key=lambda axis: strides[axis] if out.shape[axis] > 1 else -1)
    half = out.shape[axis] // 2
    first, second = np.split(out, [half], axis)
    _fill(first, file, offset, strides, read)
    _fill(second, file, offset + half * strides[axis], strides, read)
