"""The orders in which `stats` lists tensors. Every command's parser loads this module, so it must not import numpy."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, get_args

from ..errors import UsageError
from ..sorting import natural_key
from ..wording import some
from .rows import sorted_rows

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

    def by_statistic(row: TensorStats) -> tuple[bool, bool, float]:
        value = getattr(row, _FIELDS.get(order, order))
        return not (row.nan_count or row.inf_count), value is None, -(value or 0)

    if order == "model":
        return rows
    return sorted_rows(rows, (lambda row: natural_key(row.name)) if order == "name" else by_statistic)
