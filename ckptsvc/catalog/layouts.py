"""Where a tensor's elements are stored.

A layout is a rule that yields fragments on demand, so a tensor costs the same memory on 2 ranks as on 1,024.
A Tensor checks when it is built that its layout covers each element once and stays inside its files.
Neither is changed afterwards. They are not declared frozen, because that makes each three times as slow to build.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from ..storage import File, damaged
from .boxes import Box, coordinates, dot, span
from .dtypes import DType


class Fragment(NamedTuple):
    """Elements `start` to `stop` of a tensor in row-major order, stored contiguously in `file` from byte `offset`.

    With `strides` (in elements, as in torch) they are not contiguous, and `offset` is that of the tensor's element 0.
    With a `box`, the range, the strides and element 0 all refer to that block of the tensor.

    The repr of a fragment is hashed into ETags, so its fields must not change.
    """

    start: int
    stop: int
    file: File
    offset: int
    strides: tuple[int, ...] | None = None
    box: Box | None = None


class Layout(Protocol):
    def fragments(self, start: int, stop: int, item_size: int) -> Iterator[Fragment]:
        """The fragments that make up a non-empty range of elements. Those without a box come in order."""

    def check(self, shape: tuple[int, ...], item_size: int) -> None:
        """Raise unless a non-empty tensor of this shape fits inside the files."""


@dataclass(unsafe_hash=True, slots=True)
class Tensor:
    shape: tuple[int, ...]
    dtype: DType
    layout: Layout

    def __post_init__(self) -> None:
        if 0 not in self.shape:
            self.layout.check(self.shape, self.dtype.size)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def fragments(self, start: int = 0, stop: int | None = None) -> Iterator[Fragment]:
        stop = self.numel if stop is None else stop
        return self.layout.fragments(start, stop, self.dtype.size) if start < stop else iter(())

    def rank_of(self, element: int) -> int | None:
        """The rank whose file holds the element at this row-major position."""
        if type(layout := self.layout) is EvenSplit:  # `stats` asks for every tensor
            return layout.partitions.files[element // layout.length].rank
        return self.locate(element)[0].rank

    def locate(self, element: int) -> tuple[File, int]:
        """The file and byte offset of the element at this row-major position."""
        start, _, file, offset, strides, box = next(self.fragments(element, element + 1))
        if strides is not None:
            offset += dot(coordinates(start, box.shape if box else self.shape), strides) * self.dtype.size
        return file, offset


@dataclass(unsafe_hash=True, slots=True)
class SingleFile:
    """The tensor is stored in one file. `strides` is None if it is contiguous."""

    file: File
    offset: int
    strides: tuple[int, ...] | None = None

    def fragments(self, start: int, stop: int, item_size: int) -> Iterator[Fragment]:
        skipped = start * item_size if self.strides is None else 0
        yield Fragment(start, stop, self.file, self.offset + skipped, self.strides)

    def check(self, shape: tuple[int, ...], item_size: int) -> None:
        stored = span(shape, self.strides) if self.strides else math.prod(shape)
        _check_inside(self.file, self.offset, stored * item_size)


class Partitions:
    """One flat buffer on each rank: `sizes[r]` bytes from `offsets[r]` of `files[r]`. Many tensors share one."""

    __slots__ = ("files", "offsets", "sizes", "smallest")

    def __init__(self, files: Sequence[File], offsets: Sequence[int], sizes: Sequence[int]) -> None:
        for file, offset, size in zip(files, offsets, sizes, strict=True):
            _check_inside(file, offset, size)
        self.files = files
        self.offsets = offsets
        self.sizes = sizes
        self.smallest = min(sizes)

    def require(self, rank: int, size: int) -> None:
        if rank >= len(self.files):
            raise damaged(self.files[-1], "is the last shard, but the parameters go on past its end", "shard_mismatch")
        if self.sizes[rank] < size:
            raise damaged(self.files[rank], "holds fewer elements than the parameters need", "shard_mismatch")


@dataclass(unsafe_hash=True, slots=True)
class Concatenated:
    """ZeRO 1 and 2: the ranks' buffers of `length` elements form one flat buffer. The tensor starts at `position`."""

    partitions: Partitions
    length: int
    position: int

    def fragments(self, start: int, stop: int, item_size: int) -> Iterator[Fragment]:
        while start < stop:
            rank, index = divmod(self.position + start, self.length)
            end = min(stop, start + self.length - index)
            yield Fragment(start, end, self.partitions.files[rank], self.partitions.offsets[rank] + index * item_size)
            start = end

    def check(self, shape: tuple[int, ...], item_size: int) -> None:
        end = self.position + math.prod(shape)
        for rank in range(self.position // self.length, (end - 1) // self.length + 1):
            self.partitions.require(rank, min(self.length, end - rank * self.length) * item_size)


def partition_numel(numel: int, ranks: int) -> int:
    """How many elements each rank holds of a tensor that is split evenly, padding included."""
    return -(-numel // ranks)


@dataclass(unsafe_hash=True, slots=True)
class EvenSplit:
    """ZeRO 3: the tensor is padded and split into partitions of `length` elements.

    Rank r holds partition r, at `position` in its buffer.
    """

    partitions: Partitions
    length: int
    position: int

    def fragments(self, start: int, stop: int, item_size: int) -> Iterator[Fragment]:
        while start < stop:
            rank, index = divmod(start, self.length)
            end = min(stop, start + self.length - index)
            offset = self.partitions.offsets[rank] + (self.position + index) * item_size
            yield Fragment(start, end, self.partitions.files[rank], offset)
            start = end

    def check(self, shape: tuple[int, ...], item_size: int) -> None:
        numel, partitions = math.prod(shape), self.partitions
        all_are_long_enough = partitions.smallest >= (self.position + self.length) * item_size
        if all_are_long_enough and numel <= self.length * len(partitions.files):
            return
        last_rank = (numel - 1) // self.length
        for rank in range(last_rank if all_are_long_enough else 0, last_rank + 1):
            partitions.require(rank, (self.position + min(self.length, numel - rank * self.length)) * item_size)


def _check_inside(file: File, offset: int, size: int) -> None:
    if offset < 0 or offset + size > file.size:
        raise damaged(file, f"is cut short: it has {file.size:,} bytes of at least {offset + size:,}", "file_cut")
