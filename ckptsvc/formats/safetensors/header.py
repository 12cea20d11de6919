"""The header of a safetensors file, which fixes the offset of every byte after it."""

from __future__ import annotations

import io
import json
from array import array
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache, partial
from json.encoder import encode_basestring
from operator import add, attrgetter
from typing import Any, NamedTuple, Protocol, TypeVar

from ... import limits
from ...catalog import DType, SingleFile, Tensor
from ...documents import parse_object
from ...errors import CkptsvcError, DamagedCheckpoint, ExportRefused, Unsupported
from ...planned import Entry
from ...storage import File, Reader, Store, damaged
from ...wording import option

METADATA = "__metadata__"
_LENGTH_BYTES = 8
_compact = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False).encode


class _Typed(Protocol):
    @property
    def dtype(self) -> DType: ...


T = TypeVar("T", bound=_Typed)


class Header(NamedTuple):
    tensors: dict[str, Tensor]
    metadata: dict[str, str]


def in_file_order(items: Iterable[T]) -> list[T]:
    """Wider types come first, so that every tensor is aligned. Otherwise the order is kept, for sequential reads."""
    return sorted(items, key=attrgetter("dtype.size"), reverse=True)


def lay_out(entries: Iterable[Entry], metadata: Mapping[str, str]) -> tuple[bytes, array[int]]:
    """The bytes that come before the data, and the offset in the file of each of the entries, given `in_file_order`."""
    text = io.BytesIO()  # written entry by entry, since a dict of all entries takes ten times the memory
    text.write(bytes(_LENGTH_BYTES) + _compact({METADATA: dict(metadata)})[:-1].encode())
    hashes, starts, position = {hash(METADATA)}, array("q"), 0  # hashes take less memory than the names
    for name, dtype, shape in entries:
        if hash(name) in hashes and f"{encode_basestring(name)}:{{".encode() in text.getvalue():
            raise ExportRefused(
                f"The name {name!r} occurs twice in one file. Use {option('rename')} or {option('exclude')}.",
                "name_collision",
            )
        hashes.add(hash(name))
        fields, size = _fields_and_size(dtype, shape)
        text.write(f',{encode_basestring(name)}:{{{fields},"data_offsets":[{position},{position + size}]}}'.encode())
        starts.append(position)
        position += size
        if position >= 1 << 62:
            raise ExportRefused("One safetensors file cannot hold so many bytes. Export less.", "limit_exceeded")
    text.write(b"}" + b" " * (-(text.tell() + 1) % 8))
    length = text.tell() - _LENGTH_BYTES
    if length > limits.JSON_BYTES or len(starts) > limits.TENSORS_IN_A_FILE:
        raise ExportRefused(
            f"One safetensors header cannot hold {len(starts):,} tensors and their metadata. Use a smaller "
            f"{option('max_shard_size')}, or when training, save less client state.",
            "limit_exceeded",
        )
    text.seek(0)
    text.write(length.to_bytes(_LENGTH_BYTES, "little"))
    return text.getvalue(), array("q", map(partial(add, _LENGTH_BYTES + length), starts))


@lru_cache(maxsize=1024)
def _fields_and_size(dtype: DType, shape: tuple[int, ...]) -> tuple[str, int]:
    return f'"dtype":"{dtype.name}","shape":[{",".join(map(str, shape))}]', Entry("", dtype, shape).size


def read_metadata(file: File, reader: Reader) -> dict[str, str]:
    """Works on a file whose data is cut short, too."""
    return _metadata(_read_json(file, reader)[0], file)


def damaged_headers(store: Store, paths: Iterable[str]) -> Iterator[DamagedCheckpoint]:
    with store.reader() as reader:
        for path in paths:
            try:
                read_header(store.file(path), reader)
            except DamagedCheckpoint as error:
                yield error
            except CkptsvcError:
                continue


def read_header(file: File, reader: Reader) -> Header:
    header, data_start = _read_json(file, reader)
    if len(header) - (METADATA in header) > limits.TENSORS_IN_A_FILE:
        raise limits.exceeded(file, "tensors in a file", limits.TENSORS_IN_A_FILE)
    placed = [_entry(name, fields, file) for name, fields in header.items() if name != METADATA]
    tensors = {}
    position = 0
    for start, entry in sorted(placed, key=lambda pair: (pair[0], pair[1].size)):
        if start != position:
            raise damaged(file, f"is corrupt: {entry.name} overlaps another tensor or follows a hole")
        tensors[entry.name] = Tensor(entry.shape, entry.dtype, SingleFile(file, data_start + start))
        position += entry.size
    if data_start + position != file.size:
        raise damaged(
            file, f"is corrupt: it has {file.size:,} bytes, and its header accounts for {data_start + position:,}"
        )
    return Header(tensors, _metadata(header, file))


def _read_json(file: File, reader: Reader) -> tuple[dict[str, Any], int]:
    start = reader.read_start(file, _LENGTH_BYTES)
    length = int.from_bytes(start, "little")
    if length > limits.JSON_BYTES:
        if length < file.size and reader.read(file, _LENGTH_BYTES, 1) == b"{":
            raise limits.exceeded(file, "bytes of header", limits.JSON_BYTES)
        raise damaged(file, "is not a safetensors file, or its start is corrupt")
    try:
        text = reader.read(file, _LENGTH_BYTES, length).decode()  # the format allows no other encoding
    except UnicodeDecodeError:
        raise damaged(file, "has a header that is not UTF-8") from None
    return parse_object(text, file, "a header"), _LENGTH_BYTES + length


def _metadata(header: dict[str, Any], file: File) -> dict[str, str]:
    metadata = {} if header.get(METADATA) is None else header[METADATA]
    if not isinstance(metadata, dict) or not all(map(_is_text, (*metadata, *metadata.values()))):
        raise damaged(file, "has metadata that is not a map of strings")
    return metadata


def _is_text(value: Any) -> bool:
    """JSON can hold an unpaired surrogate, which is not valid Unicode."""
    return type(value) is str and (value.isascii() or value.encode(errors="replace").decode() == value)


def _entry(name: str, fields: Any, file: File) -> tuple[int, Entry]:
    match fields:
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [start, stop]} if _are_counts(
            [start, stop, *shape]
        ) and _is_text(name):
            limits.check_shape(file, shape)
            if dtype not in DType.__members__:
                raise Unsupported(
                    f"{file} holds {name} as {dtype}, a type that ckptsvc does not read. Use a wider one.",
                    file=file.path,
                    rank=file.rank,
                )
            entry = Entry(name, DType[dtype], tuple(shape))
            if stop - start == entry.size:
                return start, entry
    raise damaged(file, f"is corrupt: the header's entry for {name} is malformed")


def _are_counts(values: list[Any]) -> bool:
    return all(type(value) is int and 0 <= value < 1 << 64 for value in values)
