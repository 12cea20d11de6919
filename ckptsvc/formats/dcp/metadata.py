"""`.metadata`: a pickle that lists each entry of the saved dict, its chunks, and the bytes that hold each chunk."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

from ... import limits
from ...catalog import Box, DType
from ...catalog.boxes import Shape
from ...storage import File, Reader, damaged
from ..errors import too_new, unsupported
from ..torchfile import Name, Opaque
from ..torchfile.unpickle import Truncated, unpickle
from ..torchfile.values import DTYPES_BY_NAME, as_counts, as_shape, builders, is_count
from .places import ChunkList, Places
from .records import ChunkRecords

Path = tuple[str | int, ...]
_NEWEST_VERSION = 1
_ZSTD = "stream.zstd/1"
_NO_CHUNKS = ChunkList()


@dataclass(slots=True)
class Entry:
    """One leaf of the saved dict: a tensor in chunks or, if it has no shape, any other value in one chunk."""

    path: Path  # the keys that lead to it in the dict that was saved
    is_flattened: bool  # otherwise a whole dict may have been saved as one value
    shape: Shape | None = None
    dtype: DType | None = None
    chunks: ChunkList = _NO_CHUNKS

    @property
    def name(self) -> str:
        return dotted(self.path)


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


def read_metadata(file: File, reader: Reader, data_bytes: int = 0) -> dict[str, Entry]:
    """`data_bytes` is the total size of the `.distcp` files. The limits on the metadata grow with it."""
    pickles = min(max(1, data_bytes // limits.DCP_BYTES_FOR_A_PICKLE), limits.DCP_PICKLES)
    if file.size > pickles * limits.PICKLE_BYTES:
        raise limits.exceeded(file, "bytes of pickle", pickles * limits.PICKLE_BYTES)
    places = Places()
    records = ChunkRecords(places, partial(_name, file=file))
    try:
        root, _ = unpickle(
            reader.read_start(file, file.size), 0, builders({}), file, pickles * limits.PICKLE_OPERATIONS, records
        )
    except Truncated:
        raise damaged(file, "is cut short: it ends inside its pickle", "file_cut") from None
    try:
        metadata = _attributes(root)
        if records.storage_data is not None and records.storage_data is not metadata["storage_data"]:
            raise ValueError
        return _entries(metadata, places, file)
    except (AttributeError, IndexError, KeyError, TypeError, ValueError):  # a value is absent, or of another type
        raise damaged(file, "is not laid out as PyTorch writes it, or leaves a chunk without a place") from None


def _entries(metadata: dict[str, Any], places: Places, file: File) -> dict[str, Entry]:
    version = _name(metadata.get("version") or "1", file)
    if int(version.partition(".")[0]) > _NEWEST_VERSION:
        raise too_new(file, version, _NEWEST_VERSION)
    for index, stored in metadata["storage_data"].items():
        key = _attributes(index)
        corner = places.corner_number(as_counts(key.get("offset") or ()))
        places.rows[_name(key["fqn"], file)].extend((corner, *_place(_attributes(stored), places, file)))
    listed, paths = metadata["state_dict_metadata"], metadata.get("planner_data") or {}
    if type(listed) is not dict or type(paths) is not dict:
        raise TypeError
    entries: dict[str, Entry] = {}
    room = 2 * file.size  # a bound on names and chunks, which a crafted pickle could repeat by reference
    # `paths` has the order of the saved dict. `listed` is ordered by the rank that wrote each entry.
    for name in dict.fromkeys([*(name for name in paths if name in listed), *listed]):
        entry = Entry(_path(paths.get(name, (name,)), file), name in paths)
        room -= len(entry.name) + _describe(entry, listed[name], places, _name(name, file), file)
        if room < 0 or entries.setdefault(entry.name, entry) is not entry:
            raise ValueError
    return entries


def _describe(entry: Entry, described: Any, places: Places, key: str, file: File) -> int:
    """Fill in the entry's shape, dtype and chunks. Returns the number of chunks, empty ones included."""
    if described.maker.name == "BytesStorageMetadata":
        entry.chunks = places.take(key, (Box((), ()),))
        return 1
    tensor = _attributes(described)
    entry.shape, entry.dtype = as_counts(tensor["size"]), _dtype(tensor["properties"])
    limits.check_shape(file, entry.shape)
    boxes = tuple([chunk if type(chunk) is Box else _box(_attributes(chunk)) for chunk in tensor["chunks"]])
    entry.chunks = places.take(key, boxes)
    return len(boxes)


def _box(chunk: dict[str, Any]) -> Box:
    return Box(as_counts(chunk["offsets"]), as_shape(chunk["sizes"]))


def _path(keys: Any, file: File) -> Path:
    if type(keys) not in (tuple, list) or not keys:
        raise TypeError
    if len(keys) > limits.NESTING:
        raise limits.exceeded(file, "levels of nesting", limits.NESTING)
    return tuple(key if is_count(key) else _name(key, file) for key in keys)


def _name(value: Any, file: File) -> str:
    if type(value) is not str:
        raise TypeError
    if len(value) > limits.NAME_LENGTH:
        raise limits.exceeded(file, "characters in a name", limits.NAME_LENGTH)
    value.encode()  # raises for an unpaired surrogate
    return value


def _attributes(value: Any) -> dict[str, Any]:
    state = value.state[-1] if type(value.state) is tuple else value.state  # a class with slots pickles a pair
    if type(state) is not dict:
        raise TypeError
    return state


def _dtype(properties: Opaque) -> DType | None:
    dtype = properties.state["dtype"] if type(properties.state) is dict else properties.state[0]
    return DTYPES_BY_NAME.get(dtype.name) if type(dtype) is Name else None


def _place(stored: dict[str, Any], places: Places, file: File) -> tuple[int, int, int]:
    """The number of a chunk's file, its offset and its length."""
    extensions = stored.get("transform_descriptors") or []
    if extensions and [_name(name, file) for name in extensions[:2]] != [_ZSTD]:
        raise unsupported(file.path, "an extension of PyTorch's distributed checkpoints other than ZStandard")
    if not (is_count(stored["offset"]) and is_count(stored["length"])):
        raise ValueError
    return (
        places.file_number(_name(stored["relative_path"], file), bool(extensions)),
        stored["offset"],
        stored["length"],
    )
