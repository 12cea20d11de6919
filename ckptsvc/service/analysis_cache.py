"""The results of scans, kept until the bytes that they came from change."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakValueDictionary

from ..analysis.content import content_hash, matches_checksums
from ..analysis.diff import Diff
from ..analysis.heatmap import HeatMap
from ..analysis.ranking import ranked
from ..analysis.selection import Selection
from ..analysis.series import Series
from ..analysis.stats import Stats, TensorStats, measure, report
from ..formats import Source
from ..storage import Store
from .recent import Recent

_ROWS_KEPT = 180_000  # of up to 500 bytes each
_ROWS_OF_A_HEAT_MAP = 600
_POINTS_OF_A_ROW = 5


def new_results() -> Recent[Any]:
    """Its keys hold the versions of their steps, so it needs no stamps."""
    return Recent(_ROWS_KEPT, _rows_in)


def _rows_in(result: Measured | Diff | Series | HeatMap) -> int:
    if isinstance(result, HeatMap):
        return _ROWS_OF_A_HEAT_MAP
    if isinstance(result, Series):
        return 1 + len(result.jumps) + len(result.tracks) * len(result.steps) // _POINTS_OF_A_ROW
    if isinstance(result, Diff):
        return 1 + len(result.tensors) + len(result.only_in_a) + len(result.only_in_b)
    return 1 + len(result.stats.tensors)


@dataclass
class Measured:
    """Statistics, with each order that has been asked for, since every page needs it again."""

    stats: Stats
    _orders: dict[str, Sequence[TensorStats]] = field(default_factory=dict)

    def in_order(self, order: str) -> Stats:
        if order not in self._orders:
            self._orders[order] = ranked(self.stats.tensors, order)
        return replace(self.stats, tensors=self._orders[order])


class ByContent:
    """Measures a step, unless another that is still kept proves to hold the same bytes."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._sound: WeakValueDictionary[str, Measured] = WeakValueDictionary()

    def measure(self, source: Source, selection: Selection) -> Measured:
        # The proof reads the whole step, which would cost more than measuring a part of it.
        content = None if selection.is_partial else content_hash(source.catalog)
        twin = self._sound.get(content) if content else None
        if twin and matches_checksums(self._store, source.catalog):
            measured = Measured(report(source, selection, twin.stats.tensors, []))
        else:
            measured = Measured(measure(self._store, source, selection))
        if content and not measured.stats.corrupt:
            self._sound[content] = measured
        return measured
