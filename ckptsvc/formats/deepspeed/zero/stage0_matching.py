"""Which weight each state of a stage 0 optimizer belongs to. Only order, shapes and values can show that."""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Hashable, Sequence
from itertools import pairwise
from typing import NamedTuple

from ....catalog import DType, Tensor
from ....reading import BLOCK_BYTES, TensorReader
from ...torchfile import StoredTensor
from ..files.model_file import ModelFile
from ..files.optimizer_state import ParamState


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


_SAMPLE_LENGTH = 256


class StateMatcher:
    """`masters` has one for each state, or none in fp32 training."""

    def __init__(
        self,
        model: ModelFile,
        weights: Sequence[StoredTensor],
        param_states: Sequence[ParamState],
        masters: Sequence[StoredTensor],
        reader: TensorReader,
    ) -> None:
        self._groups = [param_state.group for param_state in param_states]
        if masters:
            self._of_weights, self._of_states = _from_values(model, weights, masters, reader)
        else:
            shapes = {weight.shape for weight in weights}
            self._of_weights = [Signature(weight.shape) for weight in weights]
            self._of_states = [Signature(_shape_of(param_state, shapes)) for param_state in param_states]
        known = set(self._of_weights)
        # The indices of the masters that equal no weight.
        self.unmatched_masters = [number for number in range(len(masters)) if self._of_states[number] not in known]

    def match(self, group_count: int, with_unmatched: bool) -> list[int | None]:
        """For each state, the index of its weight. With `with_unmatched`, unmatched masters go by order and shape."""
        by_group: list[list[Signature]] = [[] for _ in range(group_count)]
        by_shape = set(self.unmatched_masters) if with_unmatched else set()
        for number, (group, signature) in enumerate(zip(self._groups, self._of_states, strict=True)):
            by_group[group].append(Signature(signature.shape) if number in by_shape else signature)
        matches = [iter(group) for group in match_states(by_group, self._of_weights)]
        return [next(matches[group]) for group in self._groups]


def state_digest(model: ModelFile, param_state: ParamState, reader: TensorReader) -> object:
    """Equal only for the copies of a tied weight, which get the same gradients. None if the state is all zeros."""
    tensors = [model.tensor(stored) for stored in param_state.tensors.values()]
    samples = [bytes(reader.read(t, 0, min(t.numel, _SAMPLE_LENGTH * 16), t.dtype)) for t in tensors]
    if not any(any(sample) for sample in samples):
        return None
    return tuple(tensor.shape for tensor in tensors), hashlib.blake2b(b"".join(samples)).digest()


def _shape_of(param_state: ParamState, known: set[tuple[int, ...]]) -> tuple[int, ...] | None:
    """The parameter's shape, if the state shows it. The states of a factored optimizer have other shapes."""
    shapes = {state.shape for state in param_state.tensors.values()}
    return next(iter(shapes)) if len(shapes) == 1 and shapes <= known else None


def _from_values(
    model: ModelFile, weights: Sequence[StoredTensor], masters: Sequence[StoredTensor], reader: TensorReader
) -> tuple[list[Signature], list[Signature]]:
    """Signatures from the values in the training dtype: from a sample, or from all if two samples are equal."""
    dtype = DType.F16 if model.precision == "fp16" else DType.BF16
    shapes = {master.shape for master in masters}

    def signature(stored: StoredTensor, most: int | None) -> Signature:
        if not stored.dtype.is_float or stored.shape not in shapes:  # avoids reading the frozen base of an adapter
            return Signature(stored.shape, "no master's")
        return Signature(stored.shape, _digest(model.tensor(stored), dtype, most, reader))

    sampled = [signature(tensor, _SAMPLE_LENGTH) for tensor in (*weights, *masters)]
    sharing = Counter(sampled[: len(weights)])
    signatures = [
        signature(t, None) if sharing[c] > 1 else c for t, c in zip((*weights, *masters), sampled, strict=True)
    ]
    return signatures[: len(weights)], signatures[len(weights) :]


def _digest(tensor: Tensor, dtype: DType, most: int | None, reader: TensorReader) -> bytes:
    count = tensor.numel if most is None else min(most, tensor.numel)
    digest = hashlib.blake2b(digest_size=16)
    for start in range(0, count, BLOCK_BYTES):
        digest.update(reader.read(tensor, start, min(count, start + BLOCK_BYTES), dtype))
    return digest.digest()
