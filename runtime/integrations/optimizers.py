"""The optimizers as Accelerate, Lightning and TRL use them."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from ..offload import FlatBuffer
from ..ops.lion import FusedLion
from ..sharding.shard import Shard
from ..training.optimizer import ZeroOptimizer


class DeepSpeedCPUAdagrad(torch.optim.Adagrad):
    """With optimizer offload, Accelerate rebuilds a script's Adagrad as this, and also passes Adam's `adamw_mode`."""

    def __init__(
        self,
        model_params: ParamsT,
        lr: float = 1e-2,
        eps: float = 1e-10,
        weight_decay: float = 0,
        *,
        adamw_mode: bool = False,
    ) -> None:
        super().__init__(model_params, lr, weight_decay=weight_decay, eps=eps)


class DeepSpeedCPULion(FusedLion):
    """Likewise for Lion."""

    def __init__(self, model_params: ParamsT, *args: Any, adamw_mode: bool = False, **kwargs: Any) -> None:
        super().__init__(model_params, *args, **kwargs)


class NoHooks(nn.Module):
    """To generate, TRL gathers all parameters, and removes DeepSpeed's hooks through an object like this.

    The runtime's hooks can stay: with everything gathered they do not communicate, so ranks may finish at any time.
    """

    def __init__(self) -> None:
        super().__init__()
        self.forward_hooks: list[Any] = []
        self.backward_hooks: list[Any] = []
        self.param_groups: list[Any] = []  # as in DeepSpeed, it is also the optimizer of a stage 3 engine that has none

    @property
    def module(self) -> "NoHooks":
        return self

    def ds_external_parameters(self) -> list[Any]:
        return []

    def _register_deepspeed_module(self, module: nn.Module) -> None:
        pass


class DeepSpeedZeroOptimizer(ZeroOptimizer):
    @property
    def parameter_offload(self) -> NoHooks:
        return NoHooks()

    @property
    def state(self) -> Mapping[Tensor, dict[str, Any]]:  # type: ignore[override]
        """This rank's flat shards of the states, by the parameters in `param_groups`."""
        groups = zip(self.param_groups, self._trainer.updater.groups, strict=True)
        pairs = (pair for group, shards in groups for pair in zip(group["params"], shards, strict=True))
        return _LocalState({param: shard for param, shard in pairs if shard.state or shard.scalars})

    def _for_state_dict(self, buffer: FlatBuffer) -> Tensor:
        """No copy: Lightning asks for the state dict at every checkpoint, and then discards it."""
        return buffer.read()


class _LocalState(Mapping[Tensor, dict[str, Any]]):
    """Reads one parameter's states at a time, since they may be in files."""

    def __init__(self, shards: dict[Tensor, Shard]) -> None:
        self._shards = shards

    def __getitem__(self, param: Tensor) -> dict[str, Any]:
        shard = self._shards[param]
        return shard.scalars | {key: buffer.read() for key, buffer in shard.state.items()}

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self._shards)

    def __len__(self) -> int:
        return len(self._shards)
