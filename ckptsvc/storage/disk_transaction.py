"""A transaction on a file system.

A new folder appears with one rename. In an existing folder, the old files are moved into the staging folder and the new
ones are moved out of it. If that fails or the process is killed, the moves are undone.
"""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import time
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import takewhile
from pathlib import Path

from ..errors import CkptsvcError, OutputError
from ..wording import byte_size, some
from . import finished_files, mounts, staging
from .finished_files import RECORDS_PREFIX, FinishedFile, records_name
from .output_files import sync
from .store import Store
from .transaction import (
    JOURNAL,
    FindOldFiles,
    Journal,
    Transaction,
    interrupted_files,
    signals_deferred,
)


class DiskTransaction(Transaction):
    """With `durable`, the writers sync their files, and the commit syncs the folders."""

    def __init__(
        self, folder: str, names: Sequence[str], *, durable: bool = True, resume_key: str | None = None
    ) -> None:
        super().__init__(os.path.realpath(folder), names, resume_key)
        self._durable = durable
        # Staging in the nearest existing folder means that a failure leaves no empty parent folders behind.
        self._parent = _nearest_existing(self.folder)
        self._cleanup = contextlib.ExitStack()
        self._keep_staging = False

    def __enter__(self) -> DiskTransaction:
        try:
            clean_up(self.folder, self._resume_key)
            self._staging = os.path.join(self._parent, staging.new_name(os.stat(self._parent).st_dev))
            self._new = os.path.join(self._staging, "new")
            self._cleanup.callback(self._remove_staging)
            os.makedirs(self._new)
            self._cleanup.enter_context(staging.locked(self._staging))
            self._records = os.path.join(self._staging, records_name(self.folder, self._resume_key or ""))
            if self._resume_key:
                self._take_over_finished_files()
        except BaseException as error:
            self.__exit__(None, error, None)
            raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with signals_deferred():
            is_resumable = self._has_finished_files and finished_files.is_interruption(error)
            self._keep_staging |= is_resumable
            self._cleanup.close()
            if is_resumable:
                self._leave_finished_files()
        if isinstance(error, OSError):
            full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
            hint = "Free some space or write to another disk." if full else "Choose a folder that you can write to."
            raise OutputError(
                f"Cannot write to {self.folder}: {error.strerror}. {hint}", "no_space" if full else None
            ) from None

    @cached_property
    def needs_writes_in_order(self) -> bool:
        return mounts.needs_writes_in_order(self._staging, self.folder)

    def add(self, name: str, size: int) -> str:
        if self.finished_earlier.pop(name, None):
            os.unlink(self.path(name))
        self.add_existing(name, size, self.path(name))
        if "/" in name:
            os.makedirs(os.path.dirname(self.path(name)), exist_ok=True)
        return self.path(name)

    def path(self, name: str) -> str:
        return os.path.join(self._new, name)

    def add_existing(self, name: str, size: int, path: str) -> None:
        """Add a file that is already written. It may lie outside the staging folder if it is the only file."""
        self.sizes[name], self._locations[name] = size, path

    def write(self, name: str, data: bytes) -> None:
        self._write_synced(self.add(name, len(data)), data)

    def commit(self, find_old_files: FindOldFiles = tuple) -> None:
        self._check_staged(self.names)
        self._sync_parents(self._locations.values())
        with signals_deferred():
            if self._has_finished_files:  # so that a commit that is killed is undone like any other
                self._has_finished_files = False
                shutil.rmtree(self._records)
            if not self._rename_folder():
                if not os.path.isdir(self.folder):
                    os.makedirs(self.folder, exist_ok=True)
                with staging.locked(self.folder):
                    self._rename_files(find_old_files())
            self._sync_parents(os.path.join(self.folder, name) for name in self.names)
            self._sync_parents(takewhile(lambda path: path != self._parent, staging.with_ancestors(self.folder)))

    def _record(self, file: FinishedFile) -> None:
        os.makedirs(self._records, exist_ok=True)
        Path(self._records, file.record_name).write_bytes(file.encode())

    def _take_over_finished_files(self) -> None:
        for path in staging.on_disk_above(self.folder):
            records = Path(path, os.path.basename(self._records))
            with contextlib.suppress(OSError, CkptsvcError):
                if path == self._staging or os.lstat(path).st_uid != os.lstat(self._staging).st_uid:
                    continue
                found = finished_files.read(Store().file(str(record)) for record in records.iterdir())
                with staging.lock_if_abandoned(path) as abandoned:
                    if not self.finished_earlier and finished_files.are_intact(found, os.path.join(path, "new")):
                        self._take_over(found, os.path.join(path, "new"), abandoned)
                    if abandoned:
                        shutil.rmtree(path)

    def _take_over(self, files: list[FinishedFile], folder: str, abandoned: bool) -> None:
        """A writer on another machine may be alive, so its files are only linked."""
        for file in (file for file in files if file.name in self.names):
            os.makedirs(os.path.dirname(self.path(file.name)), exist_ok=True)
            (os.rename if abandoned else os.link)(os.path.join(folder, file.name), self.path(file.name))
            self.finished_earlier[file.name], self._locations[file.name] = file, self.path(file.name)
            self.mark_finished(file.name, file.note)

    def _leave_finished_files(self) -> None:
        with contextlib.suppress(OSError):
            os.rename(self._staging, self._staging + staging.STOPPED_SUFFIX)
            self._staging += staging.STOPPED_SUFFIX
        finished_files.tell_of_kept(self._staging)

    def _rename_folder(self) -> bool:
        """Publish a new folder in one step. Not on FUSE: rclone, for one, loses the files that it has not uploaded."""
        if os.path.lexists(self.folder) or mounts.may_be_fuse(self._parent):
            return False
        os.makedirs(os.path.dirname(self.folder), exist_ok=True)
        try:
            os.rename(self._new, self.folder)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
            return False
        try:
            self._check_published()
        except OutputError:
            for name in reversed(self.names):
                Path(self.folder, name).unlink(missing_ok=True)
            _remove_empty_parents(self.folder, self.names)
            with contextlib.suppress(OSError):
                os.rmdir(self.folder)
            raise
        return True

    def _rename_files(self, old: Sequence[str]) -> None:
        journal_path, earlier = os.path.join(self.folder, JOURNAL), Journal.read(self.folder)
        if len(self.names) == 1 and set(old) <= set(self.names):
            os.replace(self._locations[self.names[0]], os.path.join(self.folder, self.names[0]))
            self._check_published()
            if earlier and set(interrupted_files(self.folder)) <= set(self.names):
                os.unlink(journal_path)
            return
        # A file that exists and is not in `old` is replaced atomically, and stays replaced if the commit is undone.
        added = [name for name in self.names if name in old or not os.path.lexists(os.path.join(self.folder, name))]
        times = {name: os.stat(self.path(name)).st_mtime_ns for name in added}
        journal = Journal(os.path.relpath(self._staging, self.folder), list(old), times)
        try:
            self._write_synced(journal_path, journal.encode())
            self._sync_parents([journal_path])
            for name in old:
                _move(name, self.folder, os.path.join(self._staging, "old"))
            for name in self.names[:-1]:
                _move(name, self._new, self.folder)
            self._sync_parents(os.path.join(self.folder, name) for name in self.names[:-1])
            _move(self.names[-1], self._new, self.folder)
            self._check_published()
        except BaseException:
            try:
                _roll_back(self.folder, journal)
            except OSError as error:
                self._keep_staging = True
                raise OutputError(
                    f"Cannot write to {self.folder}, nor restore it: {error.strerror}. Any old files are in "
                    f"{self._staging}/old, and the next run that writes to this folder moves them back."
                ) from None
            if earlier:
                self._write_synced(journal_path, earlier.encode())
            raise
        os.unlink(journal_path)
        _remove_empty_parents(self.folder, old)

    def _remove_staging(self) -> None:
        if not self._keep_staging:
            shutil.rmtree(self._staging, ignore_errors=True)

    def _write_synced(self, path: str, data: bytes) -> None:
        Path(path).write_bytes(data)
        if self._durable:
            sync(path)

    def _sync_parents(self, paths: Iterable[str]) -> None:
        if self._durable:
            for folder in dict.fromkeys(map(os.path.dirname, paths)):
                sync(folder)


def clean_up(folder: str, resume_key: str | None = None) -> None:
    """Undo the commits of killed writers, and delete their staging folders, in `folder` and the folders above it."""
    for path in staging.on_disk_above(folder):
        with contextlib.suppress(OSError), staging.lock_if_abandoned(path) as abandoned:
            if abandoned and not _may_be_resumed(path, folder, resume_key):
                _recover(path, dict.fromkeys([os.path.dirname(path), os.path.realpath(folder)]))
                shutil.rmtree(path)


def require_space(folder: str, size: int, resume_key: str | None = None) -> None:
    """Abandoned staging folders count as free, because a transaction begins by deleting or resuming them."""
    existing = _nearest_existing(os.path.realpath(folder))
    free, in_use = shutil.disk_usage(existing).free, {}
    for path in staging.on_disk_above(folder) if size > free else ():
        with contextlib.suppress(OSError), staging.lock_if_abandoned(path) as abandoned:
            held = sum(entry.lstat().st_blocks * 512 for entry in Path(path).rglob("*"))
            is_own = resume_key and Path(path, records_name(os.path.realpath(folder), resume_key)).exists()
            if is_own or (abandoned and not _may_be_resumed(path, folder, None)):
                free += held
            else:
                in_use[path] = held
    if size > free:
        others = some((f"{path} ({byte_size(held)})" for path, held in in_use.items()), 3)
        hint = f" Other runs have unfinished output in {others}: delete it if they have stopped." if others else ""
        raise OutputError(
            f"The output needs {byte_size(size)} but {existing} has {byte_size(free)} free. "
            f"Free some space, write to another disk, or export less.{hint}",
            "no_space",
        )


def _recover(staging_path: str, folders: Iterable[str]) -> None:
    """Undo the unfinished commit from this staging folder, unless someone has changed its files since."""
    for folder in folders:
        journal = Journal.read(folder)
        if journal is None or os.path.normpath(os.path.join(folder, journal.staging)) != staging_path:
            continue
        with staging.locked(folder):
            published = [name for name in journal.new if not Path(staging_path, "new", name).exists()]
            vacated = [name for name in journal.old if Path(staging_path, "old", name).exists()]
            expected = dict.fromkeys(vacated) | {name: journal.new[name] for name in published}
            if all(_modified_ns(os.path.join(folder, name)) == time for name, time in expected.items()):
                if any(path.is_file() for path in Path(staging_path, "new").rglob("*")):
                    _roll_back(folder, journal)
                else:  # it was killed after its last move
                    os.unlink(os.path.join(folder, JOURNAL))


def _roll_back(folder: str, journal: Journal) -> None:
    new, old = (os.path.join(folder, journal.staging, part) for part in ("new", "old"))
    for name in reversed(journal.new):
        if not Path(new, name).exists() and Path(folder, name).exists():
            _move(name, folder, new)
    for name in reversed(journal.old):
        if os.path.lexists(os.path.join(old, name)):
            _move(name, old, folder)
    _remove_empty_parents(folder, journal.new)
    Path(folder, JOURNAL).unlink(missing_ok=True)


def _move(name: str, source: str, target: str) -> None:
    os.makedirs(os.path.dirname(os.path.join(target, name)), exist_ok=True)
    os.rename(os.path.join(source, name), os.path.join(target, name))


def _remove_empty_parents(folder: str, names: Iterable[str]) -> None:
    for parent in sorted({parent for name in names for parent in Path(name).parents if parent.name}, reverse=True):
        with contextlib.suppress(OSError):  # not empty
            os.rmdir(os.path.join(folder, parent))


def _may_be_resumed(path: str, folder: str, resume_key: str | None) -> bool:
    """Whether a staging folder has finished files for this key, or recent ones for another output."""
    for records in Path(path).glob(f"{RECORDS_PREFIX}*"):
        if records.name.startswith(records_name(os.path.realpath(folder), "")):
            return resume_key is not None and records.name.rpartition("-")[2].startswith(resume_key)
        return time.time_ns() - records.stat().st_mtime_ns < staging.ABANDONED_AFTER_NS
    return False


def _nearest_existing(path: str) -> str:
    return next(filter(os.path.exists, staging.with_ancestors(path)))


def _modified_ns(path: str) -> int | None:
    return os.lstat(path).st_mtime_ns if os.path.lexists(path) else None
