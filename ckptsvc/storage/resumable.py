"""A download that survives being interrupted."""

from __future__ import annotations

import contextlib
import fcntl
import os

from ..errors import OutputError
from ..wording import option
from .disk_transaction import DiskTransaction


class ResumableFile:
    """Fills PATH.part. PATH.part.etag says which version of the remote file those bytes are from."""

    def __init__(self, path: str) -> None:
        self._path, self._part, self._etag_path = path, f"{path}.part", f"{path}.part.etag"
        self.etag, self.size = "", 0

    def __enter__(self) -> ResumableFile:
        try:
            os.makedirs(os.path.dirname(self._path) or ".", exist_ok=True)
            self._file = open(self._part, "ab")
        except OSError as error:
            raise self._unwritable(error) from None
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._file.close()
            raise OutputError(f"Another download is writing {self._part}. Wait for it.", "output_exists") from None
        except OSError:  # some file systems have no locks
            pass
        with contextlib.suppress(OSError, ValueError), open(self._etag_path, encoding="ascii") as file:
            self.etag, self.size = file.read(), self._file.tell()
        return self

    def __exit__(self, _: object, error: BaseException | None, *__: object) -> None:
        with contextlib.suppress(OSError), self._file:
            if error is not None and os.path.getsize(self._part) == self.size == 0:
                os.unlink(self._part)
                os.unlink(self._etag_path)
        if isinstance(error, OSError):
            raise self._unwritable(error) from None

    def old_files(self, overwrite: bool) -> list[str]:
        if not os.path.lexists(self._path):
            return []
        if not overwrite:
            message = f"{self._path} exists. Pass {option('overwrite', True)}, or choose another path."
            raise OutputError(message, "output_exists", option="overwrite")
        return [os.path.basename(self._path)]

    def restart(self, size: int, etag: str) -> None:
        self._file.truncate(size)  # first, so that old bytes are never held under a new ETag
        if etag != self.etag:
            os.fsync(self._file.fileno())
            with open(self._etag_path, "w", encoding="ascii") as file:
                file.write(etag)
        self.etag, self.size = etag, size

    def write(self, block: bytes) -> None:
        self._file.write(block)
        self.size += len(block)

    def publish(self, overwrite: bool) -> None:
        self._file.flush()
        os.fsync(self._file.fileno())
        folder, name = os.path.split(os.path.abspath(self._path))
        with DiskTransaction(folder, [name]) as transaction:
            transaction.add_existing(name, self.size, self._part)
            transaction.commit(lambda: self.old_files(overwrite))
        os.unlink(self._etag_path)

    def _unwritable(self, error: OSError) -> OutputError:
        return OutputError(f"Cannot write {self._part}: {error.strerror}. Free some space, or choose another path.")
