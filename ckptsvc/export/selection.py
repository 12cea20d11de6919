"""Which parameters an export holds, and under which names."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from ..catalog import Catalog, Parameter
from ..errors import ExportRefused, UsageError
from ..options import ExportOptions
from ..wording import counted, some
from .live_names import live_name_warnings


@dataclass
class Selection:
    parameters: dict[str, Parameter] = field(default_factory=dict)  # each once, by its exported name
    aliases: dict[str, str] = field(default_factory=dict)  # further exported names, each with its first
    order: list[str] = field(default_factory=list)  # both kinds of name, in the state dict's order
    keep_fp32: set[str] = field(default_factory=set)  # by stored name
    missing: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def select(catalog: Catalog, options: ExportOptions, config: dict[str, Any] | None = None) -> Selection:
    """Patterns match the checkpoint's own names; the prefix is stripped next, and the renamings come last.

    `config` is the model's, or with `options.adapter` the adapter's.
    """
    selection = Selection(warnings=_unmatched_patterns(catalog, options))
    names = [name for name in catalog.parameters if _wanted(name, options)]
    if options.trainable_only:
        names = _trainable(catalog, names)
    if options.adapter:
        from .adapter import adapter_names

        saved_as = adapter_names(catalog, names, config)
    else:
        saved_as = {name: name for name in names}
        selection.missing = [name for name in catalog.missing if _wanted(name, options)]
        _account_for_missing(catalog, options, selection)
    if not names:
        raise ExportRefused(f"No tensor of {catalog.path} is left to export. Loosen the filters.", "nothing_selected")

    exported = _rename(saved_as, options, selection.warnings)
    if not options.adapter and catalog.format != "safetensors":
        selection.warnings += live_name_warnings(exported.values(), config)
    first_names: dict[str, str] = {}
    for name in exported:
        parameter = catalog.parameters[name]
        first = first_names.setdefault(parameter.name, exported.get(parameter.name, exported[name]))
        if first == exported[name]:
            selection.parameters[first] = parameter
        else:
            selection.aliases[exported[name]] = first
    selection.keep_fp32 = {p.name for name, p in catalog.parameters.items() if _matches(name, options.keep_fp32)}
    selection.order = list(exported.values())
    return selection


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(name == pattern or fnmatchcase(name, pattern) for pattern in patterns)


def _wanted(name: str, options: ExportOptions) -> bool:
    return (not options.include or _matches(name, options.include)) and not _matches(name, options.exclude)


def _unmatched_patterns(catalog: Catalog, options: ExportOptions) -> list[str]:
    def unmatched(patterns: Iterable[str]) -> list[str]:
        names = [*catalog.parameters, *catalog.missing]
        return [repr(pattern) for pattern in patterns if not any(_matches(name, [pattern]) for name in names)]

    if patterns := unmatched(options.include):
        raise ExportRefused(
            f"--include {some(patterns)} matches no tensor. A pattern must match a whole name, as '*.bias' does; "
            f"the names here are like {some(catalog.parameters, 3)}.",
            "nothing_selected",
        )
    return [f"--exclude {pattern} matches no tensor." for pattern in unmatched(options.exclude)]


def _trainable(catalog: Catalog, names: list[str]) -> list[str]:
    kinds = {catalog.parameters[name].kind for name in names}
    # Our own exports list the trainable parameters in optimizer.json, and say nothing of the others.
    if "unknown" in kinds and (catalog.optimizer_problem or not catalog.groups):
        raise ExportRefused(
            f"{catalog.path} does not tell which of its parameters were trained. Choose them with --include.",
            "trainable_unknown",
        )
    return [name for name in names if catalog.parameters[name].kind == "trainable"]


def _account_for_missing(catalog: Catalog, options: ExportOptions, selection: Selection) -> None:
    if not selection.missing:
        return
    count, names = counted(len(selection.missing), "weight"), some(selection.missing, 12)
    reasons = "; ".join(dict.fromkeys(catalog.missing[name] for name in selection.missing))
    if not (options.allow_missing or options.trainable_only):
        raise ExportRefused(
            f"{catalog.path} lacks at least {count} of the model ({reasons}): {names}. from_pretrained would fill the "
            "gaps with random values. Export a PEFT run's adapter with --adapter, what was trained with "
            "--trainable-only, or all that is stored with --allow-missing, and take the rest from the model that the "
            "run started from.",
            "weights_missing",
        )
    selection.warnings.append(f"The export lacks {count} that the checkpoint never stored: {names}.")


def _rename(renamed: dict[str, str], options: ExportOptions, warnings: list[str]) -> dict[str, str]:
    names = list(renamed.values())
    if prefix := options.strip_prefix:
        # `model` means the module of that name, and must not eat into `model_head.weight`.
        if any(name.startswith(f"{prefix}.") for name in names):
            prefix += "."
        renamed = {name: current.removeprefix(prefix) for name, current in renamed.items()}
        if not any(name.startswith(prefix) for name in names):
            warnings.append(f"--strip-prefix {prefix!r} begins no name.")
    for old, new in options.renames:
        if not any(old in name for name in renamed.values()):
            warnings.append(f"--rename {old}={new} changes no name.")
        renamed = {name: current.replace(old, new) for name, current in renamed.items()}
    origins: dict[str, str] = {}
    for name, current in renamed.items():
        if current.encode(errors="replace").decode() != current:
            raise UsageError(f"--rename would give {name} the name {current!a}, which is not valid Unicode. Change it.")
        if not current or origins.setdefault(current, name) != name:
            clash = f"{origins[current]} and {name} would collide as {current!r}" if current else f"{name} would be ''"
            raise ExportRefused(f"After renaming, {clash}. Change --rename or --strip-prefix.", "name_collision")
    return renamed
