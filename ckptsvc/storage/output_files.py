"""Writing single files on a disk."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
import sys
from collections.abc import Iterable, Iterator
from ctypes import c_int, c_int64

_libc = ctypes.CDLL(None, use_errno=True) if sys.platform == "linux" and sys.maxsize > 1 << 32 else None
_SYNC_FILE_RANGE_WRITE = 2
_FLUSH_BYTES = 16 << 20


class OutputFile:
    """A file of known size that takes blocks at any offset, from any thread."""

    def __init__(self, descriptor: int, durable: bool) -> None:
        self._descriptor = descriptor
        self._durable = durable

    def write(self, offset: int, block: memoryview) -> None:
        done = 0
        while done < len(block):
            done += os.pwrite(self._descriptor, block[done:], offset + done)
        # Start flushing early, so that the final fsync is short. Stay one chunk behind the threads that still write.
        chunk = (offset + done) // _FLUSH_BYTES
        if self._durable and _libc and chunk > max(1, offset // _FLUSH_BYTES):
            start = (chunk - 2) * _FLUSH_BYTES
            _libc.sync_file_range(
                self._descriptor, c_int64(start), c_int64(_FLUSH_BYTES), c_int(_SYNC_FILE_RANGE_WRITE)
            )


@contextlib.contextmanager
def open_output(path: str, size: int, *, durable: bool = True, create: bool = True) -> Iterator[OutputFile]:
    """With `durable`, the data is on the disk when the context ends. Without `create`, the file must exist."""
    descriptor = os.open(path, os.O_WRONLY | (os.O_CREAT | os.O_EXCL if create else 0), 0o666)
    try:
        if create:
            _allocate(descriptor, size)
        yield OutputFile(descriptor, durable)
        if durable:
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_in_order(path: str, blocks: Iterable[bytearray | memoryview]) -> None:
    with open(path, "xb") as file:
        file.writelines(blocks)
        file.flush()
        os.fsync(file.fileno())


def _allocate(descriptor: int, size: int) -> None:
    """Writing to allocated blocks is much faster on ext4, and a full disk shows at once."""
    os.ftruncate(descriptor, size)
    # Not os.posix_fallocate, which writes the whole file where the file system cannot allocate.
    failed = size and _libc and _libc.fallocate(descriptor, 0, c_int64(0), c_int64(size))
    if failed and (number := ctypes.get_errno()) in (errno.ENOSPC, errno.EDQUOT):
        raise OSError(number, os.strerror(number))


def sync(path: str) -> None:
    """Flush a file's data, or a folder's entries, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        unsupported = error.errno in (errno.EINVAL, errno.ENOTSUP) and os.path.isdir(path)
        if not unsupported:
            raise
    finally:
        os.close(descriptor)


def make_folders(path: str) -> None:
    """Like `os.makedirs`, but the folders survive a power failure."""
    parent = os.path.dirname(path)
    if not os.path.isdir(path):
        make_folders(parent)
        os.makedirs(path, exist_ok=True)
        sync(parent)
