"""S3, Google Cloud Storage and Azure Blob Storage, through obstore. A folder is a prefix that some key has."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import TYPE_CHECKING, Concatenate, ParamSpec, TypeVar

from ..errors import AccessDenied, CkptsvcError, NotFound, OutputError, UsageError
from ..wording import option
from . import urls
from .files import File, Listing, changed, damaged

try:
    import obstore

    from .bucket_connection import REQUEST_SECONDS, VARIABLES, Connection
    from .bucket_errors import OddKey as _OddKey
    from .bucket_errors import explaining, is_cut_off
except ImportError:
    raise UsageError("Buckets need obstore, the extra `cloud`. Run `pip install obstore`.", "extra_missing") from None

if TYPE_CHECKING:
    from obstore import ObjectMeta
    from obstore.store import ObjectStore

P = ParamSpec("P")
T = TypeVar("T")
_PART_BYTES = 8 << 20
_MOST_PARTS = 10_000
_PARTS_AT_ONCE = 4
_LARGEST_OBJECT = 5 << 40  # Google's bound, and that of many S3 servers
_LARGEST_COPY = 5000 << 20  # in one request: S3 takes 5 GiB, and Azure this much under a customer's key
_SILENCE_SECONDS = 60
_COPY_POLL_SECONDS = 0.5


def bucket_of(url: str) -> Bucket:
    settings = frozenset((name, os.environ[name]) for name in os.environ if name.startswith(VARIABLES))
    return _connected(urls.split(url)[0], settings)


@functools.lru_cache(maxsize=32)
def _connected(url: str, settings: frozenset[tuple[str, str]]) -> Bucket:
    """One pool of connections for each bucket, for as long as the variables that obstore reads stay the same."""
    return Bucket(url, dict(settings))


def _again_if_cut_off(request: Callable[Concatenate[Bucket, P], T]) -> Callable[Concatenate[Bucket, P], T]:
    def persistent(bucket: Bucket, /, *arguments: P.args, **keywords: P.kwargs) -> T:
        return bucket.again_if_cut_off(lambda: request(bucket, *arguments, **keywords))

    return persistent


class Bucket:
    def __init__(self, url: str, settings: dict[str, str]) -> None:
        self._url = url
        self._connection = Connection(url, settings)
        self._client = self._connection.client(read_timeout=timedelta(seconds=_SILENCE_SECONDS))

    @functools.cached_property
    def _writer(self) -> ObjectStore:
        """Without a read timeout, which would also run while a part goes up or the bucket copies."""
        return self._connection.client()

    def again_if_cut_off(self, attempt: Callable[[], T]) -> T:
        pauses = self._connection.pauses()
        while True:
            try:
                return attempt()
            except CkptsvcError as error:
                if not is_cut_off(error) or (pause := next(pauses, None)) is None:
                    raise
            time.sleep(pause)

    def exists(self, path: str) -> bool:
        return self._head(path) is not None or self.is_folder(path)

    @_again_if_cut_off
    def is_folder(self, path: str) -> bool:
        key = _key(path)
        try:
            with self._explaining(path), contextlib.suppress(FileNotFoundError):
                # Azure lists a file under its own name as a prefix.
                return not key or any(found["path"] != key for found in next(self._client.list(key, chunk_size=2), []))
        except _OddKey:
            return True
        return False

    def listing(self, path: str) -> Listing:
        files, folders = self.entries(path)
        if _key(path) and not files and not folders:
            raise NotFound(f"{path} does not exist. Check the path.", "checkpoint_not_found")
        return Listing(path, tuple(sorted(file.name for file in files)), tuple(sorted(folders)))

    def file(self, path: str, rank: int | None) -> File:
        if (meta := self._head(path)) is None:
            raise damaged(File(path, 0, 0, 0, rank), "is missing", "shard_missing")
        return _file(path, meta, rank)

    def size(self, path: str) -> int | None:
        return None if (meta := self._head(path)) is None else meta["size"]

    def state(self, path: str, nested: bool) -> object:
        files, folders = self.entries(path)
        meta = None if files or folders else self._head(path)
        if nested and folders:
            with contextlib.suppress(_OddKey):
                files = self.files_below(path)
        return tuple(sorted(files)), tuple(sorted(folders)), meta and _file(path, meta)

    @_again_if_cut_off
    def files_below(self, path: str) -> list[File]:
        with self._explaining(path):
            return [_file(f"{self._url}/{meta['path']}", meta) for meta in self._client.list(_key(path)).collect()]

    @_again_if_cut_off
    def few_files_below(self, path: str, most: int) -> list[File]:
        """Nothing if there are more than `most`, or if some of them cannot be listed."""
        files: list[File] = []
        with contextlib.suppress(AccessDenied), self._explaining(path, missing_is_fault=True):
            for page in self._client.list(_key(path) or None, chunk_size=1000):
                files += (_file(f"{self._url}/{meta['path']}", meta) for meta in page)
                if len(files) > most:
                    return []
            return files
        return []

    @_again_if_cut_off
    def fetch(self, file: File, start: int, stop: int) -> memoryview:
        """Each answer names the version that it is from, so bytes of two versions never mix."""
        try:
            with self._explaining(file):
                result = self._client.get(_key(file.path), options={"range": (start, stop)})
                found = _file(file.path, result.meta)
                if (found.size, found.inode) != (file.size, file.inode):
                    raise changed(file)
                data = memoryview(result.bytes())
        except FileNotFoundError:
            raise changed(file) from None
        except CkptsvcError as error:
            if error.code == "bucket_error" and "status code: 416" in str(error):  # past a shorter version's end
                raise changed(file) from None
            raise
        if len(data) != stop - start:
            raise changed(file)
        return data

    def put(self, path: str, size: int, blocks: Iterator[bytearray | memoryview]) -> None:
        """The object appears once `blocks` has ended without raising, and not otherwise."""
        if size > _LARGEST_OBJECT:
            raise OutputError(
                f"{path} would be past the limit of 5 TiB for a file in a bucket. Write a folder, with a lower "
                f"{option('max_shard_size')}.",
                "limit_exceeded",
                option="max_shard_size",
            )
        failures: list[BaseException] = []

        def watched() -> Iterator[bytearray | memoryview]:
            try:
                yield from blocks
            except BaseException as failure:  # obstore would turn it into an error of its own
                failures.append(failure)
                raise

        try:
            with self._explaining(path, missing_is_fault=True):
                if size <= _PART_BYTES:
                    self._writer.put(_key(path), b"".join(blocks), use_multipart=False)
                else:
                    part = max(_PART_BYTES, size // (_MOST_PARTS - 1))
                    try:
                        self._writer.put(_key(path), watched(), chunk_size=part, max_concurrency=_PARTS_AT_ONCE)
                    except Exception as error:
                        self._connection.abort_upload(error)
                        raise
        except BaseException as error:
            raise (failures[0] if failures else error) from None

    @_again_if_cut_off
    def copy(self, file: File, target: str) -> None:
        if file.size > _LARGEST_COPY:
            starts = range(0, file.size, _PART_BYTES)
            self.put(target, file.size, (self.fetch(file, at, min(at + _PART_BYTES, file.size)) for at in starts))
        else:
            with self._explaining(target, missing_is_fault=True):
                obstore.copy(self._writer, _key(file.path), _key(target))
            self._await_copy(file, target)

    @_again_if_cut_off
    def remove(self, path: str) -> None:
        with self._explaining(path), contextlib.suppress(FileNotFoundError):
            self._client.delete(_key(path))

    def _await_copy(self, file: File, target: str) -> None:
        """A copy that was answered with success may not be there.

        Azure may go on in the background, with an empty blob meanwhile, and S3 may tell of a fault in a 200's body.
        """
        deadline = time.monotonic() + REQUEST_SECONDS
        while (meta := self._head(target)) and meta["size"] == 0 < file.size and time.monotonic() < deadline:
            time.sleep(_COPY_POLL_SECONDS)
        copy = _file(target, meta) if meta else None
        if copy is None or copy.size != file.size or copy.modified_ns < file.modified_ns:
            raise CkptsvcError(f"{target}: the bucket did not finish copying it. Try again.", "bucket_error")

    @_again_if_cut_off
    def _head(self, path: str) -> ObjectMeta | None:
        with self._explaining(path), contextlib.suppress(FileNotFoundError):
            return self._client.head(_key(path)) if _key(path) else None
        return None

    @_again_if_cut_off
    def entries(self, path: str) -> tuple[list[File], list[str]]:
        key = _key(path)
        with self._explaining(path, missing_is_fault=True):
            result = self._client.list_with_delimiter(key or None)
        folders = [os.path.basename(prefix) for prefix in result["common_prefixes"] if prefix != key]
        files = [_file(f"{self._url}/{meta['path']}", meta) for meta in result["objects"] if meta["path"] != key]
        return [file for file in files if not file.name.startswith("._")], folders

    def _explaining(self, where: object, *, missing_is_fault: bool = False) -> contextlib.AbstractContextManager[None]:
        return explaining(self._url, where, missing_is_fault=missing_is_fault)


def _key(path: str) -> str:
    return urls.split(path)[1]


def _file(path: str, meta: ObjectMeta, rank: int | None = None) -> File:
    seconds = int(meta["last_modified"].timestamp())  # a listing gives fractions, and a HEAD does not
    version = hashlib.sha256(str(meta["e_tag"] or seconds).strip('"').encode()).digest()
    return File(path, meta["size"], seconds * 10**9, int.from_bytes(version[:8], "big"), rank)
