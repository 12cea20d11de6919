"""Where each chunk lies, kept in arrays: a run of 256 ranks and 3,000 tensors has 768,000 chunks."""

from __future__ import annotations

from array import array
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from ...catalog import Box
from ...catalog.boxes import Shape

DataFile = tuple[str, bool]  # its name, and whether the chunk is compressed


class Location(NamedTuple):
    name: str
    offset: int
    length: int
    is_compressed: bool = False


class ChunkList(NamedTuple):
    """The chunks of one entry that are not empty. Entries that are split alike share one tuple of boxes."""

    boxes: tuple[Box, ...] = ()
    files: Sequence[DataFile] = ()
    offsets: Sequence[int] = ()
    lengths: Sequence[int] = ()

    @classmethod
    def of(cls, chunks: Mapping[Box, Location]) -> ChunkList:
        places = chunks.values()
        files = [(place.name, place.is_compressed) for place in places]
        return cls(tuple(chunks), files, [place.offset for place in places], [place.length for place in places])

    def location(self, number: int) -> Location:
        name, is_compressed = self.files[number]
        return Location(name, self.offsets[number], self.lengths[number], is_compressed)

    def items(self) -> Iterator[tuple[Box, Location]]:
        return zip(self.boxes, map(self.location, range(len(self.boxes))), strict=True)


class Places:
    """The metadata's `storage_data`."""

    def __init__(self) -> None:
        # By an entry's key, four numbers for each chunk: those of its corner and its file, its offset and its length.
        self.rows: defaultdict[str, array[int]] = defaultdict(partial(array, "q"))
        self._corners: dict[Shape, int] = {}
        self._file_numbers: dict[DataFile, int] = {}
        self._files: list[DataFile] = []
        self._grids: dict[tuple[Box, ...], tuple[tuple[Box, ...], array[int]]] = {}

    def corner_number(self, corner: Shape) -> int:
        return self._corners.setdefault(corner, len(self._corners))

    def file_number(self, name: str, is_compressed: bool = False) -> int:
        file = (name, is_compressed)
        if file not in self._file_numbers:
            if "/" in name or not name.isprintable():
                raise ValueError
            self._file_numbers[file] = len(self._files)
            self._files.append(file)
        return self._file_numbers[file]

    def take(self, key: str, listed: tuple[Box, ...]) -> ChunkList:
        """Remove an entry's rows and return its chunks. Raises KeyError if one of the boxes has no place."""
        if (grid := self._grids.get(listed)) is None:
            boxes = tuple(dict.fromkeys(box for box in listed if 0 not in box.shape))
            grid = self._grids[listed] = boxes, array("q", (self._corners[box.corner] for box in boxes))
        boxes, corners = grid
        rows = self.rows.pop(key, array("q"))
        columns = [rows[1::4], rows[2::4], rows[3::4]]
        if rows[::4] != corners:
            row_of = {corner: row for row, corner in enumerate(rows[::4])}
            order = [row_of[corner] for corner in corners]
            columns = [array("q", map(column.__getitem__, order)) for column in columns]
        return ChunkList(boxes, list(map(self._files.__getitem__, columns[0])), columns[1], columns[2])
