"""Giving the same tensor the same name on both sides of a comparison, from metadata alone."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from dataclasses import replace

from ..catalog import Catalog, Parameter
from ..catalog.wrappers import without_adapter_name, without_ddp
from ..errors import ExportRefused
from ..transforms.architectures.translation import to_live
from ..transforms.base import Config, with_names

_PEFT_MODEL = re.compile(r"(?<![^.])base_model\.model\.")
_ADAPTER_PART = re.compile(r"\.((lora|hada|lokr|oft)_\w+|ia3_l|original_module)(\.|$)")
_ADAPTER_NAME = re.compile(r"\.((lora|hada|lokr|oft)_\w+|ia3_l|modules_to_save)\.(?!(weight|bias)$)(?P<name>[^.]+)")
_DEEPEST_PREFIX = 3


def aligned(a: Catalog, b: Catalog, config_a: Config | None, config_b: Config | None) -> tuple[Catalog, Catalog]:
    """A tensor keeps its name in `a`, or else in `b`, unless it had to be rearranged. Then it has its live name.

    The names are left as they are unless another reading matches more of them.
    """
    if a.parameters.keys() == b.parameters.keys() and not _unmatched_elements((a, b)):
        return a, b
    config_a, config_b = config_a or config_b, config_b or config_a
    plain_a, plain_b = _without_wrappers(a), _without_wrappers(b)
    candidates = [(a, b)]
    for first, second in ((plain_a, plain_b), *_without_one_prefix(plain_a, plain_b)):
        candidates += [(first, second), (_live(first, config_a), _live(second, config_b))]
    first, second = min((_with_each_others_ties(*pair) for pair in candidates), key=_unmatched_elements)
    return _under_own_names(first, second, a, b)


def _without_wrappers(catalog: Catalog) -> Catalog:
    """Also without what PEFT adds to the base model's names, and without the adapter's name if there is one adapter."""
    adapters = {match["name"] for name in catalog.parameters if (match := _ADAPTER_NAME.search(name))}
    adapter = adapters.pop() if len(adapters) == 1 else None
    names = {}
    for name in catalog.parameters:
        plain = _PEFT_MODEL.sub("", without_ddp(name)).replace(".base_layer.", ".")
        names[name] = without_adapter_name(plain, adapter) if adapter and _ADAPTER_NAME.search(plain) else plain
    return with_names(catalog, names) if len(set(names.values())) == len(names) else catalog


def _without_one_prefix(a: Catalog, b: Catalog) -> Iterator[tuple[Catalog, Catalog]]:
    """For a model inside another module, such as a LightningModule or a model with a value head."""
    yield from ((inner, b) for inner in _inner_models(a))
    yield from ((a, inner) for inner in _inner_models(b))


def _inner_models(catalog: Catalog) -> Iterator[Catalog]:
    """Without each start that most names have."""
    ordered = sorted(catalog.parameters)
    parts = ordered[len(ordered) // 2].split(".")[:-1] if ordered else []
    for depth in range(1, min(len(parts), _DEEPEST_PREFIX) + 1):
        prefix = ".".join(parts[:depth]) + "."
        names = {name: name.removeprefix(prefix) for name in catalog.parameters}
        is_usual = 2 * sum(name.startswith(prefix) for name in names) > len(names)
        if is_usual and not parts[depth - 1].isdecimal() and len(set(names.values())) == len(names):
            yield with_names(catalog, names)


def _live(catalog: Catalog, config: Config | None) -> Catalog:
    """An adapter's own tensors have live names already, and no table knows them."""
    own = {name: parameter for name, parameter in catalog.parameters.items() if _ADAPTER_PART.search(name)}
    with contextlib.suppress(ExportRefused):
        if len(own) < len(catalog.parameters):
            live = to_live(with_names(catalog, {name: name for name in catalog.parameters if name not in own}), config)
            return replace(live, parameters={**live.parameters, **own})
    return catalog


def _with_each_others_ties(a: Catalog, b: Catalog) -> tuple[Catalog, Catalog]:
    """A file may hold a tied weight under only one of its names."""

    def completed(catalog: Catalog, other: Catalog) -> Catalog:
        held = {p.name: catalog.parameters[n] for n, p in other.parameters.items() if n in catalog.parameters}
        absent = (name for name in other.parameters if name not in catalog.parameters and name not in catalog.missing)
        added = {name: held[other.parameters[name].name] for name in absent if other.parameters[name].name in held}
        return replace(catalog, parameters={**catalog.parameters, **added}) if added else catalog

    return completed(a, b), completed(b, a)


def _unmatched_elements(pair: tuple[Catalog, Catalog]) -> int:
    """Shapes count too, because nanoGPT has GPT-2's names for transposed weights."""
    a, b = (catalog.parameters for catalog in pair)
    return sum(
        parameter.weight.numel
        for own, other in ((a, b), (b, a))
        for name, parameter in own.items()
        if name not in other or other[name].weight.shape != parameter.weight.shape
    )


def _under_own_names(first: Catalog, second: Catalog, a: Catalog, b: Catalog) -> tuple[Catalog, Catalog]:
    own_a, own_b = _own_names(first, a), _own_names(second, b)
    names = {name: own_a.get(name, name) for name in first.parameters}
    names |= {name: own_b.get(name, name) for name in second.parameters if name not in names}
    if len(set(names.values())) < len(names):
        return first, second
    return (
        with_names(first, {name: names[name] for name in first.parameters}),
        with_names(second, {name: names[name] for name in second.parameters}),
    )


def _own_names(renamed: Catalog, original: Catalog) -> dict[str, str]:
    """Renaming keeps a weight's Tensor, and the order of tied names."""

    def names_by_weight(parameters: dict[str, Parameter]) -> dict[int, list[str]]:
        names: dict[int, list[str]] = {}
        for name, parameter in parameters.items():
            names.setdefault(id(parameter.weight), []).append(name)
        return names

    old = names_by_weight(dict(original.parameters))
    found = names_by_weight(dict(renamed.parameters)).items()
    return {new: own for weight, names in found for new, own in zip(names, old.get(weight, ()), strict=False)}
