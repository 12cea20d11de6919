"""Running queued items, oldest first, with a limited number of workers."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from ..errors import CkptsvcError, NotFound
from ..options import ExportOptions
from ..storage.waiting import TRANSIENT_CODES, configured_seconds
from .database import Claim, Database, Idempotency
from .model import UNFINISHED, Item, Job, Result, State
from .worker import Attempt, WorkerSettings

_MAX_FAILURES = 3  # crashes, and errors that may pass by themselves
_PAUSE_SECONDS = 30
_RETRY_SECONDS = 2
_FORMER_WORKERS_SECONDS = 70  # a worker exits at most 61 seconds after its parent
logger = logging.getLogger("ckptsvc")


class Runner:
    """Runs items between `start` and `stop`, and calls `on_end` with each item that a worker has finished.

    A worker may die after it has published its export, but before its success is recorded. So after every attempt that
    did not succeed, `discard` is called to remove the output. The item counts as running until that is done.
    """

    def __init__(
        self,
        database: Database,
        settings: WorkerSettings,
        *,
        workers: int,
        on_end: Callable[[Item], None],
        discard: Callable[[Item], None] = lambda _: None,
    ) -> None:
        self._database = database
        self._settings = settings
        self._on_end = on_end
        self._discard = discard
        self._interrupted = database.running()
        self._recovering = threading.Lock()
        self._threads = [threading.Thread(target=self._work, name="ckptsvc-job", daemon=True) for _ in range(workers)]
        self._changed = threading.Condition()
        self._attempts: tuple[Attempt, ...] = ()  # immutable, so reading it needs no lock
        self._failures: dict[tuple[str, str], int] = {}
        self._pause_seconds = configured_seconds("CKPTSVC_JOB_RETRY_SECONDS", _PAUSE_SECONDS)
        self._stopping = False

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        """Running items go back to the queue, and their staged output is removed."""
        with self._changed:
            self._stopping = True
            for attempt in self._attempts:
                attempt.stop()
            self._changed.notify_all()
        for thread in filter(threading.Thread.is_alive, self._threads):
            thread.join()

    def submit(
        self,
        id: str,
        options: ExportOptions,
        folder: str,
        items: Sequence[Item],
        idempotency: Idempotency | None = None,
    ) -> None:
        with self._changed:
            self._database.add(id, options, folder, items, idempotency)
            self._changed.notify_all()

    def cancel(self, id: str) -> None:
        with self._changed:
            self._database.cancel(id)
            for attempt in self._attempts:
                if attempt.claim.job_id == id:
                    attempt.stop()
            self._changed.notify_all()

    def wait(self, id: str, seconds: float) -> bool:
        """Whether the job has finished within this time. If so, `on_end` has been called for its items."""
        with self._changed:
            return self._changed.wait_for(lambda: id not in self._database.unfinished(), seconds)

    @property
    def bytes_in_progress(self) -> int:
        return sum(attempt.progress[0] for attempt in self._attempts)

    def job(self, id: str) -> Job:
        attempts = self._attempts  # read before the database, or progress could seem to go backwards
        if (job := self._database.job(id)) is None:
            raise NotFound(f"No job has the id {id!r}. GET /v1/jobs lists them.", "job_not_found")
        return _with_progress(job, attempts)

    def jobs_before(self, number: int) -> Iterator[Job]:
        """The newest first."""
        attempts = self._attempts
        while job := self._database.job_before(number):
            yield _with_progress(job, attempts)
            number = job.number

    def _work(self) -> None:
        self._recover()
        while attempt := self._next():
            self._end(attempt.claim, *self._outcome(attempt))

    def _recover(self) -> None:
        """Requeue the items that were running when the previous process died. Wait for its workers to exit first."""
        with self._recovering:
            deadline = time.monotonic() + _FORMER_WORKERS_SECONDS
            while self._database.has_former_workers() and self._interrupted and time.monotonic() < deadline:
                if self._stopping:
                    return
                time.sleep(0.05)
            while self._interrupted:
                self._end(self._interrupted.pop(), "queued", Result())

    def _end(self, claim: Claim, state: State, result: Result) -> None:
        if state != "succeeded" and result.code != "output_exists":  # then the files there are not ours
            try:
                is_cancelled = state == "queued" and self._database.is_cancelling(claim.job_id)
                self._discard(replace(claim.item, state="cancelled" if is_cancelled else state))
            except CkptsvcError as error:
                logger.error("Cannot clear %a: %a", claim.item.output, str(error))
        with self._changed:
            self._retry_until_stopped(lambda: self._database.end(claim, state, result))
            self._attempts = tuple(attempt for attempt in self._attempts if attempt.claim is not claim)
            if state not in UNFINISHED:
                self._on_end(replace(claim.item, state=state, result=result))
            self._changed.notify_all()

    def _next(self) -> Attempt | None:
        with self._changed:
            while not self._stopping:
                try:
                    claim = self._database.claim()
                except CkptsvcError as error:
                    self._pause(error)
                    continue
                if claim is not None:
                    self._attempts += (Attempt(claim, self._settings, self._database.workers_lock),)
                    return self._attempts[-1]
                self._changed.wait()
        return None

    def _outcome(self, attempt: Attempt) -> tuple[State, Result]:
        try:
            result = attempt.run()
        except OSError as error:
            logger.error("Cannot start a worker: %s", error)
            result = None
        key = attempt.claim.job_id, attempt.claim.item.key
        failures = self._failures.pop(key, 0) + 1
        if result is not None and (result.code not in TRANSIENT_CODES or failures >= _MAX_FAILURES):
            return "failed" if result.code else "succeeded", result
        if result is not None:
            logger.warning(
                "Trying %a again in %g seconds: %a", attempt.claim.item.name, self._pause_seconds, result.message
            )
            with self._changed:  # the worker's place stays taken, because the next item would meet the same outage
                self._changed.wait_for(lambda: attempt.stopped, self._pause_seconds)
        if attempt.stopped:
            return "queued", Result()
        if failures < _MAX_FAILURES:
            self._failures[key] = failures
            return "queued", Result()
        message = (
            f"The worker process died {_MAX_FAILURES} times. The log may say why; check the machine's free memory too."
        )
        return "failed", Result(code="worker_died", message=message)

    def _retry_until_stopped(self, record: Callable[[], None]) -> None:
        """Keeps this thread alive while the disk is full. If the runner stops, its next start redoes the item."""
        while True:
            try:
                return record()
            except CkptsvcError as error:
                if self._stopping:
                    return
                self._pause(error)

    def _pause(self, error: CkptsvcError) -> None:
        logger.error("%s", error)
        self._changed.wait(_RETRY_SECONDS)


def _with_progress(job: Job, attempts: Sequence[Attempt]) -> Job:
    live = {attempt.claim.item.key: attempt.progress for attempt in attempts if attempt.claim.job_id == job.id}
    items = [
        replace(item, bytes_done=live[item.key][0], bytes_total=live[item.key][1])
        if item.key in live and item.state == "running"
        else item
        for item in job.items
    ]
    return replace(job, items=items)
