"""A transaction in a bucket.

A bucket has no rename, but each object appears atomically. So files can be uploaded straight to their names, in order.
With `staged`, they are uploaded under a hidden prefix and then copied, so that a failed upload spares the old files.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

from ..errors import CkptsvcError, OutputError
from . import finished_files, staging
from .bucket import bucket_of
from .files import File
from .finished_files import RECORDS_PREFIX, FinishedFile, records_name
from .store import Store
from .transaction import JOURNAL, STAGING_PREFIX, FindOldFiles, Journal, Transaction, signals_deferred

_COPIES_AT_ONCE = 8
_LARGEST_COMPARED = 32 << 20


class Interrupted(NamedTuple):
    """What an earlier transaction with the same resume key has left."""

    staging: str
    staged: bool
    files: list[FinishedFile]
    records: list[File]


def find_interrupted(folder: str, resume_key: str) -> Interrupted | None:
    bucket = bucket_of(folder)
    folders = bucket.listing(folder).folders if bucket.is_folder(folder) else ()
    for name in (name for name in folders if name.startswith(STAGING_PREFIX)):
        records = bucket.files_below(f"{folder}/{name}/{records_name(folder, resume_key)}")
        files, journal = finished_files.read(records), Journal.read(folder)
        staged = journal is None or journal.staging != name
        # With a journal, staged files belong to an unfinished commit, and may be the only complete copy.
        if not staged and any(bucket.exists(f"{folder}/{name}/{file.name}") for file in files[:1]):
            continue
        if finished_files.are_intact(files, f"{folder}/{name}" if staged else folder):
            return Interrupted(name, staged, files, records)
    return None


class BucketTransaction(Transaction):
    def __init__(self, folder: str, names: Sequence[str], *, staged: bool, resume_key: str | None = None) -> None:
        super().__init__(folder, names, resume_key)
        self._bucket = bucket_of(folder)
        self._staged = staged
        self._staging = staging.new_name(_process_namespace())
        self._delete_on_exit: list[str] = []
        self._is_resumed = False

    def __enter__(self) -> BucketTransaction:
        earlier = find_interrupted(self.folder, self._resume_key) if self._resume_key else None
        if earlier and (earlier.staged or not self._staged):
            self._take_over(earlier)
        self._delete_abandoned()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._has_finished_files and finished_files.is_interruption(error):
            finished_files.tell_of_kept(self._url(self._staging) if self._staged else self.folder)
            return
        with signals_deferred(), contextlib.suppress(CkptsvcError):  # the bucket may be unreachable
            for url in reversed(dict.fromkeys(self._delete_on_exit)):
                self._bucket.remove(url)

    def add(self, name: str, size: int) -> str:
        url = self._location(name)
        if not self._staged:
            if not self._is_resumed and self._bucket.exists(url):
                raise OutputError(f"Another program has just written {url}. Choose another path.", "output_exists")
            if not self._is_resumed and not self.sizes and len(self.names) > 1:
                self._delete_on_exit.append(self._url(JOURNAL))
                self._put(JOURNAL, Journal(self._staging, [], dict.fromkeys(self.names, 0)).encode())
            if name == self.names[-1]:  # uploading it publishes the output
                self._check_staged(self.names[:-1])
        self.sizes[name], self._locations[name] = size, url
        self._delete_on_exit.append(url)
        return url

    def commit(self, find_old_files: FindOldFiles = tuple) -> None:
        self._check_staged(self.names)
        if not self._staged:
            with signals_deferred():
                published, self._has_finished_files = set(self._locations.values()), False
                self._delete_on_exit = [url for url in self._delete_on_exit if url not in published]
            return
        old = find_old_files()
        with signals_deferred():
            self._has_finished_files = False
            staged, self._delete_on_exit = self._delete_on_exit, []  # from now on, they may be the only complete copy
            try:
                self._publish(old)
            except CkptsvcError as error:
                where = self._url(self._staging)
                raise OutputError(f"{error} The new output is whole in {where}.", error.code) from None
            self._delete_on_exit = staged
        with contextlib.suppress(CkptsvcError):
            self._delete_abandoned()

    def _record(self, file: FinishedFile) -> None:
        name = f"{self._staging}/{records_name(self.folder, self._resume_key or '')}/{file.record_name}"
        self._delete_on_exit.append(self._url(name))
        self._put(name, file.encode())

    def _take_over(self, earlier: Interrupted) -> None:
        self._staging, self._staged = earlier.staging, earlier.staged
        self._is_resumed = self._has_finished_files = True
        self.finished_earlier = {file.name: file for file in earlier.files}
        self._locations = {file.name: self._location(file.name) for file in earlier.files}
        self._delete_on_exit = [] if self._staged else [self._url(JOURNAL)]
        self._delete_on_exit += [*(record.path for record in earlier.records), *map(self._location, self.names)]

    def _location(self, name: str) -> str:
        return self._url(f"{self._staging}/{name}" if self._staged else name)

    def _publish(self, old: Sequence[str]) -> None:
        """Copy first and delete afterwards, without ever letting a loader see a mix of old and new files.

        If more than the last file is overwritten, the old JSON files (index and config) are taken away meanwhile, as
        no loader accepts a folder without them. They are put back if the copy fails before any other file is replaced.
        """
        new, last = self._files(self._locations), self.names[-1]
        present = [name for name in dict.fromkeys([*old, *self.names]) if name in old or self._exists(name)]
        before = self._files({name: self._url(name) for name in present})
        pending = [name for name in self.names if name not in before or not self._is_same(before[name], new[name])]
        stale = [name for name in old if name not in new]
        earlier = Journal.read(self.folder)
        if not stale and len(self.names) == 1 and not (earlier and last in earlier.new):
            self._copy(new, pending)
            self._check_published()
            return
        overwrites = any(name in before for name in pending if name != last)
        hidden = {name: self._read(file) for name, file in before.items() if overwrites and name.endswith(".json")}
        added = [name for name in pending if name not in before and name != last]
        rest = [name for name in self.names if (name in pending or name in hidden) and name not in added]
        self._put(JOURNAL, Journal(self._staging, list(old), dict.fromkeys(self.names, 0)).encode())
        try:
            self._copy(new, added)
            self._remove(list(hidden))
            self._copy(new, [name for name in rest if not name.endswith(".json")])
        except CkptsvcError:
            with contextlib.suppress(CkptsvcError):
                self._restore(before, hidden, keep_journal=earlier is not None)
            raise
        if hidden:  # the new config must not appear beside old weights
            self._remove(stale)
        self._copy(new, [name for name in rest if name.endswith(".json")])
        self._check_published()
        self._remove([*([] if hidden else stale), JOURNAL])

    def _restore(self, before: dict[str, File], hidden: dict[str, bytes], keep_journal: bool) -> None:
        kept = {name: file for name, file in before.items() if name not in hidden}
        if self._files({name: file.path for name, file in kept.items()}) == kept:
            self._remove([name for name in reversed(self.names) if name not in before])
            for name in reversed(hidden):
                self._put(name, hidden[name])
            if not keep_journal:
                self._remove([JOURNAL])

    def _copy(self, files: dict[str, File], names: Sequence[str]) -> None:
        """The last two, such as the last shard and the index, are copied after all the others and in order."""

        def copy(name: str) -> None:
            self._bucket.copy(files[name], self._url(name))

        with ThreadPoolExecutor(_COPIES_AT_ONCE) as pool:
            list(pool.map(copy, names[:-2]))
        for name in names[-2:]:
            copy(name)

    def _delete_abandoned(self) -> None:
        """The staging folder of an unfinished commit is kept, since it has the only complete copy."""
        folders = self._bucket.listing(self.folder).folders if self._bucket.is_folder(self.folder) else ()
        names = [name for name in folders if name.startswith(STAGING_PREFIX) and name != self._staging]
        journal = Journal.read(self.folder) if names else None
        for name in names:
            files = self._bucket.files_below(self._url(name))
            last_write_ns = partial(max, (file.modified_ns for file in files), default=0)
            needed = journal is not None and journal.staging == name
            is_superseded = any(f"/{name}/{RECORDS_PREFIX}" in file.path for file in files)
            if not needed and (is_superseded or staging.is_abandoned(name, _process_namespace(), last_write_ns)):
                for file in files:
                    self._bucket.remove(file.path)

    def _url(self, name: str) -> str:
        return f"{self.folder}/{name}"

    def _exists(self, name: str) -> bool:
        return self._bucket.size(self._url(name)) is not None

    def _files(self, urls: dict[str, str]) -> dict[str, File]:
        return dict(zip(urls, Store().files([(url, None) for url in urls.values()]), strict=True))

    def _is_same(self, old: File, new: File) -> bool:
        """Only small files with equal ETags, such as an unchanged config, are worth comparing."""
        alike = old.inode == new.inode and old.size == new.size <= _LARGEST_COMPARED
        return alike and self._read(old) == self._read(new)

    def _read(self, file: File) -> bytes:
        return bytes(self._bucket.fetch(file, 0, file.size)) if file.size else b""

    def _put(self, name: str, data: bytes) -> None:
        self._bucket.again_if_cut_off(lambda: self._bucket.put(self._url(name), len(data), iter([memoryview(data)])))

    def _remove(self, names: Sequence[str]) -> None:
        for name in names:
            self._bucket.remove(self._url(name))


def _process_namespace() -> str:
    """A bucket has no locks, so a writer is judged by its process id alone. That is valid in one container only."""
    return os.path.realpath("/proc/self/ns/pid").rpartition("/")[2]
