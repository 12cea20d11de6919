"""The `.distcp` files. Each is a sequence of chunks, and a chunk is usually a complete `torch.save` archive."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from ... import limits
from ...catalog import Box, Extent, Json, SingleFile, Tensor
from ...documents import plain
from ...errors import DamagedCheckpoint
from ...storage import File, Reader, damaged
from ..errors import unsupported
from ..safetensors.header import Header, read_header
from ..torchfile import StoredTensor, TorchFile, TorchFiles
from ..torchfile.archive import decode_numbers
from ..torchfile.values import is_unreadable_tensor
from . import encodings
from .metadata import Entry
from .places import Location

_DESCRIPTOR = b"PK\x07\x08"  # follows a zip member's data, and is followed by its CRC
_READ_AT_ONCE = 4096
_VALUES_KEPT = 256


class _ChunkReader(Reader):
    """Shows one chunk's bytes as a file."""

    def __init__(self, reader: Reader, file: File, location: Location) -> None:
        self.file = file._replace(size=location.length)
        self._inner, self._whole, self._start = reader, file, location.offset
        if location.is_compressed:
            self.head = encodings.decompressed(reader, file, location)
            self.file = file._replace(size=len(self.head))
        else:
            self.head = reader.read(file, location.offset, min(location.length, _READ_AT_ONCE))

    def open(self) -> TorchFile:
        return TorchFiles(self).open(self.file)

    def read_into(self, file: File, offset: int, buffer: memoryview) -> None:
        if offset < 0 or offset + len(buffer) > self.file.size:
            raise damaged(self._whole, f"is corrupt: the chunk at byte {self._start:,} goes on past its end")
        if offset + len(buffer) <= len(self.head):
            buffer[:] = self.head[offset : offset + len(buffer)]
        else:
            self._inner.read_into(self._whole, self._start + offset, buffer)


class Value(NamedTuple):
    plain: Json
    holds_tensors: bool  # tensors of more than one element, which `plain` only describes


class ChunkLayout(NamedTuple):
    """Where the data is within a chunk. Chunks with the same length, dtype, shape and leading bytes share one."""

    head: bytes
    strides: tuple[int, ...] | None
    offset: int
    storage: Extent


class Chunks:
    def __init__(self, reader: Reader, files: Mapping[str, File]) -> None:
        self._reader = reader
        self._files = files
        self._layouts: dict[object, ChunkLayout | None] = {}
        self._values: dict[bytes, Value] = {}
        self._headers: dict[tuple[File, int], Header] = {}

    def through(self, reader: Reader) -> Chunks:
        """The same chunks, for use after this one's reader is closed."""
        other = Chunks(reader, self._files)
        other._layouts = self._layouts
        return other

    def has_known_layout(self, entry: Entry, shape: tuple[int, ...], location: Location) -> bool:
        """Whether a chunk of this length, dtype and shape was a plain tensor. Nothing is read."""
        return self._layouts.get((location.length, entry.dtype, shape)) is not None

    def value(self, location: Location) -> Value:
        """Small values are cached, because thousands of parameters repeat the same hyperparameters."""
        window = self._window(location)
        if window.file.size > _READ_AT_ONCE:
            return _decode(window)
        if window.head not in self._values:
            if len(self._values) == _VALUES_KEPT:
                self._values.clear()
            self._values[window.head] = _decode(window)
        return self._values[window.head]

    def open(self, location: Location) -> TorchFile:
        """The chunk's archive. The tensors that it gives lie in the `.distcp` file."""
        if location.is_compressed:
            raise unsupported(self._files[location.name].path, "ZStandard, around tensors inside a pickled value")
        source = self._window(location).open()
        source.embed_in(self._files[location.name], location.offset)
        return source

    def is_safetensors(self, location: Location) -> bool:
        file = self._files[location.name]
        fits = not location.is_compressed and location.offset + 10 <= file.size
        return fits and self._reader.read(file, location.offset, 10)[8:] == b'{"'

    def encoded_tensor(self, entry: Entry, box: Box, location: Location) -> Tensor | None:
        """A chunk that is compressed, or else one that is in its file's safetensors part."""
        file, start = self._files[location.name], location.offset
        if location.is_compressed:
            return encodings.compressed_tensor(self._reader, file, location, entry, box)
        if (file, start) not in self._headers:
            window = self._window(Location(location.name, start, file.size - start))
            self._headers[file, start] = read_header(window.file, window)
        return encodings.serialized_tensor(self._headers[file, start], file, start, entry, box)

    def number(self, tensor: Tensor) -> Value:
        """The value of a tensor of the safetensors serialization."""
        if tensor.numel != 1:
            return Value(f"<tensor {list(tensor.shape)}>", tensor.numel > 1)
        numbers = decode_numbers(self._reader.read(*tensor.locate(0), tensor.dtype.size), tensor.dtype)
        return Value(plain(next(iter(numbers), None)), False)

    def layout(self, entry: Entry, shape: tuple[int, ...], location: Location) -> ChunkLayout | None:
        """None if the tensor is not a plain view of a storage.

        Most chunks have the layout of an earlier one. Two small reads confirm that, which is faster than parsing.
        """
        file, start = self._files[location.name], location.offset
        key = (location.length, entry.dtype, shape)
        if (layout := self._layouts.get(key)) and self._reader.read(file, start, len(layout.head)) == layout.head:
            descriptor = self._reader.read(file, start + layout.storage.stop, 8)
            if descriptor.startswith(_DESCRIPTOR):
                crc = int.from_bytes(descriptor[4:], "little")
                return ChunkLayout(
                    layout.head, layout.strides, layout.offset, Extent(layout.storage.start, layout.storage.stop, crc)
                )
        layout = self._layouts[key] = self._parse_chunk(entry, shape, location)
        return layout

    def _parse_chunk(self, entry: Entry, shape: tuple[int, ...], location: Location) -> ChunkLayout | None:
        source = self._window(location).open()
        stored: Any = source.root
        if is_unreadable_tensor(stored):
            return None
        member = (
            source.directory.member(f"data/{stored.storage.key}")
            if source.directory and type(stored) is StoredTensor
            else None
        )
        if member is None or (stored.shape, stored.dtype) != (shape, entry.dtype):
            raise DamagedCheckpoint(
                f"{self._files[location.name]} is from another save than its metadata: its piece of {entry.name} "
                "has another shape or dtype. Put back the file that this step wrote, or use another step.",
                "shard_mismatch",
                file=self._files[location.name].path,
                rank=self._files[location.name].rank,
            )
        tensor = source.tensor(stored)
        if tensor.numel * tensor.dtype.size > member.size:  # PyTorch writes an expanded tensor out in full
            raise damaged(self._files[location.name], f"is corrupt: its piece of {entry.name} has too few bytes")
        layout = tensor.layout
        assert isinstance(layout, SingleFile)
        start = layout.offset - stored.offset * stored.dtype.size
        head = self._reader.read(self._files[location.name], location.offset, start)
        return ChunkLayout(head, layout.strides, layout.offset, Extent(start, start + member.size, member.crc))

    def _window(self, location: Location) -> _ChunkReader:
        return _ChunkReader(self._reader, self._files[location.name], location)


def _decode(window: _ChunkReader) -> Value:
    source = window.open()
    return decode_value(source, source.root)


def decode_value(source: TorchFile, saved: Any) -> Value:
    holds_tensors = False

    def leaf(value: Any) -> Json:
        nonlocal holds_tensors
        holds_tensors |= is_unreadable_tensor(value) or (type(value) is StoredTensor and math.prod(value.shape) > 1)
        return source.plain_leaf(value)

    # The limit grows with the file, because this may be the list of a group's 50,000 names.
    return Value(plain(saved, leaf, most=min(source.file.size, limits.VALUES)), holds_tensors)
