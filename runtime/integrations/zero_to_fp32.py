"""`deepspeed.utils.zero_to_fp32`, for every checkpoint that ckptsvc reads, and the script of that name."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from ckptsvc.catalog import Catalog
from ckptsvc.errors import CkptsvcError
from ckptsvc.formats import open_source, read_extras
from ckptsvc.reading import ChecksumVerifier, UnreadBytes
from ckptsvc.storage import Store
from ckptsvc.wording import some

from ..errors import CheckpointError
from ..log import warn
from ..persistence.checkpointer import as_folder, write_state_dict
from ..persistence.reading import TorchReader
from .client_state import decode

__all__ = [
    "convert_zero_checkpoint_to_fp32_state_dict",
    "get_fp32_state_dict_from_zero_checkpoint",
    "get_model_state_file",
    "get_optim_files",
    "load_state_dict_from_zero_checkpoint",
]

Folder = str | os.PathLike[str]

_SCRIPT = '''"""Exports this checkpoint's weights as safetensors: python zero_to_fp32.py CHECKPOINT OUTPUT_DIR

It runs `ckptsvc convert`, and takes that command's options as well as DeepSpeed's.
"""

import subprocess
import sys

FLAGS = {"-t": "--tag", "--max_shard_size": "--max-shard-size", "--exclude_frozen_parameters": "--trainable-only"}
words = [part for word in sys.argv[1:] for part in (word.split("=", 1) if word.startswith("--") else [word])]
words = [FLAGS.get(word, word) for word in words if word not in ("--safe_serialization", "-d", "--debug")]
sys.exit(subprocess.call([sys.executable, "-m", "ckptsvc", "convert", *words]))
'''


def write_script(folder: str) -> None:
    """The Trainer and Lightning tell users to run this file. A checkpoint is complete without it."""
    with suppress(OSError):
        os.makedirs(folder, exist_ok=True)
        with open(os.path.join(folder, "zero_to_fp32.py"), "w") as file:
            file.write(_SCRIPT)


def get_fp32_state_dict_from_zero_checkpoint(
    checkpoint_dir: Folder, tag: str | None = None, exclude_frozen_parameters: bool = False, lazy_mode: bool = False
) -> dict[str, Tensor]:
    """All weights in host memory, also with `lazy_mode`. Tied weights share one tensor."""
    with _opened(checkpoint_dir, tag) as (store, catalog), store.reader() as reader:
        tensors = TorchReader(reader, verifier := ChecksumVerifier(catalog.checksums))
        wanted = [p for p in catalog.stored if not (exclude_frozen_parameters and p.kind == "frozen")]
        weights = {parameter.name: _widened(tensors.full(parameter.weight)) for parameter in wanted}
        verifier.finish(reader, UnreadBytes.READ)
    if catalog.missing and not exclude_frozen_parameters:
        warn(f"{catalog.path} was saved without these weights, so they are left out: {some(catalog.missing)}.")
    return {name: weights[p.name] for name, p in catalog.parameters.items() if p.name in weights}


def convert_zero_checkpoint_to_fp32_state_dict(
    checkpoint_dir: Folder,
    output_dir: Folder,
    max_shard_size: str | None = "5GB",
    safe_serialization: bool = False,
    tag: str | None = None,
    exclude_frozen_parameters: bool = False,
) -> None:
    """Writes one file, whatever `max_shard_size` is. `ckptsvc.convert` writes shards, and needs little memory."""
    state = get_fp32_state_dict_from_zero_checkpoint(checkpoint_dir, tag, exclude_frozen_parameters)
    name = "model.safetensors" if safe_serialization else "pytorch_model.bin"
    write_state_dict(state, os.path.join(as_folder(output_dir), name))


def load_state_dict_from_zero_checkpoint(model: nn.Module, checkpoint_dir: Folder, tag: str | None = None) -> nn.Module:
    result = model.cpu().load_state_dict(get_fp32_state_dict_from_zero_checkpoint(checkpoint_dir, tag), strict=False)
    if result.missing_keys:
        warn(f"The checkpoint lacks these weights, which keep their values: {some(result.missing_keys)}.")
    return model


# Lightning's converter passes the results of the next two functions to `torch.load`, to get the stage and its own
# state. Our checkpoints have no such files, so they are made in memory.


def get_optim_files(checkpoint_dir: Folder) -> list[io.BytesIO]:
    with _opened(checkpoint_dir) as (_, catalog):
        return [_as_file({"optimizer_state_dict": {"zero_stage": catalog.training.stage}})]


def get_model_state_file(checkpoint_dir: Folder, zero_stage: int) -> io.BytesIO:
    with _opened(checkpoint_dir) as (store, catalog), store.reader() as reader:
        extras = read_extras(store, catalog, 0)
        state = TorchReader(reader, verifier := ChecksumVerifier(extras.checksums)).tree(extras.client_state)
        verifier.finish(reader, UnreadBytes.READ_IF_CHEAP)
    if extras.unreadable:
        warn(f"Pickled objects are never loaded, and become their class names: {some(extras.unreadable)}.")
    return _as_file(decode(state))


@contextmanager
def _opened(folder: Folder, tag: str | None = None) -> Iterator[tuple[Store, Catalog]]:
    store = Store()
    try:
        yield store, open_source(store, as_folder(folder), tag=tag).catalog
    except CkptsvcError as error:
        raise CheckpointError(str(error)) from error


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def _as_file(value: Any) -> io.BytesIO:
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return file
