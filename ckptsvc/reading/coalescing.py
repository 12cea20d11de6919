"""Reading the small partitions of neighbouring ZeRO 3 tensors together.

On 1,024 ranks, a small tensor has 1,024 partitions of a few bytes, and one read for each would be slow. On every rank
the next tensor's partition comes right after it, so one read for each rank can serve many tensors.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from ..catalog import EvenSplit, Partitions, Tensor
from ..storage import File

_SMALL_PARTITION_BYTES = 16 << 10  # copying this many bytes takes about as long as a separate read
_LARGEST_GAP = 8 << 10
_LARGEST_READ = 1 << 20

ElementRange = tuple[Tensor, int, int]  # elements start to stop


class _Member(NamedTuple):
    """An element range in bytes."""

    left: int  # where the tensor's partition begins and ends in each rank's buffer
    right: int
    start: int  # the wanted bytes of the full tensor
    stop: int
    ranks: range
    elements: ElementRange


class CoalescedRead:
    """Its members are sorted by their place in the ranks' buffers, and do not overlap."""

    def __init__(self, partitions: Partitions, members: list[_Member]) -> None:
        self._partitions = partitions
        self._members = members

    def ranges(self) -> Iterator[tuple[File, int, int]]:
        """The (file, offset, size) that `gather` reads."""
        for rank, left, right in self._range_on_each_rank():
            yield self._partitions.files[rank], self._partitions.offsets[rank] + left, right - left

    def gather(self, read: Callable[[File, int, memoryview], None]) -> Iterator[tuple[ElementRange, memoryview]]:
        origin = self._members[0].left
        buffer = memoryview(bytearray(self._members[-1].right - origin))
        targets = [(m.ranks, buffer[m.left - origin : m.right - origin], bytearray()) for m in self._members]
        files, offsets = self._partitions.files, self._partitions.offsets
        for rank, left, right in self._range_on_each_rank():
            read(files[rank], offsets[rank] + left, buffer[left - origin : right - origin])
            for ranks, partition, joined in targets:
                if rank in ranks:
                    joined += partition
        for member, (_, partition, joined) in zip(self._members, targets, strict=True):
            skipped = member.start % len(partition)
            yield member.elements, memoryview(joined)[skipped : skipped + member.stop - member.start]

    def _range_on_each_rank(self) -> Iterator[tuple[int, int, int]]:
        """From the first wanted byte to the last and no further, so that consecutive blocks read no byte twice."""
        members = self._members
        for rank in range(min(m.ranks.start for m in members), max(m.ranks.stop for m in members)):
            if first := next((member for member in members if rank in member.ranks), None):
                last = next(member for member in reversed(members) if rank in member.ranks)
                before = max(0, first.start - rank * (first.right - first.left))
                after = max(0, (rank + 1) * (last.right - last.left) - last.stop)
                yield rank, first.left + before, last.right - after


def small_partition_count(tensor: Tensor) -> int:
    """The number of partitions of a ZeRO 3 tensor whose partitions are small, and 0 for any other tensor."""
    layout = tensor.layout
    if type(layout) is EvenSplit and 0 < layout.length * tensor.dtype.size <= _SMALL_PARTITION_BYTES:
        return -(-tensor.numel // layout.length)
    return 0


def coalesce(ranges: Iterable[ElementRange]) -> tuple[list[CoalescedRead], list[ElementRange]]:
    """The coalesced reads, and the ranges that are better read separately."""
    separate: list[ElementRange] = []
    candidates: dict[Partitions, list[_Member]] = {}
    for elements in ranges:
        tensor, start, stop = elements
        layout, size = tensor.layout, tensor.dtype.size
        if type(layout) is EvenSplit and start < stop and small_partition_count(tensor):
            left, ranks = layout.position * size, range(start // layout.length, (stop - 1) // layout.length + 1)
            member = _Member(left, left + layout.length * size, start * size, stop * size, ranks, elements)
            candidates.setdefault(layout.partitions, []).append(member)
        else:
            separate.append(elements)
    coalesced = []
    for partitions, members in candidates.items():
        for group in _group_neighbours(members):
            if len(group) > 1:
                coalesced.append(CoalescedRead(partitions, group))
            else:
                separate.append(group[0].elements)
    return coalesced, separate


def _group_neighbours(members: list[_Member]) -> list[list[_Member]]:
    groups: list[list[_Member]] = []
    for member in sorted(members, key=lambda member: member.left):
        near = groups and 0 <= member.left - groups[-1][-1].right <= _LARGEST_GAP
        if near and member.right - groups[-1][0].left <= _LARGEST_READ:
            groups[-1].append(member)
        else:
            groups.append([member])
    return groups
