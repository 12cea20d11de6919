"""Which weight each state belongs to, in an optimizer that was saved by position and without names."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from ...catalog import DType
from ...catalog.boxes import Shape

_USUAL_BUFFER = re.compile(r"(^|\.)(running_mean|running_var|inv_freq|masked_bias)$")


class UnknownOrder(Exception):
    """Its message completes the sentence "The optimizer state cannot be given by parameter name: ..."."""


def may_be_trained(name: str, dtype: DType | None) -> bool:
    return dtype is not None and dtype.is_float and not _USUAL_BUFFER.search(name)


def name_positions(groups: Sequence[Sequence[Shape | None]], weights: Mapping[str, Shape]) -> list[list[str | None]]:
    """The name of each state, given its shape. A position without a state has no shape, and may get no name.

    `weights` are in the order of `named_parameters()`. Each group is taken to keep that order, as one does that was
    filtered from it, and the shapes must leave one way to do so.
    """
    names = list(weights)
    largest = max(groups, key=len, default=())
    holds_all = len(largest) == sum(map(len, groups)) == len(names)
    if holds_all and all(shape in (None, weights[name]) for shape, name in zip(largest, names, strict=True)):
        return [list(names) if group else [] for group in groups]
    found = _match_names(groups, weights, names)
    if unmatched := sum(name is None and shape is not None for name, shape in _pairs(found, groups)):
        raise UnknownOrder(
            f"it was saved by position, and the shapes do not tell which parameters {unmatched:,} of its states are for"
        )
    other = _match_names(groups, weights, sorted(names))  # scripts that collect their groups in sets sort them
    if other != found and all(name is not None or shape is None for name, shape in _pairs(other, groups)):
        raise UnknownOrder("it was saved by position, and its groups fit the model's order and the alphabet's alike")
    return found


def _match_names(
    groups: Sequence[Sequence[Shape | None]], weights: Mapping[str, Shape], names: Sequence[str]
) -> list[list[str | None]]:
    matches = match_states([list(map(Signature, g)) for g in groups], [Signature(weights[name]) for name in names])
    return [[None if index is None else names[index] for index in group] for group in matches]


def _pairs(
    names: Sequence[Sequence[str | None]], groups: Sequence[Sequence[Shape | None]]
) -> list[tuple[str | None, Shape | None]]:
    return [pair for named, group in zip(names, groups, strict=True) for pair in zip(named, group, strict=True)]


class Signature(NamedTuple):
    """A tensor's shape and a digest of its values. For a state, None matches anything."""

    shape: tuple[int, ...] | None
    values: Hashable = None


def match_states(groups: Sequence[Sequence[Signature]], candidates: Sequence[Signature]) -> list[list[int | None]]:
    """For each state, the index of its candidate, or None if that is ambiguous.

    A state is matched if only one free candidate fits it. It is also matched if its group can follow the order of the
    candidates, as `model.parameters()` does, and every way of doing so gives it the same candidate.
    """
    matches: list[list[int | None]] = [[None] * len(group) for group in groups]
    taken: set[int] = set()
    while _match_unique(groups, candidates, matches, taken) or _match_by_order(groups, candidates, matches, taken):
        pass
    return matches


def _fits(param_state: Signature, candidate: Signature) -> bool:
    return param_state.shape in (None, candidate.shape) and param_state.values in (None, candidate.values)


def _match_unique(
    groups: Sequence[Sequence[Signature]],
    candidates: Sequence[Signature],
    matches: list[list[int | None]],
    taken: set[int],
) -> bool:
    free: dict[Signature, list[int]] = {}
    for index, candidate in enumerate(candidates):
        if index not in taken:
            for signature in {candidate, Signature(candidate.shape), Signature(None)}:
                free.setdefault(signature, []).append(index)
    open_states = [
        (g, s, signature)
        for g, group in enumerate(groups)
        for s, signature in enumerate(group)
        if matches[g][s] is None
    ]
    claims = [(g, s, free[signature][0]) for g, s, signature in open_states if len(free.get(signature, ())) == 1]
    return _accept(claims, matches, taken)


def _match_by_order(
    groups: Sequence[Sequence[Signature]],
    candidates: Sequence[Signature],
    matches: list[list[int | None]],
    taken: set[int],
) -> bool:
    claims = []
    forwards = range(len(candidates))
    for g, (group, matched) in enumerate(zip(groups, matches, strict=True)):
        if None not in matched or any(a > b for a, b in pairwise(index for index in matched if index is not None)):
            continue
        earliest = _first_fit(group, matched, forwards, candidates, taken)
        latest = _first_fit(group[::-1], matched[::-1], forwards[::-1], candidates, taken)[::-1]
        pairs = enumerate(zip(earliest, latest, strict=True))
        claims += [(g, s, first) for s, (first, last) in pairs if first == last and matched[s] is None]
    return _accept(claims, matches, taken)


def _first_fit(
    param_states: Sequence[Signature],
    matched: Sequence[int | None],
    order: range,
    candidates: Sequence[Signature],
    taken: set[int],
) -> list[int]:
    """Each state takes the next candidate that fits. Empty if the states cannot follow this order."""
    remaining = iter(order)
    chosen = []
    for param_state, known in zip(param_states, matched, strict=True):
        for index in remaining:
            if index == known or (known is None and index not in taken and _fits(param_state, candidates[index])):
                chosen.append(index)
                break
        else:
            return []
    return chosen


def _accept(claims: list[tuple[int, int, int]], matches: list[list[int | None]], taken: set[int]) -> bool:
    """Two claims on one candidate show that an assumption is wrong, and neither is accepted."""
    claimants = Counter(index for _, _, index in claims)
    accepted = [claim for claim in claims if claimants[claim[2]] == 1]
    for group, param_state, index in accepted:
        matches[group][param_state] = index
        taken.add(index)
    return bool(accepted)
