"""The served steps, grouped into runs."""

from __future__ import annotations

import os
import re
from collections.abc import Hashable
from dataclasses import dataclass
from functools import lru_cache, partial

from ..analysis.runs import RunStep
from ..errors import NotFound
from ..formats import Step, runs_of
from ..storage import urls
from ..storage.snapshot import Snapshot
from .registry import Entry, Registry, checkpoint_id, id_of_real_path, listing_order

_RUN_FOLDERS_KEPT = 10_000
_NUMBER = re.compile("[0-9]+")


@dataclass(frozen=True)
class Run:
    id: str
    name: str
    path: str
    entries: list[Entry]


class Runs:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._run_folders: dict[Step, str] = {}
        self._run_id = lru_cache(_RUN_FOLDERS_KEPT)(checkpoint_id)

    def all(self) -> list[Run]:
        """In the order of their first steps."""
        entries = {entry.step: entry for entry in self._registry.entries()}
        known, registry = self._run_folders, self._registry
        stores = {root: Snapshot(registry.store, root) for root in registry.roots}

        def run_folder(step: Step) -> str:
            root = next((root for root in stores if step.path.startswith(f"{root}/")), None)
            return known.get(step) or step.run_folder(registry.store if root is None else stores[root])

        self._run_folders = folders = {step: run_folder(step) for step in entries}
        runs = []
        for run in runs_of((folder, step) for step, folder in folders.items()):
            first = entries[run.steps[0]]
            name = first.name.rsplit("/", first.step.path.removeprefix(run.folder).count("/"))[0]
            name += os.fsencode(run.path.removeprefix(run.folder)).decode(errors="replace")
            runs.append(Run(self._run_id(run.path), name, run.folder, [entries[step] for step in run.steps]))
        return sorted(runs, key=lambda run: listing_order(run.entries[0]))

    def get(self, id: str) -> Run:
        run = next((run for run in self.all() if run.id == id), None)
        if run is None:
            raise NotFound(f"No run has the id {id!r}. GET /v1/runs lists them.", "run_not_found")
        return run

    def of_step(self, id: str) -> Run | None:
        """The run that holds the step, or that held it until the trainer deleted it."""
        runs = self.all()
        holding = (run for run in runs if any(entry.id == id for entry in run.entries))
        return next(holding, None) or next((run for run in runs if _held(run, id)), None)

    def step(self, entry: Entry, key: str | None) -> RunStep:
        return RunStep.of(self._registry.store, entry.step, partial(self._registry.source, entry.id, key))

    def steps(self, run: Run, key: str | None) -> list[RunStep]:
        """Oldest first."""
        steps = [self.step(entry, key) for entry in run.entries]
        return sorted(steps, key=lambda step: -1 if step.number is None else step.number)

    def version(self, step: Step) -> Hashable:
        """Changes with any write to one of the step's files. It opens none of them."""
        return step.path, step.stamp(self._registry.store)


def _held(run: Run, id: str) -> bool:
    """Whether a step of the run would have this id, if the numbers in its path were those in the id."""
    numbers = _NUMBER.findall(id.rpartition("-")[0])
    namings = {_NUMBER.sub("0", entry.step.path.removeprefix(run.path)) for entry in run.entries}
    for naming in namings:
        if 0 < (count := naming.count("0")) <= len(numbers):
            filling = zip(naming.split("0"), [*numbers[-count:], ""], strict=True)
            if id_of_real_path(urls.resolved(run.path) + "".join(map("".join, filling))) == id:
                return True
    return False
