"""A tensor that was sharded along its dimensions, as by tensor parallelism and FSDP."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from operator import add, le, lt
from typing import NamedTuple, Protocol

from .boxes import Box, Shape, coordinates, dot, row_major_strides
from .layouts import Fragment, Tensor
from .view_layouts import Composite, Region, View, is_reordered
from .views import slice_box


class Tile(NamedTuple):
    """`box` of the full tensor is filled by the block of the same shape that starts at `origin` in `source`."""

    box: Box
    source: Tensor
    origin: Shape

    @classmethod
    def at(cls, corner: Shape, source: Tensor) -> Tile:
        return cls(Box(corner, source.shape), source, (0,) * len(corner))


class TilingError(ValueError):
    """Its message completes the sentence "The pieces of NAME ...", which the format that catches it writes."""


def tiled(shape: Shape, tiles: Iterable[Tile]) -> Tensor:
    """The tensor made of `tiles`. There must be at least one, and they must cover each element exactly once."""
    given = list(tiles)
    sample = given[0].source
    if any(tile.source.dtype is not sample.dtype for tile in given):
        raise TilingError("differ in dtype")
    filled = [tile for tile in given if tile.box.numel]
    if (
        len(filled) == 1
        and filled[0].source.shape == shape
        and filled[0] == Tile.at((0,) * len(shape), filled[0].source)
    ):
        return filled[0].source
    if not math.prod(shape):
        return Tensor(shape, sample.dtype, sample.layout)
    if not all(Box(origin, box.shape).fits(source.shape) for box, source, origin in filled):
        raise TilingError(f"do not fit the shape {list(shape)}")
    is_nested = any(isinstance(tile.source.layout, View) for tile in filled)
    return Tensor(shape, sample.dtype, Tiled(grid_of(shape, tuple(tile.box for tile in filled)), filled, is_nested))


class Grid:
    """Boxes that cover each element of a shape exactly once. Tensors that are split alike share one."""

    __slots__ = ("boxes", "ends", "numbers", "shape", "starts")

    def __init__(self, shape: Shape, boxes: Sequence[Box]) -> None:
        if not all(box.fits(shape) for box in boxes):
            raise TilingError(f"do not fit the shape {list(shape)}")
        self.shape = shape
        self.numbers = sorted(range(len(boxes)), key=lambda number: boxes[number].corner)  # each one's place as given
        self.boxes = [boxes[number] for number in self.numbers]
        self._require_exact_cover()
        strides = row_major_strides(shape)
        self.starts = [dot(box.corner, strides) for box in self.boxes]
        ends = (
            at + dot(box.shape, strides) - sum(strides) + 1 for at, box in zip(self.starts, self.boxes, strict=True)
        )
        self.ends = list(accumulate(ends, max))  # sorted, so that bisection finds the first box of a range

    def _require_exact_cover(self) -> None:
        shape, boxes = self.shape, self.boxes
        if (covered := sum(box.numel for box in boxes)) == math.prod(shape) and self._is_regular():
            return
        # Sweep along the dimension with the most tile boundaries, to compare the fewest boxes.
        axis = max(range(len(shape)), key=lambda axis: len({box.corner[axis] for box in boxes}), default=0)
        open_boxes: list[Box] = []
        for box in sorted(boxes, key=lambda box: box.corner[axis:]):
            open_boxes = [
                other for other in open_boxes if not shape or other.corner[axis] + other.shape[axis] > box.corner[axis]
            ]
            if any(map(box.overlaps, open_boxes)):
                raise TilingError(f"overlap at {list(box.corner)}")
            open_boxes.append(box)
        if covered != math.prod(shape):
            raise TilingError(f"hold {covered:,} of its {math.prod(shape):,} elements")

    def _is_regular(self) -> bool:
        """Whether the boxes are different cells of one set of cuts along each dimension. Then none overlap."""
        for axis in range(len(self.shape)):
            cuts = sorted({(box.corner[axis], box.shape[axis]) for box in self.boxes})
            if any(start + size > following for (start, size), (following, _) in pairwise(cuts)):
                return False
        return len(set(self.boxes)) == len(self.boxes)


grid_of = lru_cache(maxsize=32)(Grid)
_strides_of = lru_cache(maxsize=256)(row_major_strides)


class Tiles(Protocol):
    def __getitem__(self, number: int, /) -> Tile:
        """The tile of the box that had this place when the grid was built."""


class Tiled(Composite):
    """A tile's source may have any layout. For example, ZeRO partitions each tensor-parallel shard."""

    __slots__ = ("_grid", "_is_nested", "_is_reordered", "_tiles", "frame", "shape")

    def __init__(self, grid: Grid, tiles: Tiles, is_nested: bool = False) -> None:
        """`is_nested` must be set if any tile's source is a view."""
        self.shape = self.frame = grid.shape
        self._grid, self._tiles, self._is_nested = grid, tiles, is_nested
        self._is_reordered: bool | None = None

    @property
    def is_reordered(self) -> bool:
        if self._is_reordered is None:
            self._is_reordered = any(is_reordered(self._tiles[number].source) for number in self._grid.numbers)
        return self._is_reordered

    def region_at(self, position: int) -> Region:
        grid, at = self._grid, coordinates(position, self.shape)
        for index in range(bisect_right(grid.ends, position), bisect_right(grid.starts, position)):
            corner, shape = grid.boxes[index]
            if all(map(le, corner, at)) and all(map(lt, at, map(add, corner, shape))):
                box, source, origin = self._tiles[grid.numbers[index]]
                source = source if source.shape == shape else slice_box(source, Box(origin, shape))
                return Region(self.frame, box, source, 0, _strides_of(shape))
        raise IndexError(position)

    def parts(self, start: int, stop: int) -> Iterator[tuple[Box, Tensor, int, int]]:
        for (box, source, origin), first, last in self._tiles_in(start, stop):
            yield box, source if source.shape == box.shape else slice_box(source, Box(origin, box.shape)), first, last

    def fragments(self, start: int, stop: int, item_size: int) -> Iterator[Fragment]:
        if self._is_nested:
            return super().fragments(start, stop, item_size)
        return (found for tile in self._tiles_in(start, stop) for found in self._stored_fragments(*tile, item_size))

    def _tiles_in(self, start: int, stop: int) -> Iterator[tuple[Tile, int, int]]:
        grid = self._grid
        for index in range(bisect_right(grid.ends, start), bisect_left(grid.starts, stop)):
            box = grid.boxes[index]
            first, last = box.count_before(start, self.shape), box.count_before(stop, self.shape)
            if first < last:
                yield self._tiles[grid.numbers[index]], first, last

    def _stored_fragments(self, tile: Tile, first: int, last: int, item_size: int) -> Iterator[Fragment]:
        """One fragment for each fragment of the source. `inspect` shows these, and ETags depend on them."""
        box, source, origin = tile
        window, source_shape = Box(origin, box.shape), source.shape
        consecutive = window.is_contiguous(source_shape)
        for stored in source.fragments(
            window.position(first, source_shape), window.position(last - 1, source_shape) + 1
        ):
            start, stop = (
                window.count_before(stored.start, source_shape),
                window.count_before(stored.stop, source_shape),
            )
            if start == stop:
                continue
            if stored.strides is not None or not consecutive:
                strides = stored.strides or row_major_strides(source_shape)
                zero = stored.offset - (0 if stored.strides else stored.start * item_size)
                yield Fragment(start, stop, stored.file, zero + dot(origin, strides) * item_size, strides, box)
            elif box.is_contiguous(self.shape):
                shift = box.position(0, self.shape)
                yield Fragment(shift + start, shift + stop, stored.file, stored.offset)
            else:
                yield Fragment(start, stop, stored.file, stored.offset, None, box)
