"""Noticing Dask workers that are frozen: a process that sends no heartbeat, or a task that makes no progress.

Dask itself waits five minutes for the first, and for ever for the second, such as a read from a dead NFS server.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Collection
from typing import Any

from ..errors import CkptsvcError
from ..storage.waiting import configured_seconds

_VARIABLE = "CKPTSVC_WORKER_SILENCE_SECONDS"
_SILENCE_SECONDS = 180  # longer than a task waits for a bucket
_SIGNALS_PER_SILENCE = 10
_TOPIC = "ckptsvc-progress"


class FrozenWorkers:
    """Only this conversion avoids them. They stay in the cluster, which other programs may share."""

    def __init__(self, client: Any) -> None:
        self.silence_seconds = configured_seconds(_VARIABLE, _SILENCE_SECONDS)
        self.usable: list[str] | None = None  # None while no worker is frozen
        self._client = client
        self._frozen: set[str] = set()
        self._progress: dict[str, tuple[str, float]] = {}  # by task: its worker, and when it last made progress
        self._checked_at = self._watching_since = time.monotonic()
        client.subscribe_topic(_TOPIC, self._note_progress)

    def check(self, running: Collection[str]) -> bool:
        """Returns whether `usable` has changed. `running` has the keys of the unfinished tasks."""
        now = time.monotonic()
        if now - self._checked_at < self.silence_seconds / _SIGNALS_PER_SILENCE:
            return False
        if now - self._checked_at > self.silence_seconds / 2:  # this process was not listening
            self._watching_since = now
        self._checked_at = now
        silences = self._client.run_on_scheduler(_seconds_since_heartbeats)
        self._frozen |= {worker for worker, seconds in silences.items() if seconds > self.silence_seconds}
        for key, (worker, at) in self._progress.copy().items():
            if key not in running:
                del self._progress[key]
            elif now - max(at, self._watching_since) > self.silence_seconds:
                self._frozen.add(worker)
        self._frozen &= silences.keys()
        before, self.usable = self.usable, sorted(silences.keys() - self._frozen) if self._frozen else None
        if self.usable == []:
            raise CkptsvcError(
                f"No Dask worker has made progress for {self.silence_seconds:g} seconds. Check their machines and "
                f"their storage, or raise {_VARIABLE}.",
                "cluster_error",
            )
        return self.usable != before

    def is_running_well(self, key: str) -> bool:
        progress = self._progress.get(key)
        return progress is not None and progress[0] not in self._frozen

    def _note_progress(self, event: tuple[float, tuple[str, str]]) -> None:
        key, worker = event[1]
        self._progress[key] = worker, time.monotonic()


def progress_signal(worker: Any, silence_seconds: float) -> Callable[[], None]:
    """For the task that this thread of `worker` has just begun, to call whenever it makes progress."""
    key, next_at = worker.get_current_task(), 0.0

    def signal() -> None:
        nonlocal next_at
        if time.monotonic() >= next_at:
            next_at = time.monotonic() + silence_seconds / _SIGNALS_PER_SILENCE
            worker.log_event(_TOPIC, (key, worker.address))

    signal()
    return signal


def _seconds_since_heartbeats(dask_scheduler: Any) -> dict[str, float]:
    return {address: time.time() - worker.last_seen for address, worker in dask_scheduler.workers.items()}
