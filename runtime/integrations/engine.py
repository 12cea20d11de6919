"""`deepspeed.initialize`, and the parts of DeepSpeed's engine that only trainers use."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map_only

from .. import entry
from ..engine import Engine
from ..errors import ConfigError
from ..persistence.checkpointer import as_folder
from ..persistence.saving import PendingSave
from ..sharding.hooks import NO_COMPILE
from ..sharding.shard import ReplicatedShard
from .client_state import decode, encode
from .optimizers import DeepSpeedZeroOptimizer, NoHooks
from .parameters import add_deepspeed_attributes
from .zero_to_fp32 import write_script


class DeepSpeedEngine(Engine):
    def compile(self, backend: Any = "inductor", compile_kwargs: dict[str, Any] | None = None, **more: Any) -> None:
        if self.zero_optimization_stage() == 3:
            raise ConfigError(NO_COMPILE)
        self.module.compile(**{"backend": backend, **(compile_kwargs or {}), **more})

    def zero_gather_16bit_weights_on_model_save(self) -> bool:
        return self._sharded.zero.stage3_gather_16bit_weights_on_model_save

    def save_checkpoint(
        self,
        save_dir: str | os.PathLike[str],
        tag: str | int | None = None,
        client_state: dict[Any, Any] | None = None,
        save_latest: bool = True,
        exclude_frozen_parameters: bool = False,  # the Trainer looks for this name in the signature
        **options: Any,
    ) -> bool | PendingSave:
        with self._parameters_on_the_device():
            state = encode(client_state)
            result = super().save_checkpoint(save_dir, tag, state, save_latest, exclude_frozen_parameters, **options)
        if self.global_rank == 0:
            write_script(as_folder(save_dir))
        return result

    def load_checkpoint(self, *args: Any, **kwargs: Any) -> tuple[str | None, Any]:
        path, client_state = super().load_checkpoint(*args, **kwargs)
        return path, decode(client_state)

    @contextmanager
    def _parameters_on_the_device(self) -> Iterator[None]:
        """Lightning moves the model to the CPU at the end of `fit`, and a script may save after that."""
        replicated = (shard for shard in self._sharded.shards.values() if isinstance(shard, ReplicatedShard))
        moved = {shard: shard.param.data for shard in replicated if shard.param.device != self.device}
        for shard, data in moved.items():
            shard.param.data = shard.shaped(shard.replica).copy_(data)
        try:
            yield
        finally:
            for shard, data in moved.items():
                shard.param.data = data


def initialize(*args: Any, **kwargs: Any) -> tuple[Engine, Any, Any, Any]:
    """`runtime.initialize`. The engine and the optimizer become subclasses that add methods and have no state."""
    engine, optimizer, loader, scheduler = entry.initialize(*args, **kwargs)
    engine.__class__ = DeepSpeedEngine
    if optimizer is not None:
        optimizer.__class__ = DeepSpeedZeroOptimizer
    if (hooks := engine._sharded.hooks) is not None:
        add_deepspeed_attributes(engine._sharded, hooks)
        vars(engine)["optimizer"] = optimizer or NoHooks()
    return engine, optimizer, loader, scheduler


def clone_tensors_for_torch_save(item: Any, device: Any = "cpu") -> Any:
    """Copies that own their memory. As in DeepSpeed, tied weights become separate copies."""
    return tree_map_only(Tensor, lambda tensor: tensor.detach().to(device, copy=True), item)
