"""Which class of a model type a catalog holds, under which prefix, and whether in live or in saved names."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterator
from typing import NamedTuple

from ..base import Config, setting
from .checks import absent_tensors, is_from_pretraining, is_ignored
from .names import template_of
from .naming import SavedNames
from .tables import Architecture, architectures_of

_DEEPEST_PREFIX = 4


class Match(NamedTuple):
    architecture: Architecture
    prefix: str  # of modules around the model, such as a LightningModule's attribute, with its last dot
    saved_names: SavedNames | None  # None if the names are live ones
    alternatives: tuple[str, ...] = ()  # other classes that have the same tensors, if the config names none of them


class _Fit(NamedTuple):
    """How well a reading fits the names. The smallest is the best."""

    unknown: int
    is_other_class: bool  # than the config names
    prefix_length: int
    absent: int


def best_match(names: Collection[str], config: Config, is_saved_model: bool) -> Match | None:
    """None if the model type has no table. `is_saved_model` says that the files are ones that from_pretrained reads.

    The config's own class is not trusted blindly, because a run's config is often its base model's.
    """
    examples = {template_of(name): name for name in names}  # all layers have the same names, so one of each will do
    readings = list(_readings(list(examples.values()), _prefixes(names), config, is_saved_model))
    if not readings:
        return None
    fit, match = min(readings, key=lambda reading: reading[0])
    equals = dict.fromkeys(other.architecture.name for other_fit, other in readings if other_fit == fit)
    return match._replace(alternatives=tuple(equals)[1:])


def _readings(names: list[str], prefixes: list[str], config: Config, is_saved: bool) -> Iterator[tuple[_Fit, Match]]:
    named = config.get("architectures")
    named = [str(name).removeprefix("FSDP") for name in named] if isinstance(named, list) else []
    for table in sorted(architectures_of(config.get("model_type")), key=lambda table: table.name not in named):
        for prefix in prefixes:
            own = [name.removeprefix(prefix) for name in names if name.startswith(prefix)]
            architecture = _with_sub_models(table, own, config, is_saved)
            saved = SavedNames(architecture, add_base_prefix=is_saved and table.name in named)
            as_live = {name: name for name in own if architecture.tensors.find(name)}
            as_saved = {name: live for name in own if (live := saved.live_name(name))}
            # If both readings know every name, the files' format decides.
            prefers_saved = (len(as_saved), is_saved) > (len(as_live), False) and as_saved != as_live
            known = as_saved if prefers_saved else as_live
            templates = {re.sub("#", "0", template_of(name)) for name in known.values()}
            absent = sum(1 for _ in absent_tensors(templates, architecture, {}))
            others = [name for name in own if name not in known]
            is_published = is_saved and table.name in named and not absent
            skipped = sum(is_ignored(n, architecture) or (is_published and is_from_pretraining(n)) for n in others)
            unknown = len(names) - len(known) - skipped
            fit = _Fit(unknown, table.name not in named, len(prefix), absent)
            yield fit, Match(architecture, prefix, saved if prefers_saved else None)
            if not unknown and table.name in named:  # nothing can fit better
                return
            if not unknown:  # nor can a longer prefix
                break


def _prefixes(names: Collection[str]) -> list[str]:
    """Each start that at least half of the names have."""
    starts = Counter(tuple(name.split(".", _DEEPEST_PREFIX)[:-1]) for name in names)
    counts: Counter[str] = Counter()
    for parts, count in starts.items():
        counts.update({".".join(parts[:end]) + ".": count for end in range(1, len(parts) + 1)})
    return ["", *sorted((prefix for prefix, count in counts.items() if 2 * count >= len(names)), key=len)]


def _with_sub_models(architecture: Architecture, names: list[str], config: Config, is_saved: bool) -> Architecture:
    """A table describes the default config. This config may name other types for its text or vision model."""
    for sub in architecture.sub_models:
        sub_config = setting(config, sub.setting)
        if not isinstance(sub_config, dict) or sub_config.get("model_type", sub.model_type) == sub.model_type:
            continue
        starts = (f"{sub.prefix}.", f"{architecture.renames(sub.prefix)}.")
        inside = ([name.removeprefix(start) for name in names if name.startswith(start)] for start in starts)
        inner = best_match(max(inside, key=len), sub_config | {"architectures": None}, is_saved)
        architecture = architecture.with_sub_model(sub, inner.architecture if inner and not inner.prefix else None)
    return architecture
