"""Apply `strip_prefix`, then each `rename` in order."""

from __future__ import annotations

from ..catalog import Catalog
from ..errors import ExportRefused, UsageError
from ..wording import option
from .base import Context, with_names, with_warnings


def rename(catalog: Catalog, context: Context) -> Catalog:
    prefix, renames = context.options.strip_prefix, context.options.renames
    if not prefix and not renames:
        return catalog
    names, warnings = {name: name for name in catalog.parameters}, []
    if prefix:
        # "model" means the module of that name, and must not cut into "model_head.weight".
        if any(name.startswith(f"{prefix}.") for name in names):
            prefix += "."
        if not any(name.startswith(prefix) for name in names):
            warnings.append(f"{option('strip_prefix', prefix)} changes no name.")
        names = {name: name.removeprefix(prefix) for name in names}
    for old, new in renames:
        if not any(old in current for current in names.values()):
            warnings.append(f"{option('rename', f'{old}={new}')} changes no name.")
        names = {name: current.replace(old, new) for name, current in names.items()}
    _require_usable(names)
    return with_warnings(with_names(catalog, names), warnings)


def _require_usable(names: dict[str, str]) -> None:
    old_names: dict[str, str] = {}
    for old, new in names.items():
        if new.encode(errors="replace").decode() != new:
            raise UsageError(
                f"{option('rename')} would give {old} the name {new!a}, which is not valid Unicode. Change it.",
                option="rename",
            )
        if not new or old_names.setdefault(new, old) != old:
            problem = f"{old_names[new]} and {old} would both be {new!r}" if new else f"{old} would have an empty name"
            raise ExportRefused(
                f"After renaming, {problem}. Change {option('rename')} or {option('strip_prefix')}.",
                "name_collision",
                option="rename",
            )
