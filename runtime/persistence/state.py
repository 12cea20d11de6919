"""The live state of a run that a checkpoint saves and restores."""

import random
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ..accelerator import get_accelerator
from ..checkpointing import get_cuda_rng_tracker
from ..config import BatchSizes, Config
from ..sharding.model import ShardedModel
from ..training.trainer import Trainer

EXTRA_STATE = "_extra_state"


@dataclass
class RunState:
    """An engine's parts and counters. A load changes the parts in place and sets the counters."""

    model: ShardedModel
    trainer: Trainer | None
    config: Config
    batch: BatchSizes
    scheduler: Any
    sampler: Any
    steps: int
    skipped_steps: int
    samples: int

    @property
    def device(self) -> torch.device:
        return self.model.dp_group.device

    @property
    def dp_root(self) -> int:
        """The global rank of data-parallel rank 0. With an mpu, it tells the model-parallel parts apart."""
        return dist.get_global_rank(self.model.dp_group.process_group, 0)

    @property
    def file_index(self) -> int:
        dp_group = self.model.dp_group
        return file_index(dp_group.rank, dp_group.size, dp_group.size // self.model.replica_group.size)


def file_index(rank: int, ranks: int, shard_group_size: int) -> int:
    """Which of the `ranks` equal pieces of every tensor a data-parallel rank saves.

    Without hybrid sharding it is the rank. With it, the ranks that hold one shard save consecutive pieces of it.
    """
    group, place = divmod(rank, shard_group_size)
    return place * (ranks // shard_group_size) + group


@dataclass
class StateEntries:
    tensors: dict[str, Tensor] = field(default_factory=dict)
    """Each parameter and buffer once, under its first name."""
    first_names: dict[str, str] = field(default_factory=dict)
    """Every name of a tensor, in the state dict's order."""
    others: dict[str, Any] = field(default_factory=dict)
    """Modules' extra state that is not a tensor."""


def state_entries(model: ShardedModel) -> StateEntries:
    state = dict(model.module.state_dict(keep_vars=True))
    listed = {id(value) for value in state.values()}
    # A hook may keep a parameter out of the state dict, and it is trained all the same.
    state |= {name: shard.param for name, shard in model.shards.items() if id(shard.param) not in listed}
    entries = StateEntries()
    by_identity: dict[int, str] = {}
    for name, value in state.items():
        if isinstance(value, Tensor):
            entries.first_names[name] = first = by_identity.setdefault(id(value), name)
            entries.tensors[first] = value
        else:
            entries.others[name] = value
    return entries


def capture_rng(device: torch.device) -> dict[str, Any]:
    version, words, gaussian = random.getstate()
    return {
        "python": (version, np.array(words, np.uint32), gaussian),
        "numpy": np.random.get_state(legacy=False),
        "torch": torch.get_rng_state(),
        "device": device.type,
        "accelerator": get_accelerator().get_rng_state(),
        "streams": get_cuda_rng_tracker().get_states(),
    }


def restore_rng(device: torch.device, state: dict[str, Any]) -> None:
    version, words, gaussian = state["python"]
    random.setstate((version, tuple(words.tolist()), gaussian))
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if state["device"] == device.type:
        get_accelerator().set_rng_state(state["accelerator"])
        get_cuda_rng_tracker().set_states(state["streams"])
