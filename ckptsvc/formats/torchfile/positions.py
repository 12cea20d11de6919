"""Which weight each state belongs to, in an optimizer that was saved by position and without names."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from itertools import pairwise
from typing import NamedTuple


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
