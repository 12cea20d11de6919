"""Conversions between coordinates and row-major positions, for a tensor and for a rectangular block of it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

Shape = tuple[int, ...]


def row_major_strides(shape: Sequence[int]) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def is_row_major(shape: Shape, strides: Shape) -> bool:
    """Like torch's `is_contiguous`, it ignores the stride of a dimension of size 1."""
    expected = 1
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if size > 1 and stride != expected:
            return False
        expected *= size
    return True


def span(shape: Shape, strides: Shape) -> int:
    """The number of stored elements from the first to the last of a strided tensor that is not empty."""
    return dot([size - 1 for size in shape], strides) + 1


def coordinates(position: int, shape: Shape) -> Shape:
    indices = []
    for size in reversed(shape):
        position, index = divmod(position, size)
        indices.append(index)
    return tuple(reversed(indices))


def dot(indices: Sequence[int], strides: Sequence[int]) -> int:
    return sum(index * stride for index, stride in zip(indices, strides, strict=True))


class Box(NamedTuple):
    """A rectangular block of a tensor: `shape` elements along each dimension, from the coordinates `corner` on."""

    corner: Shape
    shape: Shape

    @classmethod
    def all_of(cls, tensor_shape: Shape) -> Box:
        return cls((0,) * len(tensor_shape), tensor_shape)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def fits(self, tensor_shape: Shape) -> bool:
        if not len(self.corner) == len(self.shape) == len(tensor_shape):
            return False
        return all(0 <= at <= at + size <= bound for at, size, bound in zip(*self, tensor_shape, strict=True))

    def overlaps(self, other: Box) -> bool:
        return all(a < b + n and b < a + m for a, m, b, n in zip(*self, *other, strict=True))

    def is_contiguous(self, tensor_shape: Shape) -> bool:
        """Whether its elements are consecutive in the tensor, as those of a slice of dimension 0 are."""
        return self.position(self.numel - 1, tensor_shape) - self.position(0, tensor_shape) == self.numel - 1

    def position(self, index: int, tensor_shape: Shape) -> int:
        """The position in the tensor of the box's element `index`. Both count in row-major order."""
        position = 0
        for at, within, size in zip(self.corner, coordinates(index, self.shape), tensor_shape, strict=True):
            position = position * size + at + within
        return position

    def count_before(self, position: int, tensor_shape: Shape) -> int:
        """How many of the box's elements come before the tensor's element `position`."""
        inner, count, stride = self.numel, 0, math.prod(tensor_shape)
        if position >= stride:
            return inner
        for at, size, bound in zip(*self, tensor_shape, strict=True):
            inner //= size
            stride //= bound
            index, position = divmod(position, stride)
            if not at <= index < at + size:
                return count if index < at else count + size * inner
            count += (index - at) * inner
        return count


def boxes_of_range(shape: Shape, start: int, stop: int) -> Iterator[Box]:
    """Split a row-major range into boxes, in order. In a matrix: a partial row, complete rows, a partial row."""
    if not shape:
        yield Box((), ())
        return
    row = math.prod(shape[1:])
    while start < stop:
        index, within = divmod(start, row)
        rows = 0 if within else (stop - start) // row
        if rows:
            yield Box((index, *(0 for _ in shape[1:])), (rows, *shape[1:]))
            start += rows * row
        else:
            end = min(row, stop - index * row)
            for corner, box in boxes_of_range(shape[1:], within, end):
                yield Box((index, *corner), (1, *box))
            start = index * row + end
