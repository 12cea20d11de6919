"""Writing planned files with the threads of this process."""

from __future__ import annotations

import contextlib
import os
import threading
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from itertools import chain, islice

from ..catalog import EvenSplit
from ..planned import CrcRecords, Placement, PlannedFile
from ..progress import Progress
from ..reading import BLOCK_BYTES, ChecksumVerifier, TensorReader
from ..reading.source_order import REMOTE_THREADS, SourceBlock
from ..storage import Reader, Store, writing
from ..storage.output_files import OutputFile, open_output
from ..storage.transaction import Transaction

_MAX_THREADS = 8
_BUCKET_BLOCK_BYTES = 8 << 20
_UPLOAD_THREADS = 4
_WINDOW_BYTES_PER_RANK, _LARGEST_WINDOW = 2 << 20, 128 << 20  # an upload holds two windows in memory
_MANY_PARTITIONS = 64
_MANY_PARTITIONS_BLOCK_BYTES = 8 << 20


class WriteState:
    """What all threads of one write share."""

    def __init__(self, verifier: ChecksumVerifier, total: int, progress: Progress | None) -> None:
        self.verifier = verifier
        self.total = total
        self.overflows: Counter[str] = Counter()
        self.on_file_finished: Callable[[str], None] = lambda name: None  # before any read for the next is counted
        self._progress = progress
        self._done = 0
        self._lock = threading.Lock()

    def advance(self, size: int, overflows: Counter[str] | None = None) -> None:
        """Also with a size of 0, this gives the progress callback a chance to stop the write."""
        with self._lock:
            self._done = min(self._done + size, self.total)
            if overflows:
                self.overflows.update(overflows)
            if self._progress is not None:
                self._progress(self._done, self.total)

    def finish(self) -> None:
        if self._done < self.total:  # the total was an estimate
            self.advance(self.total)


class ThreadExecutor:
    """`before_completing` maps a file's name to a check. If that raises, the file's upload is abandoned."""

    def __init__(
        self,
        store: Store,
        state: WriteState,
        durable: bool,
        *,
        max_threads: int | None = None,
        before_completing: Mapping[str | None, Callable[[], None]] | None = None,
    ) -> None:
        self._store = store
        self._state = state
        self._durable = durable
        self._max_threads = max_threads or min(cores(), _MAX_THREADS)
        self._before_completing = before_completing or {}

    def write(self, files: Iterable[PlannedFile], transaction: Transaction) -> None:
        for file in files:
            location = transaction.add(file.name, file.size)
            if transaction.needs_writes_in_order:
                self.upload(file, location)
            else:
                with open_output(location, file.size, durable=self._durable) as output:
                    write_records(file.crc_records, self.write_range(file, range(file.size), output), output)
            self._state.on_file_finished(file.name)
            del file  # free its plan before the next one is made

    def write_range(self, file: PlannedFile, wanted: range, output: OutputFile) -> dict[int, int]:
        """Returns the range's partial CRCs. The calling thread works too, so that Ctrl-C reaches it between blocks."""
        block_size, max_threads = self._block_size_and_threads(file)
        pending: Iterator[SourceBlock[Placement] | range] = file.in_source_order(wanted, block_size)
        first = list(islice(pending, max_threads))
        thread_count, pending = len(first) or 1, chain(first, pending)
        failures: list[BaseException] = []
        crcs: dict[int, int] = defaultdict(int)
        lock = threading.Lock()

        def take() -> SourceBlock[Placement] | range | None:
            with lock:
                return None if failures else next(pending, None)

        def put(offset: int, block: memoryview) -> None:
            for index, crc in file.partial_crcs(offset, block):
                with lock:
                    crcs[index] ^= crc
            output.write(offset, block)

        def work() -> None:
            buffer = memoryview(b"")
            try:
                with self._store.reader(thread_count) as reader:
                    tensors = self._tensor_reader(file, reader)
                    while (task := take()) is not None:
                        if not isinstance(task, range):
                            self._state.advance(*_scatter(task, tensors, put))
                            continue
                        if len(buffer) < len(task):
                            buffer = memoryview(bytearray(len(task)))
                        overflows = file.fill(task.start, buffer[: len(task)], tensors)
                        put(task.start, buffer[: len(task)])
                        self._state.advance(len(task), overflows)
            except BaseException as failure:
                failures.append(failure)

        threads = [threading.Thread(target=work) for _ in range(thread_count - 1)]
        try:
            for thread in threads:
                thread.start()
            work()
            for thread in threads:
                thread.join()
        except BaseException as interruption:
            failures.append(interruption)
            for thread in filter(threading.Thread.is_alive, threads):
                thread.join()  # the file must stay open while a thread writes to it
        if failures:
            raise failures[0]
        return crcs

    def upload(self, file: PlannedFile, url: str) -> None:
        """An upload goes in order, so a file whose headers hold CRCs is read twice: first for those, then to send."""
        all_records = list(file.crc_records.render(self._compute_crcs(file))) if file.crc_records else []
        verifier, unchecked_bytes, reported = self._state.verifier, self._state.verifier.unchecked_bytes, 0

        def finished() -> Generator[bytearray]:
            nonlocal reported  # an upload that is cut off begins again, and must count nothing twice
            records, verifier.unchecked_bytes = deque(all_records), unchecked_bytes
            with contextlib.closing(self._blocks_in_order(file, verify=True)) as blocks:
                for offset, block, overflows in blocks:
                    end = offset + len(block)
                    while records and records[0][0] < end:
                        start, record = records.popleft()
                        block[start - offset : start - offset + len(record)] = record[: end - start]
                        if start + len(record) > end:
                            records.appendleft((end, record[end - start :]))
                    if end > reported:
                        self._state.advance(len(block), overflows)
                        reported = end
                    if end == file.size and file.name in self._before_completing:
                        self._before_completing[file.name]()
                    yield block

        writing.upload(url, file.size, finished)

    def _compute_crcs(self, file: PlannedFile) -> dict[int, int]:
        crcs: dict[int, int] = defaultdict(int)
        with contextlib.closing(self._blocks_in_order(file, verify=False)) as blocks:
            for offset, block, _ in blocks:
                for index, crc in file.partial_crcs(offset, memoryview(block)):
                    crcs[index] ^= crc
                self._state.advance(0)
        return crcs

    def _blocks_in_order(self, file: PlannedFile, verify: bool) -> Generator[tuple[int, bytearray, Counter[str]]]:
        """Each window of the file is put together in memory, in the source's order, while earlier ones are sent."""
        from concurrent.futures import Future, ThreadPoolExecutor

        def read(task: SourceBlock[Placement] | range, start: int, window: memoryview) -> Counter[str]:
            def put(offset: int, block: memoryview) -> None:
                window[offset - start : offset - start + len(block)] = block

            with self._store.reader(REMOTE_THREADS) as reader:
                tensors = self._tensor_reader(file, reader) if verify else TensorReader(reader)
                if isinstance(task, range):
                    return file.fill(task.start, window[task.start - start : task.stop - start], tensors)
                return _scatter(task, tensors, put)[1]

        size = _window_bytes(file)
        starts = deque(range(0, file.size, size))
        ahead: deque[tuple[int, bytearray, list[Future[Counter[str]]]]] = deque()
        pool = ThreadPoolExecutor(REMOTE_THREADS if file.from_bucket else _UPLOAD_THREADS)
        try:
            while starts or ahead:
                while starts and len(ahead) < max(2, _UPLOAD_THREADS * _BUCKET_BLOCK_BYTES // size):
                    start = starts.popleft()
                    window = bytearray(min(size, file.size - start))
                    tasks = file.in_source_order(range(start, start + len(window)), _BUCKET_BLOCK_BYTES)
                    ahead.append((start, window, [pool.submit(read, t, start, memoryview(window)) for t in tasks]))
                start, window, reads = ahead.popleft()
                overflows = Counter[str]()
                for future in reads:
                    overflows += future.result()
                    self._state.advance(0)
                for at in range(0, len(window), _BUCKET_BLOCK_BYTES):
                    yield start + at, window[at : at + _BUCKET_BLOCK_BYTES], overflows if at == 0 else Counter()
                del window  # before the next one is allocated
        finally:
            pool.shutdown(cancel_futures=True)

    def _tensor_reader(self, file: PlannedFile, reader: Reader) -> TensorReader:
        return TensorReader(reader, None if file.is_copy else self._state.verifier)  # a copied file has no checksums

    def _block_size_and_threads(self, file: PlannedFile) -> tuple[int, int]:
        if file.from_bucket:
            return _BUCKET_BLOCK_BYTES // 2, REMOTE_THREADS
        if file.small_partitions_per_tensor < _MANY_PARTITIONS:
            return BLOCK_BYTES, self._max_threads
        # Joining small partitions holds the GIL, so more threads do not help.
        return _MANY_PARTITIONS_BLOCK_BYTES, min(self._max_threads, 2)


def _scatter(
    block: SourceBlock[Placement], tensors: TensorReader, put: Callable[[int, memoryview], None]
) -> tuple[int, Counter[str]]:
    """Returns the number of bytes that were put, and how many values of each tensor overflowed in a cast."""
    size, overflows = 0, Counter[str]()
    for place, position, stored in tensors.read_block(block):
        for offset, data, overflowed in place.blocks(position, stored):
            put(offset, data)
            size += len(data)
            if overflowed:
                overflows[place.output.entry.name] += overflowed
    return size, overflows


def _window_bytes(file: PlannedFile) -> int:
    """A window takes a request for each stage 3 rank, so it grows with their number."""
    layouts = (output.source.layout for output in file.outputs if file.from_bucket)
    ranks = max((len(layout.partitions.files) for layout in layouts if type(layout) is EvenSplit), default=1)
    return max(1, min(ranks * _WINDOW_BYTES_PER_RANK, _LARGEST_WINDOW) // _BUCKET_BLOCK_BYTES) * _BUCKET_BLOCK_BYTES


def write_records(records: CrcRecords | None, crcs: Mapping[int, int], output: OutputFile) -> None:
    """Records that touch, as the headers of empty storages do, are written together."""
    start, joined = 0, bytearray()
    for offset, record in records.render(crcs) if records else ():
        if offset != start + len(joined) or len(joined) >= BLOCK_BYTES:
            output.write(start, memoryview(joined))
            start, joined = offset, bytearray()
        joined += record
    output.write(start, memoryview(joined))


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
