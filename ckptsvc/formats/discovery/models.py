"""Several models in one step: folders side by side, or further state dicts in a script's client state."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ...catalog import Catalog, Parameter, Tensor
from ...errors import NotFound
from ...storage import Store
from ...wording import option, some
from ..errors import DEFAULT_KEY, ambiguous_model, unknown_key
from ..registry import read_extras
from .steps import Step

_ACCELERATE = re.compile(r"pytorch_model(_fsdp)?(_(?P<number>[0-9]+))?")
NAMES_A_STEP = re.compile(
    r"(checkpoint|ckpt|step|iter(ation)?|epoch)[-_= ]?[0-9]|best|last|latest|final|universal|^[0-9]+$", re.IGNORECASE
)
_TORCH_SUFFIX = re.compile(r"\.(pth?|ckpt|bin)$")
_DIGITS = re.compile("[0-9]+")


def models_of_step(store: Store, step: Step, steps: Sequence[Step]) -> list[Step]:
    """The folders in `steps` that hold the models of the same step as `step`. Usually that is `step` alone."""
    if NAMES_A_STEP.search(step.tag):
        return [step]
    parent = os.path.dirname(step.path)
    siblings = [other for other in steps if os.path.dirname(other.path) == parent]
    same = [other for other in siblings if other == step or _are_one_step(store, step, other)]
    models = [other for other in same if not other.tag.startswith("optim")]
    return sorted(models, key=lambda model: model.tag) or [step]


def _are_one_step(store: Store, a: Step, b: Step) -> bool:
    if is_accelerates(a) and is_accelerates(b):
        return True
    if NAMES_A_STEP.search(b.tag):
        return False
    numbers = a.number(store), b.number(store)
    if None not in numbers:
        return numbers[0] == numbers[1]
    return _DIGITS.sub("", a.tag) != _DIGITS.sub("", b.tag)  # model_100 and model_200 are steps


def is_accelerates(step: Step) -> bool:
    return _ACCELERATE.fullmatch(step.tag) is not None


def has_key(step: Step, key: str | None) -> bool:
    """Whether `key` names this folder or file. Accelerate's models also go by their numbers."""
    numbered = _ACCELERATE.fullmatch(step.tag)
    return key in (step.tag, _TORCH_SUFFIX.sub("", step.tag)) or bool(numbered and key == (numbered["number"] or "0"))


def choose_model(models: Sequence[Step], key: str | None) -> Step:
    """The folder that `key` names, or else the one called `model`."""
    if len(models) == 1:
        return models[0]
    for wanted in (key, DEFAULT_KEY):
        if chosen := next((model for model in models if has_key(model, wanted)), None):
            return chosen
    folder, keys = os.path.dirname(models[0].path), [model.tag for model in models]
    raise ambiguous_model(folder, keys) if key is None else unknown_key(folder, key, keys)


def from_client_state(store: Store, catalog: Catalog, key: str) -> Catalog:
    """A state dict, such as an EMA, that the script passed to `save_checkpoint` as client state."""
    extras = read_extras(store, catalog)
    state_dicts = _state_dicts(extras.client_state)
    if key not in state_dicts:
        error = unknown_key(catalog.path, key, [DEFAULT_KEY, *state_dicts])
        if any(name.startswith(f"{key}.") for name in catalog.parameters):
            advice = f"{option('include', f'{key}.*')} with {option('strip_prefix', key)}"
            message = f"{catalog.path} holds one state dict, of which {key!r} is a submodule. Select it by {advice}."
            raise NotFound(message, error.code, option="key")
        raise error
    tensors = state_dicts[key]
    if partial := _partial_tensors(catalog, tensors, key, extras.unreadable):
        raise NotFound(
            f"{catalog.path} holds only rank 0's part of {key!r}, or tensors that cannot be read: {some(partial, 4)}. "
            "Gather the full tensors before passing them as client state.",
            "key_not_found",
            option="key",
        )
    return Catalog(
        format=catalog.format,
        path=catalog.path,
        files=catalog.files,
        parameters={name: Parameter(name, "unknown", tensor) for name, tensor in tensors.items()},
        training=replace(catalog.training, precision=None),
        checksums=extras.checksums,
        key=key,
        keys=(DEFAULT_KEY, *state_dicts),
        no_optimizer_reason=f"the optimizer state belongs to the model, and not to {key!r}",
    )


def keys_in(store: Store, catalog: Catalog) -> tuple[str, ...]:
    """`catalog.keys`, or else the models in the client state, which opening a step does not look into."""
    if catalog.keys:
        return catalog.keys
    state_dicts = _state_dicts(read_extras(store, catalog).client_state)
    # Random states and a trainer's counters are tensors too, but they are no matrices.
    models = [key for key, tensors in state_dicts.items() if any(len(each.shape) > 1 for each in tensors.values())]
    return (DEFAULT_KEY, *models) if models else ()


def _state_dicts(tree: dict[Any, Any], prefix: str = "") -> dict[str, dict[str, Tensor]]:
    found = {}
    for key, value in tree.items():
        if isinstance(value, dict):
            if tensors := {str(name): item for name, item in value.items() if isinstance(item, Tensor)}:
                found[f"{prefix}{key}"] = tensors
            found |= _state_dicts(value, f"{prefix}{key}.")
    return found


def _partial_tensors(catalog: Catalog, tensors: dict[str, Tensor], key: str, unreadable: Sequence[str]) -> list[str]:
    """Client state is saved by each rank as it is, so a copy of a sharded model is only that rank's shard."""
    place = "client_state" + "".join(f"[{part!r}]" for part in key.split("."))
    partial = [where for where in unreadable if where.startswith(place)]
    is_sharded = catalog.training.stage == 3 or catalog.training.model_parallel
    for name, tensor in tensors.items() if is_sharded else ():
        own = catalog.parameters.get(name) or catalog.parameters.get(name.removeprefix("module."))
        if tensor.shape != own.weight.shape if own else tensor.shape == (0,):
            partial.append(name)
    if catalog.training.model_parallel.keys() - {"tensor"}:  # a rank has only some of the layers or experts
        partial += [name for name in catalog.parameters if name not in tensors]
    return partial
