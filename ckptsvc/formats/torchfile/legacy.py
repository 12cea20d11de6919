"""The container from before torch 1.6: five pickles in a row, then each storage behind its element count."""

from __future__ import annotations

from typing import Any

from ... import limits
from ...errors import Unsupported
from ...storage import File, Reader, damaged
from .unpickle import Builders, Truncated, unpickle
from .values import Storage, builders

_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_COUNT_BYTES = 8


def is_legacy(start: bytes) -> bool:
    return start.startswith(b"\x80") and _MAGIC in start


def read_legacy(file: File, reader: Reader, verbatim: bool) -> tuple[Any, dict[str, int]]:
    """The saved object, and where each storage's data begins."""
    storages: dict[str, Storage] = {}
    (_magic, _version, system, root, keys), position = _read_pickles(file, reader, builders(storages, verbatim))
    if type(system) is dict and system.get("little_endian") is False:
        raise big_endian(file)
    if type(keys) is not list or not all(type(key) is str and key in storages for key in keys):
        raise damaged(file, "is corrupt: its list of storages does not match its tensors")
    offsets = {}
    for key in keys:
        storage = storages[key]
        count = int.from_bytes(reader.read(file, position, _COUNT_BYTES), "little")
        if storage.dtype and count * storage.dtype.size != storage.size:
            raise damaged(file, f"is corrupt: the storage at byte {position:,} has the wrong length")
        offsets[key] = position + _COUNT_BYTES
        position = offsets[key] + storage.size
    if position > file.size:
        raise damaged(file, f"is cut short: it has {file.size:,} bytes of {position:,}", "file_cut")
    return root, offsets


def big_endian(file: File) -> Unsupported:
    return Unsupported(
        f"{file} was written on a big-endian machine. Load it and save it on a little-endian one.",
        file=file.path,
        rank=file.rank,
    )


def _read_pickles(file: File, reader: Reader, table: Builders) -> tuple[list[Any], int]:
    """Nothing records where the pickles end, so read longer and longer prefixes of the file."""
    for size in (1 << 18, 1 << 22, limits.PICKLE_BYTES):
        data = reader.read_start(file, size)
        values: list[Any] = []
        position = 0
        try:
            while len(values) < 5:
                value, position = unpickle(data, position, table, file)
                values.append(value)
        except Truncated:
            if len(data) == file.size:
                raise damaged(file, "is cut short: it ends inside its pickle", "file_cut") from None
        else:
            return values, position
    raise limits.exceeded(file, "bytes of pickle", limits.PICKLE_BYTES)
