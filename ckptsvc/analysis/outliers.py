"""Ranking tensors so that the suspicious ones come first. Imports little, since every command's parser loads it."""

from __future__ import annotations

import math
import re
from array import array
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Literal

from ..errors import UsageError
from ..sorting import natural_key
from ..wording import some
from .rows import sorted_rows

if TYPE_CHECKING:
    from .stats import TensorStats

Order = Literal["outlier", "peak", "norm", "std", "zeros", "update", "name", "model"]
_FIGURES: dict[str, Callable[[TensorStats], float | None]] = {
    "outlier": lambda row: row.outlier,
    "peak": lambda row: row.peak,
    "norm": lambda row: row.norm,
    "std": lambda row: row.std,
    "zeros": lambda row: row.zero_share,
    "update": lambda row: row.update_ratio,
}
ORDERS = (*_FIGURES, "name", "model")
_FEWEST_PEERS = 3
_DEVIATIONS_PER_MEDIAN = 1.4826
_LEAST_SPREAD = 0.25  # among tensors that are all alike, a slight excess is still slight
_NUMBER = re.compile(r"[0-9]+")


class Peers:
    """Scores how far each peak stands above its peers', in robust standard deviations of the logarithm.

    The deviation is each state's own, since moments vary far more from layer to layer than weights do.
    """

    def __init__(self) -> None:
        self._levels = array("d")
        # The numbers of the rows: by state, by kind of tensor, and by name but for the numbers in it.
        self._families: dict[str, dict[tuple[int, bool], dict[str, array[int]]]] = {}

    def add(self, row: TensorStats) -> None:
        if row.peak and "float" in row.dtype:
            kin = self._families.setdefault(row.state, {}).setdefault((len(row.shape), row.name.endswith("bias")), {})
            kin.setdefault(_NUMBER.sub("#", row.name), array("q")).append(len(self._levels))
        self._levels.append(math.log(row.peak or 1))

    def scores(self) -> Sequence[float]:
        """In the order of the rows, with NaN for one that has none."""
        scores = array("d", [math.nan]) * len(self._levels)
        for kinds in self._families.values():
            members = [at for kin in kinds.values() for family in kin.values() for at in family]
            for kin in kinds.values():
                for family, usual in self._usual_levels(list(kin.values()), members):
                    for at in family:
                        scores[at] = self._levels[at] - usual
            spread = max(_DEVIATIONS_PER_MEDIAN * _median(abs(scores[at]) for at in members), _LEAST_SPREAD)
            for at in members:
                scores[at] /= spread
        return scores

    def _usual_levels(self, kin: list[Sequence[int]], everyone: Sequence[int]) -> list[tuple[Sequence[int], float]]:
        """One with too few peers, such as an embedding, is held against the highest usual peak of its kind."""
        level = self._levels.__getitem__
        usual = [(family, _median(map(level, family))) for family in kin if len(family) >= _FEWEST_PEERS]
        if loners := [at for family in kin if len(family) < _FEWEST_PEERS for at in family]:
            peers = loners if usual or len(loners) > 1 else everyone
            usual.append((loners, max([_median(map(level, peers)), *(value for _, value in usual)])))
        return usual


def _median(values: Iterable[float]) -> float:
    """The lower of two, so that one of a pair can stand out."""
    ordered = sorted(values)
    return ordered[(len(ordered) - 1) // 2]


def check_order(order: str) -> None:
    if order not in ORDERS:
        raise UsageError(f"There is no order {order!r}. Sort by one of: {some(ORDERS)}.")


def ranked(rows: Sequence[TensorStats], order: str) -> Sequence[TensorStats]:
    """By a figure, tensors with values that are not finite come first, and then the largest figure."""
    if order == "model":
        return rows
    if order == "name":
        return sorted_rows(rows, lambda row: natural_key(row.name))
    figure = _FIGURES[order]
    return sorted_rows(
        rows, lambda row: (not (row.nan_count or row.inf_count), figure(row) is None, -(figure(row) or 0))
    )
