"""Matches a checkpoint's names and optimizer states to a live engine, before anything is changed."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ckptsvc.catalog import Catalog, Parameter
from ckptsvc.catalog.wrappers import NameIndex
from ckptsvc.pytorch.model import in_layout_of
from ckptsvc.pytorch.values import like, restored_hyperparameters
from ckptsvc.transforms.base import with_names
from ckptsvc.wording import some

from ..errors import CheckpointError
from ..ops.adam import FusedAdam
from ..sharding.shard import Shard, shard_of
from ..training.elementwise import is_known, sample_state
from ..training.trainer import Trainer
from .state import EXTRA_STATE, StateEntries


@dataclass
class LoadPlan:
    parameters: dict[Shard, Parameter] = field(default_factory=dict)
    buffers: dict[str, Parameter] = field(default_factory=dict)
    scalars: dict[Shard, dict[str, Any]] = field(default_factory=dict)
    """For each shard whose optimizer state is restored, its scalar states such as `step`."""
    hyperparameters: list[dict[str, Any]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def with_live_names(catalog: Catalog, module: nn.Module, entries: StateEntries) -> Catalog:
    """Another trainer's checkpoint may have saved names, its own layout, or other wrappers than the live model."""
    if catalog.format in ("deepspeed", "native"):
        return catalog
    catalog = in_layout_of(module, entries.first_names, catalog)
    index = NameIndex(catalog.parameters)
    live = {found: name for name in entries.first_names if (found := index.find(name))}
    return with_names(
        catalog, {name: name if name in entries.first_names else live.get(name, name) for name in catalog.parameters}
    )


def match_names(catalog: Catalog, entries: StateEntries, strict: bool) -> LoadPlan:
    plan = LoadPlan()
    saved: dict[str, list[Parameter]] = {first: [] for first in entries.tensors}
    for name, first in entries.first_names.items():
        if name in catalog.parameters:
            saved[first].append(catalog.parameters[name])
    missing: list[str] = []
    left_out: list[str] = []
    wrong_shape: list[str] = []
    for name, tensor in entries.tensors.items():
        if not saved[name]:
            (left_out if name in catalog.missing and not tensor.requires_grad else missing).append(name)
            continue
        parameter, shape = saved[name][0], tuple(tensor.shape)
        if parameter.weight.shape != shape and not name.endswith(EXTRA_STATE):
            wrong_shape.append(f"{name} ({parameter.weight.shape} saved, {shape} in the model)")
        elif len({other.name for other in saved[name]}) > 1 and catalog.format != "safetensors":
            wrong_shape.append(
                f"{' and '.join(other.name for other in saved[name])} (tied in the model, but saved apart)"
            )
        elif shard := shard_of(tensor):
            plan.parameters[shard] = parameter
        else:
            plan.buffers[name] = parameter
    used = {parameter.name for parameters in saved.values() for parameter in parameters}
    extra = [p.name for p in catalog.stored if p.name not in used and p.name not in entries.others]
    found = {"Different shape": wrong_shape, "Missing from the checkpoint": missing, "Not in the model": extra}
    details = " ".join(f"{kind}: {some(names, 20)}." for kind, names in found.items() if names)
    if wrong_shape or (strict and details):
        hint = "Build the model as it was saved." if wrong_shape else "To load the rest, pass load_module_strict=False."
        raise CheckpointError(f"{catalog.path} does not fit the model, and nothing was loaded. {details} {hint}")
    if details:
        plan.warnings.append(f"Only a part of the model was loaded. {details}")
    if left_out:
        plan.warnings.append(f"These frozen weights were not saved, and keep their current values: {some(left_out)}.")
    return plan


def match_optimizer(catalog: Catalog, trainer: Trainer, plan: LoadPlan) -> None:
    hint = "Use the optimizer that saved it, or pass load_optimizer_states=False."
    if catalog.optimizer_problem or not catalog.groups:
        problem = catalog.optimizer_problem or "it holds none"
        raise CheckpointError(f"The optimizer state of {catalog.path} cannot be loaded: {problem}. {hint}")
    optimizer = trainer.updater.optimizer
    fresh = []
    for number, (group, shards) in enumerate(zip(optimizer.param_groups, trainer.updater.groups, strict=True)):
        loaded = {shard: plan.parameters[shard] for shard in shards if shard in plan.parameters}
        trained = {shard: parameter for shard, parameter in loaded.items() if parameter.group is not None}
        fresh += [s.name for s in loaded.keys() - trained.keys() if s.param.requires_grad and s.split.numel]
        sample = sample_state(optimizer, group)
        for shard, parameter in trained.items():
            held = {*parameter.states, *parameter.scalars}
            if held and sample is not None and (sample.keys() - held or (is_known(optimizer) and held - sample.keys())):
                raise CheckpointError(
                    f"{shard.name} was saved with the optimizer states {some(sorted(held))}, but "
                    f"{type(optimizer).__name__} keeps {some(sorted(sample)) or 'none'}. {hint}"
                )
            if shard.split.ranks > 1 and any(state.shape != tuple(shard.shape) for state in parameter.states.values()):
                raise CheckpointError(f"The optimizer state of {shard.name} is not shaped like it. {hint}")
            plan.scalars[shard] = {key: _scalar(key, value, sample) for key, value in parameter.scalars.items()}
        sources = {parameter.group for parameter in trained.values() if parameter.group is not None}
        if not sources and len(catalog.groups) == len(optimizer.param_groups):
            sources = {number}
        plan.hyperparameters.append(_hyperparameters(catalog, sources, number, group, plan))
    uncorrected = any(not settings.get("bias_correction", True) for settings in plan.hyperparameters)
    if uncorrected and isinstance(optimizer, torch.optim.Adam) and not isinstance(optimizer, FusedAdam):
        plan.warnings.append(
            "The run had bias_correction turned off, and torch's Adam always applies it. Use ops.adam.FusedAdam."
        )
    if fresh:
        plan.warnings.append(
            f"These parameters were not being trained, and have no saved state: {some(sorted(fresh))}."
        )
    unused = [s.name for s, parameter in plan.parameters.items() if parameter.states and s not in plan.scalars]
    if unused:
        plan.warnings.append(f"These parameters are not in the optimizer, so their state is dropped: {some(unused)}.")


def _scalar(key: str, value: Any, sample: dict[str, Any] | None) -> Any:
    usual = torch.zeros((), device="cpu") if key == "step" else None
    live = usual if sample is None else sample.get(key)
    return like(value, live) if isinstance(live, Tensor | float | tuple) else value


def _hyperparameters(
    catalog: Catalog, sources: set[int], number: int, live: dict[str, Any], plan: LoadPlan
) -> dict[str, Any]:
    options = [dict(catalog.groups[source].hyperparameters) for source in sorted(sources)]
    if not options:
        return {}
    differing = [key for key in options[0] if any(option.get(key) != options[0][key] for option in options)]
    if differing:
        plan.warnings.append(
            f"Group {number} joins saved groups that differ in {some(differing)}, which stay as configured."
        )
    return restored_hyperparameters({key: value for key, value in options[0].items() if key not in differing}, live)
