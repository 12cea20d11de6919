"""Loads any checkpoint by parameter name. Each rank reads its own fragments, so world size and stage may differ."""

import os
from dataclasses import dataclass
from typing import Any

import torch

from ckptsvc.catalog import Catalog, Parameter
from ckptsvc.formats import open_source, read_extras, sharded_format, walk
from ckptsvc.formats.deepspeed.batch_size import global_batch_size, nearest_batch
from ckptsvc.formats.native.names import MANIFEST
from ckptsvc.formats.native.reader import read_part
from ckptsvc.formats.run_files import LATEST, LATEST_ITERATION, TRAINER_STATE, read_tag
from ckptsvc.formats.safetensors.conventions import OPTIMIZER_JSON
from ckptsvc.pytorch.values import like, torch_dtype
from ckptsvc.reading import ChecksumVerifier, UnreadBytes
from ckptsvc.reading.shared_checksums import SharedChecksums
from ckptsvc.storage import Store
from ckptsvc.wording import some

from ..data import EpochSampler
from ..errors import CheckpointError, PhaseError
from ..log import log_dist, warn
from ..lr_schedules import set_hyperparameters
from ..sharding.shard import Shard
from .coordinator import Coordinator
from .matching import match_names, match_optimizer, with_live_names
from .reading import TorchReader
from .state import EXTRA_STATE, RunState, file_index, restore_rng, state_entries

# Other trainers' `latest`, and the files that show a folder to be one step of the Trainer's or an export with states.
_NAMES_A_STEP = {LATEST_ITERATION, TRAINER_STATE, OPTIMIZER_JSON}


@dataclass(frozen=True)
class LoadOptions:
    strict: bool
    optimizer: bool
    scheduler: bool
    progress: bool  # counters and random state


def load(
    live: RunState, coordinator: Coordinator, run: str, tag: str | None, options: LoadOptions
) -> tuple[str, Any] | None:
    """The step folder and its client state, or None if the run has saved nothing yet."""
    model = live.model
    if any(shard.unsharded for shard in model.shards.values()):
        raise PhaseError("load_checkpoint was called inside GatheredParameters. Call it after that block.")
    doing = f"Loading from {run}"
    folder, dp_roots = coordinator.run(doing, lambda: live.dp_root, lambda all: [_find(run, tag), sorted(set(all))])
    if folder is None:
        return None
    plans: list[_Loading] = []

    def plan() -> str:
        catalog = _open(folder, dp_roots.index(live.dp_root), len(dp_roots))
        plans.append(_Loading(live, catalog, options))
        return catalog.path

    coordinator.run(doing, plan)
    try:
        coordinator.run(doing, plans[0].apply, plans[0].checksums.verify)
    except CheckpointError as error:
        raise CheckpointError(
            f"{error} The engine is partly loaded: load another checkpoint before using it."
        ) from error
    model.gather_replicas()
    for warning in plans[0].warnings:
        warn(warning)
    log_dist(f"Loaded {folder}")
    return folder, plans[0].client_state


def _find(run: str, tag: str | None) -> str | None:
    store = Store()
    listing = store.listing(run) if store.is_folder(run) else None
    if tag is None and not (listing and LATEST in listing.files):
        if sharded_format(listing) if listing else store.exists(run):
            return run  # a step folder, or a file
        if listing and not _NAMES_A_STEP.isdisjoint(listing.files):
            return run
        steps = [os.path.relpath(step.path, run) for step in walk(store, listing, deepest=2)] if listing else []
        choices = f" To load one of its steps, pass its tag: {some(steps)}." if steps else ""
        warn(f"{run} has no `latest` file, so nothing was loaded.{choices}")
        return None
    named = tag or read_tag(store, os.path.join(run, LATEST))
    if named and named.isprintable() and store.is_folder(os.path.join(run, named)):
        return os.path.join(run, named)
    return open_source(store, run, tag=tag).catalog.path  # which lists the steps if it fails


def _open(folder: str, part: int, parts: int) -> Catalog:
    store = Store()
    if store.exists(os.path.join(folder, MANIFEST)):
        return read_part(store, [store.listing(folder)], part, parts)
    catalog = open_source(store, folder).catalog
    if parts > 1:
        raise CheckpointError(
            f"{folder} holds an unsplit model, and the runtime cannot know how the mpu would split it."
        )
    return catalog


class _Loading:
    def __init__(self, live: RunState, catalog: Catalog, options: LoadOptions) -> None:
        """Match the checkpoint to the engine, and raise if they differ. Nothing is changed before `apply`."""
        self._live = live
        self._entries = state_entries(live.model)
        self._catalog = catalog = with_live_names(catalog, live.model.module, self._entries)
        self._options = options
        self._store = Store()
        self.checksums = SharedChecksums(catalog)
        self._plan = match_names(catalog, self._entries, options.strict)
        self._trainer = live.trainer
        if options.optimizer and self._trainer is not None:
            match_optimizer(catalog, self._trainer, self._plan)
        dp_group = live.model.dp_group
        self._same_ranks = catalog.training.world_size == dp_group.size
        extras = read_extras(self._store, catalog, dp_group.rank if self._same_ranks else 0)
        if self._same_ranks and (group_size := extras.position.get("shard_group_size")):
            extras = read_extras(self._store, catalog, file_index(dp_group.rank, dp_group.size, group_size))
        self._extras = extras
        with self._store.reader() as reader:
            tensors = TorchReader(reader, verifier := ChecksumVerifier(extras.checksums))
            trees = [extras.client_state, extras.scheduler, extras.module, extras.random]
            self.client_state, self._scheduler, self._module, self._random = tensors.tree(trees)
            verifier.finish(reader, UnreadBytes.READ_IF_CHEAP)
        self.warnings = [*catalog.warnings, *self._plan.warnings, *self._check_scheduler(), *self._other_warnings()]

    def apply(self) -> Any:
        """Load this rank's state. Returns its checksum report for `checksums.verify`."""
        live, trainer = self._live, self._trainer
        live.model.sync_from_params()
        with self._store.reader() as reader, torch.no_grad():
            tensors = TorchReader(reader, self.checksums.verifier)
            for shard, parameter in self._plan.parameters.items():
                self._load_parameter(tensors, shard, parameter)
            buffers = {name: p for name, p in self._plan.buffers.items() if name not in self._module}
            for name, parameter in buffers.items():
                self._set_entry(name, tensors.full(parameter.weight))
            report = self.checksums.report(reader)
            for name in self._module.keys() & {*self._plan.buffers, *self._entries.others}:
                self._set_entry(name, self._module[name])
        groups = trainer.updater.optimizer.param_groups if trainer else []
        if self._options.scheduler and self._scheduler is not None and hasattr(live.scheduler, "load_state_dict"):
            live.scheduler.load_state_dict(like(self._scheduler, live.scheduler.state_dict()))
            # torch's schedulers do not set the learning rate when loaded, and the optimizer's state may not be loaded.
            rates = getattr(live.scheduler, "_last_lr", ())
            for group, rate in zip(groups, rates, strict=False):
                set_hyperparameters(group, {"lr": like(rate, group["lr"])})
        if trainer is not None:
            trainer.zero_grad()
            for group, settings in zip(groups, self._plan.hyperparameters, strict=False):
                set_hyperparameters(group, settings)
            if self._options.optimizer and self._extras.loss_scaler:
                trainer.scaler.load_state_dict(self._extras.loss_scaler)
        if self._options.progress:
            self._restore_progress()
        return report

    def _load_parameter(self, tensors: TorchReader, shard: Shard, parameter: Parameter) -> None:
        restores_state = shard in self._plan.scalars
        if restores_state:  # also if it is frozen now, because the script may unfreeze it
            assert self._trainer is not None
            self._trainer.updater.create_master(shard)
        tensors.read_fragment(parameter.weight, shard.split, shard.master or shard.weight, shard.assign_fragment)
        if self._trainer is None or not restores_state:
            return
        shard.scalars = self._plan.scalars[shard]
        shard.state = {key: buffer for key, buffer in shard.state.items() if key in parameter.states}
        for key, state in parameter.states.items():
            if state.shape == tuple(shard.shape):
                assert shard.master is not None
                dtype = shard.master.dtype if state.dtype.is_float else torch_dtype(state.dtype)
                buffer = self._trainer.updater.state_buffer(shard, key, dtype)
                tensors.read_fragment(state, shard.split, buffer, buffer.write)
            else:
                shard.scalars[key] = tensors.full(state).to(self._live.device)

    def _set_entry(self, name: str, value: Any) -> None:
        if name.endswith(EXTRA_STATE):
            self._live.model.module.get_submodule(name.rpartition(".")[0]).set_extra_state(value)
        elif name in self._entries.tensors:
            self._entries.tensors[name].copy_(value)

    def _restore_progress(self) -> None:
        live, saved = self._live, self._catalog.training
        live.steps, live.skipped_steps = saved.step or 0, saved.skipped_steps or 0
        live.samples = saved.samples or 0
        if self._random and self._same_ranks:
            restore_rng(live.device, self._random)
        sampler, position = live.sampler, self._extras.position
        if position.get("epoch") is not None and isinstance(sampler, EpochSampler):
            sampler.set_epoch(position["epoch"])
        if self._trainer is not None and self._options.optimizer:
            self._trainer.resume(live.steps - live.skipped_steps, position.get("gradient_order"))

    def _check_scheduler(self) -> list[str]:
        scheduler = self._live.scheduler
        if not self._options.scheduler or not hasattr(scheduler, "load_state_dict"):
            return []
        if self._scheduler is None:
            return [f"The checkpoint has no scheduler, so {type(scheduler).__name__} keeps its current state."]
        live, saved = scheduler.state_dict(), self._scheduler
        # Private attributes come and go with torch's releases.
        public = {key for key in live if not str(key).startswith("_")} if isinstance(live, dict) else set()
        if public and not (isinstance(saved, dict) and public <= saved.keys()):
            raise CheckpointError(
                f"{self._catalog.path} was saved with another kind of scheduler than {type(scheduler).__name__}. "
                "Use the same, or pass load_lr_scheduler_states=False."
            )
        return []

    def _other_warnings(self) -> list[str]:
        warnings = []
        if self._extras.unreadable:
            warnings.append(
                f"Pickled objects are never loaded, and become their class names: {some(self._extras.unreadable)}."
            )
        if absent := [name for name in self._entries.others if name not in self._module]:
            warnings.append(f"The checkpoint has no value for {some(absent)}.")
        places = {*self._entries.others, *self._entries.tensors}
        if dropped := [name for name in self._module if name not in places]:
            warnings.append(f"The model has no entries named {some(dropped)}, so they were not loaded.")
        if (
            self._options.progress
            and self._trainer is not None
            and (advice := _batch_advice(self._catalog, self._live))
        ):
            warnings.append(advice)
        return warnings


def _batch_advice(catalog: Catalog, live: RunState) -> str | None:
    saved, now = global_batch_size(catalog.training), live.batch.total
    if saved is None or saved == now:
        return None
    ranks, micro = live.model.dp_group.size, live.batch.micro
    nearest = nearest_batch(saved, ranks, micro)
    change = f"The global batch size was {saved} and is now {now}"
    if nearest.size == now:
        return f"{change}, the nearest on {ranks} ranks."
    aim = "To keep it" if nearest.size == saved else f"For {nearest.size}, the nearest on {ranks} ranks"
    also = "" if nearest.micro == micro else f" with train_micro_batch_size_per_gpu={nearest.micro}"
    return f"{change}. {aim}, set gradient_accumulation_steps={nearest.accumulation}{also}."
