"""Reading the small partitions of neighbouring ZeRO 3 tensors together.

On 1,024 ranks, a small tensor has 1,024 partitions of a few bytes, and one read for each would be slow. On every rank
the next tensor's partition comes right after it, so one read for each rank can serve many tensors.
"""

from __future__ import annotations

import struct
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import itemgetter

from ..catalog import EvenSplit, Partitions, Tensor
from ..storage import File

_SMALL_PARTITION_BYTES = 16 << 10  # copying this many bytes takes about as long as a separate read
_LARGEST_GAP = 8 << 10
_LARGEST_READ = 1 << 20
_RANKS_AT_ONCE = 8

ElementRange = tuple[Tensor, int, int]  # elements start to stop
# An element range in bytes: where the tensor's partition begins in each rank's buffer, the partition's length, the
# start and stop of the wanted bytes of the full tensor, and the range's number. There are too many for named tuples.
_Member = tuple[int, int, int, int, int]


class CoalescedRead:
    """Its members are sorted by their place in the ranks' buffers, and do not overlap."""

    def __init__(self, partitions: Partitions, members: list[_Member]) -> None:
        self._partitions = partitions
        self._members = members
        lowest = min([start // length for _, length, start, _, _ in members])
        self._ranks = range(lowest, 1 + max([(stop - 1) // length for _, length, _, stop, _ in members]))

    def ranges(self) -> Iterator[tuple[File, int, int]]:
        """The (file, offset, size) that `gather` reads."""
        for rank in self._ranks:
            if edges := self._edges(rank):
                yield self._partitions.files[rank], self._partitions.offsets[rank] + edges.start, len(edges)

    def gather(self, read: Callable[[File, int, memoryview], None]) -> Iterator[tuple[int, bytearray]]:
        """The number of each element range, and its bytes."""
        members, origin = self._members, self._members[0][0]
        files, offsets = self._partitions.files, self._partitions.offsets
        splitter = _splitter(members)
        buffer = memoryview(bytearray(splitter.size))

        def partitions_on(rank: int) -> tuple[bytes, ...]:
            """Bytes that no member wants are not read, and so are stale."""
            if edges := self._edges(rank):
                read(files[rank], offsets[rank] + edges.start, buffer[edges.start - origin : edges.stop - origin])
            return splitter.unpack(buffer)

        targets = [bytearray() for _ in members]
        for lowest in self._ranks[::_RANKS_AT_ONCE]:
            ranks = range(lowest, min(lowest + _RANKS_AT_ONCE, self._ranks.stop))
            runs = map(b"".join, zip(*map(partitions_on, ranks), strict=True))
            for (_, length, start, stop, _), run, target in zip(members, runs, targets, strict=True):
                if (passed := lowest * length) < stop:
                    target += run[start - passed if start > passed else 0 : stop - passed]
        return zip(map(itemgetter(-1), members), targets, strict=True)

    def _edges(self, rank: int) -> range:
        """From the first wanted byte to the last and no further, so that consecutive blocks read no byte twice."""

        def wanted(members: Iterable[_Member]) -> Iterator[range]:
            for left, length, start, stop, _ in members:
                if start < (rank + 1) * length and rank * length < stop:
                    yield range(left + max(0, start - rank * length), left + min(length, stop - rank * length))

        if not (first := next(wanted(self._members), range(0))):
            return first
        return range(first.start, next(wanted(reversed(self._members))).stop)


def _splitter(members: list[_Member]) -> struct.Struct:
    """Cuts one rank's bytes into the members' partitions, in a single call."""
    fields, end = [], members[0][0]
    for left, length, _, _, _ in members:
        fields.append(f"{length}s" if left == end else f"{left - end}x{length}s")
        end = left + length
    return struct.Struct("".join(fields))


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
