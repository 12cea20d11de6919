"""Accepting jobs and serving their results. Paths are confined to the served roots and the output root."""

from __future__ import annotations

import hashlib
import json
import os
import threading
import uuid
from collections.abc import Callable
from typing import NamedTuple

from ..conversion import output_path
from ..errors import CkptsvcError, DamagedCheckpoint, ExportRefused, NotFound, OutputError, UsageError
from ..export.assets import find_assets
from ..jobs.database import Database, Idempotency, default_folder
from ..jobs.model import UNFINISHED, Item
from ..jobs.outputs import OutputRoot
from ..jobs.runner import Runner
from ..jobs.worker import WorkerSettings
from ..options import ExportOptions
from ..patterns import matching
from ..planned import PlannedFile
from ..reshard_options import ReshardOptions
from ..settings_file import read_settings
from ..storage import Store
from ..wording import some
from .archives import Archive, folder_name
from .downloads import Download
from .problems import QueueFull
from .registry import Entry, Registry
from .schemas import MAX_ITEMS, JobRequest
from .settings import Settings

_NICENESS = 10  # workers run at a lower CPU priority than requests
_MAX_SERVERS_ON_THE_SAME_ROOTS = 16


class JobsUnavailable(NamedTuple):
    reason: str


def open_job_service(
    settings: Settings, registry: Registry, on_end: Callable[[Item], None]
) -> JobService | JobsUnavailable:
    """If the default data folder is unusable, the server runs without jobs, unless a job setting was given."""
    try:
        return JobService(settings, registry, on_end)
    except CkptsvcError as error:
        set_up_for_jobs = settings.data_dir or settings.output_root or settings.scheduler
        if set_up_for_jobs or error.code not in ("data_dir_unusable", OutputError.code):
            raise
        return JobsUnavailable(f"This server takes no jobs. {error}")


class JobService:
    def __init__(self, settings: Settings, registry: Registry, on_end: Callable[[Item], None]) -> None:
        self._registry = registry
        self._max_jobs = settings.max_jobs
        self._submit_lock = threading.Lock()
        worker_settings = WorkerSettings("http", registry.store.roots, settings.scheduler, niceness=_NICENESS)
        self.database = _open_database(settings.data_dir, registry.store)
        self.outputs = OutputRoot(output_path(settings.output_root or os.path.join(self.database.folder, "outputs")))
        self.runner = Runner(
            self.database, worker_settings, workers=settings.workers, on_end=on_end, discard=self.outputs.discard
        )

    def close(self) -> None:
        self.runner.stop()
        self.database.close()

    def submit(self, request: JobRequest, key: str | None) -> str:
        """Returns the job's id. Checkpoints are not opened here: one that is damaged fails as an item."""
        text = json.dumps(request.model_dump(exclude_defaults=True), sort_keys=True, ensure_ascii=False)
        if "\\u0000" in text or text.encode(errors="replace").decode() != text:
            raise UsageError("The request holds a NUL or text that is not Unicode. Remove it.")
        idempotency = None if key is None else Idempotency(key, hashlib.sha256(text.encode()).hexdigest())
        with self._submit_lock:
            if idempotency and (earlier := self.database.with_key(idempotency.key)):
                if earlier[1] != idempotency.digest:
                    raise UsageError(
                        "This Idempotency-Key came with another request before. Use a new one.",
                        "idempotency_key_reused",
                    )
                return earlier[0]
            if len(self.database.unfinished()) >= self._max_jobs:
                raise QueueFull(f"{self._max_jobs:,} jobs are unfinished, which is the limit. Try again later.")
            options, entries = self._options(request), self._entries(request)
            id = uuid.uuid4().hex
            folder = os.path.join(self.outputs.path, id)
            items = [Item(entry.id, entry.name, entry.step.path, os.path.join(folder, entry.id)) for entry in entries]
            self.runner.submit(id, options, folder, items, idempotency)
        return id

    def delete(self, id: str) -> None:
        job = self.runner.job(id)
        if job.state in UNFINISHED:
            raise ExportRefused(f"The job is {job.state}. Cancel it first, or wait.", "job_unfinished")
        self.outputs.remove(job)
        self.database.remove(id)

    def result_file(self, id: str, checkpoint: str, name: str) -> Download:
        return self._download(self._item(id, checkpoint), name)

    def result_archive(self, id: str, checkpoint: str) -> Archive:
        item = self._item(id, checkpoint)
        if not item.result.files:
            raise NotFound(f"This item has no files. It is {item.state}.", "file_not_found")
        files = [self._download(item, name) for name in sorted(item.result.files)]
        modified = self.outputs.store.file(os.path.join(item.output, files[0].name)).modified_ns / 1e9
        return Archive.of(folder_name(checkpoint), files, modified)

    def _item(self, id: str, checkpoint: str) -> Item:
        if (item := self.database.item(id, checkpoint)) is None:
            self.runner.job(id)  # raises a more precise error if the job does not exist
            raise NotFound(f"The job has no item for the checkpoint {checkpoint!r}.", "checkpoint_not_found")
        return item

    def _download(self, item: Item, name: str) -> Download:
        if name not in item.result.files:
            choices = f"Choose from: {some(item.result.files)}." if item.result.files else f"It is {item.state}."
            raise NotFound(f"This item has no file {name!r}. {choices}", "file_not_found")
        try:
            file = self.outputs.store.file(os.path.join(item.output, name))
        except DamagedCheckpoint:
            raise NotFound(f"{name} is no longer in {item.output}. Submit the job again.", "file_not_found") from None
        if file.size != item.result.files[name]:
            raise DamagedCheckpoint(f"{file} has changed since the job wrote it. Submit it again.", "output_changed")
        return Download(self.outputs.store, PlannedFile.copy(name, file))

    def _options(self, request: JobRequest) -> ExportOptions:
        # The worker is confined too, in case a link changes meanwhile.
        options = self._registry.with_paths(ExportOptions(**request.options.model_dump()))
        find_assets(self._registry.store, [], options)
        if (run := request.reshard) is None:
            return options
        if run.ds_config is not None:
            read_settings(self._registry.store, run.ds_config, "ds_config")  # refuses a path outside the roots
        return ReshardOptions(**options.given, target=run.to, **run.model_dump(exclude={"to"}))

    def _entries(self, request: JobRequest) -> list[Entry]:
        if request.pattern is not None or not all(map(self._registry.knows, request.checkpoints)):
            self._registry.scan()  # the cached listing may lack the step that was just saved
        entries = {id: self._registry.entry(id) for id in request.checkpoints}
        if (pattern := request.pattern) is not None:
            known = self._registry.last_entries()
            found = matching([pattern], {text for entry in known for text in (entry.name, entry.id)})
            matches = {entry.id: entry for entry in known if entry.name in found or entry.id in found}
            if not matches:
                names = some((entry.name for entry in known), 3) or "none"
                raise UsageError(f"The pattern {pattern!r} matches no whole name. The names here are like: {names}.")
            entries |= matches
        if not 0 < len(entries) <= MAX_ITEMS:
            raise UsageError(f"A job takes 1 to {MAX_ITEMS:,} checkpoints, as `checkpoints` or by `pattern`.")
        return list(entries.values())


def _open_database(folder: str | None, store: Store) -> Database:
    if folder is not None:
        if "://" in folder:
            raise UsageError("--data-dir must be on a disk. To send outputs to a bucket, use --output-root.")
        return Database(output_path(folder))
    default = default_folder("serve", store.roots or ())
    for number in range(1, _MAX_SERVERS_ON_THE_SAME_ROOTS):
        try:
            return Database(default if number == 1 else f"{default}-{number}")
        except CkptsvcError as error:
            if error.code != "data_dir_busy":
                raise
    return Database(default)
