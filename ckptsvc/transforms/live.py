"""A catalog as the transformers model that resumes the run holds it in memory, with its optimizer's groups."""

from __future__ import annotations

from dataclasses import replace

from ..catalog import Catalog, Group
from .architectures import is_saved_model, trainer_of
from .architectures.order import parameter_order
from .architectures.translation import to_live
from .base import Config

# What torch's optimizers read. Megatron also splits its groups by bookkeeping, such as `is_expert_parallel`.
_SETTINGS = ("lr", "max_lr", "min_lr", "weight_decay", "betas", "eps", "momentum")


def for_transformers(catalog: Catalog, config: Config | None) -> Catalog:
    """Unchanged if its names were live ones in its own run, or if no config says which model it is.

    If the layout changes and the model's order is not known, the groups have no `order`.
    """
    trainer = trainer_of(catalog, config)
    if trainer != "Megatron" and not (config and (trainer or is_saved_model(catalog))):
        return catalog
    live = to_live(catalog, config)
    live.require_optimizer_names()
    is_changed = {p.name for p in live.stored} != {p.name for p in catalog.stored}
    if trainer == "Megatron":
        live = _with_equal_groups_joined(live)
    order = parameter_order(live, live.config or config)
    if order is None and not is_changed:
        return live

    def ordered(number: int, group: Group) -> Group:
        if group.order and not (is_changed or group.is_model_order):
            return group
        members = (live.parameters[name] for name in order or ())
        names = tuple(parameter.name for parameter in members if parameter.group == number)
        return Group(group.hyperparameters, names, is_model_order=True)

    places = {name: place for place, name in enumerate(order or ())}
    parameters = dict(sorted(live.parameters.items(), key=lambda item: places.get(item[0], len(places))))
    groups = tuple(ordered(number, group) for number, group in enumerate(live.groups))
    return replace(live, parameters=parameters, groups=groups)


def _with_equal_groups_joined(catalog: Catalog) -> Catalog:
    """Empty groups are dropped, and the group with the highest weight decay comes first, as in the Trainer."""
    used = sorted({parameter.group for parameter in catalog.stored if parameter.group is not None})
    used.sort(key=lambda number: -(catalog.groups[number].hyperparameters.get("weight_decay") or 0))
    keys = {number: repr([catalog.groups[number].hyperparameters.get(key) for key in _SETTINGS]) for number in used}
    first = {key: next(number for number in used if keys[number] == key) for key in keys.values()}
    places = {key: place for place, key in enumerate(first)}
    moved = {p.name: replace(p, group=places[keys[p.group]]) for p in catalog.stored if p.group is not None}
    parameters = {name: moved.get(parameter.name, parameter) for name, parameter in catalog.parameters.items()}
    return replace(catalog, parameters=parameters, groups=tuple(catalog.groups[number] for number in first.values()))
