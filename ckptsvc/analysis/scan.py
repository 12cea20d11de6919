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
from typing import Any, NamedTuple, Protocol, TypeVar, cast

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ..catalog import Checksums, DType, Extent, Tensor
from ..progress import Progress
from ..reading import ChecksumVerifier, TensorReader, UnreadBytes
from ..reading.checksums import describe_mismatch
from ..storage import File, Store

Array = NDArray[Any]
Part = TypeVar("Part")

# Large, because threads contend for the GIL after each numpy call, but small enough for the CPU caches.
BLOCK_ELEMENTS = 1 << 19
_BATCH_BYTES = 8 << 20  # a thread holds a whole batch in memory if its tensors have small partitions
_BATCH_BLOCKS = 256
_MAX_THREADS = 6  # each holds up to 20 MB of buffers


class Block:
    """Reads the elements `start` to `stop` of a job's tensors, for one thread. Arrays of one name share a buffer."""

    def __init__(self, tensors: TensorReader) -> None:
        self._tensors = tensors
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

    def read_bits(self, tensor: Tensor, name: str) -> Array:
        return self._fill(self.scratch(name, f"u{tensor.dtype.size}"), tensor, tensor.dtype)

    def _fill(self, out: Array, tensor: Tensor, dtype: DType) -> Array:
        if len(out):
            self._tensors.read_into(tensor, self.start, out.view(np.uint8).data, dtype)
        return out


class Job(Protocol[Part]):
    @property
    def tensors(self) -> Sequence[Tensor]:
        """What `measure` reads. They have equal numbers of elements. The sequence may be empty."""

    def measure(self, block: Block) -> Part: ...

    def merge(self, earlier: Part, later: Part) -> Part: ...


AnyJob = TypeVar("AnyJob", bound=Job[Any])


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


class Scan:
    """`progress` is called from the thread that iterates. If it raises, the scan stops."""

    def __init__(self, store: Store, checksums: Mapping[File, Checksums], progress: Progress | None = None) -> None:
        self._store = store
        self._progress = progress
        self.verifier = _CollectingVerifier(checksums)

    def run(
        self, plan: Callable[[], Iterable[AnyJob]], block_elements: int = BLOCK_ELEMENTS
    ) -> Iterator[tuple[AnyJob, Any]]:
        """Each job that `plan` yields, in order, with its merged parts. Only the jobs under way are in memory."""
        total = sum(t.numel * t.dtype.size for job in plan() for t in job.tensors) if self._progress else 0
        done = 0
        merged: Any = None
        for batch, parts in self._measured(_batches(plan(), block_elements)):
            for job_range, part in zip(batch, parts, strict=True):
                merged = job_range.job.merge(merged, part) if job_range.start else part
                done += job_range.size
                if job_range.is_last:
                    yield cast(AnyJob, job_range.job), merged
            if self._progress is not None:
                self._progress(done, total)

    def finish_all(self) -> list[Mismatch]:
        """Also reads and checks the extents that no job has touched."""
        self.verifier.include_untouched()
        return self.finish(UnreadBytes.READ)

    def finish(self, unread: UnreadBytes) -> list[Mismatch]:
        with self._store.reader() as reader:
            self.verifier.finish(reader, unread)
        return sorted(self.verifier.mismatches, key=lambda found: (found.file.rank or 0, found.file.path, found.extent))

    def _measured(self, batches: Iterable[list[_JobRange]]) -> Iterator[tuple[list[_JobRange], list[Any]]]:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        thread_count = min(cores, _MAX_THREADS)
        own = threading.local()

        def measure(batch: list[_JobRange]) -> tuple[list[_JobRange], list[Any]]:
            if not hasattr(own, "block"):
                own.tensors = TensorReader(readers.enter_context(self._store.reader(thread_count)), self.verifier)
                own.block = Block(own.tensors)
            own.tensors.expect(
                (tensor, job_range.start, job_range.stop) for job_range in batch for tensor in job_range.job.tensors
            )
            parts = []
            with np.errstate(all="ignore"):
                for job_range in batch:
                    own.block.start, own.block.stop = job_range.start, job_range.stop
                    parts.append(job_range.job.measure(own.block))
            return batch, parts

        pending: deque[Future[tuple[list[_JobRange], list[Any]]]] = deque()
        with ExitStack() as readers, ThreadPoolExecutor(thread_count, "scan") as pool:
            try:
                for batch in batches:
                    pending.append(pool.submit(measure, batch))
                    if len(pending) > 3 * thread_count:
                        yield pending.popleft().result()
                while pending:
                    yield pending.popleft().result()
            finally:
                pool.shutdown(cancel_futures=True)


def _batches(jobs: Iterable[Job[Any]], block_elements: int) -> Iterator[list[_JobRange]]:
    """Blocks, grouped into tasks for the threads. An empty tensor has one empty block."""
    batch: list[_JobRange] = []
    size = 0
    for job in jobs:
        tensors = job.tensors
        numel, width = tensors[0].numel if tensors else 0, sum(tensor.dtype.size for tensor in tensors)
        for start in range(0, max(numel, 1), block_elements):
            stop = min(numel, start + block_elements)
            batch.append(_JobRange(job, start, stop, (stop - start) * width, stop == numel))
            size += batch[-1].size
            if size >= _BATCH_BYTES or len(batch) == _BATCH_BLOCKS:
                yield batch
                batch, size = [], 0
    if batch:
        yield batch
