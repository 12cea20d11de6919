"""Reading the small partitions of neighbouring ZeRO 3 tensors together.

On 1,024 ranks, a small tensor has 1,024 partitions of a few bytes, and one read for each would be slow. On every rank
the next tensor's partition comes right after it, so one read for each rank can serve many tensors.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from operator import itemgetter

from ..catalog import EvenSplit, Partitions, Tensor
from ..storage import File

_SMALL_PARTITION_BYTES = 16 << 10  # copying this many bytes takes about as long as a separate read
_LARGEST_GAP = 8 << 10
_LARGEST_READ = 1 << 20

ElementRange = tuple[Tensor, int, int]  # elements start to stop
# An element range in bytes: where the tensor's partition begins in each rank's buffer, the partition's length, the
# start and stop of the wanted bytes of the full tensor, and the range's number. There are too many for named tuples.
_Member = tuple[int, int, int, int, int]


class CoalescedRead:
    """Its members are sorted by their place in the ranks' buffers, and do not overlap."""

    def __init__(self, partitions: Partitions, members: list[_Member]) -> None:
        self._partitions = partitions
        self._members = members
        self._ranks = [range(start // length, (stop - 1) // length + 1) for _, length, start, stop, _ in members]

    def ranges(self) -> Iterator[tuple[File, int, int]]:
        """The (file, offset, size) that `gather` reads."""
        for rank, left, right in self._range_on_each_rank():
            yield self._partitions.files[rank], self._partitions.offsets[rank] + left, right - left

    def gather(self, read: Callable[[File, int, memoryview], None]) -> Iterator[tuple[int, bytearray]]:
        """The number of each element range, and its bytes."""
        members, origin = self._members, self._members[0][0]
        buffer = memoryview(bytearray(members[-1][0] + members[-1][1] - origin))
        partitions = [buffer[left - origin : left - origin + length] for left, length, _, _, _ in members]
        targets = [bytearray() for _ in members]
        files, offsets = self._partitions.files, self._partitions.offsets
        for rank, left, right in self._range_on_each_rank():
            read(files[rank], offsets[rank] + left, buffer[left - origin : right - origin])
            for ranks, partition, joined in zip(self._ranks, partitions, targets, strict=True):
                if rank in ranks:
                    joined += partition
        for (_, length, start, stop, number), joined in zip(members, targets, strict=True):
            skipped = start % length
            yield number, joined[skipped : skipped + stop - start]

    def _range_on_each_rank(self) -> Iterator[tuple[int, int, int]]:
        """From the first wanted byte to the last and no further, so that consecutive blocks read no byte twice."""
        members, ranks = self._members, self._ranks
        indices, distinct = range(len(members)), set(ranks)
        for rank in range(min(found.start for found in distinct), max(found.stop for found in distinct)):
            if (first := next((index for index in indices if rank in ranks[index]), None)) is not None:
                left, length, start, _, _ = members[first]
                begin = left + max(0, start - rank * length)
                left, length, _, stop, _ = members[next(index for index in reversed(indices) if rank in ranks[index])]
                yield rank, begin, left + min(length, stop - rank * length)


def small_partition_count(tensor: Tensor) -> int:
    """The number of partitions of a ZeRO 3 tensor whose partitions are small, and 0 for any other tensor."""
    layout = tensor.layout
    if type(layout) is EvenSplit and 0 < layout.length * tensor.dtype.size <= _SMALL_PARTITION_BYTES:
        return -(-tensor.numel // layout.length)
    return 0


def coalesce(ranges: Sequence[ElementRange]) -> tuple[list[CoalescedRead], list[ElementRange]]:
    """The coalesced reads, and the ranges that are better read separately. A range's number is its index."""
    separate: list[ElementRange] = []
    candidates: defaultdict[Partitions, list[_Member]] = defaultdict(list)
    for number, (tensor, start, stop) in enumerate(ranges):
        layout, size = tensor.layout, tensor.dtype.size
        if type(layout) is EvenSplit and start < stop and (length := layout.length * size) <= _SMALL_PARTITION_BYTES:
            candidates[layout.partitions].append((layout.position * size, length, start * size, stop * size, number))
        else:
            separate.append(ranges[number])
    coalesced = []
    for partitions, members in candidates.items():
        for group in _group_neighbours(members):
            if len(group) > 1:
                coalesced.append(CoalescedRead(partitions, group))
            else:
                separate.append(ranges[group[0][-1]])
    return coalesced, separate


def _group_neighbours(members: list[_Member]) -> list[list[_Member]]:
    groups: list[list[_Member]] = []
    origin = end = 0
    for member in sorted(members, key=itemgetter(0)):
        left, right = member[0], member[0] + member[1]
        if groups and 0 <= left - end <= _LARGEST_GAP and right - origin <= _LARGEST_READ:
            groups[-1].append(member)
        else:
            groups.append([member])
            origin = left
        end = right
    return groups
