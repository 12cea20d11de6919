"""One DCP folder: checking that its files are complete, and reading each entry as a tensor or a value."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import pairwise

from ... import limits
from ...catalog import Checksums, Extent, SingleFile, Tensor, Tile, TilingError, tiled
from ...errors import DamagedCheckpoint, FilesAbsent
from ...storage import File, Listing, Reader, Store, damaged
from ...wording import some
from ..errors import missing_file_advice, missing_files
from ..torchfile import TorchFile
from .chunks import Chunks, Value
from .folders import METADATA
from .metadata import Entry, Location, read_metadata

_FILE_OF_A_RANK = re.compile(r"__(?P<rank>[0-9]{1,9})(_[0-9]+\.distcp|\.metadata)")


class CheckpointFolder:
    """One checkpoint folder, with the folders of other nodes."""

    def __init__(self, store: Store, reader: Reader, listings: Sequence[Listing]) -> None:
        self._extents: dict[File, list[Extent]] = {}
        self._crcs: dict[str, list[int]] = {}
        folder = listings[0].path
        paths = {name: listing.child(name) for listing in reversed(listings) for name in listing.files}
        self._metadata = store.files([(paths[name], _rank(name)) for name in _metadata_names(sorted(paths), folder)])
        self.entries: dict[str, Entry] = {}
        for file in self._metadata:
            # Smaller metadata is within every limit, so the data's size is not needed.
            is_large = file.size > limits.PICKLE_OPERATIONS
            self._merge(read_metadata(file, reader, _data_bytes(store, paths) if is_large else 0), file)
        places = sorted(place for entry in self.entries.values() for place in entry.chunks.values())
        ends = {name: offset + length for name, offset, length, _ in places}
        if absent := [(name, _rank(name)) for name in sorted(ends.keys() - paths.keys())]:
            raise missing_files(folder, absent)
        self._data = dict(zip(ends, store.files([(paths[name], _rank(name)) for name in ends]), strict=True))
        self._chunks = Chunks(reader, self._data)
        reader.expect(list(self._data.values()))
        for name, file in self._data.items():
            reader.read_start(file, 1)  # raises a clear error for an empty file or a Git LFS pointer
            if file.size < ends[name]:
                raise damaged(file, f"is cut short: it has {file.size:,} bytes of {ends[name]:,}", "file_cut")
        sample = next((p for e in self.entries.values() if e.shape is not None for p in e.chunks.values()), None)
        self._is_safetensors = sample is not None and self._chunks.is_safetensors(sample)
        if self._is_safetensors:  # all tensors of a file then have one offset
            places = sorted(place for e in self.entries.values() if e.shape is None for place in e.chunks.values())
        self._require_no_overlap(places)

    def _merge(self, entries: dict[str, Entry], file: File) -> None:
        """If each rank wrote its own metadata, every one lists the replicated chunks. The first is used."""
        for name, entry in entries.items():
            if (known := self.entries.setdefault(name, entry)) is entry:
                continue
            if (known.shape, known.dtype) != (entry.shape, entry.dtype):
                raise damaged(file, f"gives {name} another shape or dtype than an earlier rank", "shard_mismatch")
            for box, location in entry.chunks.items():
                known.chunks.setdefault(box, location)

    def _require_no_overlap(self, places: Sequence[Location]) -> None:
        """The metadata has no checksum, so this is how a wrong offset is detected."""
        for before, (name, offset, _, _) in pairwise(places):
            if name == before.name and offset < before.offset + before.length:
                raise damaged(self._metadata[0], f"is corrupt: it places two chunks at byte {offset:,} of {name}")

    @property
    def files(self) -> list[File]:
        return [*self._metadata, *self._data.values()]

    @property
    def checksums(self) -> dict[File, Checksums]:
        return {file: Checksums(extents) for file, extents in self._extents.items()}

    def fingerprint(self, entry: Entry) -> object:
        """A value that is equal for equal tensors, or None without checksums. Call `tensor` first."""
        crcs = self._crcs.get(entry.name, [0])
        return (entry.shape, entry.dtype, *entry.chunks, *crcs) if all(crcs) else None

    def value(self, entry: Entry) -> Value:
        """Read an entry that is not a tensor, or is a tensor of one element."""
        if (location := next(iter(entry.chunks.values()), None)) is None:
            return Value(None, False)
        if self._is_safetensors and entry.shape is not None:
            return self._chunks.number(tensor) if (tensor := self.tensor(entry)) else Value(None, False)
        return self._chunks.value(location)

    def open_value(self, entry: Entry) -> TorchFile:
        """An entry that is not a tensor, as the tree that was pickled. Call `record_checksums` if it has tensors."""
        if entry.shape is not None:
            raise damaged(self._metadata[0], f"lists {entry.name} as a tensor, which it cannot be")
        return self._chunks.open(next(iter(entry.chunks.values())))

    def record_checksums(self, source: TorchFile) -> None:
        self._extents.setdefault(source.data_file, []).extend(source.extents)

    def tensor(self, entry: Entry) -> Tensor | None:
        """None if safetensors cannot hold it: an unknown dtype, a sparse tensor, or a quantized subclass."""
        if entry.shape is None or entry.dtype is None:
            return None
        if 0 in entry.shape:
            return Tensor(entry.shape, entry.dtype, SingleFile(self._metadata[0], 0))
        self._crcs[entry.name] = crcs = []
        tiles = []
        for box, location in entry.chunks.items():
            if location.is_compressed or self._is_safetensors:
                if (piece := self._chunks.encoded_tensor(entry, box, location)) is None:
                    return None
                crcs.append(0)
                tiles.append(Tile.at(box.corner, piece))
                continue
            if (layout := self._chunks.layout(entry, box.shape, location)) is None:
                return None
            file, start, storage = self._data[location.name], location.offset, layout.storage
            crcs.append(storage.crc)
            if storage.crc:
                self._extents.setdefault(file, []).append(
                    Extent(start + storage.start, start + storage.stop, storage.crc)
                )
            whole = SingleFile(file, start + layout.offset, layout.strides)
            tiles.append(Tile.at(box.corner, Tensor(box.shape, entry.dtype, whole)))
        try:
            if not tiles:
                raise TilingError("hold none of its elements")
            return tiled(entry.shape, tiles)
        except TilingError as problem:
            raise DamagedCheckpoint(
                f"{self._metadata[0]} lists pieces of {entry.name} that {problem}. {missing_file_advice()}",
                "shard_mismatch",
                file=self._metadata[0].path,
                rank=self._metadata[0].rank,
            ) from None


def _data_bytes(store: Store, paths: dict[str, str]) -> int:
    files = store.files([(path, _rank(name)) for name, path in paths.items() if name.endswith(".distcp")])
    return sum(file.size for file in files)


def _rank(name: str) -> int | None:
    match = _FILE_OF_A_RANK.fullmatch(name)
    return int(match["rank"]) if match else None


def _metadata_names(names: Sequence[str], folder: str) -> list[str]:
    """The one `.metadata`, or with `use_collectives=False` one for each rank."""
    found = {name for name in names if re.fullmatch(METADATA, name)}
    if ".metadata" in found:
        return [".metadata"]
    ranks = {rank for rank in map(_rank, names) if rank is not None}
    expected = (
        [f"__{rank}.metadata" for rank in range(min(max(ranks, default=0), len(names)) + 1)] if found else [".metadata"]
    )
    if absent := [name for name in expected if name not in found]:
        raise FilesAbsent(
            f"{some(absent, 4)} is missing from {folder}. PyTorch writes it last, so the save may not have finished; "
            f"or a copy skipped hidden files. {missing_file_advice()}",
            files=[(name, None) for name in absent],
        )
    return expected
