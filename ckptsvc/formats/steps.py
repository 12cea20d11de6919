"""Finding the saved steps in a tree of folders. No checkpoint is opened unless its name hides its number."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from ..catalog import Catalog
from ..errors import AccessDenied, CkptsvcError, NotFound
from ..storage import Listing, Store
from . import dcp, deepspeed
from .base import ReadOptions
from .known import SHARDED_FORMATS
from .safetensors import reader as safetensors
from .safetensors.conventions import MODEL

_NUMBERED = re.compile(r"(?:checkpoint|ckpt|step|iter(?:ation)?)[-_= ]?([0-9]{1,18})", re.IGNORECASE)
# Only these are sure to count the run's steps: in `epoch1_step0`, the count may begin anew with each epoch.
_SURELY_NUMBERED = re.compile(rf"(?:global_|epoch=[0-9]+-)?{_NUMBERED.pattern}(?:\.ckpt)?", re.IGNORECASE)
# What trainers call the folder that they put around one save, as opposed to a folder that holds another run.
_ONE_SAVE = re.compile(r"(checkpoint|ckpt|(global_)?step|iter(ation)?|epoch)[-_=]?[0-9]+|checkpoints?|.+\.ckpt")
_DEEPEST_SAVE = 3
_DEEPEST_WALK = 12


class ShardedFormat(Protocol):
    def is_shard_name(self, name: str) -> bool: ...

    def read_catalog(self, store: Store, listings: Sequence[Listing]) -> Catalog: ...

    def peek_step(self, store: Store, listing: Listing) -> int | None: ...


def format_of(names: Sequence[str]) -> ShardedFormat | None:
    formats: Sequence[ShardedFormat] = SHARDED_FORMATS
    return next((format for format in formats if any(map(format.is_shard_name, names))), None)


@dataclass(frozen=True)
class Step:
    """A folder of shards, or with no format a safetensors file or folder."""

    path: str
    format: ShardedFormat | None

    @property
    def tag(self) -> str:
        return os.path.basename(self.path)

    @property
    def named_numbers(self) -> list[int]:
        """The step numbers in its name and, before that, in the name of a Trainer's `checkpoint-N` around it."""
        return [int(match[1]) for match in map(_NUMBERED.search, self._names) if match]

    @property
    def _names(self) -> list[str]:
        outer = os.path.basename(os.path.dirname(self.path))
        return [outer, self.tag] if _ONE_SAVE.fullmatch(outer) else [self.tag]

    def number(self, store: Store) -> int | None:
        if match := next(filter(None, map(_SURELY_NUMBERED.fullmatch, self._names)), None):
            return int(match[1])
        try:
            counted = self.format.peek_step(store, store.listing(self.path)) if self.format else None
        except CkptsvcError:
            counted = None
        return next(iter(self.named_numbers), None) if counted is None else counted

    def surroundings(self, store: Store) -> list[str]:
        """The folders that count as beside it, the nearest first."""
        folders = [self.path if store.is_folder(self.path) else os.path.dirname(self.path)]
        if self.format:
            folders.append(os.path.dirname(self.path))
        if _ONE_SAVE.fullmatch(os.path.basename(folders[-1])):
            folders.append(os.path.dirname(folders[-1]))
        return [folder for folder in folders if store.is_folder(folder)]

    def read(self, store: Store, options: ReadOptions) -> Catalog:
        if self.format is None:
            return safetensors.read_catalog(store, self.path)
        folders = {store.resolved(self.path): self.path}
        for folder in options.shard_dirs:
            found = self._within(store, folder)
            folders.setdefault(store.resolved(found), found)
        listings = [store.listing(folder) for folder in folders.values()]
        if options.tp_rules is not None and self.format is deepspeed:
            return deepspeed.read_catalog(store, listings, options.tp_rules)
        return self.format.read_catalog(store, listings)

    def _within(self, store: Store, folder: str) -> str:
        """Another node's folder may be given at any level: its run folder as well as its step folder."""
        outer = os.path.basename(os.path.dirname(self.path))
        options = (os.path.join(folder, outer, self.tag), os.path.join(folder, self.tag))
        return next(filter(store.is_folder, options), folder)


def steps_of_run(store: Store, run: Listing, depth: int = 1) -> list[Step]:
    """The sharded steps in a run folder, also those inside the folder that a trainer puts around each save."""
    steps = []
    for child in _children(store, run):
        if format := format_of(child.files):
            steps.append(Step(child.path, format))
        elif depth < _DEEPEST_SAVE and _ONE_SAVE.fullmatch(os.path.basename(child.path)):
            steps += steps_of_run(store, child, depth + 1)
    if depth > 1 or len(steps) < 2:
        return steps
    # A link such as `best` or `latest` leads to a step that is there under its own name too.
    real, root = {step: store.resolved(step.path) for step in steps}, store.resolved(run.path)
    linked = {step: real[step] != os.path.join(root, step.path[len(run.path) :].lstrip("/")) for step in steps}
    kept = {real[step]: step for step in sorted(steps, key=linked.__getitem__, reverse=True)}
    return [step for step in steps if kept[real[step]] is step]


def saves_without_steps(run: Listing, steps: Sequence[Step], after: int) -> list[str]:
    """The folders that are named like a save of a later step, but hold none."""
    numbered = (match for match in map(_SURELY_NUMBERED.fullmatch, run.folders) if match and int(match[1]) > after)
    return [m[0] for m in numbered if not any(f"{step.path}/".startswith(f"{run.child(m[0])}/") for step in steps)]


def consolidated_steps_of_run(store: Store, run: Listing) -> list[Step]:
    saves = (child for child in _children(store, run) if _ONE_SAVE.fullmatch(os.path.basename(child.path)))
    return [Step(save.path, None) for save in saves if safetensors.stems_in(save)]


def walk(store: Store, root: Listing, deepest: int = _DEEPEST_WALK) -> Iterator[Step]:
    """Every step at or under a folder, once each, however links lead to it."""
    seen = {store.resolved(root.path)}
    pending = [(root, 0)]
    while pending:
        listing, depth = pending.pop()
        if format := format_of(listing.files):
            yield Step(listing.path, format)
            continue
        children = list(_children(store, listing)) if depth < deepest else []
        stems = safetensors.stems_in(listing)
        beside_shards = any(format_of(child.files) for child in children)
        if (MODEL in stems or (depth == 0 and len(stems) == 1 and not children)) and not beside_shards:
            yield Step(listing.path, None)
        for child in reversed(children):
            if (real := store.resolved(child.path)) not in seen:
                seen.add(real)
                pending.append((child, depth + 1))


def _children(store: Store, listing: Listing) -> Iterator[Listing]:
    for name in listing.folders:
        if not name.startswith(".") and name != "__MACOSX" and not dcp.is_companion(name, listing):
            try:
                yield store.listing(listing.child(name))
            except (NotFound, AccessDenied):
                continue  # pruned by the trainer just now, or not ours to read, like lost+found
