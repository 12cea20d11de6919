"""Checking the CRCs of a checkpoint that several ranks read together, each its own part."""

from __future__ import annotations

from ..catalog import Catalog
from ..storage import Reader, Store
from .checksums import ChecksumRecorder, ChecksumVerifier, UnreadBytes


class SharedChecksums:
    """Verifies the checksums of what all ranks read together.

    Native checkpoints have one for each small block, which a rank verifies alone. DeepSpeed's have one CRC for a
    partition, of which each rank reads a part. Then the ranks record the CRCs of their parts, and rank 0 combines them.
    """

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        in_blocks = all(checksums.is_blockwise for checksums in catalog.checksums.values())
        self.verifier = (ChecksumVerifier if in_blocks else ChecksumRecorder)(catalog.checksums)

    def report(self, reader: Reader) -> list[list[int]]:
        self.verifier.finish(reader, UnreadBytes.SKIP)
        numbers = {file: number for number, file in enumerate(self._catalog.files)}
        pieces = self.verifier.pieces if isinstance(self.verifier, ChecksumRecorder) else []
        return [[numbers[file], *rest] for file, *rest in pieces]

    def verify(self, reports: list[list[list[int]]], store: Store | None = None) -> None:
        verifier, files = ChecksumVerifier(self._catalog.checksums), self._catalog.files
        for pieces in reports:
            verifier.merge(((files[number], index, start, stop, crc) for number, index, start, stop, crc in pieces), 0)
        with (store or Store()).reader() as reader:
            verifier.finish(reader, UnreadBytes.READ_IF_CHEAP)
