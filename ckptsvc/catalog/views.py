"""Tensors made of other tensors, without reading anything. Arguments are those of the torch function of the same name.

Views nest, and take sources of any layout. They are read, checksummed and served by range like any other tensor.
An argument that does not fit the tensor raises ValueError; an index out of range is never clamped.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise

from .boxes import Box, Shape, dot, is_row_major, row_major_strides
from .layouts import Tensor
from .view_layouts import Joined, PermutedRows, Strided, Subrange


def reshape(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """One size may be -1."""
    known = math.prod(size for size in shape if size != -1)
    sizes = tuple(tensor.numel // known if size == -1 and known else size for size in shape)
    if list(shape).count(-1) > 1 or min(sizes, default=0) < 0 or math.prod(sizes) != tensor.numel:
        raise ValueError(f"A tensor of shape {list(tensor.shape)} cannot be reshaped to {list(shape)}.")
    return tensor if sizes == tensor.shape else _as_strided(tensor, 0, sizes, row_major_strides(sizes))


def slice_dim(tensor: Tensor, dim: int, start: int, stop: int, step: int = 1) -> Tensor:
    """`start:stop:step` of one dimension."""
    dim = _dim(dim, len(tensor.shape))
    if not 0 <= start <= stop <= tensor.shape[dim] or step < 1:
        raise ValueError(f"{start}:{stop}:{step} is not a slice of dimension {dim} of shape {list(tensor.shape)}.")
    source, first, strides = _strided_form(tensor)
    shape = _with(tensor.shape, dim, len(range(start, stop, step)))
    return _as_strided(source, first + start * strides[dim], shape, _with(strides, dim, strides[dim] * step))


def slice_box(tensor: Tensor, box: Box) -> Tensor:
    """A slice of every dimension at once."""
    if not box.fits(tensor.shape):
        raise ValueError(f"{box} does not fit in shape {list(tensor.shape)}.")
    source, first, strides = _strided_form(tensor)
    return _as_strided(source, first + dot(box.corner, strides), box.shape, strides)


def select(tensor: Tensor, dim: int, index: int) -> Tensor:
    dim = _dim(dim, len(tensor.shape))
    if not 0 <= index < tensor.shape[dim]:
        raise ValueError(f"{index} is not an index of dimension {dim} of shape {list(tensor.shape)}.")
    source, first, strides = _strided_form(tensor)
    return _as_strided(source, first + index * strides[dim], _with(tensor.shape, dim), _with(strides, dim))


def unbind(tensor: Tensor, dim: int = 0) -> list[Tensor]:
    dim = _dim(dim, len(tensor.shape))
    source, first, strides = _strided_form(tensor)
    if dim == 0 and tensor.numel and tensor.shape[0] > 1 and source is tensor:  # fast, for thousands of experts
        if isinstance(tensor.layout, Subrange):
            source, first = tensor.layout.source, tensor.layout.start
        shape, starts = tensor.shape[1:], range(first, first + tensor.numel, strides[0])
        return [Tensor(shape, tensor.dtype, Subrange(shape, source, start)) for start in starts]
    shape, step, rest = _with(tensor.shape, dim), strides[dim], _with(strides, dim)
    return [_as_strided(source, first + index * step, shape, rest) for index in range(tensor.shape[dim])]


def split(tensor: Tensor, sizes: Sequence[int], dim: int = 0) -> list[Tensor]:
    """`sizes` lists the size of every part."""
    if sum(sizes) != tensor.shape[_dim(dim, len(tensor.shape))]:
        raise ValueError(f"Dimension {dim} of shape {list(tensor.shape)} cannot be split into {list(sizes)}.")
    return [slice_dim(tensor, dim, start, stop) for start, stop in pairwise(accumulate(sizes, initial=0))]


def permute(tensor: Tensor, dims: Sequence[int]) -> Tensor:
    order = [_dim(dim, len(tensor.shape)) for dim in dims]
    if sorted(order) != list(range(len(tensor.shape))):
        raise ValueError(f"{list(dims)} is not an order of the dimensions of shape {list(tensor.shape)}.")
    source, first, strides = _strided_form(tensor)
    return _as_strided(source, first, tuple(tensor.shape[dim] for dim in order), tuple(strides[dim] for dim in order))


def transpose(tensor: Tensor, dim0: int, dim1: int) -> Tensor:
    dims = list(range(len(tensor.shape)))
    dim0, dim1 = _dim(dim0, len(dims)), _dim(dim1, len(dims))
    dims[dim0], dims[dim1] = dim1, dim0
    return permute(tensor, dims)


def permute_rows(tensor: Tensor, order: Sequence[int]) -> Tensor:
    """`tensor[order]`, where `order` has each index of dimension 0 once. A tuple is shared, not copied.

    A regular order, such as the rotary one, takes less memory as a reshape, a transpose and a reshape.
    """
    if not tensor.shape or sorted(order) != list(range(tensor.shape[0])):
        raise ValueError(f"The order is not a permutation of dimension 0 of shape {list(tensor.shape)}.")
    return Tensor(tensor.shape, tensor.dtype, PermutedRows(tensor.shape, tensor, tuple(order)))


def concatenate(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    first = _first_of(tensors)
    dim = _dim(dim, len(first.shape))
    if len({(len(tensor.shape), _with(tensor.shape, dim)) for tensor in tensors}) > 1:
        raise ValueError(f"Shapes {_shapes(tensors)} cannot be concatenated along dimension {dim}.")
    return _joined(tensors, _with(first.shape, dim, sum(tensor.shape[dim] for tensor in tensors)), dim)


def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    shape = _first_of(tensors).shape
    dim = _dim(dim, len(shape) + 1)
    if any(tensor.shape != shape for tensor in tensors):
        raise ValueError(f"Shapes {_shapes(tensors)} cannot be stacked.")
    return _joined(tensors, (*shape[:dim], len(tensors), *shape[dim:]), dim)


def _joined(tensors: Sequence[Tensor], shape: Shape, dim: int) -> Tensor:
    sources = tuple(tensor for tensor in tensors if tensor.numel)
    if len(sources) < 2:
        return _as_strided((sources or tensors)[0], 0, shape, row_major_strides(shape))
    return Tensor(shape, sources[0].dtype, Joined(shape, sources, math.prod(shape[:dim])))


def _strided_form(tensor: Tensor) -> tuple[Tensor, int, Shape]:
    """The source, start and strides of a tensor. A view built on these is one view, however many steps made it."""
    layout = tensor.layout
    if isinstance(layout, Strided) and tensor.numel:
        return layout.source, layout.start, layout.strides
    return tensor, 0, row_major_strides(tensor.shape)


def _as_strided(source: Tensor, start: int, shape: Shape, strides: Shape) -> Tensor:
    if 0 in shape:
        return Tensor(shape, source.dtype, Subrange(shape, source, 0))
    if isinstance(layout := source.layout, Subrange):
        source, start = layout.source, layout.start + start
    if not is_row_major(shape, strides):
        return Tensor(shape, source.dtype, Strided(shape, source, start, strides))
    return source if shape == source.shape else Tensor(shape, source.dtype, Subrange(shape, source, start))


def _first_of(tensors: Sequence[Tensor]) -> Tensor:
    if len(dtypes := {tensor.dtype.full_name for tensor in tensors}) != 1:
        raise ValueError(f"Joining needs at least one tensor, and all of one dtype. Got {sorted(dtypes)}.")
    return tensors[0]


def _dim(dim: int, count: int) -> int:
    if not -count <= dim < count:
        raise ValueError(f"There is no dimension {dim} among {count}.")
    return dim % count


def _with(values: Shape, dim: int, *replacement: int) -> Shape:
    """`values` with the entry at `dim` replaced, or left out if no replacement is given."""
    return (*values[:dim], *replacement, *values[dim + 1 :])


def _shapes(tensors: Sequence[Tensor]) -> list[list[int]]:
    return [list(shape) for shape in dict.fromkeys(tensor.shape for tensor in tensors)]
