"""A nested dict as the files that `dcp.save` writes. A `.distcp` file is a series of `torch.save` archives."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from ....catalog import DType, Tensor
from ....catalog.boxes import Shape
from ....planned import PlannedFile
from ...torchfile import Name, Opaque
from ...torchfile.new_tensors import NO_RUNS, NewStorage, NewTensor, Runs, Size
from ...torchfile.pickling import dumps, instance
from ...torchfile.writing import Archives
from ..metadata import Path, dotted

# `dcp.load` reads the whole of every chunk that a rank needs a part of.
_CHUNK_BYTES = 16 << 20
_FILE_BYTES = 2 << 30
_METADATA = "torch.distributed.checkpoint.metadata"
_STRIDED = Opaque(Name("torch.serialization", "_get_layout"), ("torch.strided",))
_CONTIGUOUS = Opaque(Name(_METADATA, "_MEM_FORMAT_ENCODING"), (0,))


class Zeros(NamedTuple):
    shape: Shape
    dtype: DType


def plan_folder(prefix: str, root: dict[str, Any], world_size: int | None) -> list[PlannedFile]:
    """`.metadata` comes last. With a `world_size`, tensors are cut as FSDP2 shards them, and each rank has a file."""
    files = _DataFiles(prefix)
    described, paths = {}, {}
    for path, value in _leaves((), root):
        name = dotted(path)
        paths[name] = path
        if isinstance(value, Tensor | Zeros):
            chunks = list(_chunks(value, world_size))
        elif isinstance(value, NewTensor):
            chunks = [((), value)]
        else:
            files.add(0, {"fqn": name}, value)
            described[name] = instance(_METADATA, "BytesStorageMetadata", {})
            continue
        for number, (corner, chunk) in enumerate(chunks):
            files.add(number if world_size else 0, {"fqn": name, "index": number, "offset": Size(corner)}, chunk)
        described[name] = _describe(value.shape, chunks)
    attributes = {
        "state_dict_metadata": described,
        "planner_data": paths,
        "storage_data": files.locations,
        "storage_meta": None,
        "version": "1.0.0",
    }
    metadata = dumps(instance(_METADATA, "Metadata", attributes), lambda _: None)
    return [*files.plan(), PlannedFile(f"{prefix}.metadata", metadata)]


class _DataFiles:
    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._by_rank: dict[int, list[tuple[str, Archives]]] = {}
        self.locations: dict[Opaque, Opaque] = {}

    def add(self, rank: int, index: dict[str, Any], value: Any) -> None:
        files = self._by_rank.setdefault(rank, [])
        if not files or files[-1][1].size >= _FILE_BYTES:
            name = f"__{rank}_{len(files)}.distcp"
            files.append((name, Archives(self._prefix + name)))
        name, archives = files[-1]
        offset, length = archives.add("archive", value)
        place = {"relative_path": name, "offset": offset, "length": length}
        key = instance(_METADATA, "MetadataIndex", {"index": None} | index)
        self.locations[key] = instance("torch.distributed.checkpoint.filesystem", "_StorageInfo", place)

    def plan(self) -> list[PlannedFile]:
        return [archives.plan() for files in self._by_rank.values() for _, archives in files]


def _leaves(path: Path, value: Any) -> Iterator[tuple[Path, Any]]:
    """As DCP flattens a state dict: through every dict, and through the lists that hold dicts."""
    if type(value) is dict or (type(value) is list and any(type(item) is dict for item in value)):
        for key, item in value.items() if type(value) is dict else enumerate(value):
            yield from _leaves((*path, key), item)
    else:
        yield path, value


def _chunks(tensor: Tensor | Zeros, world_size: int | None) -> Iterator[tuple[Shape, NewTensor]]:
    """Ranges of rows, each with its corner."""
    shape, dtype = tensor.shape, tensor.dtype
    rows, row_length = (shape[0] if shape else 1), math.prod(shape[1:])
    step = -(-rows // world_size) if world_size else _CHUNK_BYTES // max(1, row_length * dtype.size)
    step = max(1, step if row_length else rows)
    for first in range(0, max(1, rows), step):
        count = min(step, rows - first)
        start, stop = first * row_length, (first + count) * row_length
        runs = Runs.one(tensor, start, stop) if isinstance(tensor, Tensor) else NO_RUNS
        storage = NewStorage(dtype, stop - start, runs)
        yield (first, *(0 for _ in shape[1:]))[: len(shape)], storage.tensor((count, *shape[1:])[: len(shape)])


def _describe(shape: Shape, chunks: list[tuple[Shape, NewTensor]]) -> Opaque:
    dtype = Name("torch", chunks[0][1].storage.dtype.full_name)
    properties = Opaque(
        Name(_METADATA, "TensorProperties"), (), (dtype, _STRIDED, False, _CONTIGUOUS, False), bare=True
    )
    listed = [
        instance(_METADATA, "ChunkStorageMetadata", {"offsets": Size(corner), "sizes": Size(chunk.shape)})
        for corner, chunk in chunks
    ]
    return instance(
        _METADATA, "TensorStorageMetadata", {"properties": properties, "size": Size(shape), "chunks": listed}
    )
