"""Builds the optimizer and the scheduler that a config names."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from . import lr_schedules
from .config import Component
from .config.loading import did_you_mean
from .errors import ConfigError
from .ops.adam import FusedAdam
from .ops.lion import FusedLion

_UNSUPPORTED = ("lamb", "onebitadam", "onebitlamb", "zerooneadam", "muadam", "muadamw", "musgd", "muon")


def build_optimizer(component: Component, params: list[Any]) -> Optimizer:
    kind = component.type.strip().lower()
    options = dict(component.params)
    if kind in _UNSUPPORTED:
        raise ConfigError(
            f"optimizer.type {component.type} is not implemented: it works on whole tensors or compresses gradients, "
            "so sharding would change its results. Use AdamW, or pass your own optimizer with stage 0."
        )
    if "max_grad_norm" in options:
        raise ConfigError("optimizer.params.max_grad_norm is not a setting. Use gradient_clipping, at the top level.")
    classes = _subclasses(torch.optim, Optimizer) | {"Adam": FusedAdam, "AdamW": FusedAdam, "Lion": FusedLion}
    if kind in ("adam", "adamw"):
        for choice_of_kernel in ("fused", "foreach"):
            options.pop(choice_of_kernel, None)
        if kind == "adamw":
            options["adam_w_mode"] = True
        if options.pop("torch_adam", False) and options.get("adam_w_mode", True):
            options.setdefault("weight_decay", 0.01)  # the default of torch's AdamW, which DeepSpeed builds
    optimizer: Optimizer = _build("optimizer", component.type, classes, params, options)
    return optimizer


def build_scheduler(component: Component, optimizer: Optimizer) -> Any:
    classes = {name: getattr(lr_schedules, name) for name in lr_schedules.__all__}
    classes |= _subclasses(torch.optim.lr_scheduler, torch.optim.lr_scheduler.LRScheduler)
    return _build("scheduler", component.type, classes, optimizer, component.params)


def _subclasses(module: Any, base: type) -> dict[str, Any]:
    found = {name: getattr(module, name) for name in module.__all__}
    return {name: cls for name, cls in found.items() if inspect.isclass(cls) and base in cls.__mro__[1:]}


def _build(block: str, kind: str, classes: Mapping[str, Any], first: Any, options: Mapping[str, Any]) -> Any:
    cls = next((cls for name, cls in classes.items() if name.lower() == kind.strip().lower()), None)
    if cls is None:
        raise ConfigError(f"{block}.type {kind!r} is not known. {did_you_mean(kind, classes)}")
    accepted = dict(list(inspect.signature(cls).parameters.items())[1:])
    arguments = {key: value for key, value in options.items() if value is not None}
    for key, value in arguments.items():
        if key not in accepted:
            guess = {"learning_rate": "lr"}.get(key, key)
            raise ConfigError(f"{block}.params.{key} is not a setting of {kind}. {did_you_mean(guess, accepted)}")
        if isinstance(value, str) and isinstance(accepted[key].default, int | float | tuple):
            raise ConfigError(f"{block}.params.{key} is {value!r}, but it should be like {accepted[key].default}.")
    for key, parameter in accepted.items():
        if parameter.default is parameter.empty and key not in arguments:
            raise ConfigError(f"{block}.params.{key} is missing, and {kind} has no default for it. Add it.")
    try:
        return cls(first, **arguments)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"{block}.params are not valid for {kind}: {error}") from error
