"""DTensors and ShardedTensors as one rank pickles them, and where each rank's shard lies in the full tensor."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ...catalog import Box, Tensor, partition_numel, row_major_strides
from ...catalog.boxes import Shape, dot
from ...storage import File
from ..errors import unsupported, wrong_file
from . import fields
from .archive import TorchFile
from .inert import Name, Opaque
from .values import StoredTensor, as_counts, as_shape, is_count


class Placement(NamedTuple):
    dim: int | None  # None for Replicate
    split_factor: int = 1  # above 1 for a _StridedShard


class MeshPlace(NamedTuple):
    placements: tuple[Placement, ...]
    coordinate: Shape
    ranks: tuple[int, ...]  # of the mesh, or of the one that it was sliced from, in row-major order
    names: tuple[str, ...]


class Piece(NamedTuple):
    tensor: Tensor
    corner: Shape
    crc: int  # 0 if the piece is not a whole storage with a checksum


class LocalShards(NamedTuple):
    """What one rank holds of a tensor. The corner of a DTensor's piece is known only after `place`."""

    shape: Shape
    pieces: tuple[Piece, ...]
    is_distributed: bool
    mesh: MeshPlace | None = None
    saved_by: int | None = None


def local_shards(source: TorchFile, value: Any, name: str) -> LocalShards | None:
    """None for a value that is no tensor, or one that cannot be read."""

    def piece(stored: Any, corner: Shape | None = None) -> Piece:
        corner = (0,) * len(stored.shape) if corner is None else corner
        return Piece(source.tensor(stored), corner, source.crc_of(stored))

    try:
        match value:
            case StoredTensor():
                return LocalShards(value.shape, (piece(value),), False)
            case Opaque(Name(_, "_rebuild_from_type_v2"), (_, Name(_, "DTensor"), arguments, state)):
                attributes = _attributes(state)
                if type(local := attributes["_local_tensor"]) is not StoredTensor:
                    return None
                spec = _attributes(attributes["_spec"].state)
                rank = fields.count_or_none(_attributes(spec["mesh"].state).get("_rank"))
                return LocalShards(as_shape(arguments[2]), (piece(local),), True, _mesh_place(spec, source, name), rank)
            case Opaque(Name(_, "_rebuild_from_type_v2"), (_, Name(_, "ShardedTensor"), arguments, state)):
                shards = [_attributes(shard.state) for shard in state[0]]
                if any(type(shard["tensor"]) is not StoredTensor for shard in shards):
                    return None
                pieces = (
                    piece(s["tensor"], as_counts(_attributes(s["metadata"].state)["shard_offsets"])) for s in shards
                )
                rank = fields.count_or_none(_attributes(state[2].state).get("global_rank"))
                return LocalShards(as_shape(arguments[2]), tuple(pieces), True, None, rank)
    except (AttributeError, LookupError, TypeError, ValueError):
        raise fields.malformed(source.file, f"the sharding of {name}") from None
    return None


def _attributes(state: Any) -> dict[str, Any]:
    state = state[-1] if type(state) is tuple else state  # a class with slots pickles a pair
    if type(state) is not dict:
        raise TypeError
    return state


def _mesh_place(spec: dict[str, Any], source: TorchFile, name: str) -> MeshPlace:
    mesh = _attributes(spec["mesh"].state)
    placements = []
    for placement in spec["placements"]:
        if (kind := placement.maker.name) == "Replicate":
            placements.append(Placement(None))
        elif kind in ("Shard", "_StridedShard"):
            state = _attributes(placement.state)
            placements.append(Placement(*as_counts((state["dim"], state.get("split_factor", 1)))))
        else:
            raise unsupported(source.file.path, f"the placement {kind} for {name}")
    coordinate = as_counts(mesh["_coordinate_on_dim"])
    ranks = mesh.get("_flatten_rank_map") or mesh.get("_flatten_mesh_list") or ()
    names = mesh.get("_mesh_dim_names") or mesh.get("mesh_dim_names") or ()
    if len(coordinate) != len(placements) or type(ranks) is not tuple or not all(type(n) is str for n in names):
        raise ValueError
    return MeshPlace(tuple(placements), coordinate, ranks, tuple(names))


def mesh_shape(places: Sequence[MeshPlace]) -> Shape:
    """How a mesh pickles its shape changes with each release of torch, so it is taken from the ranks' coordinates."""
    return tuple(max(axis) + 1 for axis in zip(*(place.coordinate for place in places), strict=True))


def place(ranks: Sequence[tuple[File, LocalShards]], name: str) -> list[tuple[Piece, ...]]:
    """The pieces of each rank, with their corners. The ranks must agree on the shape and the placements."""
    meshes = [shards.mesh for _, shards in ranks if shards.mesh]
    sizes = mesh_shape(meshes) if meshes else ()
    strides = row_major_strides(sizes)
    for file, (_, _, _, mesh, saved_by) in ranks:
        if mesh and saved_by is None and len(mesh.ranks) == math.prod(sizes):
            saved_by = mesh.ranks[dot(mesh.coordinate, strides)]
        if is_count(saved_by) and saved_by != file.rank:
            raise wrong_file(file, f"was written by rank {saved_by}")
    placed = []
    for file, shards in ranks:
        pieces = shards.pieces
        if mesh := shards.mesh:
            if (box := _box(shards.shape, mesh, sizes)) is None:
                raise unsupported(file.path, f"a strided sharding of {name}")
            if box.shape != pieces[0].tensor.shape and (box.numel or pieces[0].tensor.numel):
                raise wrong_file(file, f"holds a shard of {name} that does not fit a mesh of shape {list(sizes)}")
            pieces = (pieces[0]._replace(corner=box.corner),)
        placed.append(pieces)
    return placed


def _box(shape: Shape, mesh: MeshPlace, sizes: Shape) -> Box | None:
    """Each Shard splits as torch.chunk does. FSDP's _StridedShard splits what tensor parallelism has left."""
    corner, lengths, ways = [0] * len(shape), list(shape), [1] * len(shape)
    axes = zip(mesh.placements, mesh.coordinate, sizes, strict=True)
    for (dim, split_factor), index, size in sorted(axes, key=lambda axis: axis[0].split_factor):
        if dim is not None:
            if dim >= len(shape) or split_factor not in (1, ways[dim]):
                return None
            chunk = partition_numel(lengths[dim], size)
            start = min(index * chunk, lengths[dim])
            corner[dim] += start
            lengths[dim] = min(chunk, lengths[dim] - start)
            ways[dim] *= size
    return Box(tuple(corner), tuple(lengths))
