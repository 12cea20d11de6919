"""A transaction on a file system.

A new folder appears with one rename. In an existing folder, the old files are moved into the staging folder and the new
ones are moved out of it. If that fails or the process is killed, the moves are undone.
"""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
from collections.abc import Iterable, Sequence
from itertools import takewhile
from pathlib import Path

from ..errors import OutputError
from ..wording import byte_size, some
from . import staging
from .output_files import sync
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

    def __init__(self, folder: str, names: Sequence[str], *, durable: bool = True) -> None:
        super().__init__(os.path.realpath(folder), names)
        self._durable = durable
        # Staging in the nearest existing folder means that a failure leaves no empty parent folders behind.
        self._parent = _nearest_existing(self.folder)
        self._cleanup = contextlib.ExitStack()
        self._keep_staging = False

    def __enter__(self) -> DiskTransaction:
        try:
            clean_up(self.folder)
            self._staging = os.path.join(self._parent, staging.new_name(os.stat(self._parent).st_dev))
            self._new = os.path.join(self._staging, "new")
            self._cleanup.callback(self._remove_staging)
            os.makedirs(self._new)
            self._cleanup.enter_context(staging.locked(self._staging))
        except BaseException as error:
            self.__exit__(None, error, None)
            raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with signals_deferred():
            self._cleanup.close()
        if isinstance(error, OSError):
            full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
            hint = "Free some space or write to another disk." if full else "Choose a folder that you can write to."
            raise OutputError(
                f"Cannot write to {self.folder}: {error.strerror}. {hint}", "no_space" if full else None
            ) from None

    def add(self, name: str, size: int) -> str:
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
            if not self._rename_folder():
                if not os.path.isdir(self.folder):
                    os.makedirs(self.folder, exist_ok=True)
                with staging.locked(self.folder):
                    self._rename_files(find_old_files())
            self._sync_parents(os.path.join(self.folder, name) for name in self.names)
            self._sync_parents(takewhile(lambda path: path != self._parent, staging.with_ancestors(self.folder)))

    def _rename_folder(self) -> bool:
        """Publish a new folder in one step, if that is possible."""
        if os.path.lexists(self.folder) or not _can_rename_folders(self._parent):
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


def clean_up(folder: str) -> None:
    """Undo the commits of killed writers, and delete their staging folders, in `folder` and the folders above it."""
    for path in staging.on_disk_above(folder):
        with contextlib.suppress(OSError), staging.lock_if_abandoned(path) as abandoned:
            if abandoned:
                _recover(path, dict.fromkeys([os.path.dirname(path), os.path.realpath(folder)]))
                shutil.rmtree(path)


def require_space(folder: str, size: int) -> None:
    """Abandoned staging folders count as free, because a transaction begins by deleting them."""
    existing = _nearest_existing(os.path.realpath(folder))
    free, in_use = shutil.disk_usage(existing).free, {}
    for path in staging.on_disk_above(folder) if size > free else ():
        with contextlib.suppress(OSError), staging.lock_if_abandoned(path) as abandoned:
            held = sum(entry.lstat().st_blocks * 512 for entry in Path(path).rglob("*"))
            if abandoned:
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


def _can_rename_folders(path: str) -> bool:
    """Not on FUSE: rclone, for one, loses the files that it has not uploaded yet. Only Linux tells the type."""
    device = os.stat(path).st_dev
    try:
        mounts = [line.split() for line in Path("/proc/self/mountinfo").read_bytes().splitlines()]
    except OSError:
        return False
    ours = b"%d:%d" % (os.major(device), os.minor(device))
    return not any(mount[2] == ours and mount[mount.index(b"-") + 1].startswith(b"fuse") for mount in mounts)


def _nearest_existing(path: str) -> str:
    return next(filter(os.path.exists, staging.with_ancestors(path)))


def _modified_ns(path: str) -> int | None:
    return os.lstat(path).st_mtime_ns if os.path.lexists(path) else None
