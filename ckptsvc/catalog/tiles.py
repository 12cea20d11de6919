"""A tensor that was cut along its dimensions, as tensor parallelism and FSDP do."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import NamedTuple

from .boxes import Box, Shape, dot, row_major_strides
from .layouts import Fragment, Tensor


class Tile(NamedTuple):
    """The elements of `box` are those of the block of the same shape at `origin` in `source`."""

    box: Box
    source: Tensor
    origin: Shape

    @classmethod
    def at(cls, corner: Shape, source: Tensor) -> Tile:
        return cls(Box(corner, source.shape), source, (0,) * len(corner))


class TilingError(ValueError):
    """The text completes the sentence 'The pieces ...'. A format adds whose they are."""


def tiled(shape: Shape, tiles: Iterable[Tile]) -> Tensor:
    """The tensor that the tiles, of which there is at least one, cover exactly once."""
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


class Tiled:
    """A source may be split in any other way, as a tensor-parallel piece is by ZeRO."""

    __slots__ = ("_ends", "_shape", "_tiles")

    def __init__(self, shape: Shape, tiles: Iterable[Tile]) -> None:
        self._shape = shape
        self._tiles = sorted(tiles, key=lambda tile: tile.box.corner)
        for box, source, origin in self._tiles:
            if not box.fits(shape) or not Box(origin, box.shape).fits(source.shape):
                raise TilingError(f"do not fit the shape {list(shape)}")
            if isinstance(source.layout, Tiled):
                raise TilingError("are themselves cut along their dimensions")
        ends = (tile.box.position(tile.box.numel - 1, shape) + 1 for tile in self._tiles)
        self._ends = list(accumulate(ends, max))  # never falling, so that bisection finds the first tile of a range

    def check(self, shape: Shape, item_size: int) -> None:
        boxes = [tile.box for tile in self._tiles]
        # A sweep along the axis with the most cuts meets the fewest boxes at a time.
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

    def fragments(self, start: int, stop: int, item_size: int) -> Iterator[Fragment]:
        for index in range(bisect_right(self._ends, start), len(self._tiles)):
            tile = self._tiles[index]
            if tile.box.position(0, self._shape) >= stop:
                return
            first, last = tile.box.count_before(start, self._shape), tile.box.count_before(stop, self._shape)
            if first < last:
                yield from self._fragments_of(tile, first, last, item_size)

    def _fragments_of(self, tile: Tile, first: int, last: int, item_size: int) -> Iterator[Fragment]:
        box, source, origin = tile
        window, whole = Box(origin, box.shape), source.shape
        consecutive = window.is_one_run(whole)
        for held in source.fragments(window.position(first, whole), window.position(last - 1, whole) + 1):
            start, stop = window.count_before(held.start, whole), window.count_before(held.stop, whole)
            if start == stop:
                continue
            if held.strides is not None or not consecutive:
                strides = held.strides or row_major_strides(whole)
                zero = held.offset - (0 if held.strides else held.start * item_size)
                yield Fragment(start, stop, held.file, zero + dot(origin, strides) * item_size, strides, box)
            elif box.is_one_run(self._shape):
                shift = box.position(0, self._shape)
                yield Fragment(shift + start, shift + stop, held.file, held.offset)
            else:
                yield Fragment(start, stop, held.file, held.offset, None, box)
