"""The steps under the served roots, by id. A step is opened on demand, and again when its files change."""

from __future__ import annotations

import copy
import hashlib
import logging
import math
import os
import re
import threading
import time
from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from ..descriptions import Summary, summarize
from ..errors import AccessDenied, AmbiguousModel, CkptsvcError, NotFound, UsageError
from ..formats import LeftOut, ReadOptions, Source, Step, keys_in, open_source, walk
from ..jobs import versions
from ..options import OPTIONS, ExportOptions, as_tuple
from ..sorting import natural_key
from ..storage import Store, urls
from ..storage.snapshot import Snapshot
from ..wording import front_end
from .cache import LRUCache
from .saved_catalogs import SavedCatalogs

_LONGEST_SLUG = 80
_TENSORS_KEPT = 120_000  # in all open catalogs, at over 1 kB each
_CATALOGS_KEPT = 16
_HEALTH_CACHE_SIZE = 200_000  # in strings, roughly
_SIZE_OF_A_SUMMARY = 20
_OPENED_AT_ONCE = 4
_PAGE_SECONDS = 20
_RESCAN_COST_SHARE = 0.1
_QUICK_SCAN_SECONDS = 0.05
logger = logging.getLogger("ckptsvc")


@dataclass(frozen=True)
class Entry:
    id: str
    name: str  # its path relative to the root's parent
    step: Step


@dataclass(frozen=True)
class Examined:
    health: Summary | CkptsvcError  # the summary of a step that opens, or else why it does not
    version: str | None  # changes with the step's files, but not with a restart. None if they cannot be listed


def checkpoint_id(path: str) -> str:
    """A readable slug and a hash. Both depend only on the real path. Valid as a Hugging Face repository id."""
    return id_of_real_path(urls.resolved(path))


def id_of_real_path(real: str) -> str:
    slug = re.sub(r"[^A-Za-z0-9_]+", "-", "/".join(real.split(os.sep)[-3:]))[-_LONGEST_SLUG:].strip("-_")
    return f"{slug or 'checkpoint'}-{hashlib.sha256(os.fsencode(real)).hexdigest()[:10]}"


def listing_order(entry: Entry) -> tuple[str, str]:
    """Sorts step 9 before step 10."""
    return natural_key(entry.name), entry.id


class Registry:
    def __init__(self, roots: Sequence[str]) -> None:
        self.roots = [_root_folder(urls.absolute(os.path.expanduser(root))) for root in roots]
        self.store = Store(self.roots)
        self._entries: dict[str, Entry] = {}
        self._found: dict[str, list[Entry]] = {}
        self._left_out: dict[str, dict[str, str]] = {root: {} for root in self.roots}
        self._scan_lock = threading.Lock()
        self._scanned_at, self._pause = -math.inf, 0.0
        self._opening = threading.Semaphore(_OPENED_AT_ONCE)
        self._sources: LRUCache[Source] = LRUCache(_TENSORS_KEPT, _size_of_source)
        self._healths: LRUCache[Examined] = LRUCache(_HEALTH_CACHE_SIZE, _size_of_health)
        self._saved: SavedCatalogs | None = None

    def save_catalogs_in(self, folder: str) -> None:
        self._saved = SavedCatalogs(folder, self.store)

    def entries(self) -> list[Entry]:
        """In listing order. The roots are scanned on every call while scans are quick.

        After a slow scan, its result is reused for ten times its duration. The next scan runs in the background,
        unless the result is twice that old.
        """
        now = time.monotonic()
        if now >= self._scanned_at + 2 * self._pause:
            self._scan(now)
        elif now >= self._scanned_at + self._pause and not self._scan_lock.locked():
            threading.Thread(target=self._scan, args=(now,), daemon=True).start()
        return self.last_entries()

    def left_out(self) -> list[tuple[str, str]]:
        """The name of each file that may hold a model but is not listed, with the reason."""
        self.entries()
        return sorted(pair for reasons in self._left_out.values() for pair in reasons.items())

    def last_entries(self) -> list[Entry]:
        return list(self._entries.values())

    def scan(self) -> None:
        """Scan the roots now, even if scans are slow."""
        self._scan(time.monotonic(), fresh=True)

    def knows(self, id: str) -> bool:
        return id in self._entries

    def entry(self, id: str) -> Entry:
        entry = self._entries.get(id)
        if entry is None or not self.store.exists(entry.step.path):
            entry = next((entry for entry in self.entries() if entry.id == id), None)
        if entry is None:
            raise NotFound(f"No checkpoint has the id {id!r}. GET /v1/checkpoints lists them.", "checkpoint_not_found")
        return entry

    def source(self, id: str, key: str | None = None, allow_missing: bool = False) -> Source:
        entry = self.entry(id)
        return self._open(entry, entry.step.stamp(self.store), key, allow_missing)

    def open_step(self, step: Step, options: ReadOptions) -> Source:
        """Any step under the roots, such as a base, through the same cache."""
        entry = Entry(checkpoint_id(step.path), step.tag, step)
        return self._open(entry, step.stamp(self.store), options.key, options.allow_missing)

    def with_paths(self, options: ExportOptions) -> ExportOptions:
        """Turn the ids of other models into paths, and refuse any path that is not under the roots."""
        paths: dict[str, Any] = {}
        for name, value in options.given.items():
            if OPTIONS[name].is_path:
                found = tuple(self._path(name, text) for text in as_tuple(value))
                paths[name] = found if OPTIONS[name].is_list else found[0]
        return replace(options, **paths).with_absolute_paths() if paths else options

    def _path(self, name: str, text: str) -> str:
        if OPTIONS[name].is_model and "/" not in text:
            return self.entry(text).step.path
        if "\0" in text or not (os.path.isabs(text) or urls.is_url(text)) or not self.store.allows(text):
            or_id = ", or a checkpoint's id" if OPTIONS[name].is_model else ""
            message = f"{text!r} is not an absolute path under the served roots{or_id}."
            raise AccessDenied(message, "outside_roots", option=name)
        if not self.store.exists(text):
            raise UsageError(f"{text} does not exist. Check the path.", option=name)
        return text

    def health(self, entry: Entry, key: str | None = None) -> Summary | CkptsvcError:
        return self.examined(entry, key).health

    @front_end("http")  # it also runs in thread pools, which do not inherit the request's context
    def examined(self, entry: Entry, key: str | None = None) -> Examined:
        def examine() -> Examined:
            version = hashlib.sha256(ascii(entry.step.state(self.store)).encode()).hexdigest()[:16]
            try:
                return Examined(summarize(self._open(entry, stamp, key)), version)
            except CkptsvcError as error:
                if type(error) is CkptsvcError or isinstance(error, AccessDenied) or error.code == "read_failed":
                    raise  # not cached: the network, the credentials or the disk may recover while no file changes
                return Examined(copy.copy(error), version)  # without the traceback, which keeps the parsed files alive

        try:
            stamp = entry.step.stamp(self.store)
            return self._healths.get((entry.id, key), stamp, examine)
        except CkptsvcError as error:
            return Examined(AccessDenied(str(error), error.code), None)

    def keys(self, entry: Entry) -> Sequence[str]:
        """The choices for `key`. Empty if there is one model, or if the step does not open."""
        try:
            return keys_in(self.store, self.source(entry.id).catalog)
        except CkptsvcError as error:
            return error.keys if isinstance(error, AmbiguousModel) else ()

    def examined_until_deadline(self, entries: Sequence[Entry]) -> list[Examined]:
        """In the order of the entries. The list ends early if it takes so long that a client could time out."""
        deadline = time.monotonic() + _PAGE_SECONDS
        found: list[Examined] = []
        with ThreadPoolExecutor(_OPENED_AT_ONCE) as pool:  # threads help only with buckets
            each = pool.map if any(urls.is_url(entry.step.path) for entry in entries) else map
            for examined in each(self.examined, entries):
                found.append(examined)
                if time.monotonic() >= deadline:
                    pool.shutdown(cancel_futures=True)
                    break
        return found

    def _open(self, entry: Entry, stamp: Hashable, key: str | None, allow_missing: bool = False) -> Source:
        def read() -> Source:
            with self._opening:  # opening needs several times the memory of the finished catalog
                options = ExportOptions(key=key, allow_missing=allow_missing)
                return versions.open_exactly(self.store, entry.step.path, options)

        make = read if self._saved is None else partial(self._saved.open, entry.step, (key, allow_missing), read)
        return self._sources.get((entry.id, key, allow_missing), stamp, make)

    def _scan(self, asked_at: float, *, fresh: bool = False) -> None:
        with self._scan_lock:
            if asked_at < self._scanned_at + (0 if fresh else self._pause):  # another thread has just scanned
                return
            began = time.monotonic()
            for root in self.roots:
                self._found[root] = self._entries_under(root)
            found = {entry.id: entry for root in reversed(self.roots) for entry in self._found[root]}
            self._entries = {entry.id: entry for entry in sorted(found.values(), key=listing_order)}
            cost = time.monotonic() - began
            self._scanned_at, self._pause = began, cost / _RESCAN_COST_SHARE if cost > _QUICK_SCAN_SECONDS else 0

    def _entries_under(self, root: str) -> list[Entry]:
        store = Snapshot(self.store, root)
        left_out: list[LeftOut] = []
        try:
            steps = (
                list(walk(store, store.listing(root), left_out=left_out))
                if store.is_folder(root)
                else [Step.at(store, root)]
            )
            steps = steps if store.exists(root) else []
        except NotFound:
            return []  # a root that has gone must not hide the others
        except CkptsvcError as error:
            logger.error("Keeping the last listing of %a: %a", root, str(error))
            return self._found.get(root, [])

        def name(path: str) -> str:
            return os.fsencode(os.path.basename(root) + path.removeprefix(root)).decode(errors="replace").lstrip("/")

        self._left_out[root] = {name(other.path): other.reason for other in left_out}
        return [Entry(id_of_real_path(store.resolved(step.path)), name(step.path), step) for step in steps]


def _size_of_source(source: Source) -> int:
    return max(_TENSORS_KEPT // _CATALOGS_KEPT, len(source.catalog.parameters) + len(source.catalog.files))


def _size_of_health(examined: Examined) -> int:
    if isinstance(health := examined.health, CkptsvcError):
        return _SIZE_OF_A_SUMMARY
    return _SIZE_OF_A_SUMMARY + len(health.missing) + len(health.groups) + len(health.warnings)


def _root_folder(root: str) -> str:
    """If the root is a file, the checkpoint that contains it is served."""
    store = Store()
    if urls.is_url(root) and (store.is_folder(root) or not store.exists(root)):
        store.listing(urls.split(root)[0])  # the bucket must exist, but the prefix appears with the first save
        return root
    return root if store.is_folder(root) else open_source(store, root).catalog.path
