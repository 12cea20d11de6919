"""A histogram that needs one pass and no range in advance.

The width of a bin is a power of two, and its edges are multiples of the width. So narrow bins merge exactly into wider
ones, and the result equals a count of all values at the final width.
"""

from __future__ import annotations

import math
import sys
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .scan import Array, Block

MAX_BINS = 64
_FINEST = 23  # a bin is at least 2**-23 of the largest magnitude, so that float32 holds every bin index exactly
_SMALLEST_EXPONENT = -1074
_BATCH = 1 << 14
_TABLE_OFFSETS = np.arange(_BATCH // 2, dtype=np.uint16) % 4 * MAX_BINS


@dataclass(frozen=True, slots=True)
class Histogram:
    """`counts[i]` is the number of finite values from `start + i * width` up to, but not including, the next edge."""

    start: float
    width: float
    counts: list[int]


class Bins(NamedTuple):
    exponent: int  # the width is 2**exponent
    first: int  # the first bin starts at first * width
    counts: Array

    @classmethod
    def of(cls, values: Array, low: float, high: float, block: Block) -> Bins:
        exponent = _exponent(low, high)
        first, last = _bin(low, exponent), _bin(high, exponent)
        if first == last:
            return cls(exponent, first, np.array([len(values)]))
        # Scaling up by a power of two is exact. Scaling down can round a tiny negative value to zero.
        if values.dtype == np.float32 and -126 <= exponent <= 0:
            scaled = np.multiply(values, np.float32(2.0**-exponent), out=block.scratch("scaled", "f4")[: len(values)])
        else:
            scaled = np.ldexp(values.astype(np.float64), -exponent)
            scaled[(scaled == 0) & (values < 0)] = -1
        if first:  # else no value is negative, and the cast to an integer rounds down by itself
            np.floor(scaled, out=scaled)
            scaled -= first
        return cls(exponent, first, _count(scaled, last - first + 1, block))

    @classmethod
    def of_rows(cls, rows: Array, lows: Array, highs: Array) -> list[Bins]:
        """`of` for each row of finite float32 values that are not all equal. The bounds are float64."""
        exponents = _exponents(lows, highs)
        firsts, lasts = (np.floor(np.ldexp(bound, -exponents)).astype(np.int64) for bound in (lows, highs))
        # Exact, because float64 has the range for any float32 value at any of these scales.
        indices = np.floor(rows * np.ldexp(1.0, -exponents)[:, None]).astype(np.intp)
        indices += (np.arange(len(rows)) * MAX_BINS - firsts)[:, None]
        counts = np.bincount(indices.ravel(), minlength=len(rows) * MAX_BINS).reshape(-1, MAX_BINS)
        counts = narrowed(counts)
        used = (row[:size] for row, size in zip(counts, (lasts - firsts + 1).tolist(), strict=True))
        return list(map(cls, exponents.tolist(), firsts.tolist(), used))

    def merged(self, other: Bins, low: float, high: float) -> Bins:
        """`low` and `high` bound the values of both."""
        exponent = _exponent(low, high)
        first = _bin(low, exponent)
        counts = np.zeros(_bin(high, exponent) - first + 1, np.int64)
        for part in (self, other):
            numbers = np.arange(part.first, part.first + len(part.counts)) >> min(exponent - part.exponent, 62)
            np.add.at(counts, numbers - first, part.counts)
        return Bins(exponent, first, counts)

    def start_and_width(self) -> tuple[float, float]:
        """The lower edge of the first bin, and the width of a bin."""
        is_all_zeros = self.exponent == _SMALLEST_EXPONENT and not self.first and len(self.counts) == 1
        width = 1.0 if is_all_zeros else math.ldexp(1.0, self.exponent)
        return max(self.first * width, -sys.float_info.max), width


def narrowed(counts: Array) -> Array:
    """In the smallest unsigned type that holds them."""
    return counts if counts.itemsize == 1 else counts.astype(np.min_scalar_type(counts.max(initial=0)))


def _exponent(low: float, high: float) -> int:
    """The smallest exponent at which MAX_BINS bins cover the range. It never decreases as the range grows."""
    largest = max(-low, high)
    exponent = max(math.frexp(largest)[1] - _FINEST, _SMALLEST_EXPONENT) if largest else _SMALLEST_EXPONENT
    if half_range := high / 2 - low / 2:
        exponent = max(exponent, math.frexp(half_range)[1] - MAX_BINS.bit_length())
    while _bin(high, exponent) - _bin(low, exponent) >= MAX_BINS:
        exponent += 1
    return exponent


def _exponents(lows: Array, highs: Array) -> Array:
    """`_exponent` for ranges between two different float32 values."""
    finest = np.frexp(np.maximum(-lows, highs))[1] - _FINEST
    exponents: Array = np.maximum(finest, np.frexp(highs / 2 - lows / 2)[1] - MAX_BINS.bit_length())
    while (too_fine := np.floor(np.ldexp(highs, -exponents)) - np.floor(np.ldexp(lows, -exponents)) >= MAX_BINS).any():
        exponents += too_fine
    return exponents


def _bin(value: float, exponent: int) -> int:
    return math.floor(math.ldexp(value, -exponent)) or -(value < 0)


def _count(indices: Array, size: int, block: Block) -> Array:
    """`np.bincount(indices, minlength=size)` for floats, made faster because it is the slowest pass of `stats`.

    Two 8-bit indices are counted as one 16-bit index. Consecutive pairs go to four copies of the table, because
    increments of the same counter would have to wait for each other.
    """
    body = len(indices) - len(indices) % _BATCH
    counts = np.bincount(indices[body:].astype(np.intp), minlength=size)
    if not body:
        return counts
    small = block.scratch("bins", np.int8)[:body]
    np.copyto(small, indices[:body], casting="unsafe")
    batches = small.view(np.uint16).reshape(-1, _BATCH // 2)
    batches += _TABLE_OFFSETS
    pairs = block.scratch("wide", np.intp)[: body // 2]
    np.copyto(pairs, batches.reshape(-1))
    table = np.bincount(pairs, minlength=size * 256).reshape(size, 4, MAX_BINS).sum(axis=1)[:, :size]
    counts += table.sum(axis=0) + table.sum(axis=1)
    return counts
