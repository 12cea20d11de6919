"""The order of each group's parameters. DeepSpeed loads optimizer state by position, and checks no names."""

from __future__ import annotations

from dataclasses import replace

from ....catalog import Catalog
from ....wording import some
from ...param_groups import trained_by_group
from .passthrough import ZERO_FORMATS


def in_resuming_order(catalog: Catalog, is_trainers: bool, warnings: list[str]) -> Catalog:
    """FSDP1 records the order of its flat buffers, and the script that resumes will list the model's parameters."""
    if catalog.format in ZERO_FORMATS and not catalog.training.model_parallel:
        return catalog
    in_model_order = replace(catalog, groups=tuple(replace(group, order=()) for group in catalog.groups))
    if catalog.format == "verl" or (is_trainers and catalog.format == "dcp"):  # these two list `model.parameters()`
        return in_model_order
    members = _names(catalog)
    listed = "; ".join(f"group {number} has {some(names, 3)}" for number, names in enumerate(members) if names)
    groups = zip(catalog.groups, members, strict=True)
    if not is_trainers and any(len(names) > 1 and (group.is_model_order or not group.order) for group, names in groups):
        warnings.append(
            "The checkpoint does not record the order of its optimizer's parameters, and DeepSpeed loads them by "
            f"position. The output is right only if the script lists each group in the model's order: {listed}."
        )
    elif catalog.format == "dcp" and members != _names(in_model_order):
        warnings.append(
            "The optimizer's parameters were saved in another order than the model's, as FSDP1 saves them without "
            f"use_orig_params. DeepSpeed loads by position, so the script must list them in the saved order: {listed}. "
            "For the model's order, reshard an export that has the optimizer's state."
        )
    return catalog


def _names(catalog: Catalog) -> list[list[str]]:
    return [[parameter.name for parameter in group] for group in trained_by_group(catalog)]
