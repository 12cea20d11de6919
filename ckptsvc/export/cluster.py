"""Producing an export's bytes on the workers of a Dask cluster.

A worker reads the source and writes the output itself, and returns only the CRCs of what it read. A task always writes
the same bytes to the same place, so Dask may run it again, or twice at once, when it loses a worker.
"""

from __future__ import annotations

import contextlib
import importlib.util
import os
import queue
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from typing import Any

from .._version import __version__
from ..catalog import Catalog, Checksums
from ..errors import CkptsvcError, OutputError, UsageError
from ..reading import BLOCK_BYTES
from ..reading.checksums import ChecksumRecorder, PartialChecksum
from ..storage import File, Store, urls
from ..storage.commit import Staging
from ..storage.files import changed
from ..storage.staged_file import StagedFile
from ..wording import counted
from .files import PlannedFile
from .threads import Threads
from .work import Progress, Work

_LARGEST_TASK = 256 << 20
_TASKS_PER_THREAD = 4
_FIRST_WORKER_SECONDS = 60
_HEARTBEAT_SECONDS = 0.2
Receipt = tuple[list[PartialChecksum], int, Counter[str]]  # the CRCs, the bytes that have none, and the overflows


def require_usable(address: str) -> None:
    """As far as can be told without loading Dask."""
    if not address.strip():  # as from a variable that is not set
        raise UsageError("--scheduler is empty. Give an address such as tcp://HOST:8786, or leave it out.")
    if importlib.util.find_spec("distributed") is None:
        raise UsageError("--scheduler needs Dask, the extra `cluster`. Run `pip install distributed`.", "extra_missing")


def _dask() -> Any:
    return importlib.import_module("distributed")


@contextlib.contextmanager
def connected(address: str, work: Work, catalog: Catalog) -> Iterator[Cluster]:
    require_usable(address)
    dask = _dask()
    try:
        client = dask.Client(address, set_as_default=False, name="ckptsvc")
    except (OSError, ValueError, RuntimeError) as error:
        raise _failed(f"No Dask scheduler answers at {address}", error) from None
    with client:
        try:
            client.wait_for_workers(1, timeout=_FIRST_WORKER_SECONDS)
        except (OSError, dask.TimeoutError) as error:
            raise _failed(f"The Dask cluster at {address} has no workers", error) from None
        yield Cluster(client, work, catalog)


class Cluster:
    def __init__(self, client: Any, work: Work, catalog: Catalog) -> None:
        self._client = client
        self._work = work
        self._catalog = catalog

    def fill(self, files: Sequence[PlannedFile], staging: Staging) -> None:
        share = self._work.total // (_TASKS_PER_THREAD * max(1, sum(self._client.nthreads().values())))
        size = min(_LARGEST_TASK, max(1, share // BLOCK_BYTES) * BLOCK_BYTES)
        for file in files:
            with staging.create(file.name, file.size):
                pass
        tasks = [
            (_fill, number, start, min(start + size, file.size))
            for number, file in enumerate(files)
            for start in range(0, file.size, size)
        ]
        with staging.explaining_errors():
            self._run(files, [staging.path(file.name) for file in files], tasks, staging.durable)

    def send(self, files: Sequence[PlannedFile], url_of: Callable[[str], str]) -> None:
        """obstore cannot share one upload between processes, so a task is a whole file."""
        tasks = [(_send, number, 0, file.size) for number, file in enumerate(files)]
        self._run(files, [url_of(file.name) for file in files], tasks, durable=True)

    def _run(
        self,
        files: Sequence[PlannedFile],
        targets: list[str],
        tasks: Sequence[tuple[Callable[..., Receipt], int, int, int]],
        durable: bool,
    ) -> None:
        order = _Order(self._work.store.for_another_machine(), self._catalog.checksums, files, targets, durable)
        # As a task, and not scattered, the order is sent once and outlives the workers that hold it.
        # Packed, it is a small part of its size, and the scheduler does not build it again only to pass it on.
        packed = zlib.compress(_dask().protocol.serialize_bytes(order), 1)
        shared = self._client.submit(_accept, __version__, packed, pure=False)
        sizes = {
            self._client.submit(task, shared, number, start, stop, pure=False): stop - start
            for task, number, start, stop in tasks
        }
        finished: queue.SimpleQueue[Any] = queue.SimpleQueue()
        for future in sizes:
            future.add_done_callback(finished.put)
        while sizes:
            try:
                future = finished.get(timeout=_HEARTBEAT_SECONDS)
            except queue.Empty:
                self._work.advance(0, Counter())  # lets the caller stop a run whose workers are all busy or gone
                continue
            pieces, unchecked_bytes, overflows = _result(future)
            self._work.audit.merge(pieces, unchecked_bytes)
            self._work.advance(sizes.pop(future), overflows)
            future.release()
        self._confirm_sources()

    def _confirm_sources(self) -> None:
        """Workers know a file by its size and time alone. Only here does its inode show that it was replaced."""
        for file in self._catalog.files:
            if not urls.is_url(file.path) and self._work.store.file(file.path, file.rank) != file:
                raise changed(file)


def _result(future: Any) -> Receipt:
    try:
        receipt: Receipt = future.result()
    except CkptsvcError as error:
        if error.code != "checkpoint_changed":
            raise
        raise type(error)(
            f"{error} Every worker must see this file at this path, with the same size and time.", error.code
        ) from None
    except _dask().KilledWorker as error:
        raise CkptsvcError(
            f"One task has lost {counted(error.allowed_failures + 1, 'Dask worker')}. See their logs and check their "
            "memory. Where workers are often preempted, raise distributed.scheduler.allowed-failures.",
            "cluster_error",
        ) from None
    except (CancelledError, Exception) as error:
        if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
            raise  # the output's disk is at fault
        raise _failed("The Dask cluster failed to run a task", error) from None
    return receipt


def _failed(what: str, error: BaseException) -> CkptsvcError:
    cause = " ".join(str(error).split())[:300]
    return CkptsvcError(
        f"{what} ({type(error).__name__}: {cause}). Check the address, and that the scheduler and the workers run "
        f"with ckptsvc {__version__} installed.",
        "cluster_error",
    )


class _Order:
    """A plain class, since Dask would search a tuple or a dataclass for tasks."""

    def __init__(
        self,
        store: Store,
        checksums: Mapping[File, Checksums],
        files: Sequence[PlannedFile],
        targets: list[str],
        durable: bool,
    ) -> None:
        self.version = __version__
        self.store = store
        self.checksums = checksums
        self.files = files
        self.targets = targets
        self.durable = durable

    def run(self, job: Callable[[Threads], None]) -> Receipt:
        _require_version(self.version)  # it may have come from another worker
        ledger = ChecksumRecorder(self.checksums)
        work = Work(self.store, ledger, 0, _stopping_when_cancelled())
        job(Threads(work, most=1))
        return ledger.pieces, ledger.unchecked_bytes, work.overflows


def _stopping_when_cancelled() -> Progress:
    """Dask lets a cancelled task run on, and an upload would then appear after its export has been cleared away."""
    worker = _dask().get_worker()
    task = worker.state.tasks.get(worker.get_current_task())

    def check(*_: int) -> None:
        if task is None or task.state == "cancelled":
            raise _dask().Reschedule  # harmless also if the scheduler has changed its mind meanwhile

    return check


def _accept(version: str, packed: bytes) -> _Order:
    _require_version(version)  # first, since another release may not be able to unpack it
    order: _Order = _dask().protocol.deserialize_bytes(zlib.decompress(packed))
    return order


def _require_version(version: str) -> None:
    if version != __version__:
        raise CkptsvcError(f"A worker has ckptsvc {__version__}, not {version}. Install one version.", "cluster_error")


def _fill(order: _Order, number: int, start: int, stop: int) -> Receipt:
    file, path = order.files[number], order.targets[number]
    try:
        descriptor = os.open(path, os.O_WRONLY)
    except FileNotFoundError:
        raise OutputError(
            f"A worker cannot see {path}. Write to a file system that all workers mount at this path, or to a bucket."
        ) from None
    try:
        staged = StagedFile(descriptor, file.size, order.durable)
        receipt = order.run(lambda threads: threads.copy(file, range(start, stop), staged))
        if order.durable:
            os.fsync(descriptor)
    finally:
        os.close(descriptor)
    return receipt


def _send(order: _Order, number: int, *_: int) -> Receipt:
    return order.run(lambda threads: threads.send([order.files[number]], lambda _: order.targets[number]))
