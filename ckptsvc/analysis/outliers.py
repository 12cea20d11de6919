"""The outlier score: how far a tensor's peak is above that of similar tensors."""

from __future__ import annotations

import math
import re
from array import array
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache, partial
from itertools import chain
from statistics import median_low  # the lower of two, so that one tensor of a pair can stand out

from ..catalog import Tensor

_SMALLEST_GROUP = 3
_STD_PER_MEDIAN_DEVIATION = 1.4826  # in a normal distribution
_SMALLEST_SPREAD = 0.25  # so that a small excess scores low even if all other tensors are equal
_NUMBER = re.compile(r"[0-9]+")


@lru_cache(maxsize=1)  # a parameter's states come one after another
def _group_of(name: str) -> tuple[str, bool]:
    return _NUMBER.sub("#", name), name.endswith("bias")


class OutlierScores:
    """A score is log(peak) minus the median of the tensor's group, in robust standard deviations.

    A group is the tensors whose names differ only in numbers, such as one projection in every layer. Each state has
    its own standard deviation, because moments vary far more between layers than weights do.
    """

    def __init__(self) -> None:
        self._log_peaks = array("d")
        # Indices into _log_peaks: by state, then by kind (number of dimensions, is a bias), then by group.
        self._groups: dict[str, dict[tuple[int, bool], dict[str, array[int]]]]
        self._groups = defaultdict(partial(defaultdict, partial(defaultdict, partial(array, "q"))))

    def add(self, name: str, state: str, tensor: Tensor, peak: float | None) -> None:
        if peak and tensor.dtype.is_float:
            group, is_bias = _group_of(name)
            self._groups[state][len(tensor.shape), is_bias][group].append(len(self._log_peaks))
        self._log_peaks.append(math.log(peak or 1))

    def scores(self) -> Sequence[float]:
        """In the order of the calls to `add`. NaN for a tensor without a score."""
        scores = array("d", [math.nan]) * len(self._log_peaks)
        for kinds in self._groups.values():
            members = array("q", chain.from_iterable(group for groups in kinds.values() for group in groups.values()))
            for groups in kinds.values():
                for group, baseline in self._baselines(list(groups.values()), members):
                    for at in group:
                        scores[at] = self._log_peaks[at] - baseline
            spread = max(_STD_PER_MEDIAN_DEVIATION * median_low(abs(scores[at]) for at in members), _SMALLEST_SPREAD)
            for at in members:
                scores[at] /= spread
        return scores

    def _baselines(self, groups: list[Sequence[int]], everyone: Sequence[int]) -> list[tuple[Sequence[int], float]]:
        """A tensor whose group is too small, such as an embedding, is compared with the highest median of its kind."""
        log_peak = self._log_peaks.__getitem__
        baselines = [(group, median_low(map(log_peak, group))) for group in groups if len(group) >= _SMALLEST_GROUP]
        if ungrouped := [at for group in groups if len(group) < _SMALLEST_GROUP for at in group]:
            peers = ungrouped if baselines or len(ungrouped) > 1 else everyone
            baselines.append((ungrouped, max([median_low(map(log_peak, peers)), *(value for _, value in baselines)])))
        return baselines
