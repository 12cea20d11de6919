"""The parameters and optimizer state that were found in the ranks' shards, and comparing replicas of them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ...catalog import DType, Group, Kind, Parameter, Tensor
from ...reading import TensorReader


@dataclass
class ShardContents:
    stage: int
    world_size: int | None
    # Those whose values are not simply the tensors of the state dict.
    parameters: list[Parameter] = field(default_factory=list)
    missing: dict[str, str] = field(default_factory=dict)
    groups: list[Group] = field(default_factory=list)
    optimizer_problem: str | None = None
    default_kind: Kind = "frozen"
    warnings: list[str] = field(default_factory=list)
    # A tied weight's differing copies on later pipeline stages.
    drifted: dict[str, list[Tensor]] = field(default_factory=dict)


def merge_groups(known: list[Group], groups: Sequence[Group]) -> list[int]:
    """Add another optimizer's groups to `known`, matching by hyperparameters. Returns each one's index there."""
    numbers: list[int] = []
    for group in groups:
        alike = (n for n, other in enumerate(known) if other.hyperparameters == group.hyperparameters)
        numbers.append(next((number for number in alike if number not in numbers), len(known)))
        if numbers[-1] == len(known):
            known.append(Group(group.hyperparameters))
    return numbers


_SAMPLE_LENGTH = 512


def samples_equal(tensors: Sequence[Tensor], reader: TensorReader, dtype: DType | None = None) -> bool:
    """Whether the tensors have one shape and equal samples, as stored or when cast to `dtype`."""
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
