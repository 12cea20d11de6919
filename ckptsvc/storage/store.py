"""Listing folders and reading byte ranges of files that must not change meanwhile, on disks and in buckets."""

from __future__ import annotations

import copy
import os
import resource
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

from .. import limits
from ..errors import AccessDenied, DamagedCheckpoint
from . import hub, mounts, urls
from .disk import Disk, DiskReader
from .fetched import Fetched
from .files import Decompressed, File, Listing, damaged

if TYPE_CHECKING:
    from .bucket import Bucket
    from .bucket_reader import BucketReader

_LFS_POINTER = b"version https://git-lfs"
_DISK = Disk()


class Store:
    """Local paths and bucket URLs, or with `roots` only what lies under them once links are resolved."""

    def __init__(self, roots: Iterable[str] | None = None) -> None:
        self.roots = None if roots is None else tuple(os.path.join(urls.resolved(root), "") for root in roots)
        self._on_another_machine = False
        self._headers: Fetched | None = None

    def keeping_headers(self) -> Store:
        """For one operation: its readers share the headers that a bucket has sent, so none is fetched twice."""
        other = copy.copy(self)
        other._headers = Fetched()
        return other

    def for_another_machine(self) -> Store:
        """Reads the files that this one listed, where a mount may number their inodes differently."""
        other = copy.copy(self)
        other._on_another_machine, other._headers = True, None
        return other

    def allows(self, path: str) -> bool:
        return self.roots is None or f"{self.resolved(path)}/".startswith(self.roots)

    def absolute(self, path: str, *, with_weights: bool = True) -> str:
        """A model on the Hugging Face Hub is downloaded first. A store with roots never downloads."""
        if not path.startswith(hub.SCHEME):
            return urls.absolute(path)
        if self.roots is not None:
            message = f"{path} is outside the served roots. Download it into one of them."
            raise AccessDenied(message, "outside_roots")
        return hub.download(path, with_weights)

    def resolved(self, path: str) -> str:
        """The one name of whatever `path` leads to."""
        return urls.resolved(path)

    def exists(self, path: str) -> bool:
        return self._may_ask(path) and _place(path).exists(path)

    def is_folder(self, path: str) -> bool:
        return self.allows(path) and _place(path).is_folder(path)

    def listing(self, path: str) -> Listing:
        self._confine(path)
        return _place(path).listing(path)

    def file(self, path: str, rank: int | None = None) -> File:
        if urls.is_url(path):
            self._confine(path)
        try:
            return _place(path).file(path, rank)
        finally:
            # After the stat: a link that is swapped later leads to another inode, which a Reader refuses.
            self._confine(path)

    def files(self, named: Sequence[tuple[str, int | None]]) -> list[File]:
        """`file` for each path and rank. A bucket is asked for all at once."""
        if len(named) > 1 and urls.is_url(named[0][0]):
            from .bucket_reader import at_once

            return at_once(lambda pair: self.file(*pair), named)
        return [self.file(*pair) for pair in named]

    def sizes(self, paths: Sequence[str]) -> list[int | None]:
        """The size of each file, or None if it does not exist."""
        for path in paths:
            self._confine(path)
        if paths and urls.is_url(paths[0]):
            from .bucket_reader import at_once

            return at_once(lambda path: _place(path).size(path), paths)
        return [_DISK.size(path) for path in paths]

    def stamp(self, path: str, *, nested: bool = False) -> int:
        """Changes when a file, or any file in a folder, is added, removed, rewritten or made readable.

        With `nested`, so do the files in its subfolders.
        """
        return hash(self.state(path, nested=nested))

    def state(self, path: str, *, nested: bool = False) -> object:
        """What `stamp` is a hash of. Unlike that, its repr is the same in another process."""
        return _place(path).state(path, nested) if self._may_ask(path) else None

    def reader(self, sharing_with: int = 1) -> Reader:
        """`sharing_with` readers that run at once stay together within a quarter of the open-file limit."""
        allowed, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        allowed = 4096 if allowed == resource.RLIM_INFINITY else min(allowed, 4096)
        confine = self._confine if self._on_another_machine else None
        return Reader(max(1, allowed // 4 // sharing_with), confine, self._headers)

    def _may_ask(self, path: str) -> bool:
        """No request goes to a bucket outside the roots."""
        return not urls.is_url(path) or self.allows(path)

    def _confine(self, path: str) -> None:
        if not self.allows(path):
            raise AccessDenied(
                f"{path} leads outside the served roots. Serve the folder that it points to as a root too.",
                "outside_roots",
            ) from None


def _place(path: str) -> Disk | Bucket:
    if not urls.is_url(path):
        return _DISK
    from .bucket import bucket_of

    return bucket_of(path)


def _require_inside(file: File, offset: int, size: int) -> None:
    if offset < 0 or offset + size > file.size:
        raise damaged(file, f"is cut short: it ends at byte {file.size:,}, before its data does", "file_cut")


class Reader:
    """Positioned reads. For one thread at a time."""

    def __init__(
        self, most_open: int, confine: Callable[[str], None] | None = None, headers: Fetched | None = None
    ) -> None:
        self._disk = DiskReader(most_open, confine)
        self._headers = headers
        self._buckets: BucketReader | None = None
        self._expected: set[File] = set()  # those on a mounted bucket have their headers fetched together too
        self._buffer = memoryview(b"")

    def __enter__(self) -> Reader:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._disk.close()
        self._buckets = None

    def expect(self, files: Sequence[File]) -> None:
        """A hint that these are opened next, in this order, and are laid out alike."""
        if files and mounts.is_remote(files[0].path):
            self._expected = set(files)
            self._bucket_reader().expect(files)

    def prefetch(self, ranges: Iterable[tuple[File, int, int]]) -> None:
        """A hint that these (file, offset, size) are read next. It is looked at only if the first is in a bucket."""
        pending = (wanted for wanted in ranges if type(wanted[0]) is not Decompressed)
        if (first := next(pending, None)) and urls.is_url(first[0].path):
            self._bucket_reader().prefetch([first, *(other for other in pending if urls.is_url(other[0].path))])

    def read_into(self, file: File, offset: int, buffer: memoryview) -> None:
        _require_inside(file, offset, len(buffer))
        if type(file) is Decompressed:
            from . import zstd

            zstd.read_into(file, offset, buffer, self.read)
            return
        is_fetched = urls.is_url(file.path) or file in self._expected
        (self._bucket_reader() if is_fetched else self._disk).read_into(file, offset, buffer)

    def read_all(self, ranges: Sequence[tuple[File, int, int]]) -> list[memoryview]:
        """The bytes of each (file, offset, size), valid until the next call. A bucket is asked for all at once."""
        if ranges and all(urls.is_url(file.path) and type(file) is not Decompressed for file, _, _ in ranges):
            from .bucket_reader import fetch_each

            for wanted in ranges:
                _require_inside(*wanted)
            return fetch_each(ranges)
        if len(self._buffer) < (total := sum(size for _, _, size in ranges)):
            self._buffer = memoryview(bytearray(total))
        found, done = [], 0
        for file, offset, size in ranges:
            found.append(self._buffer[done : (done := done + size)])
            self.read_into(file, offset, found[-1])
        return found

    def confirm(self) -> None:
        """Raise if a file has been replaced or removed. Reads alone go on with the old one while it is held open."""
        self._disk.confirm()

    def read(self, file: File, offset: int, size: int) -> bytes:
        buffer = bytearray(min(size, file.size + 1))  # a size from a corrupt header must fail before it allocates
        self.read_into(file, offset, memoryview(buffer))
        return bytes(buffer)

    def read_start(self, file: File, size: int) -> bytes:
        """Up to `size` first bytes, with the faults that any kind of file can have already refused."""
        if file.size == 0:
            raise damaged(file, "is empty", "file_empty")
        start = self.read(file, 0, min(max(size, len(_LFS_POINTER)), file.size))
        if start.startswith(_LFS_POINTER):
            raise DamagedCheckpoint(
                f"{file} is a Git LFS pointer, not the data. Run `git lfs pull` in its repository.",
                "lfs_pointer",
                file=file.path,
                rank=file.rank,
            )
        return start[:size]

    def read_document(self, file: File) -> bytes:
        """The whole of a small file, such as JSON."""
        if file.size > limits.JSON_BYTES:
            raise limits.exceeded(file, "bytes", limits.JSON_BYTES)
        return self.read_start(file, file.size)

    def _bucket_reader(self) -> BucketReader:
        if self._buckets is None:
            from .bucket_reader import BucketReader

            self._buckets = BucketReader(self._headers)
        return self._buckets
