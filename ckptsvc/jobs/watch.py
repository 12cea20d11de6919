"""Following a live run for `batch --watch`, at a cost that does not grow with the steps that are already done."""

from __future__ import annotations

import heapq
import os
import re
import time
from collections.abc import Callable, Hashable
from functools import cache, partial
from itertools import islice

from ..errors import CkptsvcError, NotFound
from ..export.assets import CONFIG
from ..formats import Step
from ..formats.asset_names import MODULE_FOLDER, TEMPLATES, is_asset_name
from ..storage import Store, urls
from ..storage.snapshot import Snapshot
from .batch import Batch
from .model import Item

# Errors that may go away although the step does not change.
_TEMPORARY = ("no_space", "output_error", "bucket_error", "cluster_error", "worker_died", "read_failed")
_RETRY_SECONDS = 60
_STEPS_IN_A_LOOK = 100  # this many new steps are looked at, and this many old ones in turn
_FOLDERS_WATCHED = 1000
_QUICK_SEARCH_SECONDS = 0.05  # of the processor
_SEARCH_COST_SHARE = 0.01


class Watch:
    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self._search = _Search(batch)
        self._unsettled: dict[str, Hashable] = {}  # stamps that have been seen once
        self._handled: dict[str, Hashable] = {}  # the one that was looked at longest ago comes first
        self._retry_at: dict[str, float] = {}

    def retry_if_temporary(self, item: Item) -> None:
        if item.result.code in _TEMPORARY:
            self._retry_at[item.source] = time.monotonic() + _RETRY_SECONDS

    def poll(self) -> list[Step]:
        """New or changed steps whose files have stayed the same since the previous call."""
        store, before = Snapshot(Store(), self._batch.root), self._unsettled
        for path in [path for path, at in self._retry_at.items() if at <= time.monotonic()]:
            del self._retry_at[path]
            if path in self._handled:
                before[path] = self._handled.pop(path)
        steps, changed = self._search.steps(store)
        self._handled = handled = {path: stamp for path, stamp in self._handled.items() if path in steps}
        new = (path for path in steps if path not in handled and path not in before)
        wanted = {*before, *changed, *islice(new, _STEPS_IN_A_LOOK), *islice(handled, _STEPS_IN_A_LOOK)}
        assets_in = cache(partial(_assets_in, store))
        stamps = {path: self._stamp(store, step, assets_in) for path, step in steps.items() if path in wanted}
        self._unsettled, stable = {}, []
        for path, stamp in stamps.items():
            if path in handled:
                handled[path] = handled.pop(path)
            if stamp == handled.get(path):
                continue
            if stamp == before.get(path):
                handled[path] = stamp
                stable.append(steps[path])
            else:
                self._unsettled[path] = stamp
        return stable

    def _stamp(self, store: Store, step: Step, assets_in: Callable[[str], dict[str, int]]) -> Hashable:
        options = self._batch.options
        tails = (step.tag, os.path.join(os.path.basename(os.path.dirname(step.path)), step.tag))
        shards = [store.stamp(os.path.join(node, tail), nested=True) for node in options.shard_dirs for tail in tails]
        assets: dict[str, int] = {}
        for folder in filter(None, [options.assets_from, *step.asset_dirs(store)]):
            for name, stamp in assets_in(folder).items():
                # The nearest of a name is exported. But a config.json may be DeepSpeed's, and then the next is.
                assets.setdefault(f"{folder}/{name}" if name == CONFIG else name, stamp)
        return hash((step.stamp(store), *shards, *assets.items()))


class _Search:
    """A slow search of a disk is repeated when one of the newest folders, or one with several subfolders, has changed.

    It is also repeated now and then, for the other folders and for mounts whose folders keep their modification time.
    """

    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self._steps: dict[str, Step] = {}
        self._folder_times: dict[str, int | None] = {}
        self._valid_until = 0.0

    def steps(self, store: Snapshot) -> tuple[dict[str, Step], list[str]]:
        """The steps by path, and the folders that are known to have changed since the last call."""
        times = {path: _modified_ns(path) for path in self._folder_times}
        changed = [path for path, modified in times.items() if modified != self._folder_times[path]]
        if changed or time.monotonic() >= self._valid_until:
            began, began_ns = time.thread_time(), time.time_ns()
            try:
                self._steps = {step.path: step for step in self._batch.steps(store)}
            except NotFound:  # the run has not saved yet
                self._steps = {}
            cost = time.thread_time() - began
            self._folder_times, self._valid_until = {}, 0.0
            if cost > _QUICK_SEARCH_SECONDS and self._steps and not urls.is_url(self._batch.root):
                self._valid_until = time.monotonic() + cost / _SEARCH_COST_SHARE
                found = {path: times[path] if path in times else _modified_ns(path) for path in store.listed_folders}
                newest = set(heapq.nlargest(_FOLDERS_WATCHED, found, key=lambda path: found[path] or 0))
                for path, modified in found.items():
                    if path in newest or len(store.listing(path).folders) > 1:
                        # A time that was taken after the listing may hide a change. None matches no folder's time.
                        is_sure = path in times or (modified or 0) < began_ns - 10**9
                        self._folder_times[path] = modified if is_sure else None
        return self._steps, changed[:_STEPS_IN_A_LOOK]


def _modified_ns(folder: str) -> int | None:
    try:
        return os.stat(folder).st_mtime_ns
    except OSError:
        return None


def _assets_in(store: Store, folder: str) -> dict[str, int]:
    """Their stamps by name. None of them is opened."""
    try:
        listing = store.listing(folder)
        names = list(listing.files)
        for below in listing.folders:
            if below == TEMPLATES or re.fullmatch(MODULE_FOLDER, below):
                names += (f"{below}/{name}" for name in store.listing(listing.child(below)).files)
        return {name: store.stamp(listing.child(name)) for name in names if is_asset_name(name)}
    except CkptsvcError:
        return {}
