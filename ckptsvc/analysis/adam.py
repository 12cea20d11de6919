"""The Adam update that follows from the stored moments: lr * m̂ / (√v̂ + eps), without weight decay."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ..catalog import WEIGHT, Catalog, Json, Parameter
from .arithmetic import dot, squares_of_rows
from .scan import Array, Block

FIRST_MOMENT = "exp_avg"
# Hyperparameters that mark LAMB, NAdam and Adafactor, which have Adam's states but another update rule.
_OTHER_RULES = ("max_coeff", "use_nvlamb", "momentum_decay", "clip_threshold")


@dataclass(frozen=True)
class AdamUpdate:
    """Its norm is `scale` times that of m / (√v + eps), with the bias corrections folded into `scale` and `eps`."""

    second_moment: str
    scale: float
    eps: float

    @classmethod
    def of(cls, catalog: Catalog, parameter: Parameter) -> AdamUpdate | None:
        """None for another optimizer, or if the checkpoint lacks its settings."""
        settings = catalog.hyperparameters(parameter)
        second = "max_exp_avg_sq" if "max_exp_avg_sq" in parameter.states else "exp_avg_sq"
        tensors = [parameter.tensors.get(state) for state in (WEIGHT, FIRST_MOMENT, second)]
        if not all(t is not None and t.dtype.is_float and t.shape == parameter.weight.shape for t in tensors):
            return None
        numbers, step = _numbers(settings), catalog.step_of(parameter)
        if numbers is None or not step or step < 0 or any(key in settings for key in _OTHER_RULES):
            return None
        lr, eps, beta1, beta2 = numbers
        if not settings.get("bias_correction", settings.get("correct_bias", True)):
            return cls(second, lr, eps)
        root = math.sqrt(1 - beta2**step)
        return cls(second, lr * root / (1 - beta1**step), eps * root)

    def squares(self, first: Array, second: Array, block: Block) -> float:
        """The sum of squares of m / (√v + eps). NaN if a moment is NaN or `second` is negative."""
        direction = self._direction(first, second, block.scratch("scaled", second.dtype))
        return _in_range(dot(direction, direction), direction)

    def squares_of_rows(self, first: Array, second: Array) -> list[float]:
        """`squares` of each row."""
        directions = self._direction(first, second, np.empty_like(second))
        return list(map(_in_range, squares_of_rows(directions).tolist(), directions))

    def _direction(self, first: Array, second: Array, out: Array) -> Array:
        np.sqrt(second, out=out)
        out += max(self.eps, float(np.finfo(second.dtype).tiny))
        np.divide(first, out, out=out)
        return out


def _in_range(squares: float, direction: Array) -> float:
    """Sums the squares again in float64, if float32 had too little range for them."""
    if 1e-25 < squares < math.inf:
        return squares
    wide = direction.astype(np.float64)
    return dot(wide, wide)


def _numbers(settings: Mapping[str, Json]) -> tuple[float, float, float, float] | None:
    try:
        lr, eps, beta1, beta2 = map(float, (settings["lr"], settings["eps"], *settings["betas"]))
    except (KeyError, TypeError, ValueError):
        return None
    return (lr, eps, beta1, beta2) if 0 <= beta1 < 1 and 0 <= beta2 < 1 else None
