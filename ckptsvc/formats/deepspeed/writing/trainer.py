"""A step that the Hugging Face Trainer saved without DeepSpeed, as it would have saved it under DeepSpeed."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ....catalog import Catalog, Group
from ...param_groups import trained_by_group
from ...trainer_files import TrainerFiles
from .target import Target


def for_trainer(catalog: Catalog, target: Target, beside: TrainerFiles) -> tuple[Catalog, dict[str, Any] | None]:
    """The catalog with the groups that the optimizer will have, and the scheduler's state for those."""
    kept = [number for number, members in enumerate(trained_by_group(catalog)) if members]  # DeepSpeed drops the rest
    if "optimizer" in target.config and len(kept) > 1:
        catalog, kept = _in_one_group(catalog, kept[0]), kept[:1]
        target.warnings.append(
            "The config names an optimizer, to which the Trainer gives all parameters as one group. So biases and "
            "norms now get the weight decay of the others. To keep the two groups, remove `optimizer` from the config."
        )
    scheduler = beside.scheduler(kept)
    if scheduler and type(done := scheduler.get("last_epoch")) is int:
        scheduler["last_batch_iteration"] = done - 1  # all that DeepSpeed's own schedulers load
    return catalog, scheduler


def _in_one_group(catalog: Catalog, number: int) -> Catalog:
    moved = {p.name: replace(p, group=0) for p in catalog.stored if p.group is not None}
    parameters = {name: moved.get(parameter.name, parameter) for name, parameter in catalog.parameters.items()}
    return replace(
        catalog, parameters=parameters, groups=(Group(catalog.groups[number].hyperparameters, tuple(moved)),)
    )
