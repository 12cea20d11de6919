"""Loads the optimizer state of a sharded run into an ordinary torch optimizer, in one process."""

import os
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ckptsvc.catalog import Catalog, Parameter
from ckptsvc.catalog.wrappers import unwrapped, without_adapter_name
from ckptsvc.errors import CkptsvcError
from ckptsvc.formats import ReadOptions, open_source
from ckptsvc.reading import ChecksumVerifier, UnreadBytes
from ckptsvc.storage import Store
from ckptsvc.wording import some

from ..errors import CheckpointError
from .matching import restored_hyperparameters
from .reading import TorchReader

# If the saved optimizer has one of these and the live one does not, they are of different classes.
_DISTINCTIVE_KEYS = {"betas", "momentum", "alpha", "rho", "lr_decay", "etas", "lambd"}


def load_optimizer(
    optimizer: Optimizer, model: nn.Module, source: str | os.PathLike[str], *, key: str | None = None
) -> int | None:
    """Give `optimizer` the states, step counts and hyperparameters in `source`, and return the run's step.

    `source` is an export made with `--optimizer`, or any checkpoint that ckptsvc reads. Parameters are matched by
    their names in `model`, so their order does not matter. The model's weights are left alone. If anything does not
    match, `CheckpointError` is raised and the optimizer is unchanged. `key` chooses one of several models.
    """
    _require_plain_parameters(optimizer, model)
    store = Store()
    try:
        catalog = open_source(store, os.path.expanduser(source), options=ReadOptions(key=key)).catalog
        optimizer.load_state_dict(_read_state_dict(store, catalog, optimizer, model))
    except CkptsvcError as error:
        raise CheckpointError(str(error)) from error
    return catalog.training.step


def _require_plain_parameters(optimizer: Optimizer, model: nn.Module) -> None:
    from torch.distributed.tensor import DTensor  # slow to import

    given = {id(param) for group in optimizer.param_groups for param in group["params"] if isinstance(param, DTensor)}
    if given:
        names = [name for name, param in model.named_parameters() if id(param) in given] or ["some parameters"]
        raise CheckpointError(
            "load_optimizer does not support DTensor parameters, which FSDP2 and tensor parallelism use: "
            f"{some(names, 3)}. The optimizer is unchanged. Give it a model and an optimizer that are not sharded."
        )


def _read_state_dict(store: Store, catalog: Catalog, optimizer: Optimizer, model: nn.Module) -> dict[str, Any]:
    catalog.require_optimizer_names()
    if not catalog.groups:
        if catalog.no_optimizer_reason:
            raise CheckpointError(
                f"{catalog.path} has no optimizer state for this model: {catalog.no_optimizer_reason}."
            )
        raise CheckpointError(f"{catalog.path} holds no optimizer state. Export with --optimizer.")
    saved = _match(optimizer, model, catalog)
    state_dict = optimizer.state_dict()
    state_dict["state"] = {}
    verifier = ChecksumVerifier(catalog.checksums)
    with store.reader() as reader:
        tensors = TorchReader(reader, verifier)
        for live, group in zip(optimizer.param_groups, state_dict["param_groups"], strict=True):
            members = {index: saved[p] for index, p in zip(group["params"], live["params"], strict=True) if p in saved}
            group.update(_hyperparameters(catalog, list(members.values()), live))
            for index, parameter in members.items():
                states = {name: tensors.full(tensor) for name, tensor in parameter.states.items()}
                if states or parameter.scalars:
                    state_dict["state"][index] = {**parameter.scalars, **states}
        verifier.finish(reader, UnreadBytes.READ)
    return state_dict


def _match(optimizer: Optimizer, model: nn.Module, catalog: Catalog) -> dict[torch.Tensor, Parameter]:
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        model = model.module
    trained = {
        unwrapped(name): parameter for name, parameter in catalog.parameters.items() if parameter.group is not None
    }
    given = {parameter for group in optimizer.param_groups for parameter in group["params"]}
    names: dict[torch.Tensor, str] = {}
    saved: dict[torch.Tensor, Parameter] = {}
    for name, live in model.named_parameters(remove_duplicate=False):
        names.setdefault(live, name)
        found = trained.get(unwrapped(name)) or trained.get(without_adapter_name(unwrapped(name)))
        if found is not None and live in given:
            if found.weight.shape != tuple(live.shape):
                raise CheckpointError(
                    f"{name} has the shape {list(live.shape)}, and {list(found.weight.shape)} in {catalog.path}."
                )
            saved.setdefault(live, found)
    if unmatched := [p for p in given if p not in saved and p.requires_grad and p.numel()]:
        lacking = sorted(names.get(parameter, "a tensor outside the model") for parameter in unmatched)
        raise CheckpointError(
            f"{catalog.path} has no optimizer state for {some(lacking, 4)}; its names are like {some(trained, 3)}. "
            "Pass the model that has those names, or add new parameters with add_param_group afterwards."
        )
    used = {id(parameter.states) for parameter in saved.values()}  # the copies of a tied weight share their states
    if left := [name for name, parameter in trained.items() if id(parameter.states) not in used]:
        raise CheckpointError(
            f"{catalog.path} has optimizer state for {some(left, 4)}, which the optimizer was not given. Give it those "
            "too, or leave them out of the export with --exclude."
        )
    return saved


def _hyperparameters(catalog: Catalog, members: list[Parameter], live: dict[str, Any]) -> dict[str, Any]:
    if not members:
        return {}
    settings = catalog.hyperparameters(members[0])
    if other := next((p for p in members if catalog.hyperparameters(p) != settings), None):
        raise CheckpointError(
            f"{members[0].name} and {other.name} are in one group of the optimizer, but had different hyperparameters "
            f"in {catalog.path}. Group the parameters as the run did: `ckptsvc inspect` shows how."
        )
    if unknown := sorted(settings.keys() & _DISTINCTIVE_KEYS - live.keys()):
        raise CheckpointError(
            f"{catalog.path} is from an optimizer with {some(unknown)}. Use the kind that the run used."
        )
    return restored_hyperparameters(settings, live)
