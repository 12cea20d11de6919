"""Matching a base model's tensors to a checkpoint's names, and refusing a base that is another model."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace

from ...catalog import Catalog, Parameter
from ...errors import ExportRefused
from ...wording import option, some
from ..architectures.translation import to_live
from ..base import Config, Context, with_names
from ..dequantize import dequantized
from ..embeddings import EMBEDDING, numbers
from .names import without_wrappers

_TASK_HEAD = re.compile(r"(^|\.)(score|classifier|out_proj)\.(weight|bias)$")
_NUMBERED_MODULE = re.compile(r".*\.[0-9]+\.")
_NUMBER = re.compile(r"\.[0-9]{1,9}(?=\.)")
_DEPTH = "^(num_hidden_layers|n_layer|num_layers)$"


def base_weights(
    context: Context, own: Mapping[str, Parameter], wanted: Collection[str], outer: str
) -> tuple[dict[str, Parameter], list[str]]:
    """All tensors of `context.base`, named like `own`, and warnings. `wanted` are modules that it must have."""
    assert context.base is not None
    advice = f"Give the model's unquantized weights as {option('base')}."
    base = context.base.with_config(context.base.configs.model or context.configs.model)  # it may be a bare file
    base = dequantized(base, advice, "base")
    _require_plain_model(base.source)
    _require_same_depth(context, base)
    modules = {*wanted, *(name.rpartition(".")[0] for name in own)}
    found = _named_like(base, {module.removeprefix(outer) for module in modules}, outer)
    present = {name.rpartition(".")[0] for name in found}
    if modules.isdisjoint(present) and modules != {f"{outer}lm_head"}:  # a saved model lacks its tied head
        raise _other_model(
            base, f"its names are like {some(found, 2)}, and the checkpoint has {some(sorted(modules), 2)}"
        )
    for name in own.keys() & found.keys():
        ours, theirs = own[name].weight.shape, found[name].weight.shape
        is_resized = (EMBEDDING.search(name) or _TASK_HEAD.search(name)) and ours[1:] == theirs[1:]
        if ours != theirs and not is_resized and not name.endswith("final_logits_bias"):  # BART's is (1, vocabulary)
            raise _other_model(base, f"its {name} has the shape {list(theirs)}, and the checkpoint's {list(ours)}")
    added = [name for name, p in own.items() if name not in found and p.kind != "buffer" and not EMBEDDING.search(name)]
    layers = {match[0] for name in found if (match := _NUMBERED_MODULE.match(name))}
    stacks = tuple({re.sub(r"[0-9]+\..*", "", layer) for layer in layers})
    numbered = (match for name in added if name.startswith(stacks) and (match := _NUMBERED_MODULE.match(name)))
    if absent := sorted({match[0].rstrip(".") for match in numbered if match[0] not in layers}):
        raise _other_model(base, f"it has no {some(absent, 3)}")
    warning = f"The base model has no {some(added, 3)}. Check that config.json describes the model that was trained."
    return found, [warning] if added else []


def _named_like(base: Context, modules: set[str], outer: str) -> dict[str, Parameter]:
    """Under the naming that has most of `modules`: live names, or else saved ones, as in a transformers 4 adapter.

    The first part of the names may differ too. GPT-2, for one, is published without `transformer.`.
    """
    namings = [with_names(base.source, without_wrappers(base.source.parameters))]
    namings.insert(0, to_live(namings[0], base.configs.model))
    best = -1, namings[0], "", ""
    for catalog in namings:
        present = {name.rpartition(".")[0] for name in catalog.parameters}
        ours, theirs = (sorted({name.partition(".")[0] + "." for name in names})[:16] for names in (modules, present))
        for old, new in [("", ""), *(("", first) for first in ours), *((first, "") for first in theirs)]:
            count = sum(module.startswith(new) and old + module.removeprefix(new) in present for module in modules)
            if count > best[0]:
                best = count, catalog, old, new
    _, catalog, old, new = best
    names = {name: outer + new + name.removeprefix(old) for name in catalog.parameters if name.startswith(old)}
    return dict(with_names(catalog, names).parameters)


def require_all_adapted(
    base: Context, names: Iterable[str], adapted: set[str], is_target: Callable[[str], bool]
) -> None:
    """An adapter fits the first layers of a deeper model too. That then has further layers with its targets."""

    def layer(module: str) -> int:
        return int(match[0][1:]) if (match := _NUMBER.search(module)) else -1

    kinds, last = {_NUMBER.sub("", module) for module in adapted}, max(map(layer, adapted))
    depth = max(_depths(base.configs.model), default=math.inf)  # layers for multi-token prediction lie beyond it
    for module in (name.removesuffix(".weight") for name in names):
        if last < layer(module) < depth and _NUMBER.sub("", module) in kinds and is_target(module):
            raise _other_model(base, f"it has {module}, which the adapter's config targets but the adapter lacks")


def as_frozen(parameter: Parameter, name: str) -> Parameter:
    """Without any optimizer state, which belongs to the run that made the base."""
    kind = parameter.kind if parameter.kind == "buffer" else "frozen"
    return replace(parameter, name=name, kind=kind, states={}, scalars={}, group=None, working_copy=None)


def _require_plain_model(base: Catalog) -> None:
    if adapted := next((name for name in base.parameters if ".lora_" in name), None):
        raise ExportRefused(
            f"The base {base.path} holds an adapter ({adapted}). Give the model that the adapter was trained on.",
            "base_mismatch",
            option="base",
        )
    if base.missing:
        raise ExportRefused(
            f"The base {base.path} lacks {some(base.missing, 3)}. Give a complete model.",
            "base_mismatch",
            option="base",
        )


def _require_same_depth(context: Context, base: Context) -> None:
    ours, theirs = (_depths(one.configs.model) for one in (context, base))
    if ours and theirs and ours.isdisjoint(theirs):
        raise _other_model(base, f"its config.json gives {max(theirs)} layers, and the checkpoint's {max(ours)}")


def _depths(config: Config | None) -> set[int]:
    return set(numbers(config or {}, _DEPTH))


def _other_model(base: Context, evidence: str) -> ExportRefused:
    return ExportRefused(
        f"{base.source.path} is not the base of this checkpoint: {evidence}. Give the model that the run started from "
        f"as {option('base')}.",
        "base_mismatch",
        option="base",
    )
