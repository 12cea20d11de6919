"""Matching the tensors of two checkpoints by name, from metadata alone."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..catalog import WEIGHT, Catalog, Parameter, Tensor
from ..errors import NotFound
from ..wording import counted, option, some
from .selection import Selection

_Changes = Counter[tuple[str, str, str]]  # the key, and both values as JSON


@dataclass(frozen=True, slots=True)
class TensorName:
    name: str
    state: str


@dataclass(frozen=True)
class ValueChange:
    """A scalar of the optimizer, such as `step` or `lr`, that differs, and for how many parameters."""

    key: str
    a: Any
    b: Any
    parameter_count: int


class Pair(NamedTuple):
    name: str
    state: str
    a: Tensor
    b: Tensor
    tie: tuple[str, str] | None  # equal for all names of a tied weight
    repeated: bool  # an earlier pair has the same `tie`, so this one need not be read


class Pairing:
    def __init__(self, a: Catalog, b: Catalog, selection: Selection) -> None:
        self._a, self._b, self._selection = a, b, selection
        self.with_optimizer = _has_states(a) and _has_states(b) and selection.states != (WEIGHT,)

    def pairs(self) -> Iterator[Pair]:
        aliased = {parameter.name for name, parameter in self._a.parameters.items() if name != parameter.name}
        seen = set()
        for name, a, b, with_states in self._shared():
            ours, theirs = self._tensors(a, with_states), self._tensors(b, with_states)
            for state in filter(theirs.__contains__, ours):
                tie = (a.name, b.name) if state == WEIGHT and a.name in aliased else None
                yield Pair(name, state, ours[state], theirs[state], tie, tie is not None and tie in seen)
                seen.add(tie)

    def unmatched(self) -> tuple[list[TensorName], list[TensorName]]:
        only_in_a, only_in_b = (
            [
                TensorName(name, WEIGHT)
                for name in own.parameters
                if name not in other.parameters and self._selects(name)
            ]
            for own, other in ((self._a, self._b), (self._b, self._a))
        )
        for name, a, b, with_states in self._shared():
            ours, theirs = self._tensors(a, with_states), self._tensors(b, with_states)
            only_in_a += (TensorName(name, state) for state in ours if state not in theirs)
            only_in_b += (TensorName(name, state) for state in theirs if state not in ours)
        return only_in_a, only_in_b

    def changes(self) -> tuple[list[ValueChange], list[ValueChange]]:
        """The changes in the optimizer's scalars, and those in its hyperparameters."""
        scalars: _Changes = Counter()
        settings: _Changes = Counter()
        for _, a, b, with_states in self._shared():
            if with_states and not self._selection.states:
                scalars.update(_differing(dict(a.scalars), dict(b.scalars)))
                settings.update(_differing(self._a.hyperparameters(a), self._b.hyperparameters(b)))
        return _changes(scalars), _changes(settings)

    def _shared(self) -> Iterator[tuple[str, Parameter, Parameter, bool]]:
        """The names on both sides, each with whether to compare its states. Of tied names, only the first does."""
        seen: dict[tuple[int, int], object] = {}  # the values keep the objects alive, so ids are not reused
        for name, a in self._a.parameters.items():
            if (b := self._b.parameters.get(name)) is not None and self._selects(name):
                states = a.states, b.states
                repeated = seen.setdefault((id(states[0]), id(states[1])), states) is not states and bool(a.states)
                yield name, a, b, self.with_optimizer and not repeated

    def _selects(self, name: str) -> bool:
        return self._selection.selects(name, self._a, self._b)

    def _tensors(self, parameter: Parameter, with_states: bool) -> dict[str, Tensor]:
        tensors = self._selection.tensors(parameter)
        return tensors if with_states else {state: tensor for state, tensor in tensors.items() if state == WEIGHT}


def _has_states(catalog: Catalog) -> bool:
    return any(parameter.states for parameter in catalog.stored)


def _differing(a: dict[str, Any], b: dict[str, Any]) -> Iterator[tuple[str, str, str]]:
    """Only keys on both sides are compared, because optimizers differ in which they keep."""
    return ((key, json.dumps(a[key]), json.dumps(b[key])) for key in a if key in b and a[key] != b[key])


def _changes(changes: _Changes) -> list[ValueChange]:
    return [ValueChange(key, json.loads(a), json.loads(b), count) for (key, a, b), count in changes.items()]


def comparison_warnings(a: Catalog, b: Catalog, selection: Selection) -> Iterator[str]:
    for catalog, other in ((a, b), (b, a)):
        yield from catalog.warnings
        if absent := [name for name in catalog.missing if selection.selects(name, a, b)]:
            yield f"{catalog.path} never stored {counted(len(absent), 'weight')}: {some(absent, 3)}."
        if selection.states == (WEIGHT,):
            continue
        if selection.states and not _has_states(catalog):
            why = f": {catalog.optimizer_problem}" if catalog.optimizer_problem else ""
            raise NotFound(
                f"{catalog.path} has no optimizer state to compare{why}. Leave out {option('states')}, or ask for "
                "weight alone.",
                "state_not_found",
                option="states",
            )
        if catalog.optimizer_problem:
            yield f"Not all optimizer state of {catalog.path} is compared: {catalog.optimizer_problem}."
        elif _has_states(other) and not _has_states(catalog):
            yield f"Only the weights are compared: {catalog.path} has no optimizer state."
