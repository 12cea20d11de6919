"""Hugging Face's names and layouts for a model, as tables.

"Live" names are those of `model.state_dict()` in transformers. "Saved" names are those that `save_pretrained` writes,
and that vLLM and llama.cpp expect. Megatron, torchtitan and nanoGPT have layouts of their own.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable

from ...catalog import Catalog
from ...catalog.wrappers import without_ddp
from ..base import Config, Configs
from . import megatron, nanogpt, torchtitan
from .matching import best_match
from .names import template_of
from .naming import in_live_names, in_saved_names, with_tied_names
from .rearranging import rearranged
from .tables import BUFFER, NOT_SAVED, Architecture, architectures_of, architectures_with

_TRAINERS = {"Megatron": megatron, "torchtitan": torchtitan, "nanoGPT": nanogpt}


def from_trainer_layout(catalog: Catalog, configs: Configs) -> Catalog | None:
    """In saved names and with its `config` set, or None if the catalog is not in a trainer's own layout."""
    if (trainer := trainer_of(catalog)) is None:
        return None
    plain = rearranged(catalog, {name: without_ddp(name) for name in catalog.parameters})
    converted: Catalog = _TRAINERS[trainer].to_hugging_face(plain, configs)
    return converted


def trainer_of(catalog: Catalog) -> str | None:
    """The name of the trainer in whose own layout the catalog is."""
    return next((name for name, trainer in _TRAINERS.items() if trainer.recognises(catalog)), None)


def is_saved_model(catalog: Catalog) -> bool:
    """Whether the files are of a kind that save_pretrained writes, and so probably have saved names."""
    return catalog.format in ("safetensors", "torch")


def to_live(catalog: Catalog, config: Config | None) -> Catalog:
    """With the names, layouts and ties of the live transformers model. Optimizer states follow their weights.

    `config` is config.json. A catalog is returned unchanged if its names are live ones or are not known.
    """
    if converted := from_trainer_layout(catalog, Configs(config)):
        catalog, config = converted, converted.config
    match = config and best_match(catalog.parameters, config, is_saved_model(catalog))
    if not config or not match or match.prefix:
        return catalog
    if match.saved_names is not None:
        catalog = in_live_names(catalog, match.saved_names, config)
    return with_tied_names(catalog, match.architecture, config)


def to_saved(catalog: Catalog, config: Config | None) -> Catalog:
    """The reverse of `to_live`, except that tied names stay."""
    match = config and best_match(catalog.parameters, config, is_saved_model=False)
    if not config or not match or match.prefix or match.saved_names:
        return catalog
    return in_saved_names(catalog, match.architecture, config)


def name_saved_otherwise(catalog: Catalog, config: Config) -> str | None:
    """One of the catalog's live names that save_pretrained would write under another name or in another layout."""
    if not any(a.renames.rules or a.conversions or a.sub_models for a in architectures_of(config.get("model_type"))):
        return None
    match = best_match(catalog.parameters, config, is_saved_model(catalog))
    if not match or match.saved_names:
        return None
    architecture = match.architecture
    converted = {template for conversion in architecture.conversions for template in conversion.live}
    names = (name.removeprefix(match.prefix) for name in catalog.parameters)
    known = (name for name in {template_of(name): name for name in names}.values() if architecture.tensors.find(name))
    return next((name for name in known if template_of(name) in converted or architecture.renames(name) != name), None)


def names_tied_by(config: Config, names: Collection[str]) -> list[tuple[str, str]]:
    """The pairs among `names`, whatever their wrappers and naming, that the config may tie."""
    pairs = {
        (spelt(tie.kept), spelt(tie.alias))
        for architecture in architectures_of(config.get("model_type"))
        for tie in architecture.ties
        if tie.holds_for(config)
        for spelt in (str, architecture.renames)
    }
    pairs |= set(torchtitan.TIED_NAMES if pairs else ())
    plain = {without_ddp(name): name for name in names} if pairs else {}
    found = (
        (plain.get(simple.removesuffix(alias) + kept), name)
        for kept, alias in sorted(pairs)
        for simple, name in plain.items()
        if simple.endswith(alias)
    )
    return list(dict.fromkeys((kept, alias) for kept, alias in found if kept))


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
            found.append((list(node.children).index(key), int(part) if key == "#" else 0))
            node = node.children[key]
        return found

    return sorted(names, key=position)
