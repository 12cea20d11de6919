"""Lazy result tables. 50,000 parameters give 150,000 rows, which would take several hundred MB as objects."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import attrgetter
from typing import Any, TypeVar, overload

T = TypeVar("T")


class Rows(Sequence[T]):
    """A read-only list that builds a row from its key each time it is asked for."""

    def __init__(
        self, keys: Sequence[Any], build: Callable[[Any], T], column: Callable[[str], Iterator[Any]] | None = None
    ) -> None:
        """`column` gives one field of every row, faster than building the rows would."""
        self.column = column
        self._keys = keys
        self._build = build

    def __len__(self) -> int:
        return len(self._keys)

    @overload
    def __getitem__(self, index: int) -> T: ...

    @overload
    def __getitem__(self, index: slice) -> Rows[T]: ...

    def __getitem__(self, index: int | slice) -> T | Rows[T]:
        return Rows(self._keys[index], self._build) if isinstance(index, slice) else self._build(self._keys[index])

    def __iter__(self) -> Iterator[T]:
        return map(self._build, self._keys)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Rows | list):
            return NotImplemented
        return len(self) == len(other) and all(a == b for a, b in zip(self, other, strict=True))

    def __repr__(self) -> str:
        return repr(list(self))


def column(rows: Sequence[Any], field: str) -> Iterator[Any]:
    return rows.column(field) if isinstance(rows, Rows) and rows.column else map(attrgetter(field), rows)


def in_order(rows: Sequence[T], indices: Iterable[int]) -> Rows[T]:
    return Rows(array("q", indices), rows.__getitem__)


def sorted_rows(rows: Sequence[T], key: Callable[[T], Any]) -> Rows[T]:
    return in_order(rows, sorted(range(len(rows)), key=lambda at: key(rows[at])))


def headed(head: Sequence[str], rows: Sequence[T], cells: Callable[[T], Sequence[str]]) -> Rows[Sequence[str]]:
    """A table of text: `head`, and then the cells of each row."""
    return Rows(range(len(rows) + 1), lambda at: cells(rows[at - 1]) if at else head)
