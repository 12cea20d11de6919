"""The parameters and optimizer state that were found in the ranks' shards."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ...catalog import Group, Kind, Parameter, Tensor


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


def with_replicas(first: Parameter, others: Sequence[Parameter]) -> Parameter:
    replicas = {
        state: (*first.replicas.get(state, ()), *(other.tensors[state] for other in others if state in other.tensors))
        for state in first.tensors
    }
    return replace(first, replicas=replicas)
