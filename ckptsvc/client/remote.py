"""A server's checkpoint as a catalog, whose tensors are byte ranges of one file that the server assembles."""

from __future__ import annotations

import re
import weakref
from dataclasses import dataclass, fields, replace
from typing import Any
from urllib.parse import unquote

from ..catalog import Catalog, Training
from ..descriptions import FragmentRow, GroupSummary, ParameterDetail, ParameterRow, Summary
from ..errors import UsageError
from ..formats import ReadOptions, format_named
from ..formats.safetensors.conventions import SUFFIX
from ..storage import File, Reader, Store
from .api import Client, Json

_URL = re.compile(r"(?P<server>https?://[^?#]+?)/v1/checkpoints/(?P<id>[^/?#]+)/?")


class Remote:
    def __init__(self, url: str, key: str | None) -> None:
        if not (match := _URL.fullmatch(url)):
            raise UsageError(f"{url} is not a served checkpoint. Write it as http://HOST:PORT/v1/checkpoints/ID.")
        self._url, self._id, self._key = url.rstrip("/"), unquote(match["id"]), key
        self._client = Client(match["server"])
        weakref.finalize(self, self._client.close)
        self.rows = [_with_fields(ParameterRow, row) for row in self._client.parameters(self._id, key=key)]
        summary = self._client.summary(self._id, key=key)
        groups = [_with_fields(GroupSummary, group) for group in summary["groups"]]
        self.summary: Summary = _with_fields(Summary, summary | {"groups": groups, "chosen": "as given", "path": url})

    def describe(self, name: str) -> ParameterDetail:
        detail = self._client.describe(self._id, name, key=self._key)
        fragments = {
            state: [_with_fields(FragmentRow, row) for row in rows] for state, rows in detail["fragments"].items()
        }
        found: ParameterDetail = _with_fields(ParameterDetail, detail | {"fragments": fragments})
        return found

    def open(self, dtype: str | None = None) -> tuple[Store, Catalog]:
        """With a `dtype` the server casts the weights, because it knows which ones must keep theirs."""
        query, summary = {"key": self._key, "dtype": dtype}, self.summary
        size, etag = self._client._size_and_etag_of_tensors(self._id, query)
        store = _ServedStore(_ServedFile(self, query, etag), File(f"{self._url}/tensors{SUFFIX}", size, 0, 0))
        catalog = format_named("safetensors").read(store, [store.only_file.path], ReadOptions())
        stored = {
            row.name: replace(catalog.parameters[row.name], kind=row.kind) for row in self.rows if not row.tied_to
        }
        return store, replace(
            catalog,
            format=summary.format,
            path=self._url,
            parameters={row.name: stored[row.tied_to or row.name] for row in self.rows},
            training=Training(summary.step, precision=summary.precision),
            missing=dict.fromkeys(summary.missing, "the run left it out"),
            optimizer_problem=summary.optimizer_problem,
            warnings=tuple(summary.warnings),
        )


@dataclass(frozen=True)
class _ServedFile:
    remote: Remote
    query: Json
    etag: str

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self.remote._client._read_tensors(self.remote._id, self.query, self.etag, offset, buffer)


class _ServedStore(Store):
    def __init__(self, served: _ServedFile, file: File) -> None:
        super().__init__(roots=())
        self._served, self.only_file = served, file

    def file(self, path: str, rank: int | None = None) -> File:
        return self.only_file

    def reader(self, sharing_with: int = 1) -> Reader:
        return _ServedReader(self._served)


class _ServedReader(Reader):
    def __init__(self, served: _ServedFile) -> None:
        super().__init__(most_open=1)
        self._served = served

    def read_into(self, file: File, offset: int, buffer: memoryview) -> None:
        if buffer:
            self._served.read_into(offset, buffer)


def _with_fields(kind: Any, values: Json) -> Any:
    """A newer server may send more."""
    return kind(**{field.name: values[field.name] for field in fields(kind) if field.name in values})
