"""Choosing and opening the step that a path means, and saying why it was chosen."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice

from ...catalog import Catalog
from ...errors import CkptsvcError, DamagedCheckpoint, NotFound, UsageError
from ...storage import Listing, Store, urls
from ...storage.snapshot import Snapshot
from ...wording import option, some
from ..base import DEFAULT_READ_OPTIONS, ReadOptions
from ..errors import DEFAULT_KEY, other_models_warning
from ..registry import sharded_format, unsharded_format
from ..run_files import LATEST, LATEST_ITERATION, read_tag
from . import trainer, unread
from .models import choose_model, from_client_state, has_key, is_accelerates, models_of_step
from .steps import Step, saves_without_steps, steps_in, walk

_LATEST_UNIVERSAL = "latest_universal"


@dataclass(frozen=True)
class Source:
    """An opened step."""

    catalog: Catalog
    chosen: str  # why this step was taken, in a few words
    asset_dirs: tuple[str, ...]  # where its config and tokenizer may lie, the nearest first

    def with_warnings(self, warnings: Sequence[str]) -> Source:
        if not warnings:
            return self
        return replace(self, catalog=replace(self.catalog, warnings=(*warnings, *self.catalog.warnings)))


def open_step(
    store: Store, step: Step, chosen: str = "as given", options: ReadOptions = DEFAULT_READ_OPTIONS
) -> Source:
    key = options.key
    try:
        if key != DEFAULT_KEY and has_key(step, key):
            catalog = step.read(store, replace(options, key=None))
            catalog = replace(catalog, key=key)
        elif (catalog := step.read(store, options)).key is None and key not in (None, DEFAULT_KEY):
            catalog = from_client_state(store, catalog, str(key))
        return Source(catalog, chosen, tuple(step.asset_dirs(store)))
    except DamagedCheckpoint as error:
        error._step_path = step.path
        raise


def open_source(
    store: Store,
    path: str,
    tag: str | None = None,
    number: int | None = None,
    options: ReadOptions = DEFAULT_READ_OPTIONS,
) -> Source:
    """Open a run folder, a step folder or a file. `tag` or `number` chooses one of a run's steps."""
    if tag is not None and number is not None:
        raise UsageError(f"Give either {option('tag')} or {option('step')}, not both.", option="step")
    if number is not None and (isinstance(number, bool) or not hasattr(number, "__index__")):
        raise UsageError(f"The step must be an integer, not {number!r}. Give a folder's name as the tag.")
    run = _Run(store, path, options)
    return run.open_default() if tag is None and number is None else run.open_requested(tag, number)


def steps_at(store: Store, path: str) -> list[Step]:
    """Every step that `path` stands for, oldest first. There is at least one."""
    run = _Run(store, path, DEFAULT_READ_OPTIONS)
    run.require_steps()
    return run.steps


def one_model_of_each(store: Store, steps: Sequence[Step], key: str | None) -> list[Step]:
    """Where a step has a folder for each of several models, keep the one that `key` chooses."""
    siblings = _by_folder(steps)
    return [s for s in steps if choose_model(models_of_step(store, s, siblings[os.path.dirname(s.path)]), key) == s]


def _by_folder(steps: Sequence[Step]) -> dict[str, list[Step]]:
    by_folder: dict[str, list[Step]] = {}
    for step in steps:
        by_folder.setdefault(os.path.dirname(step.path), []).append(step)
    return by_folder


def stale_latest(store: Store, path: str) -> DamagedCheckpoint | None:
    """The error if the run's `latest` file names no step. A trainer that resumes would fail on it."""
    try:
        if any(store.exists(os.path.join(path, name)) for name in (LATEST, LATEST_ITERATION)):
            open_source(store, path)
    except CkptsvcError as error:
        if isinstance(error, DamagedCheckpoint) and error.code == "latest_dangling":
            return error
    return None


class _Run:
    """The path that the user gave, with its steps."""

    def __init__(self, store: Store, path: str, options: ReadOptions) -> None:
        path = store.absolute(path)
        if os.path.basename(path) in (LATEST, LATEST_ITERATION) and not store.is_folder(path):
            path = os.path.dirname(path)
        seen = Snapshot.of(store, path)
        self._store, self._path, self._options = seen if urls.is_url(path) else store, path, options
        is_folder = seen.is_folder(path)
        self._listing = seen.listing(path) if is_folder else Listing(path, (), ())
        self.steps = steps_in(seen, self._listing) if is_folder else [Step.at(store, path)]
        self._is_step = not is_folder or [step.path for step in self.steps] == [path]

    def open_default(self) -> Source:
        if self._is_step:
            return self._open(self.steps[0], "as given")
        if LATEST in self._listing.files:
            source = self._open_latest()
        elif LATEST_ITERATION in self._listing.files and any(step.format.has_iteration_file for step in self.steps):
            source = self._open_latest_iteration()
        elif linked := self._linked_as_latest():
            source = self._open(linked[-1], "linked as `latest`", linked)
        else:
            source = self._open_newest_complete()
        return source.with_warnings(trainer.other_models_of_run(self._store, self._listing, source.catalog.path))

    def open_requested(self, tag: str | None, number: int | None) -> Source:
        store, path, steps = self._store, self._path, self.steps
        if tag is not None:
            if tag in self._listing.folders and store.is_folder(folder := self._listing.child(tag)):  # maybe a link
                steps = list(dict.fromkeys([*steps, *steps_in(store, store.listing(folder))]))
            wanted, tag = f"the tag {tag!r}", tag.strip("/")
            above = os.path.dirname(path)
            matches = [step for step in steps if f"/{tag}/" in f"/{os.path.relpath(step.path, above)}/"]
            matches = [step for step in matches if step.path == os.path.join(path, tag)] or matches
        else:
            wanted = f"step {number}"
            matches = [step for step in steps if step.number(store) == number]
            matches = matches or [step for step in steps if number in step.named_numbers]
        if not matches:
            raise NotFound(f"{path} does not hold {wanted}. {self._choices()}", "step_not_found")
        if len(distinct := one_model_of_each(store, matches, self._options.key)) > 1:
            message = f"{path} holds {wanted} more than once: {self._names(distinct)}. Give one of these folders."
            raise NotFound(message, "ambiguous_source")
        return self._open(distinct[0], "as requested", matches)

    def _open(self, step: Step, chosen: str, among: Sequence[Step] = (), options: ReadOptions | None = None) -> Source:
        """If other folders of `among` hold further models of the same step, the key chooses between them."""
        options = options or self._options
        models = models_of_step(self._store, step, among)
        step = choose_model(models, options.key)
        source = open_step(self._store, step, chosen, options)
        if len(models) > 1:
            keys = tuple(model.tag for model in models)
            source = replace(source, catalog=replace(source.catalog, key=options.key or step.tag, keys=keys))
            if options.key is None:
                source = source.with_warnings([other_models_warning(step.tag, (k for k in keys if k != step.tag))])
        return source if step.format.sharded else self._without_shards(step, source)

    def _without_shards(self, step: Step, source: Source) -> Source:
        """A model file beside a `latest` file is what remains when the step's shards have been deleted."""
        latest = os.path.join(step.path, LATEST)
        if not self._store.is_folder(step.path) or not self._store.exists(latest) or self._store.is_folder(latest):
            return source
        problem = f"{latest} {_names_no_step(read_tag(self._store, latest))}"
        if any(p.weight.shape == (0,) and p.weight.dtype.is_float for p in source.catalog.stored):
            advice = "The model file beside it has the empty tensors of stage 3. Copy the step's folder there too."
            raise DamagedCheckpoint(f"{problem}. {advice}", "latest_dangling", file=latest)
        return source.with_warnings([f"{problem}. The weights come from the model file beside it."])

    def _open_latest(self) -> Source:
        store, latest = self._store, self._listing.child(LATEST)
        tag = read_tag(store, latest)
        folder = store.absolute(self._listing.child(tag))
        listing = store.listing(folder) if tag and tag.isprintable() and store.is_folder(folder) else None
        format = listing and (sharded_format(listing) or unsharded_format(listing))
        if not format and _LATEST_UNIVERSAL in self._listing.files and self.steps:
            return self._open_newest_complete()  # the original was deleted after ds_to_universal
        if not format:
            raise DamagedCheckpoint(
                f"{latest} {_names_no_step(tag)}. {self._choices()}", "latest_dangling", file=latest
            )
        step = Step(folder, format)
        # Accelerate saves one model after another, so there `latest` names the last model and not a choice.
        among = self.steps if step in self.steps and (is_accelerates(step) or self._options.key) else []
        models = models_of_step(store, step, among)
        newer = self.steps[self.steps.index(step) + 1 :] if step in self.steps else []
        newer = [other for other in newer if other not in models]
        return self._open(step, "named by `latest`" + (f"; also there: {self._names(newer)}" if newer else ""), among)

    def _open_latest_iteration(self) -> Source:
        tracker = self._listing.child(LATEST_ITERATION)
        text = read_tag(self._store, tracker)
        number = int(text) if text.isascii() and text.isdecimal() else None
        named = [step for step in self.steps if step.tag == text or number in step.named_numbers]
        if not named:
            message = f"{tracker} {_names_no_step(text)}. {self._choices()}"
            raise DamagedCheckpoint(message, "latest_dangling", file=tracker)
        return self._open(named[-1], f"named by {LATEST_ITERATION}", named)

    def _linked_as_latest(self) -> list[Step]:
        store, link = self._store, self._listing.child(LATEST)
        if LATEST not in self._listing.folders or not store.is_folder(link):
            return []
        target = store.resolved(link)
        if target == os.path.join(store.resolved(self._path), LATEST):  # an ordinary folder, and so a tag
            return []
        inside = [step for step in self.steps if f"{store.resolved(step.path)}/".startswith(f"{target}/")]
        return self._named_by_own_latest(inside or steps_in(store, store.listing(link)))

    def _named_by_own_latest(self, steps: list[Step]) -> list[Step]:
        """Where a save folder holds several steps and a `latest` file, keep only the step that it names."""
        dropped: set[Step] = set()
        for folder, siblings in _by_folder(steps).items():
            if len(siblings) > 1 and LATEST in self._store.listing(folder).files:
                tag = read_tag(self._store, os.path.join(folder, LATEST)).strip("/")
                named = next((step for step in siblings if step.tag == tag), None)
                if named and not is_accelerates(named) and not any(has_key(s, self._options.key) for s in siblings):
                    dropped.update(step for step in siblings if step != named)
        return [step for step in steps if step not in dropped]

    def require_steps(self) -> None:
        if not self.steps:
            if below := self._names(list(islice(walk(self._store, self._listing, deepest=4), 50))):
                message = f"{self._path} holds no checkpoint. Give one of the checkpoints below it: {below}."
                raise NotFound(message, "checkpoint_not_found")
            raise unread.no_checkpoint(self._store, self._path)

    def _open_newest_complete(self) -> Source:
        self.require_steps()
        try:  # a step without optimizer files may still be being saved, so any complete step comes before it
            return self._open_newest(replace(self._options, allow_missing=False))
        except DamagedCheckpoint:
            if not self._options.allow_missing:
                raise
        return self._open_newest(self._options)

    def _open_newest(self, options: ReadOptions) -> Source:
        steps = self._named_by_own_latest(self.steps)
        errors: dict[Step, DamagedCheckpoint] = {}
        for step in reversed(steps):
            models = models_of_step(self._store, step, steps)
            if (step := choose_model(models, options.key)) in errors:
                continue
            count = len(self.steps) // len(models)
            chosen = "the only step" if count == 1 else f"the newest whole step of {count}"
            try:
                source = self._open(step, chosen, models, options)
            except DamagedCheckpoint as error:
                errors[step] = error
                continue
            skipped = [f"Skipped the newer {self._names([step])}: {error}" for step, error in errors.items()]
            if (number := step.number(self._store)) is not None:
                empty = saves_without_steps(self._listing, self.steps, number)
                skipped += [f"Skipped the newer {name}: it holds no shards." for name in empty]
            return source.with_warnings(skipped)
        raise next(iter(errors.values()))

    def _names(self, steps: Sequence[Step]) -> str:
        path = self._path
        return some((step.tag if step.path == path else os.path.relpath(step.path, path) for step in steps), 12)

    def _choices(self) -> str:
        if not self.steps:
            return "It holds no step at all: copy the step's folder there too."
        names = self._names(self.steps[::-1])
        return f"The steps there are: {names}. Choose one with {option('tag')} or {option('step')}."


def _names_no_step(tag: str) -> str:
    return f"names the step {tag[:200]!r}, which is not there" if tag else "is empty"
