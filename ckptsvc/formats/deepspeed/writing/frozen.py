"""The parameters that are not in the optimizer.

From stage 2 on, DeepSpeed saves those with requires_grad=False in `frozen_param_fragments`, and stage 3 restores them
from nowhere else. The keys there are *live names*, as `named_parameters()` gives them. They differ from the state
dict's names inside torch's `checkpoint_wrapper`, and in a model whose `state_dict` renames parameters.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from dataclasses import replace

from ....catalog import Catalog, Parameter
from ....catalog.wrappers import NameIndex, unwrapped
from ....errors import ExportRefused
from ....wording import counted, option, some
from ..renames import apply_prefix_rules, find_prefix_rules
from .passthrough import Passthrough, RankState, as_dict

_CHECKPOINT_WRAPPER = "_checkpoint_wrapped_module"
_PARAMETER = re.compile(r"(^|\.)(in_proj_)?(weight|bias)$|_proj$")
_BUFFER = re.compile(r"(running_(mean|var)|num_batches_tracked|inv_freq|position_ids)$")


def with_buffers_marked(catalog: Catalog, warnings: list[str]) -> Catalog:
    """Stage 3 loads buffers and frozen parameters from different places, and most formats do not tell them apart.

    A wrong guess cannot load silently: DeepSpeed fails on the tensor's shape.
    """
    unknown = (p for p in catalog.stored if p.kind == "unknown" and p.group is None)
    buffers = {p.name: replace(p, kind="buffer") for p in unknown if not _PARAMETER.search(p.name)}
    if unusual := [name for name in buffers if not _BUFFER.search(name)]:
        warnings.append(
            f"The checkpoint does not say whether {some(unusual, 4)} are buffers or frozen parameters. They are "
            f"written as buffers. If DeepSpeed reports a size mismatch for them, use {option('stage', 2)}."
        )
    return replace(catalog, parameters={name: buffers.get(p.name, p) for name, p in catalog.parameters.items()})


def plan_frozen(
    catalog: Catalog, stage: int, passthrough: Passthrough, trained: Collection[str], warnings: list[str]
) -> dict[str, Parameter] | None:
    """By live name, what to write to `frozen_param_fragments`. None if the output must not have that entry."""
    saved = passthrough.first
    others = [p for p in catalog.stored if p.kind != "buffer" and p.name not in trained]
    listed = saved.entries.get("frozen_param_shapes")
    live_names = _live_names(catalog, saved, others)
    # Stage 3 never saves a parameter that requires grad and is outside the optimizer. That costs no frozen one.
    only_unoptimized_missing = catalog.training.stage == 3 and listed is not None and not _lacks_any(catalog, saved)
    if passthrough.excludes_frozen or (catalog.missing and not only_unoptimized_missing):
        warnings.append(_without_frozen_weights(catalog, stage, others, passthrough.excludes_frozen))
        return None
    if catalog.missing:
        warnings.append(
            f"The checkpoint never stored {some(catalog.missing, 4)}: stage 3 saves only frozen parameters and those "
            "of the optimizer. The resuming script must load them itself and pass load_module_strict=False."
        )
    if stage == 3:
        warnings += _restored_only_if_frozen(catalog, others, None if listed is None else as_dict(listed), live_names)
    elif listed is not None:  # keep the record of which ones are frozen
        frozen = as_dict(listed)
        others = [p for p in others if live_names[p.name] in frozen]
    return {live_names[p.name]: p for p in others} if stage >= 2 else None


def _restored_only_if_frozen(
    catalog: Catalog, others: list[Parameter], listed: Collection[str] | None, live_names: dict[str, str]
) -> list[str]:
    """Stage 3 silently leaves a parameter at its initial value if it requires grad but is not in the optimizer."""
    others = [parameter for parameter in others if parameter.weight.numel]
    if listed is not None:
        names, fact = [p.name for p in others if live_names[p.name] not in listed], "had requires_grad=True"
    elif catalog.format == "native":
        names, fact = [p.name for p in others if p.kind == "trainable"], "had requires_grad=True"
    else:
        names, fact = [p.name for p in others], "may have had requires_grad=True (the checkpoint does not say)"
    if not names:
        return []
    return [
        f"{counted(len(names), 'parameter')} outside the optimizer {fact}: {some(names, 4)}. Stage 3 restores only "
        "those with requires_grad=False, and leaves the others at their initial values. Freeze them before "
        "deepspeed.initialize, or resume in stage 1 or 2."
    ]


def _without_frozen_weights(catalog: Catalog, stage: int, others: list[Parameter], on_purpose: bool) -> str:
    """Excluding frozen weights still leaves those that have a second name, such as a tied head."""
    missing = catalog.missing
    known = f" (at least {counted(len(missing), 'weight')}: {some(missing, 3)})" if missing else ""
    held = [parameter.name for parameter in others if parameter.weight.numel and stage == 3]
    if held and not on_purpose:
        raise ExportRefused(
            f"{catalog.path} lacks some frozen weights ({some(missing, 3)}) and holds others ({some(held, 3)}), and "
            f"stage 3 restores all or none. Use {option('stage', 2)}.",
            "weights_missing",
            option="stage",
        )
    dropped = f", and stage 3 restores all or none, so {some(held, 3)} were left out too" if held else ""
    return (
        f"The checkpoint never stored the frozen weights{known}{dropped}. The resuming script must load them "
        "itself and pass load_module_strict=False, as the Hugging Face Trainer does for a PEFT model."
    )


def _lacks_any(catalog: Catalog, saved: RankState) -> bool:
    """Whether the values of a parameter that the source lists as frozen are missing."""
    missing = NameIndex(catalog.missing)
    return any(map(missing.find, as_dict(saved.entries.get("frozen_param_shapes"))))


def _live_names(catalog: Catalog, saved: RankState, parameters: list[Parameter]) -> dict[str, str]:
    """By stored name. Stages 0 and 1 do not record the live names of frozen parameters, so those are derived."""
    if not parameters:
        return {}
    groups = saved.entries.get("param_shapes")
    tables = [saved.entries.get("frozen_param_shapes"), *(groups if type(groups) is list else ())]
    recorded = [name for table in tables for name in as_dict(table) if type(name) is str]
    index = NameIndex(catalog.parameters)
    known = {found: live for live in recorded if (found := index.find(live))}
    renamed = [live for live in recorded if not index.find(live)]
    unmatched = [p.name for p in catalog.stored if p.kind != "buffer" and p.name not in known]
    rules = find_prefix_rules([unwrapped(live) for live in renamed], unmatched, lambda live, stored: True)
    known |= {apply_prefix_rules(rules, unwrapped(live)): live for live in renamed}
    known = {catalog.parameters[name].name: live for name, live in known.items() if name in catalog.parameters}
    modules = _live_modules(as_dict(as_dict(saved.module_attributes).get("_metadata")))
    # A prefix that the optimizer's names show to be unchanged must not be mistaken for a renamed one.
    unchanged = {(top := live.partition(".")[0] + ".", top) for live in recorded if index.find(live)}
    inverse = sorted({(stored, live) for live, stored in rules} | unchanged, key=lambda rule: -len(rule[0]))

    def derive(name: str) -> str:
        module, dot, leaf = name.rpartition(".")
        live = apply_prefix_rules(inverse, modules.get(unwrapped(module + dot), module + dot) + leaf)
        return name if live == name else live  # the same string object is pickled only once

    return {p.name: saved.live_names.get(p.name) or known.get(p.name) or derive(p.name) for p in parameters}


def _live_modules(paths: Iterable[object]) -> dict[str, str]:
    """Maps each module's unwrapped prefix to its live prefix. A state dict's `_metadata` lists the live paths."""
    prefixes = sorted((f"{path}." for path in paths if type(path) is str and path), key=len)
    if f"{_CHECKPOINT_WRAPPER}." in prefixes:  # as the outermost module, this wrapper hides its name at every depth
        prefixes = [prefix.replace(f"{_CHECKPOINT_WRAPPER}.", "") for prefix in prefixes]
    return {unwrapped(prefix): prefix for prefix in prefixes}  # the innermost module comes last, and wins
