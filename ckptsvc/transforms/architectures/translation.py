"""A catalog from one naming of its model into another."""

from __future__ import annotations

from collections.abc import Collection

from ...catalog import Catalog
from ...catalog.wrappers import without_ddp
from ..base import Config, Configs
from . import is_saved_model, megatron, nanogpt, torchtitan, trainer_of
from .matching import best_match
from .names import template_of
from .naming import in_live_names, in_saved_names, with_tied_names
from .rearranging import rearranged
from .tables import architectures_of

_TRAINERS = {"Megatron": megatron, "torchtitan": torchtitan, "nanoGPT": nanogpt}


def from_trainer_layout(catalog: Catalog, configs: Configs) -> Catalog | None:
    """In saved names and with its `config` set, or None if the catalog is not in a trainer's own layout."""
    if (trainer := trainer_of(catalog, configs.model)) is None:
        return None
    plain = rearranged(catalog, {name: without_ddp(name) for name in catalog.parameters})
    converted: Catalog = _TRAINERS[trainer].to_hugging_face(plain, configs)
    return converted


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
