"""Laying out a catalog's weights as pytorch_model.bin: a dict of tensors that loads with `weights_only=True`."""

from __future__ import annotations

import json
from typing import Any

from ...catalog import Catalog
from ...documents import parse_object, render
from ...planned import PlannedFile
from ...storage import File, Reader
from ..base import ExportRequest
from ..safetensors import conventions
from ..torchfile.new_tensors import NewTensor, storage_of
from ..torchfile.writing import Archives
from ..torchfile.zipdir import ZipDirectory
from .names import ADAPTER, INDEX_SUFFIX, MODEL

_METADATA = "ckptsvc.json"  # a member of the zip, which torch ignores; it holds what a safetensors header would
_Weights = dict[str, NewTensor]


def plan_files(catalog: Catalog, request: ExportRequest) -> list[PlannedFile]:
    options, assets, file_name = request
    metadata = {conventions.VERSION_KEY: str(conventions.EXPORT_VERSION)}
    if assets:
        metadata[conventions.ASSETS_KEY] = json.dumps([asset.name for asset in assets])
    is_one_file = file_name is not None or options.adapter  # PEFT cannot load shards
    shards = _shards(catalog, options.tied == "copy", None if is_one_file else options.shard_bytes)
    stem = ADAPTER if options.adapter else MODEL
    if len(shards) == 1:
        return [*assets, _file(file_name or f"{stem}.bin", shards[0], metadata)]
    named = {f"{stem}-{number:05d}-of-{len(shards):05d}.bin": shard for number, shard in enumerate(shards, 1)}
    storages = {tensor.storage for shard in shards for tensor in shard.values()}
    index = {
        "metadata": {
            "total_size": sum(storage.length * storage.dtype.size for storage in storages),
            conventions.VERSION_KEY: conventions.EXPORT_VERSION,
        },
        "weight_map": {name: file for file, shard in named.items() for name in shard},
    }
    files = (_file(name, shard, metadata) for name, shard in named.items())
    return [*assets, *files, PlannedFile(stem + INDEX_SUFFIX, render(index))]


def read_metadata(file: File, reader: Reader) -> dict[str, Any]:
    """Empty for a file that ckptsvc did not export."""
    directory = ZipDirectory(file, reader)
    member = directory.member(_METADATA)
    return {} if member is None else parse_object(directory.read(member), file)


def _file(name: str, weights: _Weights, metadata: dict[str, str]) -> PlannedFile:
    archives = Archives(name)
    archives.add("archive", weights, more_members={_METADATA: json.dumps(metadata).encode()})
    return archives.plan()


def _shards(catalog: Catalog, with_aliases: bool, max_bytes: int | None) -> list[_Weights]:
    """Tied names share one storage, as in a live state dict, and so lie in one shard."""
    shards: list[_Weights] = [{}]
    placed: dict[str, tuple[_Weights, NewTensor]] = {}  # by stored name
    filled = 0
    for name, parameter in catalog.parameters.items():
        if parameter.name not in placed:
            storage = storage_of(parameter.weight, catalog.output_dtype(parameter))
            storage.name, size = parameter.name, storage.length * storage.dtype.size
            if max_bytes is not None and filled and size and filled + size > max_bytes:
                shards.append({})
                filled = 0
            filled += size
            placed[parameter.name] = shards[-1], storage.tensor(parameter.weight.shape)
        if with_aliases or name == parameter.name:
            shard, tensor = placed[parameter.name]
            shard[name] = tensor
    return shards
