"""A row of `stats`, and a table that holds 150,000 of them in about 200 bytes each."""

from __future__ import annotations

import marshal
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from functools import partial
from operator import itemgetter
from typing import Any

from ..catalog import Tensor
from .arithmetic import finite
from .histogram import Histogram, narrowed
from .rows import Rows
from .summary import ValueSummary


@dataclass(slots=True)
class TensorStats:
    """The statistics describe the finite values, and are None if there are none. `std` divides by their count."""

    name: str
    state: str
    shape: list[int]
    dtype: str
    element_count: int
    nan_count: int
    inf_count: int
    zero_share: float | None = None
    min: float | None = None
    max: float | None = None
    mean: float | None = None
    std: float | None = None
    norm: float | None = None
    peak: float | None = None  # the largest magnitude
    peak_index: int | None = None
    peak_rank: int | None = None
    outlier: float | None = None  # how far `peak` is above that of similar tensors, in standard deviations
    update_ratio: float | None = None  # for a weight trained with Adam: norm(update) / norm(weight)
    histogram: Histogram | None = None
    non_finite_index: int | None = None  # the first NaN or infinity, in row-major order
    non_finite_rank: int | None = None  # the rank that holds it; `peak_rank` is that of the largest finite value


_PACKED_FIELDS = [field.name for field in fields(TensorStats)[5:]]  # those after `element_count`
_Kind = tuple[str, tuple[int, ...], str, int]  # state, shape, dtype and element count


class PackedRows:
    def __init__(self) -> None:
        self._names: list[str] = []
        self._kinds: list[_Kind] = []
        self._shared: dict[_Kind, _Kind] = {}
        self._packed: list[bytes] = []
        self._firsts: dict[int, int] = {}  # by row

    def append(
        self, name: str, state: str, tensor: Tensor, found: ValueSummary, update_ratio: float | None, first: int | None
    ) -> None:
        """`first` is the index of the first value that is not finite."""
        nans, infinities, _, zeros, low, high, peak_index, mean, std, bins = found
        numel, non_finite = tensor.numel, (first, None if first is None else tensor.rank_of(first))
        figures: tuple[Any, ...]  # in the order of the fields
        if bins is None:
            figures = (nans, infinities, 0.0 if numel else None, *[None] * 9, update_ratio, None, *non_finite)
        else:
            counts = narrowed(bins.counts)
            histogram = (*bins.start_and_width(), counts.dtype.char, counts.tobytes())
            values = (zeros / numel, low, high, finite(mean), finite(std), finite(found.norm))
            peak = (found.peak, peak_index, tensor.rank_of(peak_index))
            figures = (nans, infinities, *values, *peak, None, update_ratio, histogram, *non_finite)
        if first is not None:
            self._firsts[len(self._packed)] = first
        self._names.append(name)
        kind = (state, tensor.shape, tensor.dtype.full_name, numel)
        self._kinds.append(self._shared.setdefault(kind, kind))
        self._packed.append(marshal.dumps(figures))

    def rows(self, outlier_scores: Sequence[float]) -> Rows[TensorStats]:
        return Rows(range(len(self._packed)), partial(self._row, outlier_scores), partial(self._column, outlier_scores))

    def _row(self, scores: Sequence[float], at: int) -> TensorStats:
        state, shape, dtype, count = self._kinds[at]
        figures = marshal.loads(self._packed[at])
        row = TensorStats(self._names[at], state, list(shape), dtype, count, *figures)
        row.outlier = finite(scores[at])
        if packed := figures[-3]:
            start, width, code, counts = packed
            row.histogram = Histogram(start, width, memoryview(counts).cast(code).tolist())
        return row

    def _column(self, scores: Sequence[float], field: str) -> Iterator[Any]:
        """For a field that rows are sorted by."""
        if field == "outlier":
            return map(finite, scores)
        if field == "name":
            return iter(self._names)
        if field == "non_finite_index":
            return map(self._firsts.get, range(len(self._packed)))
        return map(itemgetter(_PACKED_FIELDS.index(field)), map(marshal.loads, self._packed))
