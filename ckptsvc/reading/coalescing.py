"""Reading the short rows of neighbouring tensors together.

Split over 1,024 ranks, a small tensor is 1,024 rows of a few bytes, and a read for each would take all the time. The
next tensor's rows lie right behind them on every rank, so one read for each rank serves a whole band of tensors.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from ..catalog import EvenSplit, Partitions, Tensor
from ..storage import File

# Copying this many bytes takes about as long as a read of its own.
_SHORT_ROW_BYTES = 16 << 10
_WIDEST_GAP = 8 << 10
_WIDEST_BAND = 1 << 20

ElementRange = tuple[Tensor, int, int]  # elements start to stop
ReadBytes = Callable[[File, int, memoryview], None]


class _Rows(NamedTuple):
    """A span in bytes: where its row lies in each partition, and which part of the joined rows is wanted."""

    left: int
    right: int
    start: int
    stop: int
    ranks: range
    span: ElementRange


class Band:
    """Spans in the order of their rows, which do not overlap."""

    def __init__(self, partitions: Partitions, members: list[_Rows]) -> None:
        self._partitions = partitions
        self._members = members

    def ranges(self) -> Iterator[tuple[File, int, int]]:
        """The (file, offset, size) that `gather` reads."""
        for rank, left, right in self._windows():
            yield self._partitions.files[rank], self._partitions.offsets[rank] + left, right - left

    def gather(self, read: ReadBytes) -> Iterator[tuple[ElementRange, memoryview]]:
        origin = self._members[0].left
        window = memoryview(bytearray(self._members[-1].right - origin))
        joined = [(m.ranks, window[m.left - origin : m.right - origin], bytearray()) for m in self._members]
        files, offsets = self._partitions.files, self._partitions.offsets
        for rank, left, right in self._windows():
            read(files[rank], offsets[rank] + left, window[left - origin : right - origin])
            for ranks, row, rows in joined:
                if rank in ranks:
                    rows += row
        for member, (_, row, rows) in zip(self._members, joined, strict=True):
            skipped = member.start % len(row)
            yield member.span, memoryview(rows)[skipped : skipped + member.stop - member.start]

    def _windows(self) -> Iterator[tuple[int, int, int]]:
        """For each rank, from the first byte that is wanted to the last. So the next block's band does not overlap."""
        members = self._members
        for rank in range(min(m.ranks.start for m in members), max(m.ranks.stop for m in members)):
            if first := next((member for member in members if rank in member.ranks), None):
                last = next(member for member in reversed(members) if rank in member.ranks)
                before = max(0, first.start - rank * (first.right - first.left))
                behind = max(0, (rank + 1) * (last.right - last.left) - last.stop)
                yield rank, first.left + before, last.right - behind


def small_partition_count(tensor: Tensor) -> int:
    """How many it has. A tensor that is not split evenly, or whose rows are long, has none."""
    layout = tensor.layout
    if type(layout) is EvenSplit and 0 < layout.length * tensor.dtype.size <= _SHORT_ROW_BYTES:
        return -(-tensor.numel // layout.length)
    return 0


def plan_bands(spans: Iterable[ElementRange]) -> tuple[list[Band], list[ElementRange]]:
    """The bands, and the spans that are best read by themselves."""
    alone: list[ElementRange] = []
    candidates: dict[Partitions, list[_Rows]] = {}
    for span in spans:
        tensor, start, stop = span
        layout, size = tensor.layout, tensor.dtype.size
        if type(layout) is EvenSplit and start < stop and small_partition_count(tensor):
            left, ranks = layout.position * size, range(start // layout.length, (stop - 1) // layout.length + 1)
            rows = _Rows(left, left + layout.length * size, start * size, stop * size, ranks, span)
            candidates.setdefault(layout.partitions, []).append(rows)
        else:
            alone.append(span)
    bands = []
    for partitions, members in candidates.items():
        for neighbours in _neighbours(members):
            if len(neighbours) > 1:
                bands.append(Band(partitions, neighbours))
            else:
                alone.append(neighbours[0].span)
    return bands, alone


def _neighbours(members: list[_Rows]) -> list[list[_Rows]]:
    runs: list[list[_Rows]] = []
    for rows in sorted(members, key=lambda rows: rows.left):
        near = runs and 0 <= rows.left - runs[-1][-1].right <= _WIDEST_GAP
        if near and rows.right - runs[-1][0].left <= _WIDEST_BAND:
            runs[-1].append(rows)
        else:
            runs.append([rows])
    return runs
