"""Dividing ZeRO 3 tensors so that a bucket gets large requests, for jobs that read several tensors side by side.

In a tensor's own order, each request is for one small partition. So a batch takes many neighbouring tensors from a few
ranks, and the next batch takes them from the following ranks. Each tensor's elements still come in ascending order.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

from ..catalog import EvenSplit, Partitions, Tensor
from ..storage import urls

Key = TypeVar("Key")

_MANY_RANKS = 8
_REQUEST_BYTES = 2 << 20
_BATCH_BYTES = 28 << 20  # a reader prefetches up to 32 MiB
_MOST_TENSORS_IN_A_REQUEST = 1024


class _Member(NamedTuple):
    position: int  # in each rank's buffer. Like `length` and `numel`, it counts elements
    length: int  # of a partition
    numel: int
    size: int  # the bytes of one element
    total_size: int  # of one element of each tensor that is read with it
    number: int  # of its key


class RankOrder(Generic[Key]):
    def __init__(self) -> None:
        self._keys: list[Key] = []
        self._members: dict[Partitions, list[_Member]] = {}

    def add(self, key: Key, tensors: Sequence[Tensor]) -> bool:
        """False if none of these equally long tensors has small partitions in many files of a bucket."""
        for tensor in tensors:
            layout, size = tensor.layout, tensor.dtype.size
            if type(layout) is not EvenSplit or len(layout.partitions.files) < _MANY_RANKS:
                continue
            if tensor.numel and layout.length * size < _REQUEST_BYTES and urls.is_url(layout.partitions.files[0].path):
                total_size = sum(other.dtype.size for other in tensors)
                member = _Member(layout.position, layout.length, tensor.numel, size, total_size, len(self._keys))
                self._members.setdefault(layout.partitions, []).append(member)
                self._keys.append(key)
                return True
        return False

    def batches(self) -> Iterator[list[tuple[Key, int, int]]]:
        """Each batch lists the element ranges to read together."""
        for partitions, members in self._members.items():
            for window in _neighbours(members):
                step = max(1, _BATCH_BYTES // sum(member.length * member.total_size for member in window))
                for rank in range(0, len(partitions.files), step):
                    yield [
                        (self._keys[member.number], start, min(member.numel, start + step * member.length))
                        for member in window
                        if (start := rank * member.length) < member.numel
                    ]


def _neighbours(members: list[_Member]) -> Iterator[list[_Member]]:
    window: list[_Member] = []
    width = 0
    for member in sorted(members):
        window.append(member)
        width += member.length * member.size
        if width >= _REQUEST_BYTES or len(window) == _MOST_TENSORS_IN_A_REQUEST:
            yield window
            window, width = [], 0
    if window:
        yield window
