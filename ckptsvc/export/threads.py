"""Writing planned files with the threads of this process."""

from __future__ import annotations

import contextlib
import os
import threading
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from itertools import chain, islice

from ..planned import CrcRecords, Placement, PlannedFile
from ..progress import Progress
from ..reading import BLOCK_BYTES, ChecksumVerifier, TensorReader
from ..reading.source_order import REMOTE_THREADS, SourceBlock
from ..storage import Reader, Store, writing
from ..storage.output_files import OutputFile, open_output
from ..storage.transaction import Transaction

_MAX_THREADS = 8
_BUCKET_BLOCK_BYTES = 8 << 20
_BUCKET_THREADS = 4  # they wait for the network, so the number of cores does not matter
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

        def put(offset: int, block: memoryview) -> int:
            for index, crc in file.partial_crcs(offset, block):
                with lock:
                    crcs[index] ^= crc
            output.write(offset, block)
            return len(block)

        def scatter(block: SourceBlock[Placement], tensors: TensorReader) -> None:
            size, overflows = 0, Counter[str]()
            for place, position, stored in tensors.read_block(block):
                for offset, data, overflowed in place.blocks(position, stored):
                    size += put(offset, data)
                    if overflowed:
                        overflows[place.output.entry.name] += overflowed
            self._state.advance(size, overflows)

        def work() -> None:
            buffer = memoryview(b"")
            try:
                with self._store.reader(thread_count) as reader:
                    tensors = self._tensor_reader(file, reader)
                    while (task := take()) is not None:
                        if not isinstance(task, range):
                            scatter(task, tensors)
                            continue
                        if len(buffer) < len(task):
                            buffer = memoryview(bytearray(len(task)))
                        overflows = file.fill(task.start, buffer[: len(task)], tensors)
                        self._state.advance(put(task.start, buffer[: len(task)]), overflows)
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
        records = deque(file.crc_records.render(self._compute_crcs(file)) if file.crc_records else ())

        def finished(blocks: Iterator[tuple[int, bytearray, Counter[str]]]) -> Iterator[bytearray]:
            for offset, block, overflows in blocks:
                end = offset + len(block)
                while records and records[0][0] < end:
                    start, record = records.popleft()
                    block[start - offset : start - offset + len(record)] = record[: end - start]
                    if start + len(record) > end:
                        records.appendleft((end, record[end - start :]))
                self._state.advance(len(block), overflows)
                if end == file.size and file.name in self._before_completing:
                    self._before_completing[file.name]()
                yield block

        with contextlib.closing(self._blocks_in_order(file, verify=True)) as blocks:
            writing.upload(url, file.size, finished(blocks))

    def _compute_crcs(self, file: PlannedFile) -> dict[int, int]:
        crcs: dict[int, int] = defaultdict(int)
        with contextlib.closing(self._blocks_in_order(file, verify=False)) as blocks:
            for offset, block, _ in blocks:
                for index, crc in file.partial_crcs(offset, memoryview(block)):
                    crcs[index] ^= crc
                self._state.advance(0)
        return crcs

    def _blocks_in_order(self, file: PlannedFile, verify: bool) -> Generator[tuple[int, bytearray, Counter[str]]]:
        from concurrent.futures import Future, ThreadPoolExecutor

        def make(offset: int) -> tuple[int, bytearray, Counter[str]]:
            block = bytearray(min(_BUCKET_BLOCK_BYTES, file.size - offset))
            with self._store.reader(_BUCKET_THREADS) as reader:
                tensors = self._tensor_reader(file, reader) if verify else TensorReader(reader)
                return offset, block, file.fill(offset, memoryview(block), tensors)

        offsets = deque(range(0, file.size, _BUCKET_BLOCK_BYTES))
        ahead: deque[Future[tuple[int, bytearray, Counter[str]]]] = deque()
        with ThreadPoolExecutor(_BUCKET_THREADS) as pool:
            while offsets or ahead:
                while offsets and len(ahead) < _BUCKET_THREADS:
                    ahead.append(pool.submit(make, offsets.popleft()))
                yield ahead.popleft().result()

    def _tensor_reader(self, file: PlannedFile, reader: Reader) -> TensorReader:
        return TensorReader(reader, None if file.is_copy else self._state.verifier)  # a copied file has no checksums

    def _block_size_and_threads(self, file: PlannedFile) -> tuple[int, int]:
        if file.from_bucket:
            return _BUCKET_BLOCK_BYTES // 2, REMOTE_THREADS
        if file.small_partitions_per_tensor < _MANY_PARTITIONS:
            return BLOCK_BYTES, self._max_threads
        # Joining small partitions holds the GIL, so more threads do not help.
        return _MANY_PARTITIONS_BLOCK_BYTES, min(self._max_threads, 2)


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
