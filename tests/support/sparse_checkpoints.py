"""Checkpoints with the metadata of frontier runs, which take little room on disk."""

import io
import pickle

import torch
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)


def write_dcp(folder, names, ranks, rows=2, columns=4, protocol=4):
    """Each tensor is split by rows, as FSDP does, and rank r's chunk is filled with r."""
    folder.mkdir(parents=True)
    shape, storage = (rows * ranks, columns), {}
    listed = {name: TensorStorageMetadata(TensorProperties(torch.float32), torch.Size(shape), []) for name in names}
    for rank in range(ranks):
        torch.save(torch.full((rows, columns), float(rank)), chunk := io.BytesIO())
        file, length, corner = f"__{rank}_0.distcp", chunk.tell(), (rank * rows, 0)
        (folder / file).write_bytes(chunk.getvalue() * len(names))
        for number, name in enumerate(names):
            listed[name].chunks.append(ChunkStorageMetadata(torch.Size(corner), torch.Size((rows, columns))))
            received = name[:1] + name[1:]  # each rank sends its own copy of the name, so the pickle repeats it
            storage[MetadataIndex(received, corner, rank)] = _StorageInfo(file, number * length, length)
    paths = {name: tuple(name.split(".", 1)) for name in names}
    (folder / ".metadata").write_bytes(pickle.dumps(Metadata(listed, paths, storage), protocol))
    return folder
