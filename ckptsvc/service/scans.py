"""Running verify, stats and diff without blocking other requests, and caching their results."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakValueDictionary

import anyio
from fastapi import Request, Response

from ..analysis.content import content_hash, matches_checksums
from ..analysis.diff import Diff
from ..analysis.heatmap import HeatMap
from ..analysis.ranking import ranked
from ..analysis.selection import Selection
from ..analysis.series import Series
from ..analysis.stats import Stats, TensorStats, measure, report
from ..documents import fields_of
from ..errors import CkptsvcError
from ..formats import Source
from ..storage import Store
from .cache import LRUCache
from .problems import Busy

_LONG_FROM_BYTES = 256 << 20
_LONG_AT_ONCE = 2
_SHORT_AT_ONCE = 4
_MAX_WAITING = 64
_ROWS_KEPT = 180_000  # of up to 500 bytes each
_ROWS_OF_A_HEAT_MAP = 600
_POINTS_OF_A_ROW = 5


class ClientDisconnected(Exception):
    pass


class ScanExecutor:
    """Long and short scans have separate threads, so that no route waits for a scan, and no short scan for a long."""

    def __init__(self) -> None:
        self._long = anyio.CapacityLimiter(_LONG_AT_ONCE)
        self._short = anyio.CapacityLimiter(_SHORT_AT_ONCE)

    async def answer(self, request: Request, size: int, work: Callable[[], object]) -> Response:
        """`size` is the bytes that `work` will read. Its result is sent as JSON.

        A scan that has started runs to its end even if the client disconnects, so that a retry finds it cached.
        """
        limiter = None if not size else self._long if size >= _LONG_FROM_BYTES else self._short
        if limiter is not None and limiter.statistics().tasks_waiting >= _MAX_WAITING:
            raise Busy("Too many scans are waiting. Try again shortly.")

        def render() -> str:
            raise_if_disconnected(request)
            return json.dumps(work(), default=fields_of, separators=(",", ":"))

        try:
            body = await anyio.to_thread.run_sync(render, limiter=limiter, abandon_on_cancel=True)
        except ClientDisconnected:
            raise CkptsvcError("The client disconnected before its scan began.", "abandoned") from None
        return Response(body, media_type="application/json")


def raise_if_disconnected(request: Request) -> None:
    """Call it from a thread of `ScanExecutor`."""
    if anyio.from_thread.run(request.is_disconnected):
        raise ClientDisconnected


def new_result_cache() -> LRUCache[Any]:
    """The keys contain the versions of their steps, so pass None as the version."""
    return LRUCache(_ROWS_KEPT, _rows_in)


def _rows_in(result: CachedStats | Diff | Series | HeatMap) -> int:
    if isinstance(result, HeatMap):
        return _ROWS_OF_A_HEAT_MAP
    if isinstance(result, Series):
        return 1 + len(result.jumps) + len(result.tracks) * len(result.steps) // _POINTS_OF_A_ROW
    if isinstance(result, Diff):
        return 1 + len(result.tensors) + len(result.only_in_a) + len(result.only_in_b)
    return 1 + len(result.stats.tensors)


@dataclass
class CachedStats:
    """Statistics, with each sort order that has been requested. Every page of a response needs the same order."""

    stats: Stats
    _orders: dict[str, Sequence[TensorStats]] = field(default_factory=dict)

    def in_order(self, order: str) -> Stats:
        if order not in self._orders:
            self._orders[order] = ranked(self.stats.tensors, order)
        return replace(self.stats, tensors=self._orders[order])


class StatsByContent:
    """Computes a step's statistics, or reuses those of a cached step that has the same bytes."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._intact: WeakValueDictionary[str, CachedStats] = WeakValueDictionary()

    def measure(self, source: Source, selection: Selection) -> CachedStats:
        # Checking the checksums reads the whole step, which is slower than measuring a selection.
        content = None if selection.is_partial else content_hash(source.catalog)
        original = self._intact.get(content) if content else None
        if original and matches_checksums(self._store, source.catalog):
            measured = CachedStats(report(source, selection, original.stats.tensors, []))
        else:
            measured = CachedStats(measure(self._store, source, selection))
        if content and not measured.stats.corrupt:
            self._intact[content] = measured
        return measured
