"""The differences between two blocks of values."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..errors import UsageError
from ..wording import option
from .arithmetic import dot, rescale, widen
from .scan import Array, Block


@dataclass(frozen=True)
class Tolerance:
    """Two finite values agree if |a - b| <= atol + rtol * |b|."""

    atol: float = 0.0
    rtol: float = 0.0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not 0 <= value < math.inf:
                raise UsageError(f"{option(name)} takes a finite number of at least 0, not {value:g}.", option=name)

    @property
    def exact(self) -> bool:
        return not (self.atol or self.rtol)


class Distance(NamedTuple):
    """The fields from `largest` on cover the elements that are finite on both sides."""

    differing: int = 0
    first: int | None = None
    non_finite: int = 0  # the differing pairs with a NaN or an infinity
    largest: float = 0.0
    norm_a: float = 0.0
    norm_b: float = 0.0
    norm_difference: float = 0.0
    cosine: float = 0.0  # 0 if either norm is 0

    @classmethod
    def of(cls, a: Array, b: Array, tolerance: Tolerance, block: Block) -> Distance:
        if any(values.dtype.kind == "c" or values.dtype == np.float64 for values in (a, b)):
            return cls._of_general(a, b, tolerance, block)
        unequal = np.not_equal(a, b, out=block.scratch("unequal", np.bool_))
        wide_a = widen(a, block)
        aa = dot(wide_a, wide_a)
        if not math.isfinite(aa):
            return cls._of_general(a, b, tolerance, block)
        if not unequal.any():
            return cls(0, None, 0, 0.0, math.sqrt(aa), math.sqrt(aa), 0.0, float(aa > 0))
        wide_b = widen(b, block, "other")
        bb, ab = dot(wide_b, wide_b), dot(wide_a, wide_b)
        if not math.isfinite(bb) or "f" not in (a.dtype.kind, b.dtype.kind):
            return cls._of_general(a, b, tolerance, block)
        differences = np.abs(np.subtract(wide_a, wide_b, out=wide_a), out=wide_a)
        if not tolerance.exact:
            allowed = np.abs(wide_b, out=wide_b)
            allowed *= tolerance.rtol
            allowed += tolerance.atol
            np.greater(differences, allowed, out=unequal)
        norms = math.sqrt(aa), math.sqrt(bb), math.sqrt(dot(differences, differences))
        return cls(
            *_count_and_first(unequal, block),
            0,
            float(differences.max()),
            *norms,
            _ratio_or_zero(ab, norms[0] * norms[1]),
        )

    @classmethod
    def _of_general(cls, a: Array, b: Array, tolerance: Tolerance, block: Block) -> Distance:
        """Slower than `of`, but correct for NaN, complex numbers, and integers or squares too large for float64."""
        finite = np.isfinite(a) & np.isfinite(b)
        unequal = (a != b) & ~(np.isnan(a) & np.isnan(b))
        kind = np.result_type(a, b, np.float64)
        wide_a, wide_b = (np.where(finite, values, 0).astype(kind) for values in (a, b))
        if np.result_type(a, b).kind in "iu":
            differences = (np.maximum(a, b).astype(np.uint64) - np.minimum(a, b).astype(np.uint64)).astype(np.float64)
        else:
            differences = np.abs(wide_a - wide_b)
        if not tolerance.exact:
            unequal &= ~finite | (differences > tolerance.atol + tolerance.rtol * np.abs(wide_b))
        x, y = wide_a.view(np.float64), wide_b.view(np.float64)
        non_finite = int(np.count_nonzero(unequal & ~finite))
        largest = float(differences.max(initial=0))
        units = [rescale(values, float(np.abs(values).max(initial=0))) for values in (x, y, differences)]
        roots = [math.sqrt(dot(values, values)) for values in (x, y, differences)]
        norm_a, norm_b, norm_difference = (root * unit for root, unit in zip(roots, units, strict=True))
        cosine = _ratio_or_zero(dot(x, y), roots[0] * roots[1])
        return cls(*_count_and_first(unequal, block), non_finite, largest, norm_a, norm_b, norm_difference, cosine)

    def merged(self, later: Distance) -> Distance:
        norm_a, norm_b = math.hypot(self.norm_a, later.norm_a), math.hypot(self.norm_b, later.norm_b)
        return Distance(
            self.differing + later.differing,
            later.first if self.first is None else self.first,
            self.non_finite + later.non_finite,
            max(self.largest, later.largest),
            norm_a,
            norm_b,
            math.hypot(self.norm_difference, later.norm_difference),
            sum(
                part.cosine * _ratio_or_zero(part.norm_a, norm_a) * _ratio_or_zero(part.norm_b, norm_b)
                for part in (self, later)
            ),
        )


def _ratio_or_zero(numerator: float, denominator: float) -> float:
    return numerator / denominator if denominator else 0.0


def _count_and_first(mask: Array, block: Block) -> tuple[int, int | None]:
    count = int(np.count_nonzero(mask))
    return count, block.start + int(mask.argmax()) if count else None
