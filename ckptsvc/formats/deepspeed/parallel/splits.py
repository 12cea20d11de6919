"""How a parameter was split over the tensor-parallel ranks, computed from the shapes of its pieces.

Every function raises ValueError, with a reason for the user, if a description does not fit the pieces.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ....catalog import Box, row_major_strides
from ....catalog.boxes import Shape, coordinates
from ...torchfile.values import as_shape

_MOST_BLOCKS = 100_000


class Block(NamedTuple):
    """`box` of the parameter is the block at `origin` in the piece of `rank`."""

    rank: int
    box: Box
    origin: Shape


class Split(NamedTuple):
    shape: Shape
    blocks: list[Block]


class _View(NamedTuple):
    offset: int
    strides: Shape


def along(shapes: Sequence[Shape], dim: int, parts: int | Sequence[int] = 1) -> Split:
    """A split along `dim`. For a fused weight such as QKV, `parts` is the number of its parts or their full sizes."""
    if not -len(shapes[0]) <= dim < len(shapes[0]):
        raise ValueError(f"its pieces of shape {list(shapes[0])} have no dimension {dim}")
    dim %= len(shapes[0])
    if len({(len(shape), *shape[:dim], *shape[dim + 1 :]) for shape in shapes}) > 1:
        raise ValueError(f"its pieces differ in other dimensions than {dim}")
    sizes = [shape[dim] for shape in shapes]
    if isinstance(parts, int):
        if any(size % parts for size in sizes) or parts > max(*sizes, 1):
            raise ValueError(f"its pieces do not divide into {parts} parts")
        widths = [[size // parts for size in sizes]] * parts
    else:
        widths = even_widths(parts, len(shapes))
    return in_view(shapes, (*shapes[0][:dim], sum(sizes), *shapes[0][dim + 1 :]), dim, widths)


def even_widths(sizes: Sequence[int], degree: int) -> list[list[int]]:
    if any(size % degree for size in sizes):
        raise ValueError(f"its parts of {list(sizes)} do not divide evenly over {degree} ranks")
    return [[size // degree] * degree for size in sizes]


def in_view(shapes: Sequence[Shape], view: Shape, dim: int, widths: Sequence[Sequence[int]]) -> Split:
    """With the parameter viewed as `view`, rank r holds `widths[p][r]` slices of dimension `dim` from part p."""
    split = Split(_folded(view, len(shapes[0])), [])
    strides = row_major_strides(view)
    done, filled = 0, [0] * len(shapes)
    totals = [sum(column) for column in zip(*widths, strict=True)]
    pieces = [(*view[:dim], total, *view[dim + 1 :]) for total in totals]
    if [_folded(piece, len(shapes[0])) for piece in pieces] != list(shapes):
        raise ValueError(
            f"its pieces have the shapes {[list(shape) for shape in shapes]}, which do not match the parts"
        )
    for part in widths:
        for rank, width in enumerate(part):
            own = row_major_strides(pieces[rank])
            block = (*view[:dim], width, *view[dim + 1 :])
            _add(
                split,
                rank,
                shapes[rank],
                block,
                _View(done * strides[dim], strides),
                _View(filled[rank] * own[dim], own),
            )
            done += width
            filled[rank] += width
    return split


def from_affine_map(shapes: Sequence[Shape], entry: Any) -> Split:
    """From AutoTP's affine map, which pairs strided views of the parameter with strided views of each rank's piece."""
    dimensions = len(shapes[0])
    split = Split(_folded(as_shape(entry["logical_shape"]), dimensions), [])
    ranks = {int(rank): held for rank, held in entry["ranks"].items()}
    if sorted(ranks) != list(range(len(shapes))):
        raise ValueError(f"its map is for {len(ranks)} ranks")
    for rank, shape in enumerate(shapes):
        if _folded(as_shape(ranks[rank]["shard_shape"]), dimensions) != shape:
            raise ValueError(f"its map does not fit the piece of shape {list(shape)}")
        for piece in ranks[rank]["pieces"]:
            if piece.get("scale", 1.0) != 1.0:
                raise ValueError("its pieces are scaled")
            if rank == min(as_shape(piece["locations"])):
                whole, own = _recorded_view(*piece["source"]), _recorded_view(*piece["dest"])
                _add(split, rank, shape, as_shape(piece["shape"]), whole, own)
    return split


def _recorded_view(offset: Any, strides: Any) -> _View:
    return _View(as_shape([offset])[0], as_shape(strides))


def trimmed(split: Split, dim: int, size: int) -> Split:
    """Drop the end of a dimension, where a vocabulary is padded so that it divides evenly."""
    if size > split.shape[dim]:
        raise ValueError(f"its pieces have only {split.shape[dim]:,} slices of {size:,}")
    dim %= len(split.shape)

    def resized(shape: Shape, length: int) -> Shape:
        return (*shape[:dim], length, *shape[dim + 1 :])

    blocks = [
        Block(rank, Box(corner, resized(shape, min(shape[dim], size - corner[dim]))), origin)
        for rank, (corner, shape), origin in split.blocks
        if corner[dim] < size
    ]
    return Split(resized(split.shape, size), blocks)


def _folded(view: Shape, dimensions: int) -> Shape:
    """Merge a view's extra leading dimensions, such as heads, into the first one."""
    extra = len(view) - dimensions
    return (math.prod(view[: extra + 1]), *view[extra + 1 :]) if extra > 0 and dimensions else view


def _add(split: Split, rank: int, piece: Shape, shape: Shape, whole: _View, own: _View) -> None:
    if not math.prod(shape):
        return
    for box, origin in _boxes(shape, whole, split.shape, own, piece):
        split.blocks.append(Block(rank, box, origin))
        if len(split.blocks) > _MOST_BLOCKS:
            raise ValueError(f"it is cut into more than {_MOST_BLOCKS:,} blocks")


def _boxes(shape: Shape, whole: _View, whole_shape: Shape, own: _View, piece: Shape) -> Iterator[tuple[Box, Shape]]:
    """Express a pair of strided views as pairs of boxes, by splitting the first dimension as often as needed."""
    box, held = _as_box(shape, whole, whole_shape), _as_box(shape, own, piece)
    if box and held and box.shape == held.shape:
        yield box, held.corner
    elif not shape:
        raise ValueError("its map reaches outside the tensor")
    else:
        for index in range(shape[0]):
            rest = [_View(view.offset + index * view.strides[0], view.strides[1:]) for view in (whole, own)]
            yield from _boxes(shape[1:], rest[0], whole_shape, rest[1], piece)


def _as_box(shape: Shape, view: _View, tensor: Shape) -> Box | None:
    spans = {stride: size for size, stride in zip(shape, view.strides, strict=True) if size > 1}
    if list(spans) != sorted(spans, reverse=True) or view.offset >= math.prod(tensor):
        return None
    sizes = [
        spans.get(stride, 1) if bound > 1 else 1
        for bound, stride in zip(tensor, row_major_strides(tensor), strict=True)
    ]
    box = Box(coordinates(view.offset, tensor), tuple(sizes))
    return box if box.numel == math.prod(shape) and box.fits(tensor) else None
