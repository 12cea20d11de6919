"""Sums in float64, and numbers that JSON can hold."""

import math

import numpy as np

from .scan import Array, Block

_BATCH = 256
LONGEST_PLAIN_DOT = 8192


def widen(values: Array, block: Block, name: str = "wide") -> Array:
    wide = block.scratch(name, np.float64)[: len(values)]
    np.copyto(wide, values)
    return wide


def rescale(wide: Array, peak: float) -> float:
    """Divide float64 values in place, if their squares would overflow or underflow. Returns the divisor."""
    if 1e-100 < peak < 1e100 or not 0 < peak < math.inf:
        return 1.0
    unit = math.ldexp(0.5, math.frexp(peak)[1])
    wide /= unit
    return unit


def dot(a: Array, b: Array) -> float:
    """Computed in short batches: for a long vector BLAS starts its own threads, which compete with the scan's."""
    if len(a) <= LONGEST_PLAIN_DOT:
        return float(np.dot(a, b))
    body = len(a) - len(a) % _BATCH
    sums = np.matmul(a[:body].reshape(-1, 1, _BATCH), b[:body].reshape(-1, _BATCH, 1))
    return float(sums.sum(dtype=np.float64)) + (float(np.dot(a[body:], b[body:])) if body < len(a) else 0.0)


def squares_of_rows(rows: Array) -> Array:
    """`dot(row, row)` for each row, which must not be longer than LONGEST_PLAIN_DOT."""
    sums: Array = np.matmul(rows[:, None, :], rows[:, :, None])
    return sums.ravel()


def finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def ratio(numerator: float, denominator: float) -> float | None:
    return finite(numerator / denominator) if 0 < denominator < math.inf else None
