"""Writing planned files with the workers of a Dask cluster.

A worker reads the source and writes the output itself, and returns only checksums. A task always writes the same bytes
to the same place, so Dask may run it again, or twice at once, when it loses a worker. So may we, when one freezes.
"""

from __future__ import annotations

import asyncio
import contextlib
import importlib.util
import os
import queue
import zlib
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import CancelledError
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .._version import __version__
from ..catalog import Catalog
from ..errors import CkptsvcError, OutputError, UsageError
from ..planned import CrcRecords, PlannedFile
from ..progress import Progress
from ..reading import BLOCK_BYTES
from ..reading.checksums import ChecksumRecorder, PartialChecksum
from ..storage import Store, urls
from ..storage.files import changed
from ..storage.output_files import OutputFile, open_output
from ..storage.transaction import Transaction
from ..wording import counted, option
from .frozen_workers import FrozenWorkers, progress_signal
from .threads import ThreadExecutor, WriteState, write_records

_LARGEST_TASK = 256 << 20
_TASKS_PER_THREAD = 4
_FIRST_WORKER_SECONDS = 60
_POLL_SECONDS = 0.2


def require_usable(address: str) -> None:
    """The checks that do not need to import Dask."""
    if not address.strip():  # as from an environment variable that is not set
        message = f"{option('scheduler')} is empty. Give an address such as tcp://HOST:8786, or leave it out."
        raise UsageError(message, option="scheduler")
    if importlib.util.find_spec("distributed") is None:
        message = f"{option('scheduler')} needs Dask, the extra `cluster`. Run `pip install distributed`."
        raise UsageError(message, "extra_missing", option="scheduler")


@contextlib.contextmanager
def connect(address: str) -> Iterator[Any]:
    """Yields a Dask client, once the cluster has a worker."""
    require_usable(address)
    dask = _dask()
    try:
        client = dask.Client(address, set_as_default=False, name="ckptsvc")
    except (OSError, ValueError, RuntimeError) as error:
        raise _cluster_error(f"No Dask scheduler answers at {address}", error) from None
    with client:
        try:
            client.wait_for_workers(1, timeout=_FIRST_WORKER_SECONDS)
        except (OSError, dask.TimeoutError) as error:
            raise _cluster_error(f"The Dask cluster at {address} has no workers", error) from None
        yield client


class _TaskResult(NamedTuple):
    source_checksums: list[PartialChecksum]
    unchecked_bytes: int
    overflows: Counter[str]
    output_crcs: dict[int, int]


class _SharedValue:
    """A value that is sent once, for many tasks. Unlike scattered data, a task's result is remade if workers die."""

    def __init__(self, value: object) -> None:
        self._packed = zlib.compress(_dask().protocol.serialize_bytes(_Shared(value)), 1)
        self._future: Any = None
        self._workers: list[str] | None = None

    def on(self, client: Any, workers: list[str] | None) -> Any:
        """It is sent again when the usable workers change, because a frozen one may hold the only copy."""
        if self._future is None or workers != self._workers:
            self._future = client.submit(_unpack, __version__, self._packed, pure=False, workers=workers)
            self._workers = workers
        return self._future


@dataclass(eq=False)
class _UnfinishedFile:
    name: str
    location: str
    source: _SharedValue
    plan: _SharedValue
    records: CrcRecords | None  # to write when its last task has finished
    task_count: int
    results: list[_TaskResult] = field(default_factory=list)


class _Task(NamedTuple):
    file: _UnfinishedFile
    start: int
    stop: int
    worker: str | None = None  # the preferred one


class DaskExecutor:
    def __init__(self, client: Any, store: Store, catalog: Catalog, state: WriteState, durable: bool) -> None:
        self._client = client
        self._store = store
        self._catalog = catalog
        self._state = state
        self._durable = durable
        self._tasks: dict[Any, _Task] = {}  # by future
        self._threads: dict[str, int] = {}  # by worker
        self._frozen = FrozenWorkers(client)
        self._unfinished: set[_UnfinishedFile] = set()
        self._finished: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def write(self, files: Iterable[PlannedFile], transaction: Transaction) -> None:
        if transaction.needs_writes_in_order and not urls.is_url(transaction.folder):
            raise OutputError(
                f"{transaction.folder} is on a mount that allows only sequential writes, so workers cannot share a "
                f"file there. Write to the bucket by its URL, or leave out {option('scheduler')}.",
                option="scheduler",
            )
        source = _SharedValue((self._store.for_another_machine(), self._catalog.checksums))
        for file in files:
            self._threads = self._client.nthreads(self._frozen.usable)
            slots = max(1, sum(self._threads.values()))
            self._submit(source, file, transaction.add(file.name, file.size), _TASKS_PER_THREAD * slots)
            # This bounds the plans in memory. An upload is long, so it waits here for whichever worker is free first.
            most_unfinished = slots - 1 if urls.is_url(transaction.folder) else _TASKS_PER_THREAD * slots
            while len(self._unfinished) > most_unfinished:
                self._collect_one()
        while self._tasks:
            self._collect_one()
        self._require_unchanged_source()

    def _submit(self, source: _SharedValue, file: PlannedFile, location: str, wanted_tasks: int) -> None:
        if urls.is_url(location):  # obstore cannot share one upload between processes
            ranges, records = [(0, file.size)], None
        else:
            with open_output(location, file.size, durable=self._durable):
                pass
            size = min(_LARGEST_TASK, max(1, self._state.total // wanted_tasks // BLOCK_BYTES) * BLOCK_BYTES)
            ranges = [(start, min(start + size, file.size)) for start in range(0, file.size or 1, size)]
            records = file.crc_records
        unfinished = _UnfinishedFile(file.name, location, source, _SharedValue(file), records, len(ranges))
        self._unfinished.add(unfinished)
        for start, stop in ranges:
            self._start(_Task(unfinished, start, stop, self._least_busy() if urls.is_url(location) else None))

    def _least_busy(self) -> str | None:
        """Dask would prefer the worker that has the plan, although its network link is what limits an upload."""
        tasks = Counter(task.worker for task in self._tasks.values())
        return min(self._threads, key=lambda worker: tasks[worker] / self._threads[worker], default=None)

    def _start(self, task: _Task) -> None:
        file, workers = task.file, self._frozen.usable
        shared = file.source.on(self._client, workers), file.plan.on(self._client, workers)
        arguments = file.location, task.start, task.stop, self._durable, self._frozen.silence_seconds
        where: dict[str, Any] = {"workers": workers}
        if task.worker and workers is None:
            where = {"workers": [task.worker], "allow_other_workers": True}
        future = self._client.submit(_run_task, *shared, *arguments, pure=False, **where)
        self._tasks[future] = task
        future.add_done_callback(self._finished.put)

    def _start_again(self, future: Any) -> None:
        self._start(self._tasks.pop(future))
        future.release()

    def _avoid_frozen_workers(self) -> None:
        try:
            has_changed = self._frozen.check({future.key for future in self._tasks if not future.done()})
        except (OSError, RuntimeError) as error:
            raise _cluster_error("The Dask scheduler does not answer", error) from None
        for future in list(self._tasks) if has_changed else ():
            if not self._frozen.is_running_well(future.key):
                self._start_again(future)

    def _collect_one(self) -> None:
        try:
            future = self._finished.get(timeout=_POLL_SECONDS)
        except queue.Empty:
            self._state.advance(0)  # lets the caller stop a run whose workers are all busy or gone
            self._avoid_frozen_workers()
            return
        if future not in self._tasks:  # it was started again
            return
        if (result := _result_of(self._client, future, self._frozen.silence_seconds)) is None:
            self._start_again(future)
            self._avoid_frozen_workers()
            return
        file, start, stop, _ = self._tasks.pop(future)
        future.release()
        file.results.append(result)
        if len(file.results) == file.task_count:
            self._finish(file)
        self._state.advance(stop - start)

    def _finish(self, file: _UnfinishedFile) -> None:
        """A file's results are counted together, so that its record for resuming has them all and no others."""
        self._unfinished.remove(file)
        crcs: dict[int, int] = defaultdict(int)
        for result in file.results:
            self._state.verifier.merge(result.source_checksums, result.unchecked_bytes)
            self._state.advance(0, result.overflows)
            for index, crc in result.output_crcs.items():
                crcs[index] ^= crc
        if file.records:
            with open_output(file.location, 0, durable=self._durable, create=False) as output:
                write_records(file.records, crcs, output)
        self._state.on_file_finished(file.name)

    def _require_unchanged_source(self) -> None:
        """Workers compare only sizes and times, because inode numbers differ between machines."""
        for file in self._catalog.files:
            if not urls.is_url(file.path) and self._store.file(file.path, file.rank) != file:
                raise changed(file)


def _dask() -> Any:
    return importlib.import_module("distributed")


def _result_of(client: Any, future: Any, seconds: float) -> _TaskResult | None:
    """None if its worker has frozen after finishing it."""
    result: _TaskResult | None = None
    try:
        if future.status not in ("finished", "lost", "pending"):
            future.result()  # raises
        with contextlib.suppress(asyncio.TimeoutError):
            result = client.sync(client.gather, future, callback_timeout=seconds)
    except CkptsvcError as error:
        if error.code != "checkpoint_changed":
            raise
        message = f"{error} Every worker must see this file at this path, with the same size and time."
        raise type(error)(message, error.code, file=error.file, rank=error.rank) from None
    except _dask().KilledWorker as error:
        raise CkptsvcError(
            f"{counted(error.allowed_failures + 1, 'Dask worker')} died while running one task. See their logs and "
            "check their memory. Where workers are often preempted, raise distributed.scheduler.allowed-failures.",
            "cluster_error",
        ) from None
    except (CancelledError, Exception) as error:
        if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
            raise  # from the output's disk; the transaction explains it
        raise _cluster_error("The Dask cluster failed to run a task", error) from None
    return result


def _cluster_error(what: str, error: BaseException) -> CkptsvcError:
    cause = " ".join(str(error).split())[:300]
    return CkptsvcError(
        f"{what} ({type(error).__name__}: {cause}). Check the address, and that the scheduler and the workers run "
        f"with ckptsvc {__version__} installed.",
        "cluster_error",
    )


# The rest runs on the workers.


class _Shared:
    """A plain class, because Dask would search a tuple or a dataclass for tasks."""

    def __init__(self, value: Any) -> None:
        self.version = __version__
        self.value = value


def _unpack(version: str, packed: bytes) -> _Shared:
    _require_version(version)  # first, because another release may not be able to unpack it
    shared: _Shared = _dask().protocol.deserialize_bytes(zlib.decompress(packed))
    return shared


def _require_version(version: str) -> None:
    if version != __version__:
        raise CkptsvcError(f"A worker has ckptsvc {__version__}, not {version}. Install one version.", "cluster_error")


def _run_task(
    source: _Shared, plan: _Shared, location: str, start: int, stop: int, durable: bool, silence_seconds: float
) -> _TaskResult:
    _require_version(plan.version)  # another worker may have unpacked it
    (store, checksums), file = source.value, plan.value
    recorder = ChecksumRecorder(checksums)
    state = WriteState(recorder, 0, _task_progress(silence_seconds))
    executor, crcs = ThreadExecutor(store, state, durable, max_threads=1), {}
    if urls.is_url(location):
        executor.upload(file, location)
    elif os.path.exists(location):
        with open_output(location, file.size, durable=durable, create=False) as output:
            crcs = executor.write_range(file, range(start, stop), _AroundRecords(output, file))
    else:
        raise OutputError(
            f"A worker cannot see {location}. Write to a file system that all workers mount at this path, or to a "
            "bucket."
        )
    return _TaskResult(recorder.pieces, recorder.unchecked_bytes, state.overflows, crcs)


class _AroundRecords(OutputFile):
    """Leaves out the zeros where CRC records belong. A frozen task may wake up after the records have been written."""

    def __init__(self, output: OutputFile, file: PlannedFile) -> None:
        self._output = output
        records = file.crc_records.render({}) if file.crc_records else ()
        self._edges = [edge for offset, record in records for edge in (offset, offset + len(record))]

    def write(self, offset: int, block: memoryview) -> None:
        at = bisect_right(self._edges, offset)  # odd inside a record
        while block:
            size = self._edges[at] - offset if at < len(self._edges) else len(block)
            if size and at % 2 == 0:
                self._output.write(offset, block[:size])
            offset, block, at = offset + size, block[size:], at + 1


def _task_progress(silence_seconds: float) -> Progress:
    """Also stops a cancelled task, which Dask lets run on. Its upload would appear after the transaction's clean-up."""
    worker = _dask().get_worker()
    task = worker.state.tasks.get(worker.get_current_task())
    signal = progress_signal(worker, silence_seconds)

    def check(*_: int) -> None:
        signal()
        if task is None or task.state == "cancelled":
            raise _dask().Reschedule  # harmless if the scheduler wants the task again

    return check
