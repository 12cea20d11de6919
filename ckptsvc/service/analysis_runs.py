"""The served steps, grouped by the run that saved them."""

from __future__ import annotations

import os
from collections.abc import Hashable
from dataclasses import dataclass
from functools import lru_cache, partial

from ..analysis.runs import RunStep
from ..errors import NotFound
from ..formats import Step
from .registry import Entry, Registry, checkpoint_id

_KNOWN_STEPS = 10_000


@dataclass(frozen=True)
class Run:
    id: str
    name: str
    path: str
    entries: list[Entry]


class Runs:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._home = lru_cache(_KNOWN_STEPS)(self._find_home)

    def all(self) -> list[Run]:
        """In the order of their first steps."""
        runs: dict[str, Run] = {}
        for entry in self._registry.entries():
            id, path = self._home(entry.step)
            name = entry.name.rsplit("/", entry.step.path.removeprefix(path).count("/"))[0]
            runs.setdefault(id, Run(id, name, path, [])).entries.append(entry)
        return list(runs.values())

    def get(self, id: str) -> Run:
        run = next((run for run in self.all() if run.id == id), None)
        if run is None:
            raise NotFound(f"No run has the id {id!r}. GET /v1/runs lists them.", "run_not_found")
        return run

    def step(self, entry: Entry, key: str | None) -> RunStep:
        return RunStep.of(self._registry.store, entry.step, partial(self._registry.source, entry.id, key))

    def steps(self, run: Run, key: str | None) -> list[RunStep]:
        """Oldest first."""
        steps = [self.step(entry, key) for entry in run.entries]
        return sorted(steps, key=lambda step: -1 if step.number is None else step.number)

    def version(self, step: Step) -> Hashable:
        """Changes with any write to one of the step's files, and needs none to be opened."""
        return step.path, step.stamp(self._registry.store)

    def _find_home(self, step: Step) -> tuple[str, str]:
        """The outermost folder that still counts as beside a step is its run's."""
        path = next(reversed(step.asset_dirs(self._registry.store)), os.path.dirname(step.path))
        return checkpoint_id(path), path
