"""Keep only the tensors that `include`, `exclude` and `trainable_only` ask for, and refuse if one was never stored."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from ..catalog import Catalog
from ..errors import ExportRefused
from ..options import ExportOptions
from ..patterns import matching
from ..wording import counted, option, some
from .base import Context, with_names, with_warnings


def select(catalog: Catalog, context: Context) -> Catalog:
    options, known = context.options, (catalog.parameters, catalog.missing)
    if unmatched := [pattern for pattern in options.include if not matching([pattern], *known)]:
        others = [option("key", key) for key in catalog.keys if key != catalog.key]
        advice = f" The checkpoint's other tensors are read with {some(others)}." if others else ""
        raise ExportRefused(
            f"{option('include')} {some(map(repr, unmatched))} matches no tensor. A pattern must match a whole name, "
            f"as '*.bias' does. The names here are like {some(catalog.parameters, 3)}.{advice}",
            "nothing_selected",
            option="include",
        )
    warnings = [] if options.merge_lora else unmatched_excludes(options, *known)  # the merge knows the adapters' names
    included, excluded = matching(options.include, *known), matching(options.exclude, *known)

    def is_wanted(name: str) -> bool:
        return (not options.include or name in included) and name not in excluded

    names = list(filter(is_wanted, catalog.parameters))
    if options.trainable_only:
        names = _trainable(catalog, names)
    # An adapter does not need the base model's weights. The adapter transform checks its own.
    missing = {} if options.adapter else {name: why for name, why in catalog.missing.items() if is_wanted(name)}
    if missing:
        _refuse_missing_unless_allowed(catalog.path, missing, options)
        warnings.append(missing_warning(missing))
    if not names:
        raise ExportRefused(f"No tensor of {catalog.path} is left to export. Loosen the filters.", "nothing_selected")
    if len(names) < len(catalog.parameters):
        catalog = with_names(catalog, {name: name for name in names})
    if len(missing) < len(catalog.missing):
        catalog = replace(catalog, missing=missing)
    return with_warnings(catalog, warnings)


def missing_warning(missing: Collection[str]) -> str:
    count = counted(len(missing), "weight")
    return f"The export lacks at least {count} that the checkpoint never stored: {some(missing, 12)}."


def unmatched_excludes(options: ExportOptions, *known: Collection[str]) -> list[str]:
    return [f"{option('exclude')} {p!r} matches no tensor." for p in options.exclude if not matching([p], *known)]


def _trainable(catalog: Catalog, names: list[str]) -> list[str]:
    # With a readable optimizer, a tensor of unknown kind is one that the optimizer does not list, so it is not trained.
    has_optimizer = catalog.groups and not catalog.optimizer_problem
    if not has_optimizer and any(catalog.parameters[name].kind == "unknown" for name in names):
        raise ExportRefused(
            f"{catalog.path} does not tell which of its parameters were trained. Choose them with {option('include')}.",
            "trainable_unknown",
            option="trainable_only",
        )
    return [name for name in names if catalog.parameters[name].kind == "trainable"]


def _refuse_missing_unless_allowed(path: str, missing: dict[str, str], options: ExportOptions) -> None:
    if not (options.allow_missing or options.trainable_only):
        raise ExportRefused(
            f"{path} lacks at least {counted(len(missing), 'weight')} of the model "
            f"({'; '.join(dict.fromkeys(missing.values()))}): {some(missing, 12)}. from_pretrained would fill the gaps "
            f"with random values. Export a PEFT run's adapter with {option('adapter', True)}, what was trained with "
            f"{option('trainable_only', True)}, or all that is stored with {option('allow_missing', True)}. Take the "
            "rest from the model that the run started from.",
            "weights_missing",
            option="allow_missing",
        )
