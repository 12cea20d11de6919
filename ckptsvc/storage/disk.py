"""The local file system."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
from collections.abc import Callable

from ..errors import AccessDenied, CkptsvcError, NotFound
from .files import File, Listing, changed, damaged

_NESTED_LEVELS = 3  # as in zero/PARAMETER/fp32.pt; a bound also ends a loop of links


class Disk:
    def exists(self, path: str) -> bool:
        return os.path.lexists(path)

    def is_folder(self, path: str) -> bool:
        return os.path.isdir(path)

    def listing(self, path: str) -> Listing:
        files: list[str] = []
        folders: list[str] = []
        try:
            with os.scandir(path) as entries:
                for entry in entries:
                    if not entry.name.startswith("._"):  # macOS leaves one beside each file that it copies
                        is_folder = os.path.isdir(entry.path) if entry.is_symlink() else entry.is_dir()
                        (folders if is_folder else files).append(entry.name)
        except FileNotFoundError:
            raise NotFound(f"{path} does not exist. Check the path.", "checkpoint_not_found") from None
        except OSError as error:
            raise _unreadable(path, error) from None
        return Listing(path, tuple(sorted(files)), tuple(sorted(folders)))

    def file(self, path: str, rank: int | None) -> File:
        unknown = File(path, 0, 0, 0, rank)
        try:
            status = os.stat(path)
        except FileNotFoundError:
            problem = "is a link to a file that does not exist" if os.path.islink(path) else "is missing"
            raise damaged(unknown, problem, "shard_missing") from None
        except OSError as error:
            raise _unreadable(unknown, error) from None
        if not stat.S_ISREG(status.st_mode):
            raise damaged(unknown, "is not a regular file")
        return File(path, status.st_size, status.st_mtime_ns, status.st_ino, rank)

    def size(self, path: str) -> int | None:
        try:
            status = os.stat(path)
        except (OSError, ValueError):
            return None
        return status.st_size if stat.S_ISREG(status.st_mode) else None

    def state(self, path: str, nested: bool) -> object:
        return _state(path, _NESTED_LEVELS if nested else 1)


class DiskReader:
    """Positioned reads with a bounded number of open files.

    With `confine`, the files were listed on another machine, whose inode numbers mean nothing here. They then cannot
    show that a link was swapped, so each path is confined anew.
    """

    def __init__(self, most_open: int, confine: Callable[[str], None] | None = None) -> None:
        self._most_open = most_open
        self._confine = confine
        self._descriptors: dict[File, int] = {}

    def close(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])

    def read_into(self, file: File, offset: int, buffer: memoryview) -> None:
        try:
            descriptor = self._descriptor(file)
            done = 0
            while done < len(buffer) and (count := os.preadv(descriptor, [buffer[done:]], offset + done)):
                done += count
            status = os.fstat(descriptor)
        except FileNotFoundError:
            raise changed(file) from None
        except OSError as error:
            raise _unreadable(file, error) from None
        if done < len(buffer) or not self._is(file, status):
            raise changed(file)

    def confirm(self) -> None:
        for file in self._descriptors:
            try:
                if self._is(file, os.stat(file.path)):
                    continue
            except OSError:
                pass
            raise changed(file)

    def _descriptor(self, file: File) -> int:
        descriptor = self._descriptors.get(file)
        if descriptor is None:
            if len(self._descriptors) >= self._most_open:
                # Reads sweep over the ranks again and again, so dropping the oldest would never hit.
                os.close(self._descriptors.popitem()[1])
            descriptor = self._descriptors[file] = os.open(file.path, os.O_RDONLY | os.O_NONBLOCK)
            if self._confine is not None:
                self._confine(file.path)
        return descriptor

    def _is(self, file: File, status: os.stat_result) -> bool:
        same_inode = self._confine is not None or status.st_ino == file.inode
        return same_inode and (status.st_size, status.st_mtime_ns) == (file.size, file.modified_ns)


def _state(path: str, levels: int) -> object:
    try:
        status = os.stat(path)
    except OSError:
        return None
    if levels and stat.S_ISDIR(status.st_mode):
        with contextlib.suppress(OSError):
            names = sorted(os.listdir(path))
            return tuple((name, _state(os.path.join(path, name), levels - 1)) for name in names)
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


def _unreadable(file: File | str, error: OSError) -> CkptsvcError:
    if error.errno in (errno.EACCES, errno.EPERM):
        path, rank = (file, None) if isinstance(file, str) else (file.path, file.rank)
        message = f"{file} cannot be read: permission denied. Give this user read access to it."
        return AccessDenied(message, file=path, rank=rank)
    if error.errno in (errno.EMFILE, errno.ENFILE):
        return CkptsvcError(f"{file} cannot be opened: {error.strerror}. Raise `ulimit -n`.", "too_many_open_files")
    return damaged(file, f"cannot be read: {error.strerror}", "read_failed")
