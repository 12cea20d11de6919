"""Copies of one parameter that several tensor-parallel ranks or pipeline stages hold."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ...catalog import DType, Parameter, Tensor
from ...reading import TensorReader

_SAMPLE_LENGTH = 512


def look_alike(tensors: Sequence[Tensor], reader: TensorReader, dtype: DType | None = None) -> bool:
    """Whether they have one shape and, at both ends and in the middle, the same bits: as stored, or in `dtype`."""
    first = tensors[0]
    if any(other.shape != first.shape or (dtype is None and other.dtype is not first.dtype) for other in tensors):
        return False
    return len({sample(tensor, reader, dtype or tensor.dtype) for tensor in tensors}) == 1


def sample(tensor: Tensor, reader: TensorReader, dtype: DType) -> bytes:
    """Elements from both ends and from the middle."""
    last = max(0, tensor.numel - _SAMPLE_LENGTH)
    starts = sorted({0, last // 2, last}) if tensor.numel else ()
    return b"".join(reader.read(tensor, start, min(tensor.numel, start + _SAMPLE_LENGTH), dtype) for start in starts)


def with_replicas(first: Parameter, others: Sequence[Parameter]) -> Parameter:
    replicas = {
        state: (*first.replicas.get(state, ()), *(other.tensors[state] for other in others if state in other.tensors))
        for state in first.tensors
    }
    return replace(first, replicas=replicas)
