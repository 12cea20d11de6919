"""The optimizer that `initialize` returns."""

import copy
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ..errors import PhaseError
from ..lr_schedules import set_hyperparameters
from ..offload import FlatBuffer
from ..sharding.shard import Shard
from .trainer import Trainer


class ZeroOptimizer(Optimizer):
    """Wraps the user's optimizer. It has the same hyperparameters, and its state is sharded."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self.optimizer = trainer.updater.optimizer
        self.defaults = self.optimizer.defaults
        self._opt_called = True  # torch's schedulers look for this, and would warn that `step` was never called

    def __repr__(self) -> str:
        return f"ZeroOptimizer({self.optimizer!r})"

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError("A sharded optimizer cannot be pickled. Use engine.save_checkpoint.")

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return self.optimizer.param_groups

    @property
    def state(self) -> Any:  # type: ignore[override]
        raise AttributeError("The optimizer's state is sharded. Use runtime.utils.safe_get_full_optimizer_state.")

    @property
    def loss_scale(self) -> float:
        return self._trainer.scaler.scale

    cur_scale = loss_scale

    @property
    def overflow(self) -> bool:
        return self._trainer.overflow

    def step(self, closure: Any = None) -> Any:
        """Update now with the gradients so far. Unlike `engine.step`, it moves no scheduler and no step counter."""
        loss = None if closure is None else closure()
        self._trainer.step()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._trainer.zero_grad_for_script()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        raise PhaseError("Groups are fixed by initialize. Pass it all parameters, frozen until you need them.")

    def state_dict(self) -> dict[str, Any]:
        """This rank's shards of the masters and states. Only the same rank at the same world size can load them."""
        trainer = self._trainer
        trainer.model.sync_from_params()
        return {
            "rank": trainer.model.shard_group.rank,
            "ranks": trainer.model.shard_group.size,
            "param_groups": [{k: v for k, v in group.items() if k != "params"} for group in self.param_groups],
            "loss_scaler": trainer.scaler.state_dict(),
            "shards": {
                shard.name: {
                    "master": self._for_state_dict(shard.master),
                    "state": {key: self._for_state_dict(buffer) for key, buffer in shard.state.items()},
                    "scalars": copy.deepcopy(shard.scalars),
                }
                for shard in trainer.model.shards.values()
                if shard.master is not None
            },
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore `state_dict`, and with it the trainable weights. Collective."""
        trainer = self._trainer
        model = trainer.model
        shards = [shard for shard in model.shards.values() if shard.master is not None]
        if model.shard_group.sum([not self._fits(state_dict, shards)])[0]:
            raise ValueError(
                "On some rank, this state was saved by another rank, world size, model or optimizer. "
                "Give each rank the state_dict() that it saved itself."
            )
        model.sync_from_params()
        for shard in shards:
            saved = state_dict["shards"][shard.name]
            shard.assign_fragment(saved["master"])
            shard.state, shard.scalars = {}, copy.deepcopy(saved["scalars"])
            for key, values in saved["state"].items():
                trainer.updater.state_buffer(shard, key, values.dtype).write(values)
        for group, settings in zip(self.param_groups, state_dict["param_groups"], strict=True):
            set_hyperparameters(group, settings)
        trainer.scaler.load_state_dict(state_dict["loss_scaler"])
        model.gather_replicas(shards)

    def _for_state_dict(self, buffer: FlatBuffer) -> Tensor:
        return buffer.read().clone()

    def _fits(self, saved: dict[str, Any], shards: list[Shard]) -> bool:
        shard_group = self._trainer.model.shard_group
        sizes = {name: entry["master"].numel() for name, entry in saved.get("shards", {}).items()}
        return (
            (saved.get("rank"), saved.get("ranks")) == (shard_group.rank, shard_group.size)
            and sizes == {shard.name: shard.split.shard_numel for shard in shards}
            and len(saved["param_groups"]) == len(self.param_groups)
        )
