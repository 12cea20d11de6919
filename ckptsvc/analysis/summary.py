"""The statistics of a block of values, in a form that merges with other blocks' without losing accuracy."""

from __future__ import annotations

import math
from itertools import repeat
from typing import NamedTuple

import numpy as np

from .arithmetic import dot, rescale, squares_of_rows, widen
from .histogram import Bins
from .scan import Array, Block

_MAX_CANCELLATION = 1e3


class ValueSummary(NamedTuple):
    """Apart from `nans` and `infinities`, the fields describe the finite values."""

    nans: int = 0
    infinities: int = 0
    finite: int = 0
    zeros: int = 0
    low: float = math.inf
    high: float = -math.inf
    peak_index: int = 0  # the first position of the largest magnitude
    mean: float = 0.0
    std: float = 0.0
    bins: Bins | None = None

    @classmethod
    def of(cls, values: Array, block: Block) -> ValueSummary:
        if values.dtype.kind != "f":
            values = np.abs(values) if values.dtype.kind == "c" else values.astype(np.float64)
        if not len(values):
            return cls()
        # argmin and argmax return the position of a NaN if there is one, and are as fast as min and max.
        lowest, highest = int(values.argmin()), int(values.argmax())
        low, high = float(values[lowest]), float(values[highest])
        if not (math.isfinite(low) and math.isfinite(high)):
            return cls._with_non_finite(values, block)
        mean, std = (low, 0.0) if low == high else _mean_and_std(widen(values, block), max(-low, high))
        zeros = int(np.count_nonzero(values == 0)) if low <= 0 <= high else 0
        peak_index = block.start + (min(lowest, highest) if -low == high else lowest if -low > high else highest)
        bins = Bins.of(values, low, high, block)
        return cls(0, 0, len(values), zeros, low, high, peak_index, mean, std, bins)

    @classmethod
    def of_rows(cls, rows: Array, block: Block) -> list[ValueSummary]:
        """`of` for each row of float32 values, with the same results. A row is a whole tensor."""
        lowest, highest, numbers = rows.argmin(axis=1), rows.argmax(axis=1), np.arange(len(rows))
        lows, highs = rows[numbers, lowest].astype(np.float64), rows[numbers, highest].astype(np.float64)
        if not (is_usual := np.isfinite(highs - lows) & (lows < highs)).all():
            usual = iter(cls.of_rows(rows[is_usual], block))
            return [next(usual) if is_usual[at] else cls.of(row, block) for at, row in enumerate(rows)]
        means, stds = _means_and_stds(rows.astype(np.float64))
        peaks = np.where(-lows == highs, np.minimum(lowest, highest), np.where(-lows > highs, lowest, highest))
        columns = (column.tolist() for column in ((rows == 0).sum(axis=1), lows, highs, peaks, means, stds))
        return list(map(cls, repeat(0), repeat(0), repeat(rows.shape[1]), *columns, Bins.of_rows(rows, lows, highs)))

    @classmethod
    def _with_non_finite(cls, values: Array, block: Block) -> ValueSummary:
        kept = np.flatnonzero(np.isfinite(values))
        nans = int(np.count_nonzero(np.isnan(values)))
        rest = cls.of(values[kept], block)
        peak_index = block.start + int(kept[rest.peak_index - block.start]) if len(kept) else 0
        return rest._replace(nans=nans, infinities=len(values) - len(kept) - nans, peak_index=peak_index)

    @property
    def peak(self) -> float:
        return max(-self.low, self.high) + 0.0

    @property
    def norm(self) -> float:
        return math.hypot(self.std, self.mean) * math.sqrt(self.finite)

    def merged(self, later: ValueSummary) -> ValueSummary:
        nans, infinities = self.nans + later.nans, self.infinities + later.infinities
        if self.bins is None or later.bins is None:
            return (later if self.bins is None else self)._replace(nans=nans, infinities=infinities)
        finite = self.finite + later.finite
        low, high = min(self.low, later.low), max(self.high, later.high)
        first, second = self.finite / finite, later.finite / finite
        half_shift = later.mean / 2 - self.mean / 2  # the full difference could overflow
        return ValueSummary(
            nans,
            infinities,
            finite,
            self.zeros + later.zeros,
            low,
            high,
            later.peak_index if later.peak > self.peak else self.peak_index,
            self.mean + half_shift * second + half_shift * second,
            math.hypot(self.std * first**0.5, later.std * second**0.5, half_shift * (4 * first * second) ** 0.5),
            self.bins.merged(later.bins, low, high),
        )


def _mean_and_std(wide: Array, peak: float) -> tuple[float, float]:
    """Overwrites `wide`."""
    unit = rescale(wide, peak)
    mean, squares = float(np.einsum("i->", wide)) / len(wide), dot(wide, wide)
    deviations = squares - mean * mean * len(wide)
    if deviations * _MAX_CANCELLATION < squares:  # as in a norm layer's weights, which are all close to 1
        wide -= mean
        deviations = dot(wide, wide)
    return mean * unit, math.sqrt(deviations / len(wide)) * unit


def _means_and_stds(wide: Array) -> tuple[Array, Array]:
    """`_mean_and_std` of each row. The values were float32, so they need no rescaling."""
    count = wide.shape[1]
    means, squares = np.einsum("ij->i", wide) / count, squares_of_rows(wide)
    deviations = squares - means * means * count
    cancelled = deviations * _MAX_CANCELLATION < squares
    deviations[cancelled] = squares_of_rows(wide[cancelled] - means[cancelled, None])
    return means, np.sqrt(deviations / count)
