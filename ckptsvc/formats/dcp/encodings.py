"""Chunks that are not plain `torch.save` archives: compressed with zstd, or serialized as safetensors."""

from __future__ import annotations

import re
from typing import Any

from ... import limits
from ...catalog import Box, SingleFile, Tensor
from ...catalog.boxes import is_row_major
from ...storage import File, Reader, damaged
from ...storage.files import Decompressed
from ..errors import wrong_file
from ..safetensors.header import Header
from ..safetensors.pieces import saved_offsets
from ..torchfile import StoredTensor
from ..torchfile.legacy import big_endian
from ..torchfile.unpickle import Truncated, unpickle
from ..torchfile.values import builders, is_unreadable_tensor
from .metadata import Entry
from .places import Location

_HEAD_BYTES = 8192  # the pickle of one tensor and a few tiny members come before its data
_MEMBER = re.compile(rb"PK\x03\x04.{22}(?P<name>..)(?P<extra>..)", re.DOTALL)


def decompressed(reader: Reader, file: File, location: Location) -> bytes:
    from ...storage.zstd import decompress_start

    data = decompress_start(file, location.offset, location.length, limits.PICKLE_BYTES + 1, reader.read)
    if len(data) > limits.PICKLE_BYTES:
        raise limits.exceeded(file, "bytes in a compressed value", limits.PICKLE_BYTES)
    return data


def compressed_tensor(reader: Reader, file: File, location: Location, entry: Entry, box: Box) -> Tensor | None:
    """The zip's directory is at the end of the stream, so the members are found by their own headers."""
    from ...storage.zstd import decompress_start

    head = decompress_start(file, location.offset, location.length, _HEAD_BYTES, reader.read)
    starts: dict[bytes, int] = {}
    for match in _MEMBER.finditer(head):
        name_end = match.end() + int.from_bytes(match["name"], "little")
        name = head[match.end() : name_end].partition(b"/")[2]
        starts.setdefault(name, name_end + int.from_bytes(match["extra"], "little"))
    stored: Any = None
    try:
        stored, _ = unpickle(head, starts[b"data.pkl"], builders({}), file)
        if is_unreadable_tensor(stored):
            return None
        start = starts[f"data/{stored.storage.key}".encode(errors="replace")] if type(stored) is StoredTensor else 0
    except (KeyError, Truncated):
        raise damaged(file, f"is corrupt: its compressed piece of {entry.name} is not a tensor") from None
    if b"byteorder" in starts and head.startswith(b"big", starts[b"byteorder"]):
        raise big_endian(file)
    if not start or (stored.shape, stored.dtype) != (box.shape, entry.dtype):
        raise _other_save(file, entry)
    if box.numel * stored.dtype.size > stored.storage.size:
        raise damaged(file, f"is corrupt: its piece of {entry.name} has too few bytes")
    inside = Decompressed.of(file, location.offset, location.length, start, stored.storage.size)
    strides = None if is_row_major(stored.shape, stored.strides) else stored.strides
    return Tensor(box.shape, stored.dtype, SingleFile(inside, start + stored.offset * stored.dtype.size, strides))


def serialized_tensor(header: Header, file: File, start: int, entry: Entry, box: Box) -> Tensor:
    """A rank's tensors are one safetensors file, which starts at byte `start`, after the rank's other values."""
    found = header.tensors.get(entry.name)
    if found is None or (found.shape, found.dtype) != (box.shape, entry.dtype):
        raise _other_save(file, entry)
    if saved_offsets(header, file).get(entry.name, box.corner) != box.corner:
        raise _other_save(file, entry)
    assert isinstance(found.layout, SingleFile)
    return Tensor(found.shape, found.dtype, SingleFile(file, start + found.layout.offset))


def _other_save(file: File, entry: Entry) -> Exception:
    return wrong_file(file, f"is from another save than its metadata: it has no such piece of {entry.name}")
