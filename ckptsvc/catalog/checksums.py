"""The CRC-32 values that a checkpoint recorded for ranges of its files."""

from array import array
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from typing import NamedTuple


class Extent(NamedTuple):
    """A range of bytes in a file that has one CRC."""

    start: int
    stop: int
    crc: int


class Checksums:
    """The extents of one file. They do not overlap. Stored in arrays, as each rank can have one for every tensor."""

    __slots__ = ("_crcs", "_starts", "_stops")
    is_blockwise = False  # whether the extents are small blocks, which are cheap to read in full for a check

    def __init__(self, extents: Iterable[tuple[int, int, int]]) -> None:
        ordered = sorted(extents)
        self._starts = array("q", [start for start, _, _ in ordered])
        self._stops = array("q", [stop for _, stop, _ in ordered])
        self._crcs = array("I", [crc for _, _, crc in ordered])

    def __len__(self) -> int:
        return len(self._crcs)

    def __getitem__(self, index: int) -> Extent:
        return Extent(self._starts[index], self._stops[index], self._crcs[index])

    def touching(self, start: int, stop: int) -> Iterator[int]:
        """The indices of the extents that share a byte with this range."""
        index = bisect_right(self._stops, start)
        while index < len(self._starts) and self._starts[index] < stop:
            yield index
            index += 1


class BlockChecksums(Checksums):
    """A CRC for every `block_size` bytes of a file. The last block may be shorter."""

    __slots__ = ("_block_size", "_file_size")
    is_blockwise = True

    def __init__(self, file_size: int, block_size: int, crcs: "array[int]") -> None:
        self._file_size = file_size
        self._block_size = block_size
        self._crcs = crcs

    def __getitem__(self, index: int) -> Extent:
        start = index * self._block_size
        return Extent(start, min(start + self._block_size, self._file_size), self._crcs[index])

    def touching(self, start: int, stop: int) -> Iterator[int]:
        return iter(range(start // self._block_size, -(-stop // self._block_size) if start < stop else 0))
