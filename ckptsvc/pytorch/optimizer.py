"""Matching a live torch optimizer to a catalog's, by the names of its parameters and so in any order."""

from __future__ import annotations

from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from ..catalog import Catalog, Parameter
from ..errors import ExportRefused, ModelMismatch
from ..reading import TensorReader
from ..wording import some
from .model import LiveTensor, Match
from .reading import new_like
from .values import restored_hyperparameters

# If the saved optimizer has one of these and the live one does not, they are of different classes.
_DISTINCTIVE_KEYS = {"betas", "momentum", "alpha", "rho", "lr_decay", "etas", "lambd"}


class OptimizerMatch:
    def __init__(self, optimizer: Optimizer, match: Match, tensors: list[LiveTensor], strict: bool) -> None:
        """Raises if the two do not fit. It changes nothing."""
        self._optimizer = optimizer
        self._catalog = catalog = match.catalog
        _require_optimizer_state(catalog)
        given = {id(p): p for group in optimizer.param_groups for p in group["params"]}
        names = {id(live.tensor): live.names[0] for live in tensors}
        pairs = ((id(live.tensor), parameter) for live, parameter in match.pairs if parameter.group is not None)
        self._saved = {key: parameter for key, parameter in pairs if key in given}
        trained = [parameter for parameter in catalog.stored if parameter.group is not None]
        if unmatched := [key for key, p in given.items() if key not in self._saved and p.requires_grad and p.numel()]:
            if conflicts := [
                text for text in match.conflicts if any(names.get(key, "\0") in text for key in unmatched)
            ]:
                raise ModelMismatch(f"{catalog.path} does not fit the shapes of the model: {some(conflicts, 4)}.")
            lacking = sorted(names.get(key, "a tensor outside the model") for key in unmatched)
            raise ModelMismatch(
                f"{catalog.path} has no optimizer state for {some(lacking, 4)}; its names are like "
                f"{some([parameter.name for parameter in trained], 3)}. Pass the model that has those names, or add "
                "new parameters with add_param_group afterwards."
            )
        used = {id(parameter.states) for parameter in self._saved.values()}  # the copies of a tied weight share them
        if strict and (unused := [parameter.name for parameter in trained if id(parameter.states) not in used]):
            raise ModelMismatch(
                f"{catalog.path} has optimizer state for {some(unused, 4)}, which the optimizer was not given. Give "
                "it those too, or use load_into with strict=False."
            )
        for key, parameter in self._saved.items():
            odd = [state for state, tensor in parameter.states.items() if tensor.shape != parameter.weight.shape]
            if odd and isinstance(given[key], DTensor):
                raise ModelMismatch(f"{some(odd)} of {parameter.name} cannot be sharded: it has another shape.")
        self._settings = list(map(self._hyperparameters, optimizer.param_groups))

    def read(self, reader: TensorReader) -> dict[str, Any]:
        """The argument for the optimizer's `load_state_dict`."""
        state_dict = self._optimizer.state_dict()
        state_dict["state"] = states = {}
        for live, group, settings in zip(
            self._optimizer.param_groups, state_dict["param_groups"], self._settings, strict=True
        ):
            group.update(settings)
            for index, tensor in zip(group["params"], live["params"], strict=True):
                if (parameter := self._saved.get(id(tensor))) and (parameter.states or parameter.scalars):
                    states[index] = self._state(parameter, tensor, reader)
        return state_dict

    def _state(self, parameter: Parameter, tensor: torch.Tensor, reader: TensorReader) -> dict[str, Any]:
        scalars = dict(parameter.scalars)
        if "exp_avg_sq" in parameter.states and (step := self._catalog.step_of(parameter)) is not None:
            scalars.setdefault("step", step)
        return scalars | {name: new_like(tensor, state, reader) for name, state in parameter.states.items()}

    def _hyperparameters(self, live: dict[str, Any]) -> dict[str, Any]:
        """A live group may join saved groups that differ only in what this optimizer does not use."""
        catalog = self._catalog
        members = {p.group: p for tensor in live["params"] if (p := self._saved.get(id(tensor)))}
        if not members:
            return {}
        first, *others = members.values()
        settings = catalog.hyperparameters(first)
        for other in others:
            differing = {key for key, value in settings.items() if catalog.hyperparameters(other).get(key) != value}
            if used := sorted(differing & {*self._optimizer.defaults, "initial_lr"}):
                raise ModelMismatch(
                    f"{first.name} and {other.name} are in one group of the optimizer, but had different "
                    f"hyperparameters in {catalog.path}: {some(used)}. Group the parameters as the run did: "
                    "`ckptsvc inspect` shows how."
                )
            settings = {key: value for key, value in settings.items() if key not in differing}
        if unknown := sorted(settings.keys() & _DISTINCTIVE_KEYS - live.keys()):
            raise ModelMismatch(
                f"{catalog.path} is from an optimizer with {some(unknown)}. Use the kind that the run used."
            )
        return restored_hyperparameters(settings, live)


def _require_optimizer_state(catalog: Catalog) -> None:
    catalog.require_optimizer_names()
    if not catalog.groups:
        problem = "holds no optimizer state. An export has it only if it was made with --optimizer"
        if catalog.no_optimizer_reason:
            problem = f"has no optimizer state for this model: {catalog.no_optimizer_reason}"
        raise ExportRefused(f"{catalog.path} {problem}.", "optimizer_unavailable")
