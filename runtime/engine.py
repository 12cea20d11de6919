"""The engine: DeepSpeed's training loop interface over a sharded model."""

import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from torch.utils.data import IterableDataset

from . import checkpointing
from .accelerator import get_accelerator
from .comm import get_local_rank
from .config import BatchSizes, Config
from .data import EpochSampler, Loader
from .errors import PhaseError
from .log import log_dist, warn
from .persistence.checkpointer import Checkpointer, as_folder
from .persistence.loading import LoadOptions
from .persistence.saving import PendingSave, SaveOptions
from .persistence.state import RunState
from .sharding.model import ShardedModel
from .training.optimizer import ZeroOptimizer
from .training.trainer import MicroBatch, Trainer, trainer_of


class Engine(nn.Module):
    """Made by `initialize`. Attributes that it does not have, such as `generate`, are looked up on the model."""

    def __init__(
        self, sharded: ShardedModel, trainer: Trainer | None, settings: Config, batch: BatchSizes, mpu: Any
    ) -> None:
        super().__init__()
        self.module = sharded.module
        self.training = self.module.training
        self._sharded = sharded
        self._settings = settings
        self.config: Any = None
        """The dict or path that was given, as in DeepSpeed."""
        self.mpu = mpu
        self.optimizer = None if trainer is None else ZeroOptimizer(trainer)
        self.lr_scheduler: Any = None
        self.training_dataloader: Loader | None = None
        self.device = sharded.dp_group.device
        self.local_rank = get_local_rank()
        self.global_rank = dist.get_rank()
        self.world_size = dist.get_world_size()
        self.global_steps = 0
        """Optimizer steps so far, skipped ones included."""
        self.global_samples = 0
        self.skipped_steps = 0
        self.micro_steps = 0
        self._batch = batch
        self._forced_boundary: bool | None = None
        self._syncing = True
        self._step_applied = False
        self._timers = _Timers(settings.wall_clock_breakdown)
        self._checkpointer = Checkpointer()
        if trainer is not None:
            trainer.describe_micro_batch = self._micro_batch

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "module" or name.startswith("__") or not hasattr(self.module, name):
                raise
            return getattr(self.module, name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._settings.fp16.enabled and self._settings.fp16.auto_cast:
            args, kwargs = tree_map_only(Tensor, lambda x: x.half() if x.is_floating_point() else x, (args, kwargs))
        autocast = self._settings.torch_autocast
        trainer = None if torch.compiler.is_compiling() else trainer_of(self._sharded)
        if trainer is not None:
            trainer.before_forward()
        try:
            with (
                self._timers.time("forward"),
                torch.autocast(self.device.type, autocast.dtype) if autocast.enabled else nullcontext(),
            ):
                output = self.module(*args, **kwargs)
        except KeyboardInterrupt:
            if self._sharded.hooks is not None:
                self._sharded.hooks.unwind()
            raise
        if trainer is not None and torch.is_grad_enabled():
            trainer.tracker.watch_outputs(output)
        return output

    def scale(self, loss: Tensor) -> Tensor:
        """The loss times the fp16 loss scale, for `engine.scale(loss).backward()`.

        A plain backward divides the gradients by the accumulation count, as `engine.backward` does.
        """
        return self._trainer().tracker.scale(loss)

    def backward(self, loss: Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True) -> Tensor:
        """Add the gradients of one micro-batch. Returns the loss divided by the accumulation count."""
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            found = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
            raise ValueError(f"engine.backward needs the loss as a tensor of one element, but got {found}.")
        loss = loss.to(torch.promote_types(loss.dtype, torch.float32))
        if scale_wrt_gas:
            loss = loss / self._batch.accumulation
        with self._timers.time("backward"):
            self._trainer().backward(loss, retain_graph)
        return loss

    def step(self, lr_kwargs: dict[str, Any] | None = None) -> None:
        """Call after every micro-batch. At an accumulation boundary it steps the optimizer and the scheduler."""
        if not self._syncing:
            raise PhaseError("engine.step() was called inside no_sync(). Call it after that block.")
        self._step_applied = False
        if self.is_gradient_accumulation_boundary():
            self._take_step(self._trainer(), lr_kwargs or {})
        elif trainer := trainer_of(self._sharded):
            trainer.end_micro_batch()
        self.micro_steps += 1

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Discard the gradients accumulated so far. `step` does this itself."""
        if self.optimizer is not None:
            self.optimizer.zero_grad()

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Delay gradient averaging in stages 0 and 1. Stages 2 and 3 still average, with the same result."""
        before, self._syncing = self._syncing, False
        try:
            yield
        finally:
            self._syncing = before

    def is_gradient_accumulation_boundary(self) -> bool:
        """Whether the current micro-batch is the last of a step."""
        if self._forced_boundary is not None:
            return self._forced_boundary
        return (self.micro_steps + 1) % self._batch.accumulation == 0

    def set_gradient_accumulation_boundary(self, is_boundary: bool | None) -> None:
        """Say before each backward whether it is the last of a step. None goes back to counting micro-batches."""
        self._forced_boundary = None if is_boundary is None else bool(is_boundary)

    def consolidated_state_dict(self) -> dict[str, Any] | None:
        """The full state dict on the CPU of data-parallel rank 0, and None on the other ranks. Collective."""
        return self._sharded.full_state_dict()

    def _zero3_consolidated_16bit_state_dict(self, exclude_frozen_parameters: bool = False) -> dict[str, Any] | None:
        return self._sharded.full_state_dict(exclude_frozen_parameters)

    def save_checkpoint(
        self,
        save_dir: str | os.PathLike[str],
        tag: str | int | None = None,
        client_state: dict[Any, Any] | None = None,
        save_latest: bool = True,
        exclude_frozen_parameters: bool = False,
        *,
        async_save: bool = False,
        keep_last: int | None = None,
    ) -> bool | PendingSave:
        """Atomically save everything that is needed to resume. Call it on every rank.

        With `async_save` it returns once the state is copied in memory, with an object that has `wait()`.
        `keep_last=N` deletes all but the N newest checkpoints that the runtime saved in `save_dir`.
        """
        tag = f"global_step{self.global_steps}" if tag is None else str(tag)
        state = {} if client_state is None else client_state
        options = SaveOptions(as_folder(save_dir), tag, state, save_latest, exclude_frozen_parameters, keep_last)
        return self._checkpointer.saver.save(self._run_state(), options, async_save) or True

    def wait(self) -> None:
        """Block until an asynchronous save is committed, and raise if it failed."""
        self._checkpointer.wait()

    def load_checkpoint(
        self,
        load_dir: str | os.PathLike[str],
        tag: str | int | None = None,
        load_module_strict: bool = True,
        load_optimizer_states: bool = True,
        load_lr_scheduler_states: bool = True,
        load_module_only: bool = False,
    ) -> tuple[str | None, Any]:
        """Resume from our checkpoint or DeepSpeed's, of any world size and stage. Call it on every rank.

        Returns the step's folder and its client state, or (None, None) if `load_dir` has no `latest`.
        """
        resume = not load_module_only
        options = LoadOptions(
            load_module_strict, resume and load_optimizer_states, resume and load_lr_scheduler_states, resume
        )
        state = self._run_state()
        path, client_state = self._checkpointer.load(
            state, as_folder(load_dir), None if tag is None else str(tag), options
        )
        if path is not None and resume:
            self.global_steps, self.skipped_steps, self.global_samples = state.steps, state.skipped_steps, state.samples
            self.micro_steps = state.steps * self._batch.accumulation
        return path, client_state

    def save_16bit_model(
        self,
        save_dir: str | os.PathLike[str],
        save_filename: str = "pytorch_model.bin",
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """Write the full weights to one file, with safetensors if its name ends in .safetensors. Collective."""
        path = os.path.join(as_folder(save_dir), save_filename)
        self._checkpointer.save_full_model(self._sharded, path, exclude_frozen_parameters)
        return True

    def deepspeed_io(
        self, dataset: Any, batch_size: int | None = None, collate_fn: Callable[[Any], Any] | None = None
    ) -> Loader:
        """A loader of this rank's micro-batches. An iterable dataset must split itself across ranks."""
        dp_group = self._sharded.dp_group
        batch_size = batch_size or self._batch.micro
        sampler = None if isinstance(dataset, IterableDataset) else EpochSampler(dataset, dp_group.size, dp_group.rank)
        if sampler is not None and self._settings.dataloader_drop_last:
            sampler.unused_tail = len(sampler) % batch_size
        return Loader(
            dataset,
            batch_size,
            sampler=sampler,
            generator=torch.Generator(),  # or each pass would draw from the global one, also after a resume
            collate_fn=collate_fn,
            pin_memory=self.device.type == "cuda",
            drop_last=self._settings.dataloader_drop_last,
        )

    def destroy(self) -> None:
        """Remove the hooks and free the optimizer's state, once any save has finished."""
        self._sharded.close()
        self._checkpointer.close()

    def get_lr(self) -> list[float]:
        return [] if self.optimizer is None else [group["lr"] for group in self.optimizer.param_groups]

    def get_global_grad_norm(self) -> float | None:
        """The last step's gradient norm, unscaled and before clipping."""
        return self._trainer().grad_norm

    def was_step_applied(self) -> bool:
        """Whether the latest call of `step` changed the weights."""
        return self._step_applied

    def train_batch_size(self) -> int:
        return self._batch.total

    def train_micro_batch_size_per_gpu(self) -> int:
        return self._batch.micro

    def gradient_accumulation_steps(self) -> int:
        return self._batch.accumulation

    def gradient_clipping(self) -> float:
        return self._settings.gradient_clipping

    def steps_per_print(self) -> int | None:
        return self._settings.steps_per_print

    def fp16_enabled(self) -> bool:
        return self._settings.fp16.enabled

    def bfloat16_enabled(self) -> bool:
        return self._settings.bf16.enabled

    def zero_optimization(self) -> bool:
        return self._sharded.zero.stage > 0

    def zero_optimization_stage(self) -> int:
        return self._sharded.zero.stage

    def zero_cpu_offload(self) -> bool:
        offload = self._sharded.zero.optimizer_offload
        return offload is not None and offload.device == "cpu"

    def zero_use_cpu_optimizer(self) -> bool:
        return self._sharded.zero.optimizer_offload is not None

    def _trainer(self) -> Trainer:
        trainer = trainer_of(self._sharded)
        if trainer is None:
            raise PhaseError(
                "This engine cannot train: it has no optimizer, or was destroyed or replaced by a later initialize. "
                "Give initialize an optimizer, or name one in the config."
            )
        return trainer

    def _micro_batch(self) -> MicroBatch:
        is_last = self._syncing and self.is_gradient_accumulation_boundary()
        return MicroBatch(is_last, declared_not_last=self._forced_boundary is False)

    def _run_state(self) -> RunState:
        return RunState(
            model=self._sharded,
            trainer=trainer_of(self._sharded),
            config=self._settings,
            batch=self._batch,
            scheduler=self.lr_scheduler,
            sampler=getattr(self.training_dataloader, "sampler", None),
            steps=self.global_steps,
            skipped_steps=self.skipped_steps,
            samples=self.global_samples,
        )

    def _take_step(self, trainer: Trainer, lr_kwargs: dict[str, Any]) -> None:
        with self._timers.time("step"):
            self._step_applied = trainer.step()
        self._sharded.warn_of_new_parameters()
        self.global_steps += 1
        self.global_samples += self._batch.total
        if not self._step_applied:
            self.skipped_steps += 1
            scale = f" The loss scale is now {trainer.scaler.scale:g}." if trainer.scaler.dynamic else ""
            warn(f"Step {self.global_steps} was skipped on every rank: a gradient is not finite.{scale}")
        elif self.lr_scheduler is not None:
            self.lr_scheduler.step(**lr_kwargs)
        if self.global_steps == 1 and self._settings.activation_checkpointing is not None:
            checkpointing.warn_if_unused()
        every = self._settings.steps_per_print or int(self._settings.wall_clock_breakdown)
        if every and self.global_steps % every == 0:
            facts = [f"lr {self.get_lr()}", f"gradient norm {trainer.grad_norm:.4g}", f"skipped {self.skipped_steps}"]
            log_dist(f"Step {self.global_steps}: {', '.join(facts + self._timers.take())}")


class _Timers:
    """For `wall_clock_breakdown`."""

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self._seconds: dict[str, float] = defaultdict(float)

    @contextmanager
    def time(self, name: str) -> Iterator[None]:
        if not self._enabled:
            yield
            return
        get_accelerator().synchronize()
        start = time.perf_counter()
        yield
        get_accelerator().synchronize()
        self._seconds[name] += time.perf_counter() - start

    def take(self) -> list[str]:
        """The totals since the last call."""
        seconds, self._seconds = self._seconds, defaultdict(float)
        return [f"{name} {1000 * total:.1f} ms" for name, total in seconds.items()]
