"""Models whose `state_dict` renames parameters, as TRL's value head drops `pretrained_model.`.

DeepSpeed saves the optimizer's side under the live names and the module under the new ones. It records no mapping.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

from ...catalog import DType, Tensor
from ...reading import TensorReader
from ...reading.samples import sample
from .contents import ShardContents
from .files.model_file import ModelFile

_PrefixRule = tuple[str, str]  # the live prefix, and what the state dict has in its place


def use_state_dict_names(model: ModelFile, contents: ShardContents, reader: TensorReader) -> None:
    """Rename, in place, all that the model file lists under live names."""
    live = {parameter.name: parameter.weight for parameter in contents.parameters}
    if contents.stage < 3:
        live = {name: model.tensor(stored) for name, stored in model.frozen_fragments.items()} | live
    unlisted = {name: weight for name, weight in live.items() if name not in model.module}
    if not unlisted:
        return
    known = {*live, *model.buffer_names, *model.recorded_ties}
    unclaimed = {name: stored for name, stored in model.tensors.items() if name not in known}
    if not unclaimed:
        return
    if contents.stage == 3:  # the state dict has only empty placeholders, so the names must decide
        placeholders = [name for name, stored in unclaimed.items() if stored.shape == (0,)]
        rules = find_prefix_rules(list(unlisted), placeholders, lambda old, new: True)
        renames = {name: new for name in unlisted if (new := apply_prefix_rules(rules, name)) in unclaimed}
        if len(set(renames.values())) < len(unlisted):
            return
    else:
        rules, renames = _by_values(unlisted, {name: model.tensor(s) for name, s in unclaimed.items()}, reader)
    for name in (*model.buffer_names, *model.recorded_ties, *model.recorded_ties.values(), *contents.missing):
        if name not in model.module and (new := apply_prefix_rules(rules, name)) in unclaimed:
            renames.setdefault(name, new)
    _rename(model, contents, lambda name: renames.get(name, name))


def _by_values(
    live: Mapping[str, Tensor], saved: Mapping[str, Tensor], reader: TensorReader
) -> tuple[list[_PrefixRule], dict[str, str]]:
    """A master weight must round to its saved copy. A prefix decides between equal weights, such as fresh norms."""
    dtypes = {tensor.dtype for tensor in saved.values()}
    live_digests = {name: {_digest(tensor, dtype, reader) for dtype in dtypes} for name, tensor in live.items()}
    digests = {name: _digest(tensor, tensor.dtype, reader) for name, tensor in saved.items()}
    rules = find_prefix_rules(list(live), saved, lambda old, new: digests[new] in live_digests[old])
    renames = {name: new for name in live if digests.get(new := apply_prefix_rules(rules, name)) in live_digests[name]}
    holders: dict[object, list[str]] = {}
    for name in saved.keys() - renames.values():
        holders.setdefault(digests[name], []).append(name)
    claims: dict[str, list[str]] = {}
    for name in live.keys() - renames.keys():
        equal = [holder for digest in live_digests[name] for holder in holders.get(digest, ())]
        if len(equal) == 1:
            claims.setdefault(equal[0], []).append(name)
    return rules, renames | {names[0]: new for new, names in claims.items() if len(names) == 1}


def _digest(tensor: Tensor, dtype: DType, reader: TensorReader) -> object:
    can_cast = tensor.dtype is DType.F32 and dtype in (DType.BF16, DType.F16)
    dtype = dtype if can_cast else tensor.dtype
    return tensor.shape, dtype, sample(tensor, reader, dtype)


def find_prefix_rules(
    live: Sequence[str], saved: Collection[str], agree: Callable[[str, str], bool]
) -> list[_PrefixRule]:
    """Rules that each rename every live name with their prefix to a saved one. A prefix that fits two ways has none."""
    rules: list[_PrefixRule] = []
    free, pending = set(saved), list(live)
    while pending:
        parts = pending[0].split(".")
        for depth in range(len(parts)):  # the shortest prefix first, since it covers the most names
            old, tail = "".join(f"{part}." for part in parts[:depth]), ".".join(parts[depth:])
            covered = [name for name in pending if name.startswith(old)]
            candidates = (name.removesuffix(tail) for name in free if name == tail or name.endswith(f".{tail}"))
            fitting = [
                new
                for new in candidates
                if all((to := new + name[len(old) :]) in free and agree(name, to) for name in covered)
            ]
            if fitting:
                break
        if len(fitting) != 1:
            return rules
        rules.append((old, fitting[0]))
        free -= {apply_prefix_rules(rules[-1:], name) for name in covered}
        pending = [name for name in pending if not name.startswith(old)]
    return rules


def apply_prefix_rules(rules: Sequence[_PrefixRule], name: str) -> str:
    return next((new + name[len(old) :] for old, new in rules if name.startswith(old)), name)


def _rename(model: ModelFile, contents: ShardContents, renamed: Callable[[str], str]) -> None:
    contents.parameters = [replace(parameter, name=renamed(parameter.name)) for parameter in contents.parameters]
    contents.groups = [replace(group, order=tuple(map(renamed, group.order))) for group in contents.groups]
    contents.missing = {renamed(name): reason for name, reason in contents.missing.items()}
    model.buffer_names = set(map(renamed, model.buffer_names))
    model.recorded_ties = {renamed(alias): renamed(name) for alias, name in model.recorded_ties.items()}
    model.frozen_fragments = {renamed(name): stored for name, stored in model.frozen_fragments.items()}
