"""The repositories under /hub: `ID` and `checkpoints/ID` for a step, and `latest/RUN_ID` for a run's newest step."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace

from ..errors import CkptsvcError, ExportRefused, NotFound
from ..export.assets import find_assets
from ..formats import Source, one_model_of_each
from ..options import ExportOptions
from ..wording import some
from .base_models import served_under_name
from .downloads import Download
from .exports import ExportPlans
from .hub_revisions import ADVICE, HASH_LENGTH, Revision, is_commit
from .registry import Entry, Registry
from .runs import Runs

CHECKPOINTS, LATEST = "checkpoints/", "latest/"


@dataclass(frozen=True)
class Snapshot:
    commit: str
    files: dict[str, Download]


class Repositories:
    def __init__(self, registry: Registry, exports: ExportPlans, shard_size: int) -> None:
        self._registry, self._runs = registry, Runs(registry)
        self._exports = exports
        self._shard_size = shard_size

    def snapshot(self, repository: str, name: str) -> Snapshot:
        """`name` is a branch or a commit."""
        unknown = NotFound(f"{repository} has no revision {name!r}. {ADVICE}", "revision_not_found")
        revision = Revision.parse(name)
        entry: Entry | None
        if repository.startswith(LATEST):
            entries = self._run(repository.removeprefix(LATEST))
            entry = _with_id(entries, revision.step) if revision and revision.step else self._newest(entries)
        else:
            entry = self._registry.entry(repository.removeprefix(CHECKPOINTS))
        if revision is None or entry is None:
            raise unknown
        base = None if revision.base is None else _with_id(self._registry.entries(), revision.base)
        if base is None and revision.base is not None:
            raise unknown
        revision = replace(revision, step=entry.id if repository.startswith(LATEST) else None)
        files = self._files(self._registry.source(entry.id), revision, None if base is None else base.id)
        commit = revision.commit(entry.id, ((name, download.etag) for name, download in files.items()))
        if is_commit(name) and name != commit:
            raise unknown
        return Snapshot(commit, files)

    def _files(self, source: Source, revision: Revision, base: str | None) -> dict[str, Download]:
        options = revision.options(base, self._shard_size)
        try:
            return self._exports.plan(source, options)
        except ExportRefused as error:
            if not (options.merge_lora and base is None and error.option == "base"):
                raise
        return self._exports.plan(source, replace(options, base=self._named_base(source, options)))

    def _named_base(self, source: Source, options: ExportOptions) -> str:
        """The served model that adapter_config.json names, by its path or by its name on the Hugging Face Hub."""
        store = self._registry.store
        name = find_assets(store, source.asset_dirs, options).configs.base_model_name or ""
        if name.isprintable() and os.path.isabs(name) and store.allows(name) and store.exists(name):
            return name
        found = served_under_name(self._registry, name)
        if len(found) == 1:
            return found[0].id
        where = f"which may be any of {some(entry.id for entry in found)}" if found else "which is not served here"
        raise ExportRefused(
            f"This checkpoint lacks its base model. adapter_config.json names {name!r}, {where}. Ask for the revision "
            "merged+ID, with the id of a served base model from /v1/checkpoints.",
            "weights_missing",
            option="base",
        )

    def _run(self, id: str) -> list[Entry]:
        try:
            return self._runs.get(id).entries
        except NotFound as error:
            raise NotFound(str(error), "checkpoint_not_found") from None  # for the clients, a missing repository

    def _newest(self, entries: list[Entry]) -> Entry:
        """The newest that opens, since the trainer may be saving a later one. If none does, the newest."""
        store = self._registry.store
        steps = set(one_model_of_each(store, [entry.step for entry in entries], None))
        numbers = {entry: entry.step.number(store) for entry in entries if entry.step in steps}
        # Of a step and its copy or conversion, the original has the shorter name.
        ordered = sorted(numbers, key=lambda e: (numbers[e] is not None, numbers[e] or 0, -len(e.name)), reverse=True)
        return next((e for e in ordered if not isinstance(self._registry.health(e), CkptsvcError)), ordered[0])


def _with_id(entries: list[Entry], id: str) -> Entry | None:
    """A commit has only the hash that an id ends with."""
    return next((entry for entry in entries if id in (entry.id, entry.id[-HASH_LENGTH:])), None)
