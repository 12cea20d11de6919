"""The file names and metadata keys of an export, shared by its writer and its readers."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

from ..errors import too_new

EXPORT_VERSION = 1
SUFFIX = ".safetensors"
INDEX_SUFFIX = ".safetensors.index.json"
MODEL = "model"
ADAPTER = "adapter_model"
DIFFUSERS_MODEL = "diffusion_pytorch_model"
WEIGHT_STEMS = (MODEL, ADAPTER, DIFFUSERS_MODEL)
ADAPTER_CONFIG = "adapter_config.json"
OPTIMIZER = "optimizer"
OPTIMIZER_JSON = "optimizer.json"

VERSION_KEY = "ckptsvc.version"  # in every file of ours that has metadata
STEP_KEY = "ckptsvc.step"
TIED_KEY = "ckptsvc.tied"
ASSETS_KEY = "ckptsvc.assets"
OPTIMIZER_KEY = "ckptsvc.optimizer"  # optimizer.json, in an export that is one file

# One rank's pieces of tensors, as DCP's HuggingFaceStorageWriter saves them. Ranks count from 1.
PIECES_FILE = re.compile(r"shard-(?P<rank>[0-9]{5})-model-(?P<number>[0-9]{5})-of-(?P<count>[0-9]{5})\.safetensors")

_MEMBER = re.compile(r"(?P<stem>.+?)(-(?P<number>[0-9]{5,6})-of-(?P<count>[0-9]{5,6}))?\.safetensors(\.index\.json)?")


def shard_name(stem: str, number: int, count: int) -> str:
    return f"{stem}{SUFFIX}" if count == 1 else f"{stem}-{number:05d}-of-{count:05d}{SUFFIX}"


def stem_of(name: str) -> str | None:
    """What a single file, a numbered shard or an index belongs to: 'model' for model-00001-of-00002.safetensors."""
    match = _MEMBER.fullmatch(name)
    return match["stem"] if match else None


def shard_count(name: str) -> int | None:
    match = _MEMBER.fullmatch(name)
    return int(match["count"]) if match and match["count"] else None


def numbered_like(name: str) -> Iterator[str]:
    """The names of shards 1 to N, for one that is called '…-of-N' with any number of digits."""
    match = _MEMBER.fullmatch(name)
    assert match is not None
    for number in range(1, int(match["count"]) + 1):
        yield f"{match['stem']}-{number:0{len(match['number'])}d}-of-{match['count']}{SUFFIX}"


def state_key(parameter: str, state: str) -> str:
    return f"{parameter}.{state}"


def is_ours(metadata: Mapping[str, Any], where: object) -> bool:
    """Whether ckptsvc exported this file. Raises if its format version is newer than this release knows."""
    if VERSION_KEY not in metadata:
        return False
    if str(metadata[VERSION_KEY]) not in map(str, range(1, EXPORT_VERSION + 1)):
        raise too_new(where, metadata[VERSION_KEY], EXPORT_VERSION)
    return True
