"""A tensor's chunks as a sequence of tiles, which are built only when they are asked for."""

from __future__ import annotations

from array import array
from collections.abc import Callable

from ...catalog import Box, DType, SingleFile, Tensor, Tile
from ...storage import File


class LocatedChunks:
    """Chunks whose headers were read. It keeps 24 bytes for each."""

    __slots__ = ("_boxes", "_dtype", "_files", "_offsets", "_strides")

    def __init__(self, boxes: tuple[Box, ...], dtype: DType) -> None:
        self._boxes, self._dtype = boxes, dtype
        self._files: list[File] = []
        self._offsets = array("q")
        self._strides: list[tuple[int, ...] | None] = []

    def append(self, file: File, offset: int, strides: tuple[int, ...] | None) -> None:
        self._files.append(file)
        self._offsets.append(offset)
        self._strides.append(strides)

    def __getitem__(self, number: int) -> Tile:
        box, stored = self._boxes[number], SingleFile(self._files[number], self._offsets[number], self._strides[number])
        return Tile(box, Tensor(box.shape, self._dtype, stored), (0,) * len(box.shape))


class UnreadChunks:
    """Chunks whose headers are read on first use. They have no checksums, so they serve only for descriptions."""

    __slots__ = ("_locate", "_tiles")

    def __init__(self, locate: Callable[[int], Tile]) -> None:
        self._locate = locate
        self._tiles: dict[int, Tile] = {}

    def __getitem__(self, number: int) -> Tile:
        if number not in self._tiles:
            self._tiles[number] = self._locate(number)
        return self._tiles[number]
