"""The order of a model's parameters, which an optimizer that is saved by position needs."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from ...catalog import Catalog
from ..base import Config
from .matching import best_match
from .names import numbers_of, template_of
from .tables import BUFFER, NOT_SAVED, Architecture, architectures_with


def parameter_order(catalog: Catalog, config: Config | None) -> list[str] | None:
    """The names of `model.named_parameters()` in order, for a catalog in live names. None if that is not known."""
    match = config and best_match(catalog.parameters, config, is_saved_model=False)
    if not match or match.prefix or match.saved_names or not match.architecture.is_ordered:
        return None
    nodes = {name: match.architecture.tensors.find(name) for name in catalog.parameters}
    if any(node is None or node.flags is None for node in nodes.values()):
        return None
    names = (name for name, node in nodes.items() if node and {BUFFER, NOT_SAVED}.isdisjoint(node.flags or ""))
    first_names: dict[str, str] = {}  # a tied parameter is listed once
    for name in in_registration_order(names, match.architecture):
        first_names.setdefault(catalog.parameters[name].name, name)
    return list(first_names.values())


def possible_orders(names: Collection[str], config: Config | None) -> list[list[str]]:
    """The orders of some live names in the classes that have them all. Without a config, in those of any model type."""
    examples = {template_of(name): name for name in names}
    if config:
        match = best_match(names, config, is_saved_model=False)
        classes = [match.architecture] if match else []
    else:
        classes = list(architectures_with({part for template in examples for part in template.split(".")} - {"#"}))
    orders: dict[tuple[str, ...], Architecture] = {}
    for architecture in classes:
        if all((node := architecture.tensors.find(name)) and node.flags is not None for name in examples.values()):
            if config and not architecture.is_ordered:
                return []
            orders.setdefault(tuple(in_registration_order(examples.values(), architecture)), architecture)
    return [in_registration_order(names, architecture) for architecture in orders.values()]


def in_registration_order(names: Iterable[str], architecture: Architecture) -> list[str]:
    """The architecture must know every name."""

    def position(name: str) -> list[tuple[int, int]]:
        node, found = architecture.tensors, []
        for part in name.split("."):
            key = template_of(part)
            found.append((list(node.children).index(key), sum(numbers_of(part))))
            node = node.children[key]
        return found

    return sorted(names, key=position)
