"""A step that the Hugging Face Trainer saved without DeepSpeed, as it would have saved it under DeepSpeed."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ....catalog import Catalog, Group
from ....errors import ExportRefused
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
    """In the model's order, which is the catalog's."""
    moved = {p.name: replace(p, group=0) for p in catalog.stored if p.group is not None}
    places = {name: place for place, name in enumerate(moved)}
    if any(list(group.order) != sorted(group.order, key=places.__getitem__) for group in catalog.groups):
        raise ExportRefused(
            f"{catalog.path} does not give the order of all the model's parameters, which an optimizer that the "
            "DeepSpeed config names would need. Remove `optimizer` from the config.",
            "optimizer_unavailable",
            option="ds_config",
        )
    parameters = {name: moved.get(parameter.name, parameter) for name, parameter in catalog.parameters.items()}
    return replace(
        catalog, parameters=parameters, groups=(Group(catalog.groups[number].hyperparameters, tuple(moved)),)
    )
