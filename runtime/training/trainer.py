"""One optimizer step from first backward to update, as a small state machine (see `Phase`)."""

import math
import weakref
from collections.abc import Iterator
from contextlib import nullcontext
from enum import Enum

import torch
from torch import Tensor
from torch.optim import Optimizer

from ckptsvc.wording import some

from ..collectives import Collectives
from ..config import Config
from ..errors import ConfigError, PhaseError
from ..log import warn
from ..offload import OffloadBackend
from ..sharding.model import ShardedModel
from ..sharding.shard import Shard, shard_of
from .elementwise import Granularity
from .gradients import GradientReducer
from .loss_scaler import LossScaler
from .update import Updater, sum_of_squares

_TRAINERS: "weakref.WeakValueDictionary[int, Trainer]" = weakref.WeakValueDictionary()


class Phase(Enum):
    """Where the training step is. It is the same on every rank, so a `PhaseError` is raised on all of them."""

    NO_GRADIENTS = "there are no gradients"
    BACKWARD = "backward is running"
    ACCUMULATING = "gradients have not been averaged across ranks yet"
    AVERAGED = "gradients are ready"


class Trainer:
    def __init__(
        self,
        model: ShardedModel,
        optimizer: Optimizer,
        granularity: Granularity,
        backend: OffloadBackend,
        config: Config,
        model_parallel: Collectives,
    ) -> None:
        self.model = model
        self.scaler = LossScaler(config.loss_scaling)
        self.phase = Phase.NO_GRADIENTS
        self.grad_norm: float | None = None
        """Of the last step's unscaled gradients, before clipping."""
        self.overflow = False
        self.updates = 0
        self._clipping = config.gradient_clipping
        self._model_parallel = model_parallel
        self._held_full_gradients = False
        self._first_backward = True
        self._warned_of_divergence = self._warned_of_zero_grad = False
        self._between_micro_batches = False
        self.updater = Updater(model, optimizer, granularity, backend)
        self._reducer = GradientReducer(model, config, backend)
        optimized = {shard for group in self.updater.groups for shard in group}
        self._frozen = [shard for shard in model.shards.values() if shard in optimized]
        self._register_trainable()
        self._discard_gradients([shard for shard in model.shards.values() if shard not in optimized])
        _TRAINERS[id(model)] = self
        model.on_close(self._unregister)  # the model's reference to this method keeps the trainer alive

    def backward(self, loss: Tensor, average: bool, retain_graph: bool) -> None:
        """Accumulate the gradients of `loss`. Stages 2 and 3 average them at once, the others only if `average`."""
        self._between_micro_batches = False
        self._register_trainable()
        diverged = self._compare_graphs(loss)
        average = average or self.model.zero.stage >= 2
        self._held_full_gradients |= not average
        hooks = self.model.hooks
        partitioned = [shard for shard in self.model.shards.values() if shard.partitioned] if diverged else []
        if self.phase is Phase.AVERAGED:
            self._reducer.sync_from_param_grads()
        self._reducer.begin(eager=average and not diverged)
        self.phase = Phase.BACKWARD
        try:
            with hooks.backward_pass(partitioned) if hooks else nullcontext():
                torch.autograd.backward(loss * self.scaler.scale, retain_graph=retain_graph)
        finally:
            self._reducer.end()
            self.phase = Phase.ACCUMULATING
        if average:
            self.average()

    def average(self) -> None:
        """Make the shards hold the mean gradient so far. Collective."""
        if self.phase is Phase.ACCUMULATING:
            self._reducer.average()
            self.phase = Phase.AVERAGED
        self._reducer.sync_from_param_grads()

    def step(self) -> bool:
        """Update the weights unless a gradient is not finite on some rank. Returns whether it did. Collective."""
        if self.phase in (Phase.NO_GRADIENTS, Phase.BACKWARD):
            raise PhaseError(f"engine.step() was called when {self.phase.value}. Call it after engine.backward(loss).")
        if any(shard.unsharded for shard in self.model.shards.values()):
            raise PhaseError("engine.step() was called inside GatheredParameters. Call it after that block.")
        self.average()
        self.model.sync_from_params()
        shards = [shard for shard in self.model.shards.values() if shard.has_grad]
        self.grad_norm = self._norm(shards) / self.scaler.scale
        self.overflow = not math.isfinite(self.grad_norm)
        if not self.overflow:
            clip = min(1.0, self._clipping / (self.grad_norm + 1e-6)) if self._clipping else 1.0
            self.updater.update(shards, clip / self.scaler.scale)
            self.updates += 1
        self.zero_grad()
        self.scaler.update(self.overflow)
        return not self.overflow

    @property
    def gradient_order(self) -> list[str] | None:
        """What a resumed run needs in order to average its gradients to the same bits."""
        return self._reducer.order if self.updates else None

    def resume(self, updates: int, gradient_order: list[str] | None) -> None:
        self.updates = updates
        if gradient_order is not None:
            self._register_trainable()
            self._reducer.set_order(gradient_order)
            self._first_backward = False

    def set_gradient(self, shard: Shard, fragment: Tensor) -> None:
        self._reducer.overwrite(shard, fragment)

    def end_micro_batch(self) -> None:
        self._between_micro_batches = self.phase is not Phase.NO_GRADIENTS

    def zero_grad_for_script(self) -> None:
        """A loop that calls `zero_grad` before every micro-batch still accumulates under DeepSpeed from stage 2 on."""
        keep = self._between_micro_batches and self.model.zero.stage >= 2
        if self._between_micro_batches and not self._warned_of_zero_grad:
            self._warned_of_zero_grad = True
            effect = "is ignored" if keep else "discards the gradients accumulated so far"
            warn(f"zero_grad() between the micro-batches of a step {effect}. Remove it: engine.step() clears them.")
        if not keep:
            self.zero_grad()

    def zero_grad(self) -> None:
        self._between_micro_batches = False
        # In stage 1, free the shards, or they would be held together with the next full gradients.
        self._reducer.clear(free=self._held_full_gradients)
        self._held_full_gradients = False
        self.phase = Phase.NO_GRADIENTS

    def _unregister(self) -> None:
        del _TRAINERS[id(self.model)]

    def _register_trainable(self) -> None:
        """Start training the optimizer's parameters that need a gradient, which a script may switch on at any time."""
        for shard in self._frozen:
            if shard.param.requires_grad:
                self.updater.create_master(shard)
                self._reducer.watch(shard)
        self._frozen = [shard for shard in self._frozen if not shard.param.requires_grad]

    def _discard_gradients(self, shards: list[Shard]) -> None:
        untrained = [shard for shard in shards if shard.param.requires_grad]
        if untrained:
            warn(f"These parameters are not in the optimizer and will not train: {some(s.name for s in untrained)}.")
        for shard in untrained:
            self.model.register_gradient_hook(shard, _drop_gradient)

    def _compare_graphs(self, loss: Tensor) -> bool:
        """See which parameters `loss` depends on. Returns whether stage 3 ranks differ in that. Collective."""
        hooks = self.model.hooks if self.model.dp_group.size > 1 else None
        if not (hooks or (self._first_backward and self.model.zero.stage >= 2)):
            return False
        shards = list(self.model.shards.values())
        reached = set(_leaves(loss))
        hidden = None in reached
        add_up = hooks.fetcher.sum_checked if hooks else self.model.dp_group.sum
        *counts, any_hidden = add_up([shard in reached for shard in shards] + [hidden])
        ranks = self.model.dp_group.size
        if not any_hidden:
            self._reducer.expect_last({shard for shard, count in zip(shards, counts, strict=True) if count < ranks})
        self._first_backward = False
        uneven = [s.name for s, count in zip(shards, counts, strict=True) if s.partitioned and 0 < count < ranks]
        if uneven and not self._warned_of_divergence:
            self._warned_of_divergence = True
            warn(f"Only some ranks used {some(uneven)}. Such a backward holds all weights and gradients in full.")
        return bool(uneven)

    def _norm(self, shards: list[Shard]) -> float:
        sums = sum_of_squares(shards, self.model.limits.update)
        # A copy that every model-parallel rank holds counts once. Multiplying by 0 still lets inf and NaN through.
        counted = [self._model_parallel.rank == 0 or _is_model_parallel(shard.param) for shard in shards]
        own = sum(value * weight for value, weight in zip(sums, counted, strict=True))
        copies = self.model.dp_group.size // self.model.shard_group.size  # in stage 0, each rank has summed everything
        return math.sqrt(self._model_parallel.sum(self.model.dp_group.sum([own / copies]))[0])


def trainer_of(model: ShardedModel) -> Trainer | None:
    """None if the model has no optimizer or is closed."""
    return _TRAINERS.get(id(model))


def check_optimizer(optimizer: Optimizer, module: torch.nn.Module, granularity: Granularity, config: Config) -> None:
    """Raise if the optimizer cannot be used with this model. Call it before the model is sharded."""
    own = {id(param) for param in module.parameters()}
    listed = [param for group in optimizer.param_groups for param in group["params"]]
    if outside := [param for param in listed if id(param) not in own]:
        raise ConfigError(
            f"The optimizer holds tensors that are not parameters of the model (shapes "
            f"{some(str(tuple(param.shape)) for param in outside)}). Register them in the model, and build a new "
            "optimizer if this one was initialized before."
        )
    offload = config.zero_optimization.optimizer_offload
    if granularity is not Granularity.CHUNKS and offload is not None and offload.device == "nvme":
        warn(f"{type(optimizer).__name__} must update everything in one call, so its state is resident during a step.")


def _leaves(loss: Tensor) -> Iterator[Shard | None]:
    """The shards in the graph of `loss`, and None for a re-entrant checkpoint, whose own graph does not exist yet."""
    seen = {loss.grad_fn, None}
    pending = [loss.grad_fn] if loss.grad_fn is not None else []
    while pending:
        node = pending.pop()
        if (variable := getattr(node, "variable", None)) is not None and (shard := shard_of(variable)):
            yield shard
        elif "Checkpoint" in type(node).__name__:
            yield None
        for following, _ in node.next_functions:
            if following is not None and following not in seen:
                seen.add(following)
                pending.append(following)


def _is_model_parallel(param: Tensor) -> bool:
    return bool(getattr(param, "tensor_model_parallel", False) or getattr(param, "model_parallel", False))


def _drop_gradient(param: Tensor) -> None:
    param.grad = None
