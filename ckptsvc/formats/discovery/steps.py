"""Finding the saved steps in a tree of folders. A checkpoint is opened only if its name has no step number."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ...catalog import Catalog
from ...errors import AccessDenied, CkptsvcError, DamagedCheckpoint, NotFound
from ...memory import release_freed
from ...sorting import natural_key
from ...storage import Listing, Store
from ..base import Format, ReadOptions
from ..plain_torch.names import optimizer_path
from ..registry import FORMATS, format_of_file, sharded_format, unsharded_format
from ..run_files import LATEST
from . import unread

_NUMBERED = re.compile(r"(?:checkpoint|ckpt|step|iter(?:ation)?)[-_= ]?([0-9]{1,18})", re.IGNORECASE)
# Only these names are sure to count the run's steps. In `epoch1_step0`, the count may restart with each epoch.
_GLOBAL_STEP = re.compile(rf"(?:global_|epoch=[0-9]+-)?{_NUMBERED.pattern}(?:\.ckpt|\.pth?)?", re.IGNORECASE)
# A save folder is what a trainer puts around one step's files, such as the Trainer's `checkpoint-500`.
_SAVE_FOLDER = re.compile(r"(checkpoint|ckpt|(global_)?step|iter(ation)?|epoch)[-_=]?[0-9]+|checkpoints?|.+\.ckpt")
_MOST_NESTED_SAVE_FOLDERS = 3
_DEEPEST_WALK = 12
_MOST_LEFT_OUT = 1000
_MANY_TENSORS = 10_000  # their pickle leaves megabytes of buffers behind


@dataclass(frozen=True)
class Step:
    """One model's checkpoint at one step: a folder, or in an unsharded format also a file."""

    path: str
    format: Format

    @classmethod
    def at(cls, store: Store, path: str) -> Step:
        """The step that this very folder or file is, whatever steps lie below it."""
        if not store.exists(path):
            raise NotFound(f"{path} does not exist. Check the path.", "checkpoint_not_found")
        if store.is_folder(path):
            listing = store.listing(path)
            if format := sharded_format(listing) or unsharded_format(listing):
                return cls(path, format)
        elif format := format_of_file(os.path.basename(path)):
            path = format.step_of_file(path)
            # Formats may share file names, as Megatron does with DCP, so the folder decides.
            return cls(path, (format.sharded and sharded_format(store.listing(path))) or format)
        raise unread.no_checkpoint(store, path)

    @property
    def tag(self) -> str:
        return os.path.basename(self.path)

    @property
    def named_numbers(self) -> list[int]:
        """The step numbers in the names of its save folder and of its own folder."""
        return [int(match[1]) for match in map(_NUMBERED.search, self._names) if match]

    @property
    def _names(self) -> list[str]:
        outer = os.path.basename(os.path.dirname(self.path))
        return [outer, self.tag] if _SAVE_FOLDER.fullmatch(outer) else [self.tag]

    @property
    def _named_step(self) -> int | None:
        match = next(filter(None, map(_GLOBAL_STEP.fullmatch, self._names)), None)
        return int(match[1]) if match else None

    def number(self, store: Store) -> int | None:
        if self._named_step is not None:
            return self._named_step
        try:
            counted = self.format.peek_step(store, self.path)
        except CkptsvcError:
            counted = None
        return next(iter(self.named_numbers), None) if counted is None else counted

    def asset_dirs(self, store: Store) -> list[str]:
        """Where its config and tokenizer may lie, the nearest first. The last is its run's folder."""
        folders = self.format.config_dirs(store, self.path)
        if _SAVE_FOLDER.fullmatch(os.path.basename(folders[-1])):
            folders.append(os.path.dirname(folders[-1]))
        return [folder for folder in folders if store.is_folder(folder)]

    def run_folder(self, store: Store) -> str:
        """The outermost folder in which its config may lie."""
        return next(reversed(self.asset_dirs(store)), os.path.dirname(self.path))

    def stamp(self, store: Store) -> tuple[int, ...]:
        """A value that changes with any of its files. None of them is opened."""
        return tuple(store.stamp(folder, nested=self.format.sharded) for folder in self._folders(store))

    def state(self, store: Store) -> list[object]:
        """What `stamp` is a hash of. Its repr is the same in another process."""
        return [store.state(folder, nested=self.format.sharded) for folder in self._folders(store)]

    def _folders(self, store: Store) -> Sequence[str]:
        return self.format.folders(store, self.path) or [self.path]

    def read(self, store: Store, options: ReadOptions) -> Catalog:
        paths = {store.resolved(self.path): self.path}
        for folder in options.shard_dirs if self.format.sharded else ():
            found = self._on_other_node(store, folder)
            paths.setdefault(store.resolved(found), found)
        catalog = self.format.read(store, list(paths.values()), options)
        if len(catalog.parameters) > _MANY_TENSORS:
            release_freed()
        if self.format.sharded:
            return catalog
        if catalog.training.step is None:
            catalog = replace(catalog, training=replace(catalog.training, step=self._named_step))
        if (path := optimizer_path(store, catalog)) is None:
            return catalog
        from ..plain_torch.beside import with_optimizer_file

        return with_optimizer_file(store, catalog, path)

    def find_damage(self, store: Store, on_one_node: bool) -> Iterator[DamagedCheckpoint]:
        with contextlib.suppress(NotFound, AccessDenied):
            yield from self.format.find_damage(store, self.path, on_one_node)

    def _on_other_node(self, store: Store, folder: str) -> str:
        """The user may give that node's run folder, save folder or step folder."""
        outer = os.path.basename(os.path.dirname(self.path))
        candidates = (os.path.join(folder, outer, self.tag), os.path.join(folder, self.tag))
        return next(filter(store.is_folder, candidates), folder)


def steps_in(store: Store, run: Listing) -> list[Step]:
    """The steps that a run folder or a step folder stands for, oldest first.

    If there are both shards and a model file, the shards are used. Stage 3 often saves that file with empty tensors.
    """
    if format := sharded_format(run):
        return [Step(run.path, format)]
    children = list(_children(store, run))
    steps = _without_links(store, run, _sharded_steps(store, children))
    own, saved = [] if steps else _unsharded_steps(run), []
    for save in children:
        # The Trainer writes the model file, the shards and then `latest`. So with `latest`, shards were deleted.
        was_pruned = LATEST in save.files and not any(_lies_in(step, save.path) for step in steps)
        if _SAVE_FOLDER.fullmatch(os.path.basename(save.path)) and (was_pruned or not steps):
            saved += _unsharded_steps(save)
    # A stray .pt file must not hide a run of safetensors files, so only the first of the formats counts.
    preferred = min((step.format for step in (*own, *saved)), key=FORMATS.index, default=None)
    own, saved = ([step for step in found if step.format is preferred] for found in (own, saved))
    steps += own if own and (own[0].path == run.path or not saved) else saved
    if len(steps) > 1:
        steps.sort(key=lambda step: _age(store, step))
    return steps


def _unsharded_steps(listing: Listing) -> list[Step]:
    format = unsharded_format(listing)
    return [Step(path, format) for path in format.steps_of(listing)] if format else []


def _age(store: Store, step: Step) -> tuple[int, str, int]:
    """Of two steps with one number, the one with the shorter name sorts last: the other is a copy or a conversion."""
    number = step.number(store)
    if number is None:
        return -1, natural_key(step.path), 0
    return number, "", -len(step.path)


def _sharded_steps(store: Store, folders: Sequence[Listing], depth: int = 1) -> list[Step]:
    steps = []
    for folder in folders:
        if format := sharded_format(folder):
            steps.append(Step(folder.path, format))
        elif depth < _MOST_NESTED_SAVE_FOLDERS and _SAVE_FOLDER.fullmatch(os.path.basename(folder.path)):
            steps += _sharded_steps(store, list(_children(store, folder)), depth + 1)
    return steps


def _without_links(store: Store, run: Listing, steps: list[Step]) -> list[Step]:
    """Drop links such as `best` or `latest` that lead to a step which is also listed under its own name."""
    if len(steps) < 2:
        return steps
    real, root = {step: store.resolved(step.path) for step in steps}, store.resolved(run.path)
    linked = {step: real[step] != os.path.join(root, step.path[len(run.path) :].lstrip("/")) for step in steps}
    kept = {real[step]: step for step in sorted(steps, key=linked.__getitem__, reverse=True)}
    return [step for step in steps if kept[real[step]] is step]


def _lies_in(step: Step, folder: str) -> bool:
    return f"{step.path}/".startswith(f"{folder}/")


def saves_without_steps(run: Listing, steps: Sequence[Step], after: int) -> list[str]:
    """The subfolders that are named like a step later than `after`, but hold no checkpoint."""
    later = (match[0] for match in map(_GLOBAL_STEP.fullmatch, run.folders) if match and int(match[1]) > after)
    return [name for name in later if not any(_lies_in(step, run.child(name)) for step in steps)]


@dataclass(frozen=True)
class LeftOut:
    """A file that may hold a model, and that a search does not report as a step."""

    path: str
    reason: str


def walk(
    store: Store, root: Listing, deepest: int = _DEEPEST_WALK, left_out: list[LeftOut] | None = None
) -> Iterator[Step]:
    """Every step in or below a folder, once each, however many links lead to it. It appends to `left_out`."""
    seen = {store.resolved(root.path)}
    pending = [(root, 0)]
    while pending:
        listing, depth = pending.pop()
        if format := sharded_format(listing):
            yield Step(listing.path, format)
            continue
        children = list(_children(store, listing)) if depth < deepest else []
        format = unsharded_format(listing)
        is_all_that_was_given = depth == 0 and not children
        if format and not any(map(sharded_format, children)):
            if format.is_listed(listing, is_all_that_was_given):
                yield from _unsharded_steps(listing)
            elif left_out is not None and len(left_out) < _MOST_LEFT_OUT:
                first, *more = filter(format.is_own_file, listing.files)
                others = f", nor are those of {len(more):,} more in its folder" if more else ""
                reason = f"its name is not one that trainers give a model{others}. To read it, give it as the source"
                left_out.append(LeftOut(listing.child(first), reason))
        for child in reversed(children):
            if (real := store.resolved(child.path)) not in seen:
                seen.add(real)
                pending.append((child, depth + 1))


def _children(store: Store, listing: Listing) -> Iterator[Listing]:
    for name in listing.folders:
        if name.startswith(".") or name == "__MACOSX" or any(f.belongs_to_sibling(name, listing) for f in FORMATS):
            continue
        with contextlib.suppress(NotFound, AccessDenied):  # just deleted by the trainer, or unreadable like lost+found
            yield store.listing(listing.child(name))
