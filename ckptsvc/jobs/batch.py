"""Deciding which steps under a folder `ckptsvc batch` must convert."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from typing import Literal

from .. import conversion
from ..errors import CkptsvcError, DamagedCheckpoint, NotFound, UsageError
from ..export.assets import is_module_folder
from ..export.destination import Destination
from ..export.inputs import find_inputs
from ..export.write import WriteOptions
from ..formats import Step, one_model_of_each, walk
from ..options import ExportOptions
from ..sorting import natural_key
from ..storage import Store, urls
from ..storage.snapshot import Snapshot
from . import receipts, versions
from .database import Database
from .model import Item, Result

# A step gives these errors while its trainer is writing or deleting it.
_INCOMPLETE = (DamagedCheckpoint, NotFound)

Status = Literal["due", "skipped", "waiting", "failed"]


@dataclass(frozen=True)
class Batch:
    root: str
    output: str
    options: ExportOptions
    overwrite: bool = False
    tag: str | None = None
    number: int | None = None

    def __post_init__(self) -> None:
        if urls.resolved(self.root) == urls.resolved(self.output):
            raise UsageError(
                f"{self.output} is the folder with the checkpoints. Write to another folder, or to a subfolder."
            )

    def steps(self, store: Snapshot | None = None) -> list[Step]:
        """In the order of their paths and numbers, without the batch's own output or its base."""
        store = store or Snapshot(Store(), self.root)
        if store.exists(self.root) and not store.is_folder(self.root):
            raise UsageError(f"{self.root} is a file. Give batch a folder, or use convert.")
        below_root = urls.lies_in(self.output, self.root)
        base, output = self.options.base, os.path.join(store.resolved(self.output), "")
        steps = [
            step
            for step in walk(store, store.listing(self.root))
            if not (below_root and f"{store.resolved(step.path)}/".startswith(output))
            and not (step.path != self.root and is_module_folder(store, step.path))  # exported with its model
            and not (base and store.resolved(step.path) == store.resolved(base))
            and (self.tag is None or self.tag.strip("/") in self._name(step).split("/"))
            and (self.number is None or step.number(store) == self.number)
        ]
        if self.options.key is not None:
            steps = one_model_of_each(store, steps, self.options.key)
        return sorted(steps, key=lambda step: natural_key(step.path))

    def check(self, step: Step, database: Database | None) -> tuple[Status, Item]:
        """Find out by a dry run whether the step is due. If it is waiting or failed, the item has the error."""
        store, name = Store(), self._name(step)
        label = os.fsencode(name).decode(errors="backslashreplace")
        item = Item(label, label, step.path, os.path.join(self.output, name))
        # An interrupted attempt may have published its export, so that counts as batch's own too.
        tried = [] if database is None else database.history(item.output)
        last = next((earlier for earlier in tried if earlier.state != "failed"), None)
        is_own_output = last is not None and urls.resolved(last.source) == urls.resolved(step.path)
        try:
            source = versions.open_exactly(store, step.path, self.options)
        except CkptsvcError as error:
            return "waiting" if isinstance(error, _INCOMPLETE) else "failed", _failed(item, error)
        try:
            inputs = find_inputs(store, [source], self.options)
            version = versions.input_version(store, inputs)
            if last and last.result.input_version == version and _output_is_unchanged(store, last):
                return "skipped", last
            if is_own_output and last and last.state == "succeeded":
                is_own_output = not versions.holds_other_tensors(store, item.output, last.result.output_version)
            if not is_own_output and (other := receipts.read(self.output, item)):
                if other.result.input_version == version and _output_is_unchanged(store, other):
                    return "skipped", replace(other, source=step.path)
                # One path on two machines may be two different checkpoints, but one URL is not.
                is_own_output = urls.is_url(step.path) and other.source == step.path
                is_own_output &= not versions.holds_other_tensors(store, item.output, other.result.output_version)
            item = replace(item, overwrite=self.overwrite or is_own_output)
            to = Destination(item.output, item.overwrite, one_file=False)
            report = conversion.export(store, inputs, to, WriteOptions(dry_run=True))
        except CkptsvcError as error:
            if error.code == "too_few_steps":  # one of a run's first steps, or its earlier ones were pruned
                return "skipped", replace(item, result=Result(message="it has too few steps before it to average"))
            return "failed", _failed(item, error)
        result = replace(item.result, files=report.files, warnings=report.warnings)
        return "due", replace(item, bytes_total=report.size, result=result)

    def _name(self, step: Step) -> str:
        return step.tag if step.path == self.root else os.path.relpath(step.path, self.root)


def _failed(item: Item, error: CkptsvcError) -> Item:
    return replace(item, state="failed", result=Result.of(error))


def _output_is_unchanged(store: Store, item: Item) -> bool:
    try:
        return versions.output_version(store, item.output, item.result.files) == item.result.output_version
    except DamagedCheckpoint:
        return False
