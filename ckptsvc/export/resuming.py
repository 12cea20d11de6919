"""Skipping the files that an interrupted run of the same large conversion has finished.

A checksum of the source may cover parts of several output files. So each file's record has the partial CRCs of what was
read for it, and the resumed run checks as much as an uninterrupted one without reading those bytes again.
"""

from __future__ import annotations

import hashlib
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

from .._version import __version__
from ..catalog import Checksums, Extent
from ..planned import PlannedFile, PlannedFiles
from ..reading import ChecksumVerifier
from ..storage import File
from ..storage.transaction import Transaction
from .threads import WriteState

_SMALLEST_BYTES = 1 << 30


def resume_key(planned: PlannedFiles, input_version: Callable[[], object] | None, durable: bool) -> str | None:
    """None for an output that is quick to write again, or that has no finished file before its end."""
    if input_version is None or planned.size < _SMALLEST_BYTES or len(planned.names) < 2:
        return None
    boot = Path("/proc/sys/kernel/random/boot_id")  # files that were never synced may not survive a restart
    since = None if durable else boot.read_text() if boot.exists() else os.urandom(8)
    return hashlib.sha256(ascii((__version__, input_version(), list(planned.names), since)).encode()).hexdigest()[:32]


class RecordingVerifier(ChecksumVerifier):
    """Also remembers what it has counted, with adjacent reads joined."""

    def __init__(self, checksums: Mapping[File, Checksums]) -> None:
        super().__init__(checksums)
        self._files = list(checksums)
        self._numbers = {file: number for number, file in enumerate(self._files)}
        self._by_start: dict[tuple[int, int, int], tuple[int, int]] = {}  # file, extent, start: stop and CRC
        self._by_stop: dict[tuple[int, int, int], int] = {}  # file, extent, stop: start

    def take_counted(self) -> list[tuple[int, ...]]:
        """What was counted since the last call."""
        with self._lock:
            counted, self._by_start, self._by_stop = self._by_start, {}, {}
        return [(*key, *value) for key, value in counted.items()]

    def count_again(self, counted: Iterable[list[int]], unchecked_bytes: int) -> None:
        self.merge(
            ((self._files[n], index, start, stop, crc) for n, index, start, stop, crc in counted), unchecked_bytes
        )

    def _add(self, file: File, index: int, extent: Extent, start: int, stop: int, crc: int) -> None:
        super()._add(file, index, extent, start, stop, crc)
        key = self._numbers[file], index
        if (*key, start) in self._by_start or (*key, stop) in self._by_stop:
            return  # it overlaps another read, and what is not counted is read again at the end
        if (before := self._by_stop.pop((*key, start), None)) is not None:
            start, crc = before, crc ^ self._by_start.pop((*key, before))[1]
        if after := self._by_start.pop((*key, stop), None):
            stop, crc = after[0], crc ^ after[1]
        self._by_start[(*key, start)], self._by_stop[(*key, stop)] = (stop, crc), start


class Resumption:
    def __init__(self, transaction: Transaction, state: WriteState, verifier: RecordingVerifier) -> None:
        self._transaction, self._state, self._verifier = transaction, state, verifier
        self._heads: dict[str, str] = {}
        self._unchecked_bytes = 0
        self._overflows: Counter[str] = Counter()
        state.on_file_finished = self._record

    def remaining(self, files: Iterable[PlannedFile]) -> Iterator[PlannedFile]:
        for file in files:
            self._heads[file.name] = hashlib.sha256(file.head).hexdigest()
            earlier = self._transaction.finished_earlier.get(file.name)
            if earlier and (earlier.size, earlier.note["head"]) == (file.size, self._heads[file.name]):
                self._transaction.reuse(file.name)
                self._verifier.count_again(earlier.note["counted"], earlier.note["unchecked_bytes"])
                self._state.advance(file.size, Counter(earlier.note["overflows"]))
                self._take_note(file.name)
            else:
                yield file
            del file  # free its plan before the next one is made

    def _record(self, name: str) -> None:
        self._transaction.mark_finished(name, self._take_note(name))

    def _take_note(self, name: str) -> dict[str, object]:
        """What has been added to the checksums and the report since the previous file."""
        note = {
            "head": self._heads[name],
            "counted": self._verifier.take_counted(),
            "unchecked_bytes": self._verifier.unchecked_bytes - self._unchecked_bytes,
            "overflows": self._state.overflows - self._overflows,
        }
        self._unchecked_bytes, self._overflows = self._verifier.unchecked_bytes, self._state.overflows.copy()
        return note
