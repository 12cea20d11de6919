"""`ckptsvc.ls`: the runs and steps under a folder, from metadata alone."""

from __future__ import annotations

import os
from dataclasses import dataclass

from .descriptions import rank_count
from .errors import CkptsvcError
from .formats import LeftOut, Step, open_source, open_step, runs_of, walk
from .options import PathLike, as_path
from .sorting import natural_key
from .storage import Store
from .storage.snapshot import Snapshot


@dataclass(frozen=True)
class ListedStep:
    """For a step that does not open, `problem` says why, and what only its files would tell is None."""

    name: str  # its path from the root
    path: str
    format: str
    step: int | None
    size: int | None = None
    tensor_count: int | None = None
    element_count: int | None = None
    rank_count: int | None = None
    states: list[str] | None = None
    problem: str | None = None
    code: str | None = None  # that of the problem


@dataclass(frozen=True)
class ListedRun:
    name: str
    path: str
    steps: list[ListedStep]  # oldest first


@dataclass(frozen=True)
class Listed:
    root: str
    runs: list[ListedRun]
    left_out: list[LeftOut]


def ls(root: PathLike) -> Listed:
    """Every run in or below a folder or a bucket's prefix, with its steps, their formats and their sizes."""
    store = Store()
    path = store.absolute(as_path(root))
    left_out: list[LeftOut] = []
    seen = Snapshot(store, path)
    steps = list(walk(seen, seen.listing(path), left_out=left_out)) if seen.is_folder(path) else [Step.at(store, path)]
    if not steps and not left_out:
        open_source(store, path)  # raises the error that says what is there instead
    steps.sort(key=lambda step: natural_key(step.path))
    runs = []
    for run in runs_of((step.run_folder(seen), step) for step in steps):
        listed = sorted(
            (_describe(store, step, path) for step in run.steps), key=lambda s: -1 if s.step is None else s.step
        )
        runs.append(ListedRun(_name(run.path, path), run.folder, listed))
    return Listed(path, runs, left_out)


def _describe(store: Store, step: Step, root: str) -> ListedStep:
    name = _name(step.path, root)
    try:
        catalog = open_step(store, step).catalog
    except CkptsvcError as error:
        return ListedStep(name, step.path, step.format.name, step.number(store), problem=str(error), code=error.code)
    return ListedStep(
        name,
        step.path,
        catalog.format,
        next(iter(step.named_numbers), None) if catalog.training.step is None else catalog.training.step,
        size=sum(file.size for file in catalog.files),
        tensor_count=len(catalog.parameters),
        element_count=sum(parameter.weight.numel for parameter in catalog.stored),
        rank_count=rank_count(catalog),
        states=list(dict.fromkeys(state for parameter in catalog.stored for state in parameter.states)),
    )


def _name(path: str, root: str) -> str:
    return os.path.relpath(path, root) if path.startswith(f"{root.rstrip('/')}/") else os.path.basename(path)
