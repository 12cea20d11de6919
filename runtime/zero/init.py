"""`zero.Init`: builds a model that is too large for one rank."""

import weakref
from types import TracebackType
from typing import Any

import torch
from torch import Tensor, nn

from ..collectives import Collectives, collectives_for, split_group
from ..collectives import data_parallel_group as group_of
from ..comm import init_distributed
from ..config import ConfigSource, OffloadConfig, load_config
from ..errors import ConfigError
from ..memory import HeapTrimmer
from ..offload import OffloadBackend, open_backend
from ..sharding.model import cast_dtype
from ..sharding.partitioned import PartitionedShard, active_inits, is_placeholder
from ..sharding.shard import Split, gather_full, shard_of


class Init:
    """Partitions parameters as the modules built in this context create them. Every rank must run the same code.

    Only the module being built holds full parameters. One that is used again, as by a model's
    `_init_weights`, is gathered meanwhile. The result is the model that rank 0
    would have built without this context.
    """

    def __init__(
        self,
        module: nn.Module | None = None,
        data_parallel_group: Any = None,
        mem_efficient_linear: bool = True,
        remote_device: str | None = None,
        pin_memory: bool = False,
        config_dict_or_path: ConfigSource | None = None,
        config: ConfigSource | None = None,
        enabled: bool = True,
        dtype: torch.dtype | None = None,
        mpu: Any = None,
    ) -> None:
        self._partitioner: _Partitioner | None = None
        if not enabled:
            return
        init_distributed()
        settings = load_config(config_dict_or_path or config or {}, before_initialize=True)
        offload = settings.zero_optimization.param_offload
        if remote_device == "cpu":
            offload = OffloadConfig(device="cpu", pin_memory=pin_memory)
        elif remote_device == "nvme" and (offload is None or offload.device != "nvme"):
            raise ConfigError('remote_device="nvme" needs a stage 3 config whose offload_param has device "nvme".')
        dp_group = collectives_for(data_parallel_group or group_of(mpu))
        shard_group, _ = split_group(dp_group, settings.zero_optimization.shard_group_size(dp_group.size))
        backend = open_backend(offload, dp_group.device)
        self._partitioner = _Partitioner(dp_group, shard_group, backend, dtype or settings.dtype)
        if module is not None:
            for name, param in module.named_parameters():
                if not is_placeholder(param):
                    self._partitioner.partition(param, name)

    def __enter__(self) -> None:
        if self._partitioner is not None:
            self._partitioner.start()

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        if self._partitioner is not None:
            self._partitioner.stop(failed=error is not None)


class _Partitioner:
    """The `InitContext` of one `Init`."""

    def __init__(
        self, dp_group: Collectives, shard_group: Collectives, backend: OffloadBackend, dtype: torch.dtype | None
    ) -> None:
        self._dp_group = dp_group
        self._shard_group = shard_group
        self._backend = backend
        self._dtype = dtype
        self._heap = HeapTrimmer()
        self._full: dict[int, Tensor] = {}
        self._modules: dict[int, tuple[int, str]] = {}  # by parameter: the id of its module, and a name for messages
        self._shards: weakref.WeakSet[PartitionedShard] = weakref.WeakSet()
        self._on_meta: list[tuple[nn.Module, str]] = []

    def start(self) -> None:
        active_inits.append(self)
        self._hook = nn.modules.module.register_module_parameter_registration_hook(self._on_parameter)

    def stop(self, failed: bool) -> None:
        self._hook.remove()
        active_inits.remove(self)
        if not failed:  # after an error, the other ranks may not be here for the collectives
            for module, name in self._on_meta:
                self._add(module, name, module._parameters.get(name))
            for param in self._full.values():
                self.partition(param, self._module_of(param)[1])
        self._full, self._on_meta = {}, []
        for shard in self._shards:
            if shard_of(shard.param) is shard:
                shard.present_as(shard.weight.dtype, self._shard_group.device)

    def make_plain(self, shards: list[PartitionedShard], keep: list[Tensor]) -> None:
        self._partition_others([*keep, *(shard.param for shard in shards)])
        for shard, full in zip(shards, gather_full([(shard, shard.weight) for shard in shards]), strict=True):
            shard.make_plain(full)
            self._full[id(shard.param)] = shard.param

    def track(self, param: Tensor) -> None:
        self._modules.pop(id(param), None)
        self._full[id(param)] = param

    def _on_parameter(self, module: nn.Module, name: str, param: nn.Parameter | None) -> None:
        if active_inits[-1] is not self:
            return
        # `skip_init` and `to_empty` replace meta parameters without calling this hook.
        while self._on_meta and not _is_on_meta(*self._on_meta[-1]):
            earlier, earlier_name = self._on_meta.pop()
            self._add(earlier, earlier_name, earlier._parameters.get(earlier_name))
        if param is not None and param.is_meta:
            self._on_meta.append((module, name))
        self._add(module, name, param)

    def _add(self, module: nn.Module, name: str, param: Tensor | None) -> None:
        if param is None or nn.parameter.is_lazy(param) or param.is_meta or shard_of(param) is not None:
            return
        self._modules[id(param)] = (id(module), f"{type(module).__name__}.{name}")
        self._partition_others([param])
        self._full[id(param)] = param

    def _partition_others(self, needed: list[Tensor]) -> None:
        """Partition the full parameters, except those of the modules that `needed` belong to."""
        modules = {self._module_of(tensor)[0] for tensor in needed}
        for key, param in list(self._full.items()):
            module, name = self._module_of(param)
            if module not in modules and not _is_viewed(param):
                del self._full[key]
                self.partition(param, name)

    def _module_of(self, tensor: Tensor) -> tuple[int, str]:
        return self._modules.get(id(tensor), (id(tensor), "A parameter"))

    def partition(self, param: Tensor, name: str) -> None:
        original = (param.dtype, param.device)
        self._dp_group.broadcast(param)
        self._heap.note_freed(param.nbytes)
        fragment = Split.of(param, self._shard_group).fragment_of(param)
        dtype = cast_dtype(param.dtype, self._dtype)
        shard = PartitionedShard(param, name, self._shard_group, fragment, dtype, self._backend)
        shard.dp_group = self._dp_group
        if self in active_inits:
            shard.present_as(*original)  # in another dtype or on another device, initializers would draw other numbers
            self._shards.add(shard)


def _is_on_meta(module: nn.Module, name: str) -> bool:
    param = module._parameters.get(name)
    return param is not None and param.is_meta


def _is_viewed(param: Tensor) -> bool:
    """Whether another tensor shares the memory, and so could still be used to change the parameter."""
    storage = param.untyped_storage()
    # A gathered parameter is a view of a flat buffer, but `param.data = view` keeps no reference to its base.
    return torch._C._storage_Use_Count(storage._cdata) > 2  # the parameter, and `storage`
