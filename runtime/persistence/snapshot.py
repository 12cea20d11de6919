"""What one rank saves: the file's layout, planned from shapes alone, and then its bytes."""

import hashlib
import json
import threading
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ckptsvc.catalog import WEIGHT
from ckptsvc.formats.native import trees
from ckptsvc.formats.native.shards import ParameterSpec, ShardPlan, TensorSpec, key_of
from ckptsvc.planned import Entry

from ..errors import CheckpointError
from ..log import warn
from ..memory import as_bytes
from ..offload import FlatBuffer, MemoryBuffer
from ..sharding.shard import Shard, Split, shard_of
from .state import RunState, capture_rng, state_entries
from .values import is_storable, plain, stored_dtype

_CHUNK = 1 << 22  # elements read from a GPU or an offload file at a time


class _Range(NamedTuple):
    buffer: FlatBuffer
    start: int
    stop: int
    private: bool = False  # scripts cannot write to it directly, so writes can wait for a background copy


class Snapshot:
    def __init__(self, live: RunState, client_state: Any, exclude_frozen: bool) -> None:
        """Raises if something cannot be saved. It refers to the live tensors, which must not change until they are
        read.
        """
        self._live = live
        self._dp_group = live.model.dp_group
        self._sources: dict[str, _Range] = {}
        self._own: list[Entry] = []
        live.model.sync_from_params()
        entries = state_entries(live.model)
        trainer = live.trainer
        groups = [] if trainer is None else trainer.updater.groups
        self._group_of = {shard: number for number, shards in enumerate(groups) for shard in shards}
        self._first_names = entries.first_names
        self._trained: dict[Shard, str] = {}
        specs = {}
        buffers = {}
        for name, tensor in entries.tensors.items():
            if (shard := shard_of(tensor)) is None:
                buffers[name] = tensor
                specs[name] = ParameterSpec("buffer", {WEIGHT: self._add_full(name, WEIGHT, tensor)})
            elif not exclude_frozen or shard.master is not None or tensor.requires_grad:
                specs[name] = self._parameter(name, shard)
        if not isinstance(client_state, dict):
            raise CheckpointError(f"client_state must be a dict, not a {type(client_state).__name__}.")
        own = {
            "client_state": self._encode(client_state, "client_state"),
            "random": self._encode(capture_rng(live.device), "the random state"),
            "position": _position(live),
            "module": self._encode(entries.others | (buffers if self._dp_group.rank else {}), "the state dict"),
        }
        if live_names := self._live_names(entries.tensors):
            own["live_names"] = self._encode(live_names, "the parameter names")
        self._scheduler = self._encode(_scheduler_state(live), "the scheduler's state")
        self._specs = specs
        self.plan = ShardPlan(specs, live.file_index, self._dp_group.size, self._own, own)

    @property
    def layout_digest(self) -> str:
        """A hash of the sharded tensors. It must be equal on all ranks, as the manifest stores one offset for each."""
        sharded = [
            (n, s, t.dtype.name, t.shape) for n, p in self._specs.items() for s, t in p.tensors.items() if t.split
        ]
        return hashlib.sha256(json.dumps(sharded).encode()).hexdigest()

    def describe_part(self) -> dict[str, Any]:
        """The manifest's entry for this rank's part of the model, without its files."""
        described = self.plan.describe_parameters()
        names = self._first_names
        return {
            "groups": self._describe_groups(),
            "parameters": {
                name: described[name] if name == first else {"tied_to": first}
                for name, first in names.items()
                if first in described
            },
            "missing": [name for name, first in names.items() if first not in described],
        }

    def _live_names(self, tensors: dict[str, Tensor]) -> dict[str, str]:
        """DeepSpeed restores frozen parameters by their names in `named_parameters()`, which a wrapper can change."""
        live = {id(param): name for name, param in self._live.model.module.named_parameters()}
        untrained = (name for name, tensor in tensors.items() if shard_of(tensor) not in self._group_of)
        return {name: found for name in untrained if (found := live.get(id(tensors[name]), name)) != name}

    def _describe_groups(self) -> list[dict[str, Any]]:
        trainer = self._live.trainer
        if trainer is None:
            return []
        return [
            {
                "hyperparameters": {k: plain(v) for k, v in group.items() if k not in ("params", "param_names")},
                "parameters": [self._trained[shard] for shard in shards if shard in self._trained],
            }
            for group, shards in zip(trainer.updater.optimizer.param_groups, trainer.updater.groups, strict=True)
        ]

    def describe_run(self) -> dict[str, Any]:
        live = self._live
        trainer = live.trainer
        return {
            "training": {
                "step": live.steps,
                "skipped_steps": live.skipped_steps,
                "samples": live.samples,
                "stage": live.model.zero.stage,
                "precision": "bf16" if live.config.bf16.enabled else "fp16" if live.config.fp16.enabled else "fp32",
                "config": _effective_config(live),
            },
            "scheduler": self._scheduler,
            "loss_scaler": trainer.scaler.state_dict() if trainer and trainer.scaler.dynamic else None,
        }

    def pieces(self) -> Iterator[Tensor]:
        """The shard's data as flat bytes, on whichever device they lie."""
        return (piece for entry in self.plan.entries for piece in self._pieces_of(entry))

    def start_copy(self, buffer: Tensor, copied: threading.Event) -> Callable[[], None]:
        """Copy into `buffer` the tensors that a script can write to, and return a function that copies the rest.

        Writes to the rest wait until `copied` is set, so that copy can overlap with the next forward and backward.
        """
        offsets = accumulate((entry.size for entry in self.plan.entries), initial=0)
        placed = list(zip(self.plan.entries, offsets, strict=False))

        def copy(private: bool) -> None:
            for entry, offset in placed:
                for piece in self._pieces_of(entry) if self._sources[entry.name].private == private else ():
                    buffer[offset : (offset := offset + len(piece))].copy_(piece)

        copy(private=False)
        for source in self._sources.values():
            if source.private:
                source.buffer.block_writes_until(copied)
        return partial(copy, private=True)

    def _pieces_of(self, entry: Entry) -> Iterator[Tensor]:
        buffer, start, stop, _ = self._sources[entry.name]
        for first in range(start, stop, _CHUNK):
            yield as_bytes(buffer.read(first, min(first + _CHUNK, stop)))
        if padding := entry.size - (stop - start) * entry.dtype.size:
            yield torch.zeros(padding, dtype=torch.uint8, device="cpu")

    def _parameter(self, name: str, shard: Shard) -> ParameterSpec:
        buffers = {WEIGHT: shard.master or shard.weight, **dict(sorted(shard.state.items()))}
        tensors = {state: self._add_shard(name, state, shard, buffer) for state, buffer in buffers.items()}
        scalars: dict[str, Any] = {}
        for state, value in shard.scalars.items():
            if isinstance(value, Tensor) and value.dim():  # such as Adafactor's statistics of rows
                tensors[state] = self._add_full(name, state, value)
            elif '"<' in json.dumps(scalars.setdefault(state, plain(value))):
                raise CheckpointError(f"The optimizer's {state} of {name} is neither a tensor nor plain values.")
        if shard.master is None and not shard.param.requires_grad:
            return ParameterSpec("frozen", {WEIGHT: tensors[WEIGHT]})
        self._trained[shard] = name
        return ParameterSpec("trainable", tensors, scalars, self._group_of.get(shard))

    def _add_shard(self, name: str, state: str, shard: Shard, buffer: FlatBuffer) -> TensorSpec:
        """In stage 0 and with hybrid sharding, several ranks hold the same elements, and each writes a part of them."""
        spec = TensorSpec(stored_dtype(buffer.dtype, name), tuple(shard.shape))
        own = Split(shard.split.numel, self._dp_group.size, self._live.file_index)
        start, stop = own.start - shard.split.start, own.stop - shard.split.start
        private = shard.partitioned or buffer is not shard.weight
        self._sources[key_of(name, state, spec)] = _Range(buffer, start, stop, private)
        return spec

    def _add_full(self, name: str, state: str, tensor: Tensor) -> TensorSpec:
        if not is_storable(tensor):
            raise CheckpointError(f"{name} is not a dense tensor of a dtype that safetensors has. Make it one.")
        spec = TensorSpec(stored_dtype(tensor.dtype, name), tuple(tensor.shape), split=False)
        self._sources[key_of(name, state, spec)] = _all_of(tensor)
        return spec

    def _encode(self, value: Any, where: str) -> Any:
        try:
            return trees.encode(value, where, self._store_tensor)
        except trees.Unsavable as error:
            raise CheckpointError(
                f"{error}, which cannot be saved without a pickle. Use JSON values, tuples, bytes, dense tensors and "
                "numeric arrays: vars(args) for a namespace, str(path) for a path."
            ) from None

    def _store_tensor(self, value: Any) -> dict[str, str] | None:
        kind = "$scalar" if isinstance(value, np.generic) else "$array" if type(value) is np.ndarray else "$tensor"
        if kind != "$tensor" and value.dtype.kind in "biufc":
            try:
                value = torch.from_numpy(np.array(value, value.dtype.newbyteorder("="), order="C"))
            except TypeError:
                return None
        if not isinstance(value, Tensor) or not is_storable(value):
            return None
        key = f"own/{len(self._own)}"
        self._own.append(Entry(key, stored_dtype(value.dtype, key), tuple(value.shape)))
        self._sources[key] = _all_of(value)
        return {kind: key}


def _all_of(tensor: Tensor) -> _Range:
    return _Range(MemoryBuffer(tensor.detach().reshape(-1)), 0, tensor.numel())


def _scheduler_state(live: RunState) -> Any:
    scheduler = live.scheduler
    if scheduler is not None and not hasattr(scheduler, "state_dict"):
        warn(f"{type(scheduler).__name__} has no state_dict, so it is not saved.")
        return None
    return None if scheduler is None else scheduler.state_dict()


def _position(live: RunState) -> dict[str, Any]:
    trainer = live.trainer
    return {
        "epoch": getattr(live.sampler, "epoch_to_resume", None),
        "gradient_order": None if trainer is None else trainer.gradient_order,
    } | ({"shard_group_size": live.model.shard_group.size} if live.model.replica_group.size > 1 else {})


def _effective_config(live: RunState) -> Any:
    zero = live.model.zero
    config: dict[str, Any] = live.config.model_dump(exclude_none=True) | {
        "train_batch_size": live.batch.total,
        "train_micro_batch_size_per_gpu": live.batch.micro,
        "gradient_accumulation_steps": live.batch.accumulation,
    }
    for key, offload in (("offload_optimizer", zero.optimizer_offload), ("offload_param", zero.param_offload)):
        config["zero_optimization"][key] = {"device": "none" if offload is None else offload.device}
    return json.loads(json.dumps(config, default=lambda value: str(value).removeprefix("torch.")))
