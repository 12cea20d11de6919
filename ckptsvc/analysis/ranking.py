"""The orders in which `stats` lists tensors. Every command's parser loads this module, so it imports numpy late."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, get_args

from ..errors import UsageError
from ..sorting import natural_key
from ..wording import some
from .rows import column, in_order

if TYPE_CHECKING:
    from .stats import TensorStats

Order = Literal["outlier", "peak", "norm", "std", "zeros", "update", "name", "model"]
ORDERS = get_args(Order)
_FIELDS = {"zeros": "zero_share", "update": "update_ratio"}  # where an order is not named after its field


def check_order(order: str) -> None:
    if order not in ORDERS:
        raise UsageError(f"There is no order {order!r}. Sort by one of: {some(ORDERS)}.", option="sort")


def ranked(rows: Sequence[TensorStats], order: str) -> Sequence[TensorStats]:
    """When sorting by a statistic, tensors with a NaN or an infinity come first, and then the largest values."""
    if order == "model":
        return rows
    values = column(rows, _FIELDS.get(order, order))
    if order == "name":
        return in_order(rows, sorted(range(len(rows)), key=list(map(natural_key, values)).__getitem__))
    import numpy as np  # lists of 150,000 keys and indices would set the peak memory of `stats`

    keys = np.fromiter((np.inf if value is None else -value for value in values), float)
    is_finite = np.fromiter((first is None for first in column(rows, "non_finite_index")), bool)
    return in_order(rows, np.lexsort((keys, is_finite)).data)
