"""The implementation of an engine's `save_checkpoint`, `load_checkpoint` and `save_16bit_model`."""

import os
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import Tensor

from ckptsvc.storage.disk_transaction import DiskTransaction
from ckptsvc.storage.output_files import sync

from ..errors import CheckpointError
from ..sharding.model import ShardedModel
from .coordinator import Coordinator
from .loading import LoadOptions, load
from .saving import Saver
from .state import RunState


class Checkpointer:
    @cached_property
    def _coordinator(self) -> Coordinator:
        return Coordinator()

    @cached_property
    def saver(self) -> Saver:
        return Saver(self._coordinator)

    def wait(self) -> None:
        if "saver" in vars(self):  # creating a saver is collective, and one rank may wait alone
            self.saver.wait()

    def close(self) -> None:
        try:
            self.wait()
        finally:
            vars(self).pop("saver", None)
            vars(self).pop("_coordinator", None)

    def load(self, live: RunState, run: str, tag: str | None, options: LoadOptions) -> tuple[str | None, Any]:
        self.saver.join()
        loaded = load(live, self._coordinator, run, tag, options)
        if loaded is None:
            return None, None
        self.saver.resumed_from.add(loaded[0] if os.path.isdir(loaded[0]) else os.path.dirname(loaded[0]))
        return loaded

    def save_full_model(self, model: ShardedModel, path: str, exclude_frozen: bool) -> None:
        self.saver.join()
        if model.dp_group.size != dist.get_world_size():
            raise CheckpointError("With an mpu no rank can gather the full model. Use save_checkpoint.")
        state = model.full_state_dict(exclude_frozen) or {}
        self._coordinator.run(f"Saving {path}", first=lambda _: write_state_dict(state, path))


def as_folder(path: str | os.PathLike[str]) -> str:
    if "://" in os.fspath(path):
        raise CheckpointError(f"{path} is a URL. Give a folder on a file system that all ranks share.")
    return os.path.abspath(os.path.expanduser(path))


def write_state_dict(state: dict[str, Any], path: str) -> None:
    folder, name = os.path.split(path)
    with DiskTransaction(folder, [name]) as transaction:
        staged = transaction.path(name)
        if name.endswith(".safetensors"):
            save_file(_untied(state), staged, {"format": "pt"})
        else:
            with open(staged, "wb") as file:
                torch.save(state, file)
        sync(staged)
        transaction.add(name, os.path.getsize(staged))
        transaction.commit()


def _untied(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Copy tied tensors: safetensors cannot share them, and a strict `load_state_dict` needs every name."""
    first = {id(tensor): name for name, tensor in reversed(state.items())}
    return {name: t.contiguous() if first[id(t)] == name else t.contiguous().clone() for name, t in state.items()}
