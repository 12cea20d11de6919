"""Sending a planned file or an archive of several, or a range of either, block by block as it is assembled."""

from __future__ import annotations

import hashlib
import logging
import re
import time
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Protocol, TypeVar
from urllib.parse import quote

import anyio
from fastapi import APIRouter, Request, Response
from starlette.types import Receive, Scope, Send

from ..catalog import Catalog, Checksums
from ..errors import CkptsvcError, DamagedCheckpoint, ExportRefused
from ..export.threads import cores
from ..planned import PlannedFile
from ..reading import BLOCK_BYTES, ChecksumVerifier, TensorReader, UnreadBytes
from ..storage import File, Store
from ..wording import option
from . import ranges
from .crc_records import RecordWriter
from .download_outcomes import DownloadOutcomes, record_failure
from .problems import Busy, problem

Handler = TypeVar("Handler", bound=Callable[..., Any])
_BYTES: dict[str, Any] = {"content": {"application/octet-stream": {}}}
_RESPONSES: dict[int | str, dict[str, Any]] = {
    200: {"description": "The file.", **_BYTES},
    206: {"description": "The range that was asked for.", **_BYTES},
    304: {"description": "The file has not changed."},
}
# Downloads have their own few threads, so other requests never wait behind them.
_THREADS = min(4, max(2, cores()))
_BUCKET_THREADS = 8
_BUCKET_BLOCK_BYTES = 8 << 20
_FEW_DOWNLOADS = 8  # with more downloads than this, buckets are read in small blocks to limit memory
_MEDIA_TYPES = {"json": "application/json", "tar": "application/x-tar"}
_CONFIRM_SECONDS = 1
_CORRUPT_FILES_KEPT = 1000
_NUMBERED_SHARD = re.compile(r"-[0-9]+-of-[0-9]+\.(safetensors|bin)$")
logger = logging.getLogger("ckptsvc")


def get_and_head(router: APIRouter, path: str) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        for method, name in (("GET", handler.__name__), ("HEAD", f"{handler.__name__}_headers")):
            router.add_api_route(
                path, handler, methods=[method], name=name, response_class=Response, responses=_RESPONSES
            )
        return handler

    return register


class Part(NamedTuple):
    offset: int
    download: Download


class Sendable(Protocol):
    """Files one after another, with zeros in any gap. `unread` applies to requests for all of it."""

    @property
    def name(self) -> str: ...

    @property
    def size(self) -> int: ...

    @property
    def etag(self) -> str: ...

    @property
    def unread(self) -> UnreadBytes: ...

    @property
    def parts(self) -> Sequence[Part]:
        """The first is at offset 0. All have the same store and checksums."""


@dataclass(frozen=True)
class Download:
    """A single file, as a `Sendable`."""

    store: Store
    file: PlannedFile
    version: str = ""
    checksums: Mapping[File, Checksums] = field(default_factory=dict)
    unread: UnreadBytes = UnreadBytes.SKIP
    crcs: dict[int, int] = field(default_factory=dict)  # for the file's `crc_records`, as requests compute them

    @classmethod
    def of(
        cls, store: Store, catalog: Catalog, file: PlannedFile, key: str | None, unread: UnreadBytes | None = None
    ) -> Download:
        # One source checksum spans data of every numbered shard. With READ, each shard would read the whole model.
        unread = unread or (UnreadBytes.READ_IF_CHEAP if _NUMBERED_SHARD.search(file.name) else UnreadBytes.READ)
        return cls(store, file, catalog.version + (key or ""), catalog.checksums, unread)

    @property
    def name(self) -> str:
        return self.file.name

    @property
    def size(self) -> int:
        return self.file.size

    @property
    def parts(self) -> Sequence[Part]:
        return [Part(0, self)]

    @cached_property
    def etag(self) -> str:
        """The header determines names, dtypes and shapes. The source files' versions determine the values."""
        digest = hashlib.sha256(self.version.encode() + self.file.head)
        for output in self.file.outputs:
            digest.update(repr(next(output.source.fragments(output.start), None)).encode(errors="replace"))
        return digest.hexdigest()[:40]


class DownloadServer:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.active = 0  # changed only on the event loop
        self.outcomes = DownloadOutcomes()
        self._corrupt: dict[str, str] = {}  # checksum errors, by ETag
        self._threads = {False: anyio.CapacityLimiter(_THREADS), True: anyio.CapacityLimiter(_BUCKET_THREADS)}

    def respond(self, request: Request, download: Sendable, extra_headers: Mapping[str, str] | None = None) -> Response:
        headers = {"ETag": f'"{download.etag}"', "Accept-Ranges": "bytes", "Cache-Control": "no-cache"}
        headers |= extra_headers or {}
        status, start, stop = ranges.answer(_conditions(request), headers["ETag"], download.size)
        if status == 304:
            return Response(status_code=status, headers=headers)
        if status == 412:
            detail = "The file has changed. Download it from its start."
            return problem(request, status, "precondition_failed", detail, headers)
        if status == 416:
            headers["Content-Range"] = f"bytes */{download.size}"
            return problem(request, status, "range_not_satisfiable", f"The file has {download.size:,} bytes.", headers)
        unread = download.unread
        if stop - start < download.size:
            # After an aborted download, clients request the rest. That range alone would not fail the checksum.
            if (error := self._corrupt.get(download.etag)) is not None:
                raise DamagedCheckpoint(error, "checksum_mismatch")
            resumes = request.headers["range"].rstrip().endswith("-")
            unread = UnreadBytes.READ_IF_CHEAP if resumes and unread is not UnreadBytes.SKIP else UnreadBytes.SKIP
        if status == 206:
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{download.size}"
        headers["Content-Length"] = str(stop - start)
        headers["Content-Type"] = _MEDIA_TYPES.get(download.name.rpartition(".")[2], "application/octet-stream")
        headers["Content-Disposition"] = _as_attachment(download.name.rpartition("/")[2])
        if request.method == "HEAD":
            return Response(status_code=status, headers=headers)
        return _AssembledResponse(self, _Blocks(download, range(start, stop), unread, self.limit), status, headers)

    async def next_block(self, blocks: _Blocks) -> bytearray:
        size = _BUCKET_BLOCK_BYTES if blocks.from_bucket and self.active <= _FEW_DOWNLOADS else BLOCK_BYTES
        try:
            return await anyio.to_thread.run_sync(blocks.next, size, limiter=self._threads[blocks.from_bucket])
        except DamagedCheckpoint as error:
            if error.code == "checksum_mismatch":
                self._corrupt[blocks.etag] = str(error)
                if len(self._corrupt) > _CORRUPT_FILES_KEPT:
                    del self._corrupt[next(iter(self._corrupt))]
            raise


def _conditions(request: Request) -> dict[str, str]:
    """Repeated headers are joined with commas. Range applies only to GET."""
    names = ["if-match", "if-none-match", *(["range", "if-range"] if request.method == "GET" else [])]
    return {name: ", ".join(lines) for name in names if (lines := request.headers.getlist(name))}


def _as_attachment(name: str) -> str:
    """In both forms of RFC 6266, since `curl -OJ` knows only the plain one."""
    plain = re.sub(r"[^A-Za-z0-9._-]", "_", name)
    return f"attachment; filename=\"{plain}\"; filename*=utf-8''{quote(name, errors='replace')}"


class _Blocks:
    def __init__(self, download: Sendable, wanted: range, unread: UnreadBytes, sharing_with: int) -> None:
        self._parts = parts = download.parts
        self._offsets = [part.offset for part in parts]
        self.etag = download.etag
        self.from_bucket = any(part.download.file.from_bucket for part in parts)
        self._position, self._stop = wanted.start, wanted.stop
        self._unread = unread
        self._verifier = ChecksumVerifier(parts[0].download.checksums)
        self._reader = parts[0].download.store.reader(sharing_with)
        self._confirmed = time.monotonic()
        self._records = {
            offset: RecordWriter(part.file, records, part.crcs)
            for offset, part in parts
            if (records := part.file.crc_records)
        }

    @property
    def has_more(self) -> bool:
        return self._position < self._stop

    def next(self, size: int) -> bytearray:
        """Checksums are finished before the last block is returned, so a corrupt download never completes.

        The block is empty while the CRCs that it holds are still being computed.
        """
        start, stop = self._position, min(self._position + size, self._stop)
        touched = self._parts[bisect_right(self._offsets, start) - 1 : bisect_left(self._offsets, stop)]
        spans = [(part, max(0, start - part.offset), min(part.download.size, stop - part.offset)) for part in touched]
        spans = [(part, first, last) for part, first, last in spans if first < last]
        for part, first, last in spans:
            records = self._records.get(part.offset)
            if records and not records.prepare(first, last, size, TensorReader(self._reader)):
                return bytearray()
        block = bytearray(stop - start)  # the transport may keep it, so no reuse
        for part, first, last in spans:
            self._fill(part, first, memoryview(block)[part.offset + first - start : part.offset + last - start])
        self._position = stop
        if not self.has_more:
            self._verifier.finish(self._reader, self._unread)
        if self.from_bucket:
            self._reader.close()
        elif not self.has_more or time.monotonic() - self._confirmed > _CONFIRM_SECONDS:
            self._reader.confirm()
            self._confirmed = time.monotonic()
        return block

    def _fill(self, part: Part, start: int, out: memoryview) -> None:
        # A TensorReader for each block, so that a stalled download holds none of its buffers.
        if overflows := part.download.file.fill(start, out, TensorReader(self._reader, self._verifier)):
            raise ExportRefused(
                f"{next(iter(overflows))} has values that overflow this dtype. Ask for {option('dtype', 'bf16')} or "
                f"{option('dtype', 'fp32')}.",
                "dtype_overflow",
                option="dtype",
            )
        if records := self._records.get(part.offset):
            records.write(start, out)

    def close(self) -> None:
        self._reader.close()


class _AssembledResponse(Response):
    def __init__(self, downloads: DownloadServer, blocks: _Blocks, status: int, headers: dict[str, str]) -> None:
        super().__init__(status_code=status, headers=headers)
        self._downloads = downloads
        self._blocks = blocks

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        downloads = self._downloads
        if downloads.active >= downloads.limit:
            raise Busy(f"{downloads.limit:,} downloads are running, which is the limit. Try again in a moment.")
        downloads.active += 1
        try:
            # An error in the first block still gets a proper error response.
            first = [await downloads.next_block(self._blocks)]
            await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._cancel_on_disconnect, receive, tasks.cancel_scope)
                await self._send_body(first, scope, send)
                tasks.cancel_scope.cancel()
        finally:
            downloads.active -= 1
            self._blocks.close()

    async def _send_body(self, held: list[bytearray], scope: Scope, send: Send) -> None:
        while self._blocks.has_more:
            await send({"type": "http.response.body", "body": held.pop(), "more_body": True})
            # This empty message waits until the block is sent, so that only one block is in memory.
            await send({"type": "http.response.body", "more_body": True})
            try:
                held.append(await self._downloads.next_block(self._blocks))
            except CkptsvcError as error:
                # Returning short of Content-Length makes the server drop the connection, which every client notices.
                logger.error("Aborted a download: %a", str(error))
                record_failure(scope, error)
                return
        await send({"type": "http.response.body", "body": held.pop()})

    @staticmethod
    async def _cancel_on_disconnect(receive: Receive, scope: anyio.CancelScope) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        scope.cancel()
