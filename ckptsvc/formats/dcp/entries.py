"""One DCP folder: checking that its files are complete, and reading each entry as a tensor or a value."""

from __future__ import annotations

import re
from array import array
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import chain, pairwise

from ... import limits
from ...catalog import Box, Checksums, SingleFile, Tensor, Tile, TilingError, tiled
from ...catalog.boxes import Shape
from ...catalog.tiles import Grid, Tiled, Tiles
from ...errors import DamagedCheckpoint, FilesAbsent
from ...storage import File, Listing, Reader, Store, damaged
from ...wording import some
from ..errors import missing_file_advice, missing_files, wrong_file
from ..torchfile import TorchFile
from .chunks import Chunks, Value
from .folders import METADATA
from .located import LocatedChunks, UnreadChunks
from .metadata import Entry, read_metadata
from .places import ChunkList, Location

_FILE_OF_A_RANK = re.compile(r"__(?P<rank>[0-9]{1,9})(_[0-9]+\.distcp|\.metadata)")
_MOST_CHUNKS_ALWAYS_READ = 10_000


class CheckpointFolder:
    """One checkpoint folder, with the folders of other nodes."""

    def __init__(self, store: Store, reader: Reader, listings: Sequence[Listing], describe_only: bool = False) -> None:
        """With `describe_only`, the headers of very many chunks are not read until they are needed."""
        self._store = store
        self._extents: defaultdict[File, array[int]] = defaultdict(partial(array, "q"))  # start, stop and CRC in turn
        self._crcs: dict[str, Sequence[int]] = {}
        self._grids: dict[tuple[Shape, int], Grid] = {}
        folder = listings[0].path
        paths = {name: listing.child(name) for listing in reversed(listings) for name in listing.files}
        self._metadata = store.files([(paths[name], _rank(name)) for name in _metadata_names(sorted(paths), folder)])
        self.entries: dict[str, Entry] = {}
        self._read_metadata(reader, paths)
        self._chunk_count = sum(len(entry.chunks.boxes) for entry in self.entries.values())
        self._defers = describe_only and self._chunk_count > _MOST_CHUNKS_ALWAYS_READ
        ends, overlap = _ends_and_overlap(self.entries.values())
        if absent := [(name, _rank(name)) for name in sorted(ends.keys() - paths.keys())]:
            raise missing_files(folder, absent)
        self._data = dict(zip(ends, store.files([(paths[name], _rank(name)) for name in ends]), strict=True))
        self._chunks = Chunks(reader, self._data)
        reader.expect(list(self._data.values()))
        for name, file in self._data.items():
            reader.read_start(file, 1)  # raises a clear error for an empty file or a Git LFS pointer
            if file.size < ends[name]:
                raise damaged(file, f"is cut short: it has {file.size:,} bytes of {ends[name]:,}", "file_cut")
        sample = next((e.chunks for e in self.entries.values() if e.shape is not None and e.chunks.boxes), None)
        self._is_safetensors = sample is not None and self._chunks.is_safetensors(sample.location(0))
        if self._is_safetensors:  # all tensors of a file then have one offset
            _, overlap = _ends_and_overlap(entry for entry in self.entries.values() if entry.shape is None)
        if overlap:  # the metadata has no checksum, so this is how a wrong offset is detected
            raise damaged(self._metadata[0], f"is corrupt: it places two chunks at {overlap}")

    def _read_metadata(self, reader: Reader, paths: dict[str, str]) -> None:
        """If each rank wrote its own metadata, every one lists the replicated chunks. The first is used."""
        merged: dict[str, dict[Box, Location]] = {}
        for file in self._metadata:
            # Smaller metadata is within every limit, so the data's size is not needed.
            data_bytes = _data_bytes(self._store, paths) if file.size > limits.PICKLE_OPERATIONS else 0
            for name, entry in read_metadata(file, reader, data_bytes).items():
                if (known := self.entries.setdefault(name, entry)) is entry:
                    continue
                if (known.shape, known.dtype) != (entry.shape, entry.dtype):
                    raise damaged(file, f"gives {name} another shape or dtype than an earlier rank", "shard_mismatch")
                if name not in merged:
                    merged[name] = dict(known.chunks.items())
                for box, location in entry.chunks.items():
                    merged[name].setdefault(box, location)
        for name, chunks in merged.items():
            self.entries[name].chunks = ChunkList.of(chunks)

    @property
    def files(self) -> list[File]:
        return [*self._metadata, *self._data.values()]

    @property
    def checksums(self) -> dict[File, Checksums]:
        return {
            file: Checksums(zip(rows[::3], rows[1::3], rows[2::3], strict=True)) for file, rows in self._extents.items()
        }

    @property
    def not_checked(self) -> str | None:
        return f"the headers of most of its {self._chunk_count:,} chunks" if self._defers else None

    def fingerprint(self, entry: Entry) -> object:
        """A value that is equal for equal tensors, or None without checksums. Call `tensor` first."""
        if self._defers and entry.name not in self._crcs and not self._is_encoded(entry):
            self._locate(entry)
        crcs = self._crcs.get(entry.name) or [0]
        return (entry.shape, entry.dtype, entry.chunks.boxes, *crcs) if all(crcs) else None

    def value(self, entry: Entry) -> Value:
        """Read an entry that is not a tensor, or is a tensor of one element."""
        if not entry.chunks.boxes:
            return Value(None, False)
        if self._is_safetensors and entry.shape is not None:
            return self._chunks.number(tensor) if (tensor := self.tensor(entry)) else Value(None, False)
        return self._chunks.value(entry.chunks.location(0))

    def open_value(self, entry: Entry) -> TorchFile:
        """An entry that is not a tensor, as the tree that was pickled. Call `record_checksums` if it has tensors."""
        if entry.shape is not None:
            raise damaged(self._metadata[0], f"lists {entry.name} as a tensor, which it cannot be")
        return self._chunks.open(entry.chunks.location(0))

    def record_checksums(self, source: TorchFile) -> None:
        self._extents[source.data_file].extend(chain(*source.extents))

    def tensor(self, entry: Entry) -> Tensor | None:
        """None if safetensors cannot hold it: an unknown dtype, a sparse tensor, or a quantized subclass."""
        if entry.shape is None or entry.dtype is None:
            return None
        if 0 in entry.shape:
            return Tensor(entry.shape, entry.dtype, SingleFile(self._metadata[0], 0))
        boxes = entry.chunks.boxes
        try:
            if not boxes:
                raise TilingError("hold none of its elements")
            if self._is_encoded(entry):
                pieces = [self._tile(self._chunks, entry, number) for number in range(len(boxes))]
                return tiled(entry.shape, filter(None, pieces)) if all(pieces) else None
            if (tiles := self._defer(entry) if self._defers and len(boxes) > 1 else self._locate(entry)) is None:
                return None
            if len(boxes) == 1:
                return tiled(entry.shape, [tiles[0]])
            if (key := (entry.shape, id(boxes))) not in self._grids:
                self._grids[key] = Grid(entry.shape, boxes)
            return Tensor(entry.shape, entry.dtype, Tiled(self._grids[key], tiles))
        except TilingError as problem:
            raise DamagedCheckpoint(
                f"{self._metadata[0]} lists pieces of {entry.name} that {problem}. {missing_file_advice()}",
                "shard_mismatch",
                file=self._metadata[0].path,
                rank=self._metadata[0].rank,
            ) from None

    def _is_encoded(self, entry: Entry) -> bool:
        return self._is_safetensors or any(is_compressed for _, is_compressed in set(entry.chunks.files))

    def _locate(self, entry: Entry) -> Tiles | None:
        """Read the header and the checksum of each chunk."""
        assert entry.dtype is not None
        tiles, crcs = LocatedChunks(entry.chunks.boxes, entry.dtype), array("I")
        for box, location in entry.chunks.items():
            if (layout := self._chunks.layout(entry, box.shape, location)) is None:
                return None
            file, start, storage = self._data[location.name], location.offset, layout.storage
            crcs.append(storage.crc)
            if storage.crc:
                self._extents[file].extend((start + storage.start, start + storage.stop, storage.crc))
            tiles.append(file, start + layout.offset, layout.strides)
        self._crcs[entry.name] = crcs
        return tiles

    def _defer(self, entry: Entry) -> Tiles | None:
        """The first chunk shows whether the tensor can be read."""
        is_usual = self._chunks.has_known_layout(entry, entry.chunks.boxes[0].shape, entry.chunks.location(0))
        return UnreadChunks(partial(self._later, entry)) if is_usual or self._tile(self._chunks, entry, 0) else None

    def _later(self, entry: Entry, number: int) -> Tile:
        with self._store.reader() as reader:
            if tile := self._tile(self._chunks.through(reader), entry, number):
                return tile
        file = self._data[entry.chunks.location(number).name]
        raise wrong_file(file, f"holds a piece of {entry.name} that is not a plain tensor, unlike the first")

    def _tile(self, chunks: Chunks, entry: Entry, number: int) -> Tile | None:
        box, location = entry.chunks.boxes[number], entry.chunks.location(number)
        if location.is_compressed or self._is_safetensors:
            piece = chunks.encoded_tensor(entry, box, location)
            return Tile.at(box.corner, piece) if piece else None
        if entry.dtype is None or (layout := chunks.layout(entry, box.shape, location)) is None:
            return None
        stored = SingleFile(self._data[location.name], location.offset + layout.offset, layout.strides)
        return Tile.at(box.corner, Tensor(box.shape, entry.dtype, stored))


def _ends_and_overlap(entries: Iterable[Entry]) -> tuple[dict[str, int], str | None]:
    """Where the last chunk of each file ends, in the order of their names, and a place that two chunks share."""
    by_file: defaultdict[str, array[int]] = defaultdict(partial(array, "q"))
    for _, files, offsets, lengths in (entry.chunks for entry in entries):
        for (name, _), offset, length in zip(files, offsets, lengths, strict=True):
            rows = by_file[name]
            rows.append(offset)
            rows.append(length)
    ends, overlaps = {}, []
    for name, rows in sorted(by_file.items()):
        places = sorted(zip(rows[::2], rows[1::2], strict=True))
        ends[name] = sum(places[-1])
        shared = [offset for (before, length), (offset, _) in pairwise(places) if offset < before + length]
        overlaps += [f"byte {offset:,} of {name}" for offset in shared[:1]]
    return ends, next(iter(overlaps), None)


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
