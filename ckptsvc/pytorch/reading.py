"""Reading a catalog's tensors into torch tensors. Of a DTensor, only this rank's part is read."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise, product
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, distribute_tensor

from ..catalog import Box, Tensor, views
from ..errors import Unsupported
from ..reading import TensorReader
from .values import read_whole, torch_dtype, writable_bytes

_BLOCK_NUMEL = 1 << 22  # of the buffer through which a tensor of another dtype or device is filled


def fill(target: torch.Tensor, source: Tensor, reader: TensorReader) -> None:
    """`target` has the shape of `source`, and any dtype and device."""
    target = target.detach()
    if not isinstance(target, DTensor):
        _fill_local(target, source, reader)
        return
    local = target.to_local()
    for box, corner in local_boxes(target):
        part = local[tuple(slice(at, at + size) for at, size in zip(corner, box.shape, strict=True))]
        _fill_local(part, views.slice_box(source, box), reader)


def new_like(parameter: torch.Tensor, source: Tensor, reader: TensorReader) -> torch.Tensor:
    """An optimizer state in its stored dtype. One of its parameter's shape is placed and sharded as that is."""
    if source.shape != tuple(parameter.shape):
        return read_whole(source, reader)
    state = torch.empty_like(parameter, dtype=torch_dtype(source.dtype), requires_grad=False)
    fill(state, source, reader)
    return state


def local_boxes(tensor: DTensor) -> Iterator[tuple[Box, tuple[int, ...]]]:
    """The boxes of the global tensor that this rank holds, each with its corner in the local tensor."""
    mesh, placements, local_shape = tensor.device_mesh, tensor.placements, tuple(tensor.to_local().shape)
    if mesh.get_coordinate() is None or 0 in local_shape:
        return
    runs = [_local_runs(size, dim, tensor.ndim, mesh, placements) for dim, size in enumerate(tensor.shape)]
    if any(p.is_partial() for p in placements) or local_shape != tuple(sum(n for *_, n in held) for held in runs):
        raise Unsupported(
            f"A DTensor of shape {list(tensor.shape)} has the placements {list(placements)} and the local shape "
            f"{list(local_shape)}, which do not say what part this rank holds. Load the model before sharding it."
        )
    for chosen in product(*runs):
        starts, corner, shape = (tuple(run[field] for run in chosen) for field in range(3))
        yield Box(starts, shape), corner


@lru_cache(maxsize=256)
def _local_runs(
    size: int, dim: int, ndim: int, mesh: DeviceMesh, placements: tuple[Placement, ...]
) -> list[tuple[int, int, int]]:
    """(global start, local start, length) of this rank's indices of one dimension.

    torch itself shards a tensor of the indices, without communication, so every kind of sharding comes out right.
    """
    along: list[Any] = [p if getattr(p, "dim", None) in (dim, dim - ndim) else Replicate() for p in placements]
    if all(placement.is_replicate() for placement in along):
        return [(0, 0, size)]
    indices = torch.arange(size, device="cpu").view([size if at == dim else 1 for at in range(ndim)])
    held = distribute_tensor(indices, mesh, along, src_data_rank=None).to_local().flatten().cpu()
    edges = [0, *((held.diff() != 1).nonzero().flatten() + 1).tolist(), len(held)]
    return [(int(held[start]), start, stop - start) for start, stop in pairwise(edges) if start < stop]


def _fill_local(target: torch.Tensor, source: Tensor, reader: TensorReader) -> None:
    dtype = torch_dtype(source.dtype)
    if not target.is_contiguous() or type(target) is not torch.Tensor:  # a subclass may store its values in any way
        target.copy_(read_whole(source, reader))
    elif target.dtype == dtype and target.is_cpu:
        reader.read_into(source, 0, writable_bytes(target), source.dtype)
        torch.autograd.graph.increment_version(target)  # as `copy_` would
    else:
        buffer = torch.empty(min(_BLOCK_NUMEL, source.numel), dtype=dtype, device="cpu")
        for start in range(0, source.numel, _BLOCK_NUMEL):
            block = buffer[: source.numel - start]
            reader.read_into(source, start, writable_bytes(block), source.dtype)
            target.view(-1)[start : start + len(block)].copy_(block)
