"""The layouts of views: tensors whose elements are those of other tensors, selected or rearranged.

`views` builds them. A view holds its sources and a rule, so its size does not depend on how the sources are split.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from .boxes import Box, Shape, boxes_of_range, coordinates, dot, is_row_major, row_major_strides
from .layouts import Fragment, SingleFile, Tensor


class Region(NamedTuple):
    """A part of a view that is `source.as_strided(box.shape, strides, start)`.

    `box` is a block of the view when that is reshaped to `frame`.
    """

    frame: Shape
    box: Box
    source: Tensor
    start: int
    strides: Shape


class View(ABC):
    __slots__ = ()
    shape: Shape

    @abstractmethod
    def region_at(self, position: int) -> Region:
        """The region that holds the element at this row-major position."""

    @property
    @abstractmethod
    def is_reordered(self) -> bool:
        """Whether this view or one of its sources transposes or permutes."""

    def check(self, shape: Shape, item_size: int) -> None:  # noqa: B027
        """The sources were checked when they were built."""

    def fragments(self, start: int, stop: int, item_size: int) -> Iterator[Fragment]:
        strides = row_major_strides(self.shape)
        boxes = boxes_of_range(self.shape, start, stop)
        blocks = (_Block(box, dot(box.corner, strides), strides) for box in boxes)
        return _join_adjacent((f for block in blocks for f in _trace(self, block, self.shape)), item_size)


def is_reordered(tensor: Tensor) -> bool:
    """Whether its elements may be stored in another order than row-major."""
    layout = tensor.layout
    return layout.is_reordered if isinstance(layout, View) else isinstance(layout, SingleFile) and bool(layout.strides)


@dataclass(unsafe_hash=True, slots=True)
class Subrange(View):
    """Consecutive elements of `source` from `start` on, in a new shape: a reshape, or a slice of dimension 0."""

    shape: Shape
    source: Tensor
    start: int

    def region_at(self, position: int) -> Region:
        flat = (math.prod(self.shape),)
        return Region(flat, Box.all_of(flat), self.source, self.start, (1,))

    @property
    def is_reordered(self) -> bool:
        return is_reordered(self.source)


@dataclass(unsafe_hash=True, slots=True)
class Strided(View):
    """`source.flatten().as_strided(shape, strides, start)`: any combination of slices and transposes."""

    shape: Shape
    source: Tensor
    start: int
    strides: Shape

    def region_at(self, position: int) -> Region:
        return Region(self.shape, Box.all_of(self.shape), self.source, self.start, self.strides)

    @property
    def first_transposed_dim(self) -> int | None:
        """The outermost dimension whose stride is smaller than that of a later one."""
        moving = [(dim, stride) for dim, stride in enumerate(self.strides) if stride and self.shape[dim] > 1]
        return next((dim for at, (dim, stride) in enumerate(moving) if any(stride < s for _, s in moving[at:])), None)

    @property
    def is_reordered(self) -> bool:
        return self.first_transposed_dim is not None or is_reordered(self.source)


@dataclass(slots=True, eq=False)
class PermutedRows(View):
    """`source[order]`."""

    shape: Shape
    source: Tensor
    order: Sequence[int]

    def runs(self, start: int, stop: int) -> Iterator[tuple[int, int]]:
        """The (start, stop) ranges of the source that make up this range of the view, in order."""
        width, order = math.prod(self.shape[1:]), self.order
        while start < stop:
            row, column = divmod(start, width)
            end = row + 1
            while end * width < stop and order[end] == order[end - 1] + 1:
                end += 1
            first, count = order[row] * width + column, min(stop, end * width) - start
            yield first, first + count
            start += count

    def region_at(self, position: int) -> Region:
        first, last = next(self.runs(position, self.source.numel))
        return Region((self.source.numel,), Box((position,), (last - first,)), self.source, first, (1,))

    @property
    def is_reordered(self) -> bool:
        return True


class Composite(View):
    """A view of several sources, each of which fills one box of the view when that is reshaped to `frame`."""

    __slots__ = ()
    frame: Shape

    @abstractmethod
    def parts(self, start: int, stop: int) -> Iterator[tuple[Box, Tensor, int, int]]:
        """Each box with elements in this range, its source, and the range of the source that those elements are."""

    def region_at(self, position: int) -> Region:
        box, source, _, _ = next(self.parts(position, position + 1))
        return Region(self.frame, box, source, 0, row_major_strides(box.shape))


class Joined(Composite):
    """A concatenation or a stack: with every source reshaped to (rows, -1), they stand side by side."""

    __slots__ = ("_ends", "_sources", "frame", "shape")

    def __init__(self, shape: Shape, sources: Sequence[Tensor], rows: int) -> None:
        self.shape = shape
        self._sources = sources
        self._ends = list(accumulate(source.numel // rows for source in sources))
        self.frame = (rows, self._ends[-1])

    def parts(self, start: int, stop: int) -> Iterator[tuple[Box, Tensor, int, int]]:
        rows, width = self.frame
        indices = range(len(self._sources))
        if start // width == (stop - 1) // width:
            first, last = (bisect_right(self._ends, position % width) for position in (start, stop - 1))
            indices = range(first, last + 1)
        for index in indices:
            left = self._ends[index - 1] if index else 0
            box = Box((0, left), (rows, self._ends[index] - left))
            first, last = box.count_before(start, self.frame), box.count_before(stop, self.frame)
            if first < last:
                yield box, self._sources[index], first, last

    @property
    def is_reordered(self) -> bool:
        return any(map(is_reordered, self._sources))


class _Block(NamedTuple):
    """`box` of the outermost view, and where its elements are in the tensor that it has been traced to so far."""

    box: Box
    start: int
    strides: Shape

    def split(self, dim: int, count: int) -> tuple[_Block, _Block]:
        corner, shape = self.box

        def replaced(values: Shape, value: int) -> Shape:
            return (*values[:dim], value, *values[dim + 1 :])

        rest = Box(replaced(corner, corner[dim] + count), replaced(shape, shape[dim] - count))
        first = self._replace(box=Box(corner, replaced(shape, count)))
        return first, _Block(rest, self.start + count * self.strides[dim], self.strides)


def _trace(tensor: Tensor | View, block: _Block, shape: Shape) -> Iterator[Fragment]:
    """Follow a block through the views down to the files. It is split wherever it leaves a region."""
    pending = [block]
    while pending:
        block = pending.pop()
        view = tensor.layout if isinstance(tensor, Tensor) and isinstance(tensor.layout, View) else tensor
        region = view.region_at(block.start) if isinstance(view, View) else _stored_region(view, block.start)
        first = coordinates(block.start, region.frame)
        # For each dimension of the block, how one step along it changes the coordinates in the frame.
        steps = [
            coordinates(s * (size > 1), region.frame) for size, s in zip(block.box.shape, block.strides, strict=True)
        ]
        if (cut := _where_to_split(block.box.shape, first, steps, region.box)) is not None:
            pending += reversed(block.split(*cut))
            continue
        start = region.start + dot(first, region.strides) - dot(region.box.corner, region.strides)
        block = _Block(block.box, start, tuple(dot(step, region.strides) for step in steps))
        if isinstance(view, View):
            yield from _trace(region.source, block, shape)
        else:
            yield _as_fragment(region.source, block, shape)


def _stored_region(tensor: Tensor, position: int) -> Region:
    """The source of the region is a run of elements in one file."""
    start, stop, file, offset, strides, _ = next(tensor.fragments(position))
    in_file = Tensor((), tensor.dtype, SingleFile(file, offset))
    if strides is not None:
        return Region(tensor.shape, Box.all_of(tensor.shape), in_file, 0, strides)
    return Region((tensor.numel,), Box((start,), (stop - start,)), in_file, 0, (1,))


def _where_to_split(shape: Shape, first: Shape, steps: Sequence[Shape], box: Box) -> tuple[int, int] | None:
    """The dimension and index at which a block that starts at `first` leaves `box`, or None if it stays inside."""
    for axis, at in enumerate(first):
        room = box.corner[axis] + box.shape[axis] - at
        moves = [step[axis] for step in steps]
        if dot([size - 1 for size in shape], moves) >= room:
            dim = moves.index(max(moves))
            return dim, min(-(-room // moves[dim]), shape[dim] - 1)
    return None


def _as_fragment(in_file: Tensor, block: _Block, shape: Shape) -> Fragment:
    file, offset = in_file.locate(0)
    box, offset = block.box, offset + block.start * in_file.dtype.size
    if not is_row_major(box.shape, block.strides):
        return Fragment(0, box.numel, file, offset, block.strides, box)
    if not box.is_contiguous(shape):
        return Fragment(0, box.numel, file, offset, None, box)
    start = box.position(0, shape)
    return Fragment(start, start + box.numel, file, offset)


def _join_adjacent(fragments: Iterable[Fragment], item_size: int) -> Iterator[Fragment]:
    held = None
    for fragment in fragments:
        if held is not None:
            follows = held.stop, held.file, held.offset + (held.stop - held.start) * item_size
            if held.box is fragment.box is None and (fragment.start, fragment.file, fragment.offset) == follows:
                held = held._replace(stop=fragment.stop)
                continue
            yield held
        held = fragment
    if held is not None:
        yield held
