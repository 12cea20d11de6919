"""Joining the ranks' shards of a tensor, and naming a file that does not belong with the others."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence

from ...catalog import Tensor, Tile, TilingError, tiled
from ...catalog.boxes import Shape
from ...errors import DamagedCheckpoint
from ...reading import TensorReader
from ...reading.samples import sample
from ...storage import File
from ..errors import wrong_file
from ..torchfile.distributed import LocalShards, Piece, place


def require_agreement(files: Sequence[File], values: Sequence[Hashable], what: str) -> None:
    """Blames a file that the majority contradicts. `what` completes "they differ in"."""
    usual, count = Counter(values).most_common(1)[0]
    if count < len(values):
        odd = next(file for file, value in zip(files, values, strict=True) if value != usual)
        raise not_one_save(odd, files[values.index(usual)], what)


def not_one_save(file: File, other: File, what: str) -> DamagedCheckpoint:
    return wrong_file(file, f"is from another save than {other.name}: they differ in {what}")


class Joiner:
    def __init__(self, reader: TensorReader) -> None:
        self._reader = reader
        self.differing_buffers: list[str] = []

    def join(self, name: str, files: Sequence[File], ranks: Sequence[LocalShards]) -> Tensor:
        described = [(r.shape, r.is_distributed, r.mesh and r.mesh.placements) for r in ranks]
        require_agreement(files, described, f"the shape or the sharding of {name}")
        if not ranks[0].is_distributed:
            return self._buffer(name, files, [rank.pieces[0] for rank in ranks])
        held = [
            (f, p)
            for f, pieces in zip(files, place(list(zip(files, ranks, strict=True)), name), strict=True)
            for p in pieces
        ]
        if not held:
            raise wrong_file(files[0], f"and the other ranks' files hold no shard of {name}")
        require_agreement([file for file, _ in held], [piece.tensor.dtype for _, piece in held], f"the dtype of {name}")
        copies: dict[tuple[Shape, Shape], list[tuple[File, Piece]]] = {}
        for file, piece in held:
            copies.setdefault((piece.corner, piece.tensor.shape), []).append((file, piece))
        for replicas in copies.values():
            values = self._contents([piece for _, piece in replicas])
            require_agreement([file for file, _ in replicas], values, f"their copies of {name}")
        try:
            return tiled(ranks[0].shape, (Tile.at(piece.corner, piece.tensor) for (_, piece), *_ in copies.values()))
        except TilingError as problem:
            raise wrong_file(files[-1], f"and the other ranks' files have shards of {name} that {problem}") from None

    def require_equal(self, name: str, files: Sequence[File], pieces: Sequence[Piece]) -> None:
        require_agreement(files, self._contents(pieces), f"their copies of {name}")

    def _buffer(self, name: str, files: Sequence[File], pieces: Sequence[Piece]) -> Tensor:
        """Running statistics differ on every rank. If one rank alone differs from several, its file is foreign."""
        values = self._contents(pieces)
        counts = sorted(Counter(values).values())
        if len(values) > 2 and counts == [1, len(values) - 1]:
            require_agreement(files, values, f"their copies of {name}")
        if len(counts) > 1:
            self.differing_buffers.append(name)
        return pieces[0].tensor

    def _contents(self, pieces: Sequence[Piece]) -> Sequence[Hashable]:
        """Values that are equal for equal pieces: their checksums, or else a sample of their elements."""
        if len(pieces) == 1 or all(piece.crc for piece in pieces):
            return [piece.crc for piece in pieces]
        return [sample(piece.tensor, self._reader, piece.tensor.dtype) for piece in pieces]
