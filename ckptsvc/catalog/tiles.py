"""A tensor that was sharded along its dimensions, as by tensor parallelism and FSDP."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import NamedTuple

from .boxes import Box, Shape, dot, row_major_strides
from .layouts import Fragment, Tensor
from .view_layouts import Composite, View, is_reordered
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
    return Tensor(shape, sample.dtype, Tiled(shape, filled) if math.prod(shape) else sample.layout)


class Tiled(Composite):
    """A tile's source may have any layout. For example, ZeRO partitions each tensor-parallel shard."""

    __slots__ = ("_ends", "_is_nested", "_tiles", "frame", "shape")

    def __init__(self, shape: Shape, tiles: Iterable[Tile]) -> None:
        self.shape = self.frame = shape
        self._tiles = sorted(tiles, key=lambda tile: tile.box.corner)
        for box, source, origin in self._tiles:
            if not box.fits(shape) or not Box(origin, box.shape).fits(source.shape):
                raise TilingError(f"do not fit the shape {list(shape)}")
        self._is_nested = any(isinstance(tile.source.layout, View) for tile in self._tiles)
        ends = (tile.box.position(tile.box.numel - 1, shape) + 1 for tile in self._tiles)
        self._ends = list(accumulate(ends, max))  # sorted, so that bisection finds the first tile of a range

    def check(self, shape: Shape, item_size: int) -> None:
        boxes = [tile.box for tile in self._tiles]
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
        if (covered := sum(tile.box.numel for tile in self._tiles)) != math.prod(shape):
            raise TilingError(f"hold {covered:,} of its {math.prod(shape):,} elements")

    @property
    def is_reordered(self) -> bool:
        return any(is_reordered(tile.source) for tile in self._tiles)

    def parts(self, start: int, stop: int) -> Iterator[tuple[Box, Tensor, int, int]]:
        for (box, source, origin), first, last in self._tiles_in(start, stop):
            yield box, source if source.shape == box.shape else slice_box(source, Box(origin, box.shape)), first, last

    def fragments(self, start: int, stop: int, item_size: int) -> Iterator[Fragment]:
        if self._is_nested:
            return super().fragments(start, stop, item_size)
        return (found for tile in self._tiles_in(start, stop) for found in self._stored_fragments(*tile, item_size))

    def _tiles_in(self, start: int, stop: int) -> Iterator[tuple[Tile, int, int]]:
        for index in range(bisect_right(self._ends, start), len(self._tiles)):
            tile = self._tiles[index]
            if tile.box.position(0, self.shape) >= stop:
                return
            first, last = tile.box.count_before(start, self.shape), tile.box.count_before(stop, self.shape)
            if first < last:
                yield tile, first, last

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
