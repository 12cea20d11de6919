"""A model whose parameters are sharded, and the all-gather that updates its replicated ones."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ckptsvc.wording import some

from ..collectives import Collectives, batches, collectives_for, split_group
from ..config import Config, ZeroConfig
from ..errors import ConfigError
from ..log import warn
from ..memory import HeapTrimmer
from ..offload import OffloadBackend, open_backend
from .divergence import GatherLog, explaining_failure
from .fetcher import Fetcher
from .hooks import NO_COMPILE, GatherHooks
from .leaf_modules import set_configured_leaves
from .partitioned import PartitionedShard, is_placeholder
from .shard import ReplicatedShard, Shard, Split, gather_full, shard_of

_CASTABLE = (torch.float64, torch.float32, torch.float16, torch.bfloat16)


_VECTOR = 64  # Updates are split at multiples of this, so that a split never changes a vectorized kernel's rounding.
_HOST_UPDATE = 4_000_000
_DEVICE_UPDATE = 64_000_000


@dataclass(frozen=True)
class Limits:
    """Sizes of the working buffers, in elements: the config's sizes, capped where more would not be faster."""

    reduce: int
    gather: int
    prefetch: int
    update: int

    @classmethod
    def of(cls, zero: ZeroConfig, shard_group: Collectives) -> "Limits":
        on_host = shard_group.device.type == "cpu" or zero.optimizer_offload is not None
        update = _HOST_UPDATE if on_host else _DEVICE_UPDATE
        update = min(zero.sub_group_size or update, update)
        update = max(_VECTOR, update - update % _VECTOR)
        return cls(
            reduce=min(zero.reduce_bucket_size, shard_group.bucket_limit),
            gather=min(zero.allgather_bucket_size, shard_group.bucket_limit, update),
            prefetch=min(zero.stage3_prefetch_bucket_size, shard_group.bucket_limit),
            update=update,
        )


def cast_dtype(own: torch.dtype, wanted: torch.dtype | None) -> torch.dtype:
    return wanted if wanted is not None and own in _CASTABLE else own


class ShardedModel:
    def __init__(self, module: nn.Module, config: Config, dp_group: Collectives) -> None:
        """Shard `module` in place, starting from the weights and buffers of the first of the data-parallel ranks."""
        self.module = module
        self.zero = config.zero_optimization
        self.dp_group = dp_group
        """The data-parallel ranks."""
        shard_group, replica_group = split_group(dp_group, self.zero.shard_group_size(dp_group.size))
        self.shard_group = shard_group if self.zero.stage else collectives_for(None)
        """The ranks that state is split across."""
        self.replica_group = replica_group
        """With hybrid sharding, the ranks that hold the same shards as this one. Otherwise this rank alone."""
        self.gather_log = GatherLog(dp_group)
        self.compares_every_forward = True
        """Whether the ranks compare their gathers before each forward. After the first step, only steps do."""
        self.open_gather_blocks = 0
        """The `GatheredParameters` blocks that are active."""
        self.limits = Limits.of(self.zero, dp_group)
        self.shards: dict[str, Shard] = {}
        """By the parameter's first name in the module."""
        self._on_close: list[Callable[[], None]] = []
        self._last_forward_trained = False
        self._new_parameters: set[str] = set()

        named = dict(module.named_parameters())
        _check_parameters(named, dp_group)
        if self.zero.stage == 3 and any(map(_is_compiled, module.modules())):
            raise ConfigError(NO_COMPILE)
        for previous in set(filter(None, (model_of(shard_of(param)) for param in named.values()))):
            previous.close()
        self.shard_group.connect()
        backend = open_backend(self.zero.param_offload, dp_group.device)
        self._place_buffers(config)
        self._place_parameters(named, config.dtype, backend)
        self.hooks: GatherHooks | None = None
        if self.zero.stage == 3:
            set_configured_leaves(module, self.zero.leaf_module)
            partitioned = [shard for shard in self.shards.values() if isinstance(shard, PartitionedShard)]
            fetcher = Fetcher(partitioned, self.shard_group, self.zero, self.limits.prefetch, self.gather_log)
            self.hooks = GatherHooks(module, fetcher, self._before_forward)
            self._on_close.append(self.hooks.remove)

    def on_close(self, callback: Callable[[], None]) -> None:
        self._on_close.append(callback)

    def close(self) -> None:
        """Remove all hooks and free the training state. The weights stay as they are."""
        while self._on_close:
            self._on_close.pop()()
        self.hooks = None
        for shard in self.shards.values():
            shard.owner = shard.master = shard.grad = None
            shard.state, shard.scalars, shard.has_grad = {}, {}, False

    def warn_of_new_parameters(self) -> None:
        new = [name for name, p in self.module.named_parameters() if p.requires_grad and shard_of(p) is None]
        if not self._new_parameters.issuperset(new):
            self._new_parameters.update(new)
            warn(f"These parameters were added after initialize and do not train: {some(new)}. Call initialize again.")

    def sync_from_params(self, masters: bool = True) -> None:
        for shard in self.shards.values():
            shard.sync_from_param(masters)

    def gather_replicas(self, shards: Iterable[Shard] | None = None) -> None:
        """All-gather each replicated weight from the ranks' shards. Collective."""
        chosen = self.shards.values() if shards is None else shards
        replicated = [shard for shard in chosen if isinstance(shard, ReplicatedShard)]
        for batch in batches(replicated, lambda shard: self.shard_group.packed_size(shard.replica), self.limits.gather):
            with explaining_failure("gathering", (shard.name for shard in batch)):
                self.shard_group.all_gather([shard.replica for shard in batch])()

    def full_state_dict(self, exclude_frozen: bool = False) -> dict[str, Any] | None:
        """The module's state dict with full weights, on the CPU of data-parallel rank 0. None elsewhere. Collective."""
        keep = self.dp_group.rank == 0
        shards = [shard for shard in self.shards.values() if shard.param.requires_grad or not exclude_frozen]
        gathered = zip(shards, gather_full([(shard, shard.weight) for shard in shards]), strict=True)
        weights = {shard: full.to("cpu", copy=True) for shard, full in gathered if keep}
        if not keep:
            return None
        state = self.module.state_dict(keep_vars=True)
        for name, value in list(state.items()):
            if (shard := shard_of(value)) is None:
                state[name] = value.detach().to("cpu", copy=True) if isinstance(value, Tensor) else value
            elif shard in weights:
                state[name] = weights[shard]
            else:
                del state[name]
        return state

    def _before_forward(self, module: nn.Module) -> bool:
        """Runs before the outermost module of a stage 3 forward. Returns whether all ranks must be making the call."""
        inside = self.shards.values() if module is self.module else map(shard_of, module.parameters())
        shards = [shard for shard in inside if shard is not None and shard.owner is self]
        is_model = module is self.module and not self.open_gather_blocks
        if not is_model and all(shard.unsharded or not shard.partitioned for shard in shards):
            return False  # nothing has to be gathered
        if self.compares_every_forward or not self._last_forward_trained:
            self.gather_log.sum_and_compare()
        self._last_forward_trained = torch.is_grad_enabled()
        self.gather_replicas(shards)  # one rank alone may have set its shard of a replicated weight
        return True

    def _place_buffers(self, config: Config) -> None:
        for module in self.module.modules():
            # Buffers such as rotary frequencies need their precision, but a norm's statistics must match its weight.
            is_norm = isinstance(module, nn.modules.batchnorm._NormBase)
            dtype = config.data_types.buffer_dtype or (config.dtype if is_norm else None)
            for buffer in module.buffers(recurse=False):
                buffer.data = buffer.data.to(self.dp_group.device, cast_dtype(buffer.dtype, dtype))
                self.dp_group.broadcast(buffer)

    def _place_parameters(
        self, named: dict[str, nn.Parameter], dtype: torch.dtype | None, backend: OffloadBackend
    ) -> None:
        persistent_budget = self.zero.stage3_model_persistence_threshold
        heap = HeapTrimmer()
        # TorchScript takes no hooks and reads its parameters without Python, so nothing could gather them.
        modules = [module for module in self.module.modules() if isinstance(module, torch.jit.ScriptModule)]
        scripted = {id(param) for module in modules for param in module.parameters()}
        for name, param in named.items():
            numel = param.numel()
            heap.note_freed(numel * param.element_size())
            persists = numel <= min(self.zero.stage3_param_persistence_threshold, persistent_budget)
            persistent_budget -= numel if persists else 0
            replicated = self.zero.stage < 3 or persists or id(param) in scripted
            param.grad = None
            earlier = shard_of(param)
            stored = cast_dtype(param.dtype, dtype)
            shard: Shard
            partitioned = earlier if isinstance(earlier, PartitionedShard) else None
            if partitioned and not replicated and partitioned.shard_group.is_same(self.shard_group):
                shard = PartitionedShard(param, name, self.shard_group, partitioned.weight.read(), stored, backend)
            else:
                full = partitioned.make_plain() if partitioned else param.data
                self.dp_group.broadcast(full)
                if replicated:
                    shard = ReplicatedShard(param, name, self.shard_group, full, stored)
                else:
                    fragment = Split.of(full, self.shard_group).fragment_of(full)
                    shard = PartitionedShard(param, name, self.shard_group, fragment, stored, backend)
            shard.owner, shard.dp_group = self, self.dp_group
            self.shards[name] = shard


def model_of(shard: Shard | None) -> ShardedModel | None:
    return shard.owner if shard is not None and isinstance(shard.owner, ShardedModel) else None


def _is_compiled(module: nn.Module) -> bool:
    return type(module).__name__ == "OptimizedModule" or getattr(module, "_compiled_call_impl", None) is not None


def _check_parameters(named: dict[str, nn.Parameter], dp_group: Collectives) -> None:
    seen: dict[int, str] = {}
    for name, param in named.items():
        if nn.parameter.is_lazy(param):
            raise ConfigError(f"{name} has no shape yet. Run one forward pass before initialize.")
        if any(kind.__name__ == "DTensor" for kind in type(param).__mro__):
            raise ConfigError(
                f"{name} is a DTensor, so FSDP2 or tensor parallelism has sharded it already. Pass the unsharded model."
            )
        if param.is_meta:
            raise ConfigError(f"{name} is on the meta device and has no values. Build the model under zero.Init.")
        if param.is_complex():
            raise ConfigError(f"{name} is complex, which is not supported. Store it with torch.view_as_real.")
        if (shard := shard_of(param)) and shard.partitioned and shard.dp_group.size != dp_group.size:
            raise ConfigError(
                f"{name} is partitioned across {shard.dp_group.size} ranks, but the data-parallel group has "
                f"{dp_group.size}. Give zero.Init and initialize the same mpu."
            )
        if param.numel() and not is_placeholder(param) and seen.setdefault(param.data_ptr(), name) != name:
            raise ConfigError(
                f"{name} and {seen[param.data_ptr()]} are two parameters on the same memory, and sharding would "
                "untie them. Tie them by assigning the parameter itself: `b.weight = a.weight`."
            )
    # Ranks with different models would exchange the wrong tensors, so compare a summary first.
    summary = [len(named), sum((index + 1) * param.numel() for index, param in enumerate(named.values())) % 2**31]
    first = torch.tensor(summary, device=dp_group.device)
    dp_group.broadcast(first)
    if dp_group.sum([first.tolist() != summary])[0]:
        raise ConfigError(
            "The data-parallel ranks have different parameters. Build the same model on each, or pass mpu if they "
            "hold different parts of one."
        )
