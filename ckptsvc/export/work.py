"""What all who work on one export share, and what a crew of them must be able to do."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Protocol

from ..reading import ChecksumVerifier, TensorReader
from ..storage import Reader, Store
from ..storage.commit import Staging
from .files import PlannedFile

Progress = Callable[[int, int], None]  # bytes done, and bytes in all


class Work:
    def __init__(self, store: Store, audit: ChecksumVerifier, total: int, progress: Progress | None = None) -> None:
        self.store = store
        self.audit = audit
        self.total = total
        self.overflows: Counter[str] = Counter()
        self._progress = progress
        self._done = 0
        self._lock = threading.Lock()

    def tensors(self, file: PlannedFile, reader: Reader) -> TensorReader:
        return TensorReader(reader, self.audit if file.head else None)  # a copied asset has neither head nor checksum

    def advance(self, size: int, overflows: Counter[str]) -> None:
        with self._lock:
            self._done += size
            if overflows:
                self.overflows.update(overflows)
            if self._progress is not None:
                self._progress(self._done, self.total)


class Crew(Protocol):
    def fill(self, files: Sequence[PlannedFile], staging: Staging) -> None:
        """Write the files on a disk."""

    def send(self, files: Sequence[PlannedFile], url_of: Callable[[str], str]) -> None:
        """Write the files to a bucket."""
