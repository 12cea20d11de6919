"""Reading tensors block by block on several threads, while verifying their checksums.

Blocks are measured in any order and merged in the order of their elements, so results do not depend on thread timing.
"""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from itertools import chain, islice
from typing import Any, NamedTuple, Protocol, TypeVar, cast

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ..catalog import Checksums, DType, Extent, Tensor
from ..progress import Progress
from ..reading import ChecksumVerifier, TensorReader, UnreadBytes
from ..reading.casts import cast as cast_elements
from ..reading.checksums import describe_mismatch
from ..reading.source_order import REMOTE_THREADS, SourceBlock, SourceOrder
from ..storage import File, Store, mounts, urls
from .rank_order import RankOrder

Array = NDArray[Any]
Held = Sequence[bytearray | None]  # the stored bytes of each of a job's tensors, where they have been read already
Part = TypeVar("Part")
Task = TypeVar("Task")
Result = TypeVar("Result")

# Large, because threads contend for the GIL after each numpy call, but small enough for the CPU caches.
BLOCK_ELEMENTS = 1 << 19
_BATCH_BYTES = 8 << 20  # a thread holds a whole batch in memory if its tensors have small partitions
_BATCH_BLOCKS = 512
_MOST_JOBS_AT_ONCE = 1 << 14
_MOST_JOBS_IN_RANK_ORDER = 1 << 12  # their parts have histograms
_RANK_ORDER_THREADS = 4  # each holds a batch, whose requests are sent together
_MAX_THREADS = 6  # each holds up to 20 MB of buffers


class Block:
    """Reads the elements `start` to `stop` of a job's tensors, for one thread. Arrays of one name share a buffer."""

    def __init__(self, tensors: TensorReader, measure_together: MeasureTogether | None = None) -> None:
        self.tensors = tensors
        self.measure_together = measure_together
        self.stored: memoryview | None = None  # the bytes of these elements of the job's only tensor, if already read
        self._buffers: dict[str, Array] = {}
        self.start = self.stop = 0

    def __len__(self) -> int:
        return self.stop - self.start

    def scratch(self, name: str, dtype: DTypeLike) -> Array:
        size = (self.stop - self.start) * np.dtype(dtype).itemsize
        buffer = self._buffers.get(name)
        if buffer is None or len(buffer) < size:
            buffer = self._buffers[name] = np.empty(size, np.uint8)
        return buffer[:size].view(dtype)

    def read(self, tensor: Tensor, name: str = "values") -> Array:
        """Floats narrower than fp32 come as fp32."""
        dtype = tensor.dtype.widened
        return self._fill(self.scratch(name, dtype.full_name), tensor, dtype)

    def read_rows(self, tensors: Sequence[tuple[Tensor, bytearray | None]]) -> Array:
        """Whole tensors of one size, with their `Held` bytes, as rows of fp32. The block becomes one such row."""
        self.start, self.stop, fp32 = 0, tensors[0][0].numel, DType.F32
        rows = [data if data and t.dtype is fp32 else self.tensors.read(t, 0, self.stop, fp32) for t, data in tensors]
        return np.frombuffer(bytearray().join(rows), np.float32).reshape(len(rows), -1)

    def read_bits(self, tensor: Tensor, name: str) -> Array:
        return self._fill(self.scratch(name, f"u{tensor.dtype.size}"), tensor, tensor.dtype)

    def _fill(self, out: Array, tensor: Tensor, dtype: DType) -> Array:
        if not len(out):
            return out
        if self.stored is None:
            self.tensors.read_into(tensor, self.start, out.view(np.uint8).data, dtype)
        elif dtype is tensor.dtype:
            out.view(np.uint8).data[:] = self.stored
        else:
            cast_elements(self.stored, tensor.dtype, out.view(np.uint8).data, dtype)
        return out


class Job(Protocol[Part]):
    @property
    def tensors(self) -> Sequence[Tensor]:
        """What `measure` reads. They have equal numbers of elements. The sequence may be empty."""

    def measure(self, block: Block) -> Part: ...

    def merge(self, earlier: Part, later: Part) -> Part: ...


AnyJob = TypeVar("AnyJob", bound=Job[Any])
# Given the jobs of a batch that are one block each, it may measure some. Returns their parts by the job's id.
MeasureTogether = Callable[[Sequence[tuple[Any, Held]], Block], Mapping[int, Any]]


class Mismatch(NamedTuple):
    file: File
    extent: Extent
    crc: int

    def __str__(self) -> str:
        return f"{self.file} {describe_mismatch(self.extent, self.crc)}"


class _CollectingVerifier(ChecksumVerifier):
    def __init__(self, checksums: Mapping[File, Checksums]) -> None:
        super().__init__(checksums)
        self.mismatches: list[Mismatch] = []

    def on_mismatch(self, file: File, extent: Extent, crc: int) -> None:
        self.mismatches.append(Mismatch(file, extent, crc))


class _JobRange(NamedTuple):
    job: Job[Any]
    start: int
    stop: int
    size: int
    is_last: bool


_Parts = list[tuple[_JobRange, Any]]


class Scan:
    """`progress` is called from the thread that iterates. If it raises, the scan stops."""

    def __init__(
        self,
        store: Store,
        checksums: Mapping[File, Checksums],
        progress: Progress | None = None,
        measure_together: MeasureTogether | None = None,
    ) -> None:
        self._measure_together = measure_together
        self._store = store
        self._progress = progress
        self._is_remote = any(mounts.is_remote(file.path) for file in checksums)
        self._is_in_bucket = any(urls.is_url(file.path) for file in checksums)
        self.verifier = _CollectingVerifier(checksums)

    def run(
        self, plan: Callable[[], Iterable[AnyJob]], block_elements: int = BLOCK_ELEMENTS
    ) -> Iterator[tuple[AnyJob, Any]]:
        """Each job that `plan` yields, in order, with its merged parts. Only the jobs under way are in memory."""
        total = sum(t.numel * t.dtype.size for job in plan() for t in job.tensors) if self._progress else 0
        done = 0
        merged: Any = None
        for parts in self._in_threads(_measure_batch, _batches(plan(), block_elements)):
            for job_range, part in parts:
                merged = job_range.job.merge(merged, part) if job_range.start else part
                done += job_range.size
                if job_range.is_last:
                    yield cast(AnyJob, job_range.job), merged
            if self._progress is not None:
                self._progress(done, total)

    def run_in_source_order(self, plan: Callable[[], Iterable[AnyJob]]) -> Iterator[tuple[AnyJob, Any]]:
        """As `run`, with larger reads, for jobs whose result is the same for any blocks merged in any order."""

        def measured(jobs: Iterator[AnyJob]) -> Iterator[_Parts]:
            order: SourceOrder[Job[Any]] = SourceOrder(self._is_remote)
            others = []
            for job in jobs:
                if len(tensors := job.tensors) != 1 or not order.add(job, tensors[0], 0, tensors[0].numel):
                    others.append(job)
                if order.is_full:
                    break
            tasks: Iterable[SourceBlock[Job[Any]] | list[_JobRange]]
            tasks = chain(order.blocks(), _batches(others, BLOCK_ELEMENTS))
            return self._in_threads(_measure, tasks)

        return self._run_in_groups(plan, measured, _MOST_JOBS_AT_ONCE)

    def run_in_rank_order(
        self, plan: Callable[[], Iterable[AnyJob]], block_elements: int = BLOCK_ELEMENTS
    ) -> Iterator[tuple[AnyJob, Any]]:
        """As `run`, with larger requests to a bucket, for jobs whose blocks may begin at any element."""

        def measured(jobs: Iterator[AnyJob]) -> Iterator[_Parts]:
            order: RankOrder[Job[Any]] = RankOrder()
            others = [job for job in jobs if not order.add(job, job.tensors)]
            batches = (
                [block for elements in batch for block in _blocks(*elements, block_elements)]
                for batch in order.batches()
            )
            yield from self._in_threads(_measure_batch, batches, _RANK_ORDER_THREADS)
            yield from self._in_threads(_measure_batch, _batches(others, block_elements))

        if not self._is_in_bucket:
            return self.run(plan, block_elements)
        return self._run_in_groups(plan, measured, _MOST_JOBS_IN_RANK_ORDER)

    def _run_in_groups(
        self, plan: Callable[[], Iterable[AnyJob]], measured: Callable[[Iterator[AnyJob]], Iterator[_Parts]], most: int
    ) -> Iterator[tuple[AnyJob, Any]]:
        """`measured` takes up to `most` jobs, and gives all their parts in the order in which they are merged."""
        total = sum(t.numel * t.dtype.size for job in plan() for t in job.tensors) if self._progress else 0
        done = 0
        pending = iter(plan())
        taken: list[AnyJob] = []

        def take() -> Iterator[AnyJob]:
            for job in islice(pending, most):
                taken.append(job)
                yield job

        while True:
            merged: dict[int, Any] = {}
            for parts in measured(take()):
                for job_range, part in parts:
                    key = id(job_range.job)
                    merged[key] = job_range.job.merge(merged[key], part) if key in merged else part
                    done += job_range.size
                if self._progress is not None:
                    self._progress(done, total)
            if not taken:
                return
            yield from ((job, merged[id(job)]) for job in taken)
            taken.clear()

    def finish_all(self) -> list[Mismatch]:
        """Also reads and checks the extents that no job has touched."""
        self.verifier.include_untouched()
        return self.finish(UnreadBytes.READ)

    def finish(self, unread: UnreadBytes) -> list[Mismatch]:
        with self._store.reader() as reader:
            self.verifier.finish(reader, unread)
        return sorted(self.verifier.mismatches, key=lambda found: (found.file.rank or 0, found.file.path, found.extent))

    def _in_threads(
        self, measure: Callable[[Task, Block], Result], tasks: Iterable[Task], remote_threads: int = REMOTE_THREADS
    ) -> Iterator[Result]:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        thread_count = remote_threads if self._is_remote else min(cores, _MAX_THREADS)
        own = threading.local()

        def run(task: Task) -> Result:
            if not hasattr(own, "block"):
                tensors = TensorReader(readers.enter_context(self._store.reader(thread_count)), self.verifier)
                own.block = Block(tensors, self._measure_together)
            with np.errstate(all="ignore"):
                return measure(task, own.block)

        pending: deque[Future[Result]] = deque()
        with ExitStack() as readers, ThreadPoolExecutor(thread_count, "scan") as pool:
            try:
                for task in tasks:
                    pending.append(pool.submit(run, task))
                    if len(pending) > 3 * thread_count:
                        yield pending.popleft().result()
                while pending:
                    yield pending.popleft().result()
            finally:
                pool.shutdown(cancel_futures=True)


def _measure(task: SourceBlock[Job[Any]] | list[_JobRange], block: Block) -> _Parts:
    if isinstance(task, list):
        return _measure_batch(task, block)
    parts = []
    for job, position, data in block.tensors.read_block(task):
        size = job.tensors[0].dtype.size
        for at in range(0, len(data), BLOCK_ELEMENTS * size):
            block.stored = stored = data[at : at + BLOCK_ELEMENTS * size]
            block.start, block.stop = (position + at) // size, (position + at + len(stored)) // size
            parts.append((_JobRange(job, block.start, block.stop, len(stored), False), job.measure(block)))
    block.stored = None
    return parts


def _measure_batch(batch: list[_JobRange], block: Block) -> _Parts:
    held = iter(block.tensors.expect([(t, start, stop) for job, start, stop, _, _ in batch for t in job.tensors]))
    measured: Mapping[int, Any] = {}
    if block.measure_together:
        given = [(job, list(islice(held, len(job.tensors))), is_last and not at) for job, at, _, _, is_last in batch]
        measured = block.measure_together([(job, data) for job, data, is_whole in given if is_whole], block)
    parts = []
    for job_range in batch:
        block.start, block.stop = job_range.start, job_range.stop
        parts.append((job_range, measured.get(id(job_range.job)) or job_range.job.measure(block)))
    return parts


def _batches(jobs: Iterable[Job[Any]], block_elements: int) -> Iterator[list[_JobRange]]:
    """Blocks, grouped into tasks for the threads."""
    batch: list[_JobRange] = []
    size = 0
    for job in jobs:
        for block in _blocks(job, 0, None, block_elements):
            batch.append(block)
            size += block.size
            if size >= _BATCH_BYTES or len(batch) == _BATCH_BLOCKS:
                yield batch
                batch, size = [], 0
    if batch:
        yield batch


def _blocks(job: Job[Any], start: int, stop: int | None, block_elements: int) -> Iterator[_JobRange]:
    """An empty tensor has one empty block."""
    tensors = job.tensors
    numel, width = tensors[0].numel if tensors else 0, sum(tensor.dtype.size for tensor in tensors)
    stop = numel if stop is None else stop
    for first in range(start, max(stop, 1), block_elements):
        last = min(stop, first + block_elements)
        yield _JobRange(job, first, last, (last - first) * width, last == numel)
