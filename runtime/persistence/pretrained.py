"""Loads Hugging Face weights into a sharded model, each rank reading only what it holds."""

import os
import re
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from itertools import product
from typing import Any

from torch import Tensor, nn

from ckptsvc.catalog import Tensor as Stored
from ckptsvc.errors import CkptsvcError
from ckptsvc.reading import ChecksumVerifier
from ckptsvc.storage import Store
from ckptsvc.wording import some

from ..errors import CheckpointError
from ..log import warn
from ..zero.shard import shard_of
from .pretrained_files import list_tensors
from .reading import TorchReader


def load_pretrained(model: nn.Module, path: str | os.PathLike[str], *, allow_missing: Iterable[str] = ()) -> None:
    """Load pretrained weights into `model`, before or after `initialize`. Call it on every rank.

    `path` is a folder that `save_pretrained` wrote, one file, or a model's name on the Hugging Face
    Hub. A tensor that the files lack or hold in another shape is an error, raised before anything
    changes, unless it matches one of the `allow_missing` patterns, such as "score.*" for a new head.
    """
    module = vars(model)["_sharded"].module if "_sharded" in vars(model) else model  # an engine, or a model
    patterns = [allow_missing] if isinstance(allow_missing, str) else list(allow_missing)
    store = Store()
    plan: list[tuple[Tensor, Stored]] = []
    _on_every_rank(lambda: plan.extend(_plan(module, list_tensors(store, path), patterns)), module)
    _on_every_rank(lambda: _load(store, plan), module)


def _plan(module: nn.Module, stored: dict[str, Stored], allow_missing: list[str]) -> list[tuple[Tensor, Stored]]:
    targets = {name: value for name, value in module.state_dict(keep_vars=True).items() if isinstance(value, Tensor)}
    rename = _renamer(module, set(targets))
    by_name = {rename(key): entry for key, entry in stored.items()}
    aliases: dict[int, list[str]] = {}
    for name, tensor in targets.items():
        aliases.setdefault(id(tensor), []).append(name)
    plan, missing, misshapen = [], [], []
    for names in aliases.values():
        tensor = targets[names[0]]
        entry = next((by_name[name] for name in names if name in by_name), None)
        if entry is not None and entry.shape == tensor.shape:
            plan.append((tensor, entry))
        elif any(fnmatchcase(name, pattern) for name in names for pattern in allow_missing):
            continue
        elif entry is None:
            missing.append(names[0])
        else:
            misshapen.append(f"{names[0]} ({entry.shape} in the file, {tuple(tensor.shape)} in the model)")
    obsolete = getattr(module, "_keys_to_ignore_on_load_unexpected", None) or ()  # such as GPT-2's causal masks
    unused = [name for name in by_name if name not in targets and not any(re.search(key, name) for key in obsolete)]
    if missing or misshapen:
        found = {"Missing": missing, "In another shape": misshapen, "In the files but not in the model": unused}
        raise CheckpointError(
            "The weights do not fit the model, and nothing was loaded. "
            + "".join(f"{kind}: {some(names)}. " for kind, names in found.items() if names)
            + "Name new layers in allow_missing. If transformers converts this model's tensors while loading, "
            "call from_pretrained under zero.Init instead."
        )
    if unused:
        warn(f"These stored tensors are not in the model and were left out: {some(unused)}.")
    return plan


def _load(store: Store, plan: list[tuple[Tensor, Stored]]) -> None:
    with store.reader() as reader:
        tensors = TorchReader(reader, ChecksumVerifier({}))
        for tensor, stored in plan:
            shard = shard_of(tensor)
            if shard is not None and shard.partitioned and not shard.exposed:
                tensors.row(stored, shard.split, shard.master or shard.weight, shard.assign_fragment)
            else:
                (tensor.detach().copy_ if shard is None else shard.assign)(tensors.whole(stored))


def _on_every_rank(action: Callable[[], None], module: nn.Module) -> None:
    """Run `action`, and if it fails on any rank that shares the model, raise on all of them."""
    shard = next(filter(None, map(shard_of, module.parameters())), None)
    failure = None
    try:
        action()
    except (OSError, CkptsvcError, CheckpointError) as error:
        failure = error
    failures = shard.replicas.sum([failure is not None])[0] if shard is not None else 0
    if failure is not None:
        raise CheckpointError(str(failure)) from failure.__cause__
    if failures:
        raise CheckpointError("Another rank could not load the pretrained weights. See its error.")


def _renamer(module: nn.Module, names: set[str]) -> Callable[[str], str]:
    """From a stored key to the model's name for it, by the rules that `from_pretrained` follows."""
    prefix = f"{getattr(module, 'base_model_prefix', '')}."
    renamings = _transformers_renamings(module)

    def rename(key: str) -> str:
        renamed = key
        for renaming in renamings:
            renamed = renaming.rename_source_key(renamed)[0]
        candidates = (renamed, prefix + renamed, renamed.removeprefix(prefix), key)
        return next((candidate for candidate in candidates if candidate in names), key)

    return rename


def _transformers_renamings(module: Any) -> list[Any]:
    if not hasattr(module, "base_model_prefix"):
        return []
    try:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightRenaming
    except ImportError:  # before version 5, stored keys are the model's names
        return []
    rules = get_model_conversion_mapping(module)
    # A conversion that keeps name and shape, such as a transpose, would otherwise load wrong values unnoticed.
    conversions = [rule for rule in rules if not isinstance(rule, WeightRenaming)]
    for rule, name in product(conversions, module.state_dict(keep_vars=True)):
        renamed, matched_pattern = rule.rename_source_key(name)
        if matched_pattern is not None and renamed == name:
            raise CheckpointError(f"transformers converts {name} as it loads. Call from_pretrained under zero.Init.")
    return [rule for rule in rules if isinstance(rule, WeightRenaming)]
