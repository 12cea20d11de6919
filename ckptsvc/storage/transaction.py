"""Publishing a set of files so that nobody takes a part of them for the whole.

    with begin(folder, ["model-00001-of-00002.safetensors", ..., "model.safetensors.index.json"]) as transaction:
        location = transaction.add(name, size)   # write each file there, from any process
        transaction.commit()

The files are written to a hidden *staging folder*, and `commit` *publishes* them under their real names. The last name
is the one that a loader looks for, so it is published last. Every name and size is checked before and after.

Publishing several files takes several steps. A *journal* in the folder lists them meanwhile, so that after a kill the
next writer can tell them from the user's own files.
"""

from __future__ import annotations

import contextlib
import json
import os
import signal
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

from ..errors import CkptsvcError, OutputError
from ..wording import some
from .finished_files import FinishedFile
from .store import Store

STAGING_PREFIX = ".ckptsvc-staging-"
JOURNAL = ".ckptsvc-journal.json"
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

# Returns the old files to delete, starting with the one that a loader looks for. Raises if they may not be replaced.
FindOldFiles = Callable[[], Sequence[str]]
Self = TypeVar("Self", bound="Transaction")


class Transaction(ABC):
    """Leaving the context without `commit` deletes what was written.

    With a `resume_key`, an interruption leaves the files that were marked as finished to the next transaction with it.
    """

    def __init__(self, folder: str, names: Sequence[str], resume_key: str | None = None) -> None:
        self.folder = folder
        self.names = names
        self.sizes: dict[str, int] = {}
        self.finished_earlier: dict[str, FinishedFile] = {}
        self._locations: dict[str, str] = {}
        self._resume_key = resume_key
        self._has_finished_files = False

    @property
    def needs_writes_in_order(self) -> bool:
        return True

    @abstractmethod
    def __enter__(self: Self) -> Self: ...

    @abstractmethod
    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None: ...

    @abstractmethod
    def add(self, name: str, size: int) -> str:
        """Return the path or URL to write this file to."""

    def reuse(self, name: str) -> None:
        """In place of `add`, for a file in `finished_earlier`."""
        self.sizes[name] = self.finished_earlier.pop(name).size

    def mark_finished(self, name: str, note: object) -> None:
        self._record(FinishedFile.at(self._locations[name], name, note))
        self._has_finished_files = True

    @abstractmethod
    def _record(self, file: FinishedFile) -> None: ...

    @abstractmethod
    def commit(self, find_old_files: FindOldFiles = tuple) -> None:
        """The old files are looked up only now, because the folder may have changed while the new ones were written."""

    def _check_staged(self, names: Sequence[str]) -> None:
        if problems := self._wrong_sizes({name: self._locations[name] for name in names}):
            raise OutputError(
                f"Nothing was published to {self.folder}, because files were lost after they were written: "
                f"{some(problems, 3)}. Check that no other program deletes files there, then try again.",
                "output_incomplete",
            )

    def _check_published(self) -> None:
        if problems := self._wrong_sizes({name: os.path.join(self.folder, name) for name in self.names}):
            raise OutputError(
                f"The file system lost files while they were moved to {self.folder}: {some(problems, 3)}. Write to a "
                "local disk and copy the result, or write to a bucket by its URL.",
                "output_incomplete",
            )

    def _wrong_sizes(self, locations: Mapping[str, str]) -> list[str]:
        found = dict(zip(locations, Store().sizes(list(locations.values())), strict=True))
        return [
            f"{name} is missing" if size is None else f"{name} has {size:,} of {self.sizes[name]:,} bytes"
            for name, size in found.items()
            if size != self.sizes[name]
        ]


class Journal(NamedTuple):
    """A commit in progress. Names are relative to the folder."""

    staging: str
    old: list[str]  # in the order in which they are removed
    new: dict[str, int]  # in the order in which they are published; on a disk, each with its modification time

    def encode(self) -> bytes:
        return json.dumps(self._asdict()).encode()

    @classmethod
    def read(cls, folder: str) -> Journal | None:
        """None also if it is malformed: a journal is written completely before the first file is moved."""
        store, path = Store(), os.path.join(folder, JOURNAL)
        with contextlib.suppress(CkptsvcError, AttributeError, TypeError, ValueError), store.reader() as reader:
            journal = cls(**json.loads(reader.read_document(store.file(path))))
            stays_inside = not any({"", ".."} & set(name.split("/")) for name in [*journal.old, *journal.new.keys()])
            if stays_inside and os.path.basename(journal.staging).startswith(STAGING_PREFIX):
                return journal
        return None


def interrupted_files(folder: str) -> list[str]:
    """The files in `folder` that belong to an unfinished commit."""
    if (journal := Journal.read(folder)) is None:
        return []
    names = list(dict.fromkeys([*journal.old, *reversed(journal.new)]))
    sizes = Store().sizes([os.path.join(folder, name) for name in names])
    return [name for name, size in zip(names, sizes, strict=True) if size is not None]


@contextlib.contextmanager
def signals_deferred() -> Iterator[None]:
    """Delay Ctrl-C, SIGTERM and SIGHUP until the block ends. Only the main thread receives signals."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    received: list[int] = []
    numbers = [number for number in _STOP_SIGNALS if signal.getsignal(number) is not None]
    handlers = {number: signal.signal(number, lambda number, _: received.append(number)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if received:
            signal.raise_signal(received[0])
