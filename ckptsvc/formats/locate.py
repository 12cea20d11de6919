"""From whatever a user points at to one opened step, with an account of how it was chosen."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

from ..catalog import Catalog
from ..errors import CkptsvcError, DamagedCheckpoint, NotFound, UsageError
from ..storage import Listing, Store
from ..wording import some
from .base import DEFAULT_READ_OPTIONS, ReadOptions
from .latest import LATEST, read_tag
from .safetensors import conventions
from .safetensors.reader import stems_in
from .steps import Step, consolidated_steps_of_run, format_of, saves_without_steps, steps_of_run, walk

_LATEST_UNIVERSAL = "latest_universal"


@dataclass(frozen=True)
class Source:
    catalog: Catalog
    chosen: str  # why this step, in a few words
    surroundings: tuple[str, ...]  # where its config and tokenizer may lie


_Opening = Callable[[Step, str], Source]


def open_step(
    store: Store, step: Step, chosen: str = "as given", options: ReadOptions = DEFAULT_READ_OPTIONS
) -> Source:
    try:
        return Source(step.read(store, options), chosen, tuple(step.surroundings(store)))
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
    opening = partial(open_step, store, options=options)
    if tag is not None and number is not None:
        raise UsageError("Give either --tag or --step, not both.")
    if number is not None and (isinstance(number, bool) or not hasattr(number, "__index__")):
        raise UsageError(f"The step must be an integer, not {number!r}. Give a folder's name as the tag.")
    path = _place(store, path)
    run = store.listing(path) if store.is_folder(path) else None
    steps = _steps_in(store, run) if run else [_step_of_file(store, path)]
    if tag is not None or number is not None:
        if run and tag and tag in run.folders and store.is_folder(run.child(tag)):  # it may be a second name for a step
            steps = [
                *steps,
                *(s for s in _steps_in(store, store.listing(run.child(tag))) if s.format and s not in steps),
            ]
        return opening(_requested(store, path, steps, tag, number), "as requested")
    if len(steps) == 1 and (run is None or steps[0].path == path):
        return opening(steps[0], "as given")
    assert run is not None
    if LATEST in run.files:
        return _open_latest(store, run, steps, opening)
    if linked := _linked_as_latest(store, run, steps):
        return opening(linked[-1], "linked as `latest`")
    return _open_newest_whole(store, run, steps, opening)


def steps_at(store: Store, path: str) -> list[Step]:
    """Every step that `path` stands for, oldest first."""
    path = _place(store, path)
    return _steps_in(store, store.listing(path)) if store.is_folder(path) else [_step_of_file(store, path)]


def _place(store: Store, path: str) -> str:
    path = store.absolute(path)
    return os.path.dirname(path) if os.path.basename(path) == LATEST and not store.is_folder(path) else path


def _step_of_file(store: Store, path: str) -> Step:
    name = os.path.basename(path)
    if not store.exists(path):
        raise NotFound(f"{path} does not exist. Check the path.", "checkpoint_not_found")
    if format := format_of([name]):
        return Step(os.path.dirname(path), format)
    if conventions.stem_of(name):
        return Step(path, None)
    raise NotFound(
        f"{path} is neither a shard of a checkpoint nor a safetensors file. Give the folder that the trainer saved to.",
        "checkpoint_not_found",
    )


def _steps_in(store: Store, run: Listing) -> list[Step]:
    """Oldest first. Shards win over a model file beside them, which a stage 3 run leaves hollow."""
    if format := format_of(run.files):
        return [Step(run.path, format)]
    steps = steps_of_run(store, run)
    if not steps and LATEST not in run.files and stems_in(run):
        return [Step(run.path, None)]
    steps = steps or consolidated_steps_of_run(store, run)
    if len(steps) > 1:
        numbers = {step: step.number(store) for step in steps}
        steps.sort(key=lambda step: (-1 if numbers[step] is None else numbers[step], -len(step.path)))
    return steps


def _requested(store: Store, path: str, steps: list[Step], tag: str | None, number: int | None) -> Step:
    if tag is not None:
        wanted, tag = f"the tag {tag!r}", tag.strip("/")
        matches = [step for step in steps if f"/{tag}/" in f"/{os.path.relpath(step.path, os.path.dirname(path))}/"]
        matches = [step for step in matches if step.path == os.path.join(path, tag)] or matches
    else:
        wanted = f"step {number}"
        matches = [step for step in steps if step.number(store) == number]
        matches = matches or [step for step in steps if number in step.named_numbers]
    if len(matches) > 1:
        raise NotFound(
            f"{path} holds {wanted} more than once: {_names(path, matches)}. Give one of these folders.",
            "ambiguous_source",
        )
    if not matches:
        raise NotFound(f"{path} does not hold {wanted}. {_choices(path, steps)}", "step_not_found")
    return matches[0]


def _open_latest(store: Store, run: Listing, steps: list[Step], opening: _Opening) -> Source:
    tag = read_tag(store, run.child(LATEST))
    folder = store.absolute(run.child(tag))
    format = format_of(store.listing(folder).files) if tag and tag.isprintable() and store.is_folder(folder) else None
    if format is None and _LATEST_UNIVERSAL in run.files and steps:  # the original was deleted once it was converted
        return _open_newest_whole(store, run, steps, opening)
    if format is None:
        names = f"names the step {tag[:200]!r}, which is not there" if tag else "is empty"
        raise DamagedCheckpoint(
            f"{run.child(LATEST)} {names}. {_choices(run.path, steps)}", "latest_dangling", file=run.child(LATEST)
        )
    step = Step(folder, format)
    newer = steps[steps.index(step) + 1 :] if step in steps else []
    chosen = f"named by `latest`; also there: {_names(run.path, newer)}" if newer else "named by `latest`"
    return opening(step, chosen)


def _linked_as_latest(store: Store, run: Listing, steps: list[Step]) -> list[Step]:
    if LATEST not in run.folders or not store.is_folder(link := run.child(LATEST)):
        return []
    target = store.resolved(link)
    if target == os.path.join(store.resolved(run.path), LATEST):  # no link, but a tag like any other
        return []
    inside = [step for step in steps if f"{store.resolved(step.path)}/".startswith(f"{target}/")]
    return _obeying_latest(store, inside or _steps_in(store, store.listing(link)))


def _obeying_latest(store: Store, steps: list[Step]) -> list[Step]:
    """Of several steps in the folder of one save, only the one that its own `latest` names."""
    by_folder: dict[str, list[Step]] = {}
    for step in steps:
        by_folder.setdefault(os.path.dirname(step.path), []).append(step)
    passed_over: set[Step] = set()
    for folder, siblings in by_folder.items():
        if len(siblings) > 1 and LATEST in store.listing(folder).files:
            tag = read_tag(store, os.path.join(folder, LATEST)).strip("/")
            if any(step.tag == tag for step in siblings):
                passed_over.update(step for step in siblings if step.tag != tag)
    return [step for step in steps if step not in passed_over]


def _open_newest_whole(store: Store, run: Listing, steps: list[Step], opening: _Opening) -> Source:
    if not steps:
        below = _names(run.path, list(islice(walk(store, run, deepest=4), 50)))
        cure = (
            f"Give one of the checkpoints below it: {below}." if below else "Give the folder that the trainer saved to."
        )
        raise NotFound(f"{run.path} holds no checkpoint. {cure}", "checkpoint_not_found")
    faults: list[tuple[Step, CkptsvcError]] = []
    for step in reversed(_obeying_latest(store, steps)):
        chosen = "the only step" if len(steps) == 1 else f"the newest whole step of {len(steps)}"
        try:
            source = opening(step, chosen)
        except DamagedCheckpoint as error:
            faults.append((step, error))
            continue
        skipped = [f"Skipped the newer {_names(run.path, [step])}: {error}" for step, error in faults]
        if (number := step.number(store)) is not None:
            hollow = saves_without_steps(run, steps, number)
            skipped += [f"Skipped the newer {name}: it holds no shards." for name in hollow]
        return replace(source, catalog=replace(source.catalog, warnings=(*skipped, *source.catalog.warnings)))
    raise faults[0][1]


def _names(path: str, steps: Sequence[Step]) -> str:
    return some((step.tag if step.path == path else os.path.relpath(step.path, path) for step in steps), 12)


def _choices(path: str, steps: Sequence[Step]) -> str:
    if not steps:
        return "It holds no step at all: copy the step's folder there too."
    return f"The steps there are: {_names(path, steps[::-1])}. Choose one with --tag or --step."
