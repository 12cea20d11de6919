"""S3, Google Cloud Storage and Azure Blob Storage, through obstore. A folder is a prefix that some key has."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import re
import time
from collections.abc import Iterator
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from ..errors import AccessDenied, CkptsvcError, NotFound, OutputError, UsageError
from ..wording import option
from . import urls
from .files import File, Listing, changed, damaged

try:
    import obstore
    from obstore import exceptions
    from obstore.store import from_url
except ImportError:
    raise UsageError("Buckets need obstore, the extra `cloud`. Run `pip install obstore`.", "extra_missing") from None

if TYPE_CHECKING:
    from obstore import ObjectMeta
    from obstore.store import ObjectStore

_SETTINGS = ("AWS_", "GOOGLE_", "AZURE_", "AZURITE_", "CKPTSVC_BUCKET_RETRIES")
_RETRIES = 8
_BACKOFF = {"init_backoff": timedelta(milliseconds=100), "max_backoff": timedelta(seconds=5), "base": 2}
_PART_BYTES = 8 << 20
_MOST_PARTS = 10_000
_PARTS_AT_ONCE = 4
_LARGEST_OBJECT = 5 << 40  # Google's bound, and that of many S3 servers
_LARGEST_COPY = 5000 << 20  # in one request: S3 takes 5 GiB, and Azure this much under a customer's key
_REQUEST_SECONDS = 600
_SILENCE_SECONDS = 60
_COPY_POLL_SECONDS = 0.5


class _OddKey(AccessDenied):
    """obstore lists no folder with a key like `logs//a`. That is one unreadable folder, and no fault of the network."""


def bucket_of(url: str) -> Bucket:
    settings = frozenset((name, os.environ[name]) for name in os.environ if name.startswith(_SETTINGS))
    return _connected(urls.split(url)[0], settings)


@functools.lru_cache(maxsize=32)
def _connected(url: str, settings: frozenset[tuple[str, str]]) -> Bucket:
    """One pool of connections for each bucket, for as long as the variables that obstore reads stay the same."""
    return Bucket(url, dict(settings))


class Bucket:
    def __init__(self, url: str, settings: dict[str, str]) -> None:
        self._url = url
        retries = settings.get("CKPTSVC_BUCKET_RETRIES", str(_RETRIES))
        if not retries.isdecimal():
            raise UsageError(f"CKPTSVC_BUCKET_RETRIES takes a whole number, not {retries!r}.")
        plain_endpoint = any("http://" in value for value in settings.values())  # whoever names one means to use it
        self._options = {"timeout": timedelta(seconds=_REQUEST_SECONDS), "allow_http": plain_endpoint}
        self._retrying = {"max_retries": int(retries), "backoff": _BACKOFF, "retry_timeout": timedelta(minutes=3)}
        self._client = self._connect(read_timeout=timedelta(seconds=_SILENCE_SECONDS))

    @functools.cached_property
    def _writer(self) -> ObjectStore:
        """Without a read timeout, which would also run while a part goes up or the bucket copies."""
        return self._connect()

    def _connect(self, **options: timedelta) -> ObjectStore:
        config: dict[str, Any] = {"client_options": self._options | options, "retry_config": self._retrying}
        with self._explaining(self._url):
            return from_url(self._url, **config)

    def exists(self, path: str) -> bool:
        return self._head(path) is not None or self.is_folder(path)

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
        files, folders = self._entries(path)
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
        files, folders = self._entries(path)
        meta = None if files or folders else self._head(path)
        if nested and folders:
            with contextlib.suppress(_OddKey):
                files = self.files_below(path)
        return tuple(sorted(files)), tuple(sorted(folders)), meta and _file(path, meta)

    def files_below(self, path: str) -> list[File]:
        with self._explaining(path):
            return [_file(f"{self._url}/{meta['path']}", meta) for meta in self._client.list(_key(path)).collect()]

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
                    self._writer.put(_key(path), watched(), chunk_size=part, max_concurrency=_PARTS_AT_ONCE)
        except BaseException as error:
            raise (failures[0] if failures else error) from None

    def copy(self, file: File, target: str) -> None:
        if file.size > _LARGEST_COPY:
            starts = range(0, file.size, _PART_BYTES)
            self.put(target, file.size, (self.fetch(file, at, min(at + _PART_BYTES, file.size)) for at in starts))
        else:
            with self._explaining(target, missing_is_fault=True):
                obstore.copy(self._writer, _key(file.path), _key(target))
            self._await_copy(file, target)

    def remove(self, path: str) -> None:
        with self._explaining(path), contextlib.suppress(FileNotFoundError):
            self._client.delete(_key(path))

    def _await_copy(self, file: File, target: str) -> None:
        """A copy that was answered with success may not be there.

        Azure may go on in the background, with an empty blob meanwhile, and S3 may tell of a fault in a 200's body.
        """
        deadline = time.monotonic() + _REQUEST_SECONDS
        while (meta := self._head(target)) and meta["size"] == 0 < file.size and time.monotonic() < deadline:
            time.sleep(_COPY_POLL_SECONDS)
        copy = _file(target, meta) if meta else None
        if copy is None or copy.size != file.size or copy.modified_ns < file.modified_ns:
            raise CkptsvcError(f"{target}: the bucket did not finish copying it. Try again.", "bucket_error")

    def _head(self, path: str) -> ObjectMeta | None:
        with self._explaining(path), contextlib.suppress(FileNotFoundError):
            return self._client.head(_key(path)) if _key(path) else None
        return None

    def _entries(self, path: str) -> tuple[list[File], list[str]]:
        key = _key(path)
        with self._explaining(path, missing_is_fault=True):
            result = self._client.list_with_delimiter(key or None)
        folders = [os.path.basename(prefix) for prefix in result["common_prefixes"] if prefix != key]
        files = [_file(f"{self._url}/{meta['path']}", meta) for meta in result["objects"] if meta["path"] != key]
        return [file for file in files if not file.name.startswith("._")], folders

    @contextlib.contextmanager
    def _explaining(self, where: File | str, *, missing_is_fault: bool = False) -> Iterator[None]:
        try:
            yield
        except (exceptions.BaseError, FileNotFoundError, ValueError) as error:
            message = str(error).partition("\n\nDebug source")[0]
            cause = re.sub(r"(https?://[^\s?]*)\?\S*", r"\1", message)  # a query may hold a signature
            cause = " ".join(cause.split())[:400]
            if isinstance(error, FileNotFoundError) and not missing_is_fault:
                raise
            if isinstance(error, FileNotFoundError) or re.search("NoSuchBucket|ContainerNotFound", cause):
                raise NotFound(f"There is no bucket {self._url}. Check its name.", "bucket_not_found") from None
            if "object with invalid path" in cause:
                raise _OddKey(
                    f"{where} cannot be listed ({cause}). Rename or remove the keys there that have an empty, `.` or "
                    "`..` part, or a control character."
                ) from None
            denials = (exceptions.PermissionDeniedError, exceptions.UnauthenticatedError)
            if isinstance(error, denials) or re.search("status code: 40[13]", cause):
                raise AccessDenied(f"{where}: the bucket refused ({cause}). Check the credentials.") from None
            raise CkptsvcError(
                f"{where}: the request failed ({cause}). Check the endpoint, the region, the credentials and the "
                "network, then try again.",
                "bucket_error",
            ) from None


def _key(path: str) -> str:
    return urls.split(path)[1]


def _file(path: str, meta: ObjectMeta, rank: int | None = None) -> File:
    seconds = int(meta["last_modified"].timestamp())  # a listing gives fractions, and a HEAD does not
    version = hashlib.sha256(str(meta["e_tag"] or seconds).strip('"').encode()).digest()
    return File(path, meta["size"], seconds * 10**9, int.from_bytes(version[:8], "big"), rank)
