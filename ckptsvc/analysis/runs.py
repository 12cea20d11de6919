"""Verifying the steps of a run. Some may not open, and the trainer may add and delete steps meanwhile."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..errors import CkptsvcError, DamagedCheckpoint
from ..formats import Source, Step, saves_without_steps, stale_latest, steps_at
from ..storage import Store
from .findings import Finding, RunVerification, Verdict, Verification, findings_of

ONE_OF_MANY = "one step of the run"
STEP_CHANGED = "The step was deleted or rewritten while it was being read."
_WORST_FIRST: tuple[Verdict, ...] = ("faulty", "unverified", "intact", "skipped")


@dataclass(frozen=True)
class RunStep:
    """A step as it was when the run was listed."""

    store: Store
    step: Step
    number: int | None
    stamp: tuple[int, ...]
    open: Callable[[], Source]
    shard_folders: Sequence[str] = ()

    @classmethod
    def of(cls, store: Store, step: Step, open: Callable[[], Source], shard_folders: Sequence[str] = ()) -> RunStep:
        return cls(store, step, step.number(store), step.stamp(store), open, shard_folders)

    def changed_during(self, error: CkptsvcError) -> bool:
        """Whether the trainer caused the error by changing the step. A half-deleted step looks damaged."""
        return error.code == "checkpoint_changed" or self.has_changed()

    def has_changed(self) -> bool:
        return not self.store.exists(self.step.path) or self.step.stamp(self.store) != self.stamp


def verify_step(step: RunStep, verify: Callable[[Source], Verification], chosen: str) -> Verification:
    """Damage that keeps the step from opening is returned as findings, not raised."""
    try:
        return verify(step.open())
    except DamagedCheckpoint as error:
        if error.code == "checkpoint_changed":
            raise
        findings = _damage_of(step.store, step.step, error, step.shard_folders)
        return Verification(step.step.path, chosen, step.number, "faulty", findings)


def _verify_if_possible(step: RunStep, verify: Callable[[Source], Verification]) -> Verification:
    path = step.step.path
    try:
        result = verify_step(step, verify, ONE_OF_MANY)
        changed = step.has_changed() if result.verdict == "faulty" else not step.store.exists(path)
    except CkptsvcError as error:
        result = Verification(path, ONE_OF_MANY, step.number, "unverified", findings_of(error, [path], "warning"))
        changed = step.changed_during(error)
    skipped = Verification(
        path, ONE_OF_MANY, step.number, "skipped", [Finding("warning", "checkpoint_changed", STEP_CHANGED)]
    )
    return skipped if changed else result


def verify_unopened(store: Store, path: str, error: DamagedCheckpoint, shard_folders: Sequence[str]) -> Verification:
    """The result for a run, step or file that failed to open with `error`."""
    named = [step for step in steps_at(store, path) if step.path == error._step_path] if error._step_path else []
    if not named or error.code == "latest_dangling":
        return Verification(path, "as given", None, "faulty", findings_of(error, [path, os.path.dirname(path)]))
    step = named[0]
    findings = _damage_of(store, step, error, shard_folders)
    return Verification(step.path, "it does not open", step.number(store), "faulty", findings)


def _damage_of(store: Store, step: Step, error: DamagedCheckpoint, shard_folders: Sequence[str]) -> list[Finding]:
    """Opening stops at the first error, so each shard is also checked separately."""
    folders = [step.path, os.path.dirname(step.path), *map(store.absolute, shard_folders)]
    findings = findings_of(error, folders)
    reported = {finding.file for finding in findings}
    errors = step.find_damage(store, on_one_node=not shard_folders)
    others = (found for other in errors for found in findings_of(other, folders))
    return [*findings, *(finding for finding in others if finding.file not in reported)]


def verify_steps(
    store: Store, path: str, steps: Sequence[RunStep], verify: Callable[[Source], Verification]
) -> RunVerification:
    """`steps` come oldest first."""
    results = [_verify_if_possible(step, verify) for step in steps]
    last = next((result for result in reversed(results) if result.verdict == "intact"), None)
    findings = findings_of(error, [path]) if (error := stale_latest(store, path)) else []
    verdicts = {result.verdict for result in results} | ({"faulty"} if findings else set())
    verdict = next(verdict for verdict in _WORST_FIRST if verdict in verdicts)
    findings += _saves_without_shards(store, path, steps)
    intact_path, intact_number = (last.path, last.step) if last else (None, None)
    return RunVerification(path, verdict, intact_path, intact_number, results, findings)


def _saves_without_shards(store: Store, path: str, steps: Sequence[RunStep]) -> list[Finding]:
    """Only a warning: the save may have just begun, or the trainer may store only a model file there."""
    if not store.is_folder(path):
        return []
    names = saves_without_steps(store.listing(path), [step.step for step in steps], after=-1)
    return [
        Finding("warning", "step_empty", f"{os.path.join(path, name)} is named like a step, but holds no shards.")
        for name in names
    ]
