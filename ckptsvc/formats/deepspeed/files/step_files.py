"""Opening the files of one step, and remembering which were used."""

from __future__ import annotations

from collections.abc import Sequence

from ....reading import TensorReader
from ....storage import File, Reader, Store
from ...torchfile import TorchFile, TorchFiles
from . import consistency


class StepFiles:
    def __init__(self, store: Store, reader: Reader) -> None:
        self.store = store
        self.opener = TorchFiles(reader)
        self.tensors = TensorReader(reader)
        self.used: list[File] = []
        self.unread_count = 0  # of the used files of which only the pickle's checksum was read
        self._expected: dict[tuple[str, int | None], File] = {}

    def expect(self, named: Sequence[tuple[str, int | None]]) -> None:
        """A hint that these paths, with their ranks, are opened next and in this order."""
        files = self.store.files(named)
        self._expected = dict(zip(named, files, strict=True))
        self.opener.reader.expect(files)

    def file(self, path: str, rank: int | None = None) -> File:
        self.used.append(self._expected.get((path, rank)) or self.store.files([(path, rank)])[0])
        return self.used[-1]

    def open(self, path: str, rank: int | None = None, perhaps_like: TorchFile | None = None) -> TorchFile:
        """Give `perhaps_like` if no tensor of the file is needed. It is not parsed if its pickle is that file's."""
        file = self.file(path, rank)
        alike = self.opener.open_if_alike(file, perhaps_like) if perhaps_like else None
        self.unread_count += alike is not None
        source = alike or self.opener.open(file)
        consistency.require_own_rank(source)
        return source
