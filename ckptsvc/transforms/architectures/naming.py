"""From an architecture's live names and layouts to its saved ones, and back."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from ...catalog import Catalog
from ...errors import ExportRefused
from ...wording import some
from ..base import Config
from .conversions import Conversion
from .names import filled, joined, pattern_of
from .rearranging import Rearrangement, rearranged
from .tables import Architecture, Tie

# Older releases of transformers saved these names, and from_pretrained still takes them.
_OLD_MODULES = re.compile(r"(?<![^.])(vision|text)_model\.")
_OLD_ENDINGS = {
    "LayerNorm.gamma": "LayerNorm.weight",
    "LayerNorm.beta": "LayerNorm.bias",
    "weight_g": "parametrizations.weight.original0",
    "weight_v": "parametrizations.weight.original1",
}


class _Templates:
    """Finds the conversion that a name takes part in."""

    def __init__(self, conversions: Sequence[Conversion], side: str) -> None:
        self._entries = [(re.compile(pattern_of(t)), c) for c in conversions for t in getattr(c, side)]
        self._endings = tuple({t.rpartition("#")[2] for c in conversions for t in getattr(c, side)})

    def find(self, name: str) -> tuple[Conversion, tuple[int, ...]] | None:
        for pattern, conversion in self._entries if name.endswith(self._endings) else ():
            if match := pattern.fullmatch(name):
                return conversion, tuple(map(int, match.groups()))
        return None


class SavedNames:
    """Gives the live name for a saved one. `add_base_prefix` also accepts a base model's names for a task's class."""

    def __init__(self, architecture: Architecture, add_base_prefix: bool) -> None:
        self._architecture = architecture
        self._inverse = architecture.renames.inverse()
        self._prefixes = ("", architecture.base_prefix) if add_base_prefix else ("",)
        self.conversions = _Templates(architecture.conversions, "saved")
        self._converted = _Templates(architecture.conversions, "live")

    def live_name(self, name: str) -> str | None:
        """For a tensor that takes part in a conversion, the first live name of that."""
        if found := self.conversions.find(name):
            return filled(found[0].live[0], found[1])
        architecture = self._architecture
        for spelling in (joined(prefix, form) for prefix in self._prefixes for form in spellings(name)):
            for live in self._inverse.results(spelling):
                is_known = architecture.tensors.find(live) and not self._converted.find(live)
                if is_known and architecture.renames(live) == spelling:
                    return live
        return None


def spellings(name: str) -> Iterator[str]:
    """A saved name, and then what it may be called today."""
    yield name
    for old, new in _OLD_ENDINGS.items():
        if name.endswith(old):
            yield (name := name.removesuffix(old) + new)
    for match in _OLD_MODULES.finditer(name):
        yield name[: match.start()] + name[match.end() :]


def in_saved_names(catalog: Catalog, architecture: Architecture, config: Config) -> Catalog:
    templates = _Templates(architecture.conversions, "live")
    renames, changes = {}, {}
    for name in catalog.parameters:
        if (found := templates.find(name)) is None:
            renames[name] = architecture.renames(name)
        elif (key := (found[0].live, found[1])) not in changes:
            conversion, numbers = found
            sources = _require_all(catalog, name, [filled(template, numbers) for template in conversion.live])
            view = partial(conversion.to_saved, config=config)
            changes[key] = Rearrangement(sources, view, partial(_saved_names, conversion, numbers))
    return rearranged(catalog, renames, changes.values())


def in_live_names(catalog: Catalog, names: SavedNames, config: Config) -> Catalog:
    """A name that the architecture does not know is kept."""
    renames = {}
    members: dict[tuple[tuple[str, ...], tuple[int, ...]], tuple[Conversion, list[str], set[int]]] = {}
    for name in catalog.parameters:
        if (found := names.conversions.find(name)) is None:
            renames[name] = names.live_name(name) or name
        else:
            conversion, numbers = found
            own = conversion.live[0].count("#")
            _, present, indices = members.setdefault((conversion.live, numbers[:own]), (conversion, [], set()))
            present.append(name)
            indices.update(numbers[own:])
    changes = []
    for (templates, numbers), (conversion, present, indices) in members.items():
        # If an index is beyond this count, a lower one is absent and is reported.
        wanted = _saved_names(conversion, numbers, len(conversion.saved) * max(1, len(indices)))
        live = [filled(template, numbers) for template in templates]
        view = partial(conversion.to_live, config=config)
        changes.append(Rearrangement.to(_require_all(catalog, present[0], wanted), live, view))
    return rearranged(catalog, renames, changes)


def with_tied_names(catalog: Catalog, architecture: Architecture, config: Config) -> Catalog:
    """A saved model has only one of each pair of tied names. This adds the other."""
    if config.get("share_encoder_decoder_embeddings") is False:  # this Marian has no `shared`, which its ties name
        return catalog
    parameters = dict(catalog.parameters)
    ties = [t for t in architecture.ties if t.holds_for(config) and not _is_for_another_head(t, catalog, architecture)]
    for absent, present in (*((tie.kept, tie.alias) for tie in ties), *((tie.alias, tie.kept) for tie in ties)):
        if absent not in parameters and present in parameters:
            parameters[absent] = parameters[present]
    return catalog if len(parameters) == len(catalog.parameters) else replace(catalog, parameters=parameters)


def _is_for_another_head(tie: Tie, catalog: Catalog, architecture: Architecture) -> bool:
    """A class may have one of two heads. DeBERTa ties a weight in `cls`, which a model with `lm_predictions` lacks."""
    modules = architecture.tensors.children
    head = modules.get(tie.alias.partition(".")[0])
    if head is None or not head.group:
        return False
    alternatives = tuple(f"{name}." for name, module in modules.items() if module.group == -head.group)
    return any(name.startswith(alternatives) for name in catalog.parameters)


def _saved_names(conversion: Conversion, numbers: tuple[int, ...], count: int) -> list[str]:
    indices = range(count // len(conversion.saved) if conversion.is_saved_as_lists else 1)
    templates = [filled(template, numbers) for template in conversion.saved]
    return [template.replace("#", str(index)) for index in indices for template in templates]


def _require_all(catalog: Catalog, present: str, names: Iterable[str]) -> list[str]:
    names = list(names)
    if absent := [name for name in names if name not in catalog.parameters]:
        raise ExportRefused(
            f"{present} is joined with other tensors into one, but {some(absent)} of those is absent. Keep them all, "
            "or none.",
            "weights_missing",
        )
    return names
