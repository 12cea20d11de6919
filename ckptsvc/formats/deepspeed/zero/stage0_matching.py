"""Which weight each state of a stage 0 optimizer belongs to. Only order, shapes and values can show that."""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Sequence

from ....catalog import DType, Tensor
from ....reading import BLOCK_BYTES, TensorReader
from ...torchfile import StoredTensor
from ...torchfile.optimizer_state import ParamState
from ...torchfile.positions import Signature, match_states
from ..files.model_file import ModelFile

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
