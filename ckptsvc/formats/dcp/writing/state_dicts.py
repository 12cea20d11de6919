"""A catalog as the two dicts that `get_state_dict` gives for a model and its torch optimizer."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ....catalog import Catalog, Json, Parameter, Tensor
from ....catalog.wrappers import is_peft_name, unwrapped, without_adapter_name
from ....errors import ExportRefused
from ....wording import some
from ...param_groups import hyperparameters, trained_by_group
from ...torchfile.fields import lookup
from ...torchfile.new_tensors import scalar
from .files import Zeros

# `dcp.load` fails if the live optimizer has a setting that was not saved, and ignores the saved ones that it lacks.
_TORCH_DEFAULTS = {"maximize": False, "foreach": None, "capturable": False, "differentiable": False, "fused": None}


def model_state_dict(catalog: Catalog, adapter_as_saved: bool) -> dict[str, Tensor]:
    """Accelerate saves a PEFT model's weights without the adapter's name, and its optimizer's state with it."""
    weights: dict[str, Tensor] = {}
    for stored, parameter in catalog.parameters.items():
        name = unwrapped(stored)
        name = without_adapter_name(name) if adapter_as_saved and is_peft_name(name) else name
        if weights.setdefault(name, parameter.weight) is not parameter.weight:
            raise ExportRefused(f"{stored} and another tensor would both be named {name}.", "name_collision")
    return weights


def optimizer_state_dict(catalog: Catalog, config: Mapping[str, Json], warnings: list[str]) -> dict[str, Any]:
    states: dict[str, dict[str, Any]] = {}
    groups, fresh = [], []
    for group, parameters in zip(catalog.groups, trained_by_group(catalog), strict=True):
        model = max(parameters, key=lambda parameter: len(parameter.states), default=None)
        for parameter in parameters:
            if model and model.states and not parameter.states:
                fresh.append(parameter.name)
                states[unwrapped(parameter.name)] = _initial_state(parameter, model)
            elif state := _state(catalog, parameter):
                states[unwrapped(parameter.name)] = state
        settings = hyperparameters(catalog.path, group.hyperparameters, config, warnings)
        names = [unwrapped(parameter.name) for parameter in parameters]
        groups.append(_with_torch_settings(settings, catalog, config, warnings) | {"params": names})
    if fresh:
        warnings.append(f"The checkpoint has no optimizer state for {some(fresh, 4)}, which starts from zero.")
    return {"state": states, "param_groups": groups}


def _state(catalog: Catalog, parameter: Parameter) -> dict[str, Any]:
    """torch's optimizers keep their counters in tensors, where DeepSpeed's keep a number."""
    scalars = dict(parameter.scalars)
    if "exp_avg_sq" in parameter.states and (step := catalog.step_of(parameter)) is not None:
        scalars.setdefault("step", step)
    counters = {key: scalar(value) if type(value) in (int, float) else value for key, value in scalars.items()}
    return {**counters, **parameter.states}


def _initial_state(parameter: Parameter, like: Parameter) -> dict[str, Any]:
    """`get_state_dict` creates a state for every parameter of the optimizer, so `dcp.load` looks for one."""
    return {
        "step": scalar(0),
        **{key: Zeros(parameter.weight.shape, state.dtype) for key, state in like.states.items()},
    }


def _with_torch_settings(
    saved: dict[str, Any], catalog: Catalog, config: Mapping[str, Json], warnings: list[str]
) -> dict[str, Any]:
    peak = saved.get("max_lr", lookup(config, "optimizer", "params", "lr"))
    added = _TORCH_DEFAULTS | {"initial_lr": peak if type(peak) is float else saved["lr"]}  # a scheduler adds this one
    if "betas" in saved:
        added["amsgrad"] = False
        if "decoupled_weight_decay" not in saved:
            added["decoupled_weight_decay"] = (decoupled := _is_adamw(catalog, config)) is not False
            if decoupled is None and saved.get("weight_decay"):
                warnings.append(
                    "The checkpoint does not say whether its optimizer was Adam or AdamW. AdamW is assumed."
                )
    if saved.get("bias_correction") in (False, 0):
        warnings.append("The run had bias_correction turned off, and torch's Adam always applies it.")
    return saved | {key: value for key, value in added.items() if key not in saved}


def _is_adamw(catalog: Catalog, config: Mapping[str, Json]) -> bool | None:
    """The Adam kernels of DeepSpeed and Megatron keep this outside their groups. None if nothing else records it."""
    kind = str(lookup(config, "optimizer", "type")).lower()
    if kind in ("adam", "adamw"):
        return kind == "adamw" or lookup(config, "optimizer", "params", "adam_w_mode") is not False
    settings = catalog.training.model_settings
    return settings.get("decoupled_weight_decay") is not False if settings.get("optimizer") == "adam" else None
