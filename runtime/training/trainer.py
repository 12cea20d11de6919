"""One optimizer step from first backward to update, as a small state machine (see `Phase`)."""

import math
import weakref
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from enum import Enum
from typing import Any, NamedTuple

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
from .backward import BackwardTracker, is_accumulating
from .elementwise import Granularity
from .gradients import GradientReducer
from .loss_scaler import LossScaler
from .update import Updater, host_update_threads, sum_of_squares

_TRAINERS: "weakref.WeakValueDictionary[int, Trainer]" = weakref.WeakValueDictionary()


class Phase(Enum):
    """Where the training step is. It is the same on every rank, so a `PhaseError` is raised on all of them."""

    NO_GRADIENTS = "there are no gradients"
    BACKWARD = "backward is running"
    ACCUMULATING = "gradients have not been averaged across ranks yet"
    AVERAGED = "gradients are ready"


class MicroBatch(NamedTuple):
    """What the engine knows about the current micro-batch."""

    is_last: bool
    declared_not_last: bool  # by `set_gradient_accumulation_boundary(False)`, after which `engine.step` may be skipped


class Trainer:
    def __init__(
        self,
        model: ShardedModel,
        optimizer: Optimizer,
        granularity: Granularity,
        backend: OffloadBackend,
        config: Config,
        accumulation: int,
        model_parallel: Collectives,
    ) -> None:
        self.model = model
        self.scaler = LossScaler(config.loss_scaling)
        self.tracker = BackwardTracker(self, self.scaler, accumulation)
        self.describe_micro_batch: Callable[[], MicroBatch] = lambda: MicroBatch(True, False)
        self.phase = Phase.NO_GRADIENTS
        self.grad_norm: float | None = None
        """Of the last step's unscaled gradients, before clipping."""
        self.overflow = False
        self.updates = 0
        self._clipping = config.gradient_clipping
        self._model_parallel = model_parallel
        self._updates_on_host = backend.device.type != model.dp_group.device.type
        self._held_full_gradients = False
        self._first_backward = True
        self._from_other_engine = False
        self._agreed = True  # the ranks have summed their reports since the last backward
        self._warned_of_zero_grad = False
        self._between_micro_batches = False
        self.updater = Updater(model, optimizer, granularity, backend)
        self._reducer = GradientReducer(model, config, backend)
        optimized = {shard for group in self.updater.groups for shard in group}
        self._frozen = [shard for shard in model.shards.values() if shard in optimized]
        self._register_trainable()
        self._discard_gradients([shard for shard in model.shards.values() if shard not in optimized])
        _TRAINERS[id(model)] = self
        model.on_close(self._unregister)  # the model's reference to this method keeps the trainer alive

    def before_forward(self) -> None:
        self.tracker.recover()
        self._register_trainable()

    def backward(self, loss: Tensor, retain_graph: bool) -> None:
        self.tracker.recover()
        hooks = self.model.hooks
        if hooks is not None and self.model.compares_every_forward:
            self.model.gather_log.sum_and_compare()
        self.tracker.run(loss, list if hooks is None else hooks.begin_backward, retain_graph)

    def begin_backward(self, root: Any, from_other_engine: bool) -> None:
        """Stages 2 and 3 average gradients in every backward, and the others only in the last of a step.

        Gradients from another engine's backward stay on their rank until they are needed, as they are often discarded.
        """
        self._from_other_engine = from_other_engine
        self._register_trainable()
        stage = self.model.zero.stage
        if not from_other_engine:
            self._between_micro_batches = False
            self._expect_unused_last(root)
        eager = not from_other_engine and (stage >= 2 or self.describe_micro_batch().is_last)
        self._held_full_gradients |= stage < 2 and not eager
        if self.phase is Phase.AVERAGED:
            self._reducer.sync_from_param_grads()
        self._reducer.begin(eager)
        self.phase = Phase.BACKWARD

    def end_backward(self, completed: bool) -> None:
        self.phase, self._agreed = Phase.ACCUMULATING, False
        if self.model.hooks is not None:
            self.model.hooks.end_micro_batch()
        if not completed or self._from_other_engine:
            return
        batch, stage = self.describe_micro_batch(), self.model.zero.stage
        self._between_micro_batches = batch.declared_not_last
        if batch.is_last or (stage >= 2 and self.model.replica_group.size == 1):
            self._reduce()
            # After its first step, stage 3 leaves the agreement to `step`, so that the host never waits before it.
            if stage < 3 or self.model.compares_every_forward:
                self._agree()
        elif stage >= 2:
            self._reducer.flush()  # the groups average with each other once in a step

    def average(self) -> None:
        """Make the shards hold the mean gradient so far. Collective."""
        self._reduce()
        if not self._agreed:
            self._agree()
        self._reducer.sync_from_param_grads()

    def prepare_local_gradient(self, shard: Shard) -> None:
        """Like `average` for gradients that are reduced already, but one rank may call it alone."""
        self._reducer.sync_from_param_grads()
        if not self._agreed and not shard.has_grad and shard.grad is not None and shard in self._reducer.reduced:
            shard.has_grad = bool(shard.grad.read().any())  # another rank may have used the parameter

    def step(self) -> bool:
        """Update the weights unless a gradient is not finite on some rank. Returns whether it did. Collective."""
        self.tracker.recover()
        if self.phase in (Phase.NO_GRADIENTS, Phase.BACKWARD):
            raise PhaseError(f"step() was called when {self.phase.value}. Call it after engine.backward(loss).")
        if any(shard.unsharded for shard in self.model.shards.values()):
            raise PhaseError("step() was called inside GatheredParameters. Call it after that block.")
        if self.model.zero.stage < 3:
            self.average()
        self._reduce()
        self.model.sync_from_params(masters=False)  # the update compares the masters as it reads them
        with host_update_threads() if self._updates_on_host else nullcontext():
            self._update()
        self.zero_grad()
        self.scaler.update(self.overflow)
        self.model.compares_every_forward = False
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
        if keep:
            self._reducer.clear_param_grads()
        else:
            self.zero_grad()

    def zero_grad(self) -> None:
        self.tracker.recover()
        self._between_micro_batches, self._agreed = False, True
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
                self._add_hooks(shard)
        self._frozen = [shard for shard in self._frozen if not shard.param.requires_grad]

    def _discard_gradients(self, shards: list[Shard]) -> None:
        untrained = [shard for shard in shards if shard.param.requires_grad]
        if untrained:
            warn(f"These parameters are not in the optimizer and will not train: {some(s.name for s in untrained)}.")
        for shard in untrained:
            param: Any = shard.param
            self.model.on_close(param.register_post_accumulate_grad_hook(_drop_gradient).remove)

    def _add_hooks(self, shard: Shard) -> None:
        def before_accumulation(grad: Tensor | None) -> Tensor | None:
            replacement = self.tracker.on_gradient(grad)
            if grad is None and is_accumulating():  # older versions of torch skip the second hook in this case
                self._reducer.on_gradient(shard)
            return replacement

        param: Any = shard.param
        self.model.on_close(param.register_hook(before_accumulation).remove)
        after_accumulation = _after_accumulation(weakref.proxy(self._reducer), weakref.ref(shard))
        self.model.on_close(param.register_post_accumulate_grad_hook(after_accumulation).remove)

    def _expect_unused_last(self, root: Any) -> None:
        """A bucket that waits for an unused parameter delays the later ones, whose full gradients use memory."""
        shards, group = list(self.model.shards.values()), self.model.dp_group
        if self.model.hooks is not None:
            self._reducer.expect_last({shard for shard in shards if shard.partitioned} - self.model.hooks.used)
        elif self._first_backward and self.model.zero.stage == 2:
            reached = {None} if root is None else set(_leaves(root))
            *counts, unknown = group.sum([shard in reached for shard in shards] + [None in reached])
            if not unknown:
                self._reducer.expect_last({s for s, count in zip(shards, counts, strict=True) if count < group.size})
        self._first_backward = False

    def _update(self) -> None:
        self.grad_norm = self._norm() / self.scaler.scale
        self.overflow = not math.isfinite(self.grad_norm)
        if not self.overflow:
            clip = min(1.0, self._clipping / (self.grad_norm + 1e-6)) if self._clipping else 1.0
            shards = [shard for shard in self.model.shards.values() if shard.has_grad]
            self.updater.update(shards, clip / self.scaler.scale)
            self.updates += 1

    def _reduce(self) -> None:
        if self.phase is Phase.ACCUMULATING:
            self._reducer.flush()
            self._reducer.average_replicas()
            self.phase = Phase.AVERAGED

    def _agree(self) -> None:
        # Stage 3 reorders between micro-batches only in a run's first step, so that a resumed run does the same.
        reorder = self.model.zero.stage < 3 or not self.updates
        self._act_on(self.model.gather_log.sum_and_compare(self._reducer.report()), reorder)

    def _act_on(self, totals: list[float], reorder: bool) -> bool:
        """Returns whether the gradients changed."""
        self._agreed = True
        if changed := self._reducer.agree(totals, reorder):
            self._reducer.average_replicas()
        return changed

    def _norm(self) -> float:
        """In stage 3, the one collective that the host waits for here also carries the reducer's report."""
        report = self._reducer.report() if self.model.zero.stage == 3 else []
        *totals, squares = self.model.gather_log.sum_and_compare([*report, self._own_squares()])
        if report and self._act_on(totals, reorder=True):
            (squares,) = self.model.dp_group.sum([self._own_squares()])
        return math.sqrt(self._model_parallel.sum([squares])[0])

    def _own_squares(self) -> Tensor | float:
        reduced, limit = set(self._reducer.reduced), self.model.limits.update
        shards = [shard for shard in self.model.shards.values() if shard in reduced]
        # A copy that every model-parallel rank holds counts once. Multiplying by 0 still lets inf and NaN through.
        copies = {s for s in shards if self._model_parallel.rank > 0 and not _is_model_parallel(s.param)}
        own = sum_of_squares((s for s in shards if s not in copies), limit) + 0 * sum_of_squares(copies, limit)
        return own / (self.model.dp_group.size // self.model.shard_group.size)  # so many ranks hold each shard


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


def _after_accumulation(reducer: GradientReducer, shard: Callable[[], Any]) -> Callable[[Tensor], None]:
    """Both references are weak: the garbage collector cannot see a cycle through this kind of hook."""
    return lambda _: reducer.on_gradient(shard())


def _leaves(root: Any) -> Iterator[Shard | None]:
    """The shards that a backward from `root` reaches. None stands for those hidden in a reentrant checkpoint."""
    seen = {root}
    pending = [root]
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
