"""Reading the two records that `.metadata` has for every chunk with one regular expression each.

They are nearly all of a large pickle, at 60 operations for a chunk. A record that is pickled in any other way, such as
one with a frame's header inside it, is left to the interpreter.
"""

from __future__ import annotations

import re
from array import array
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from ...catalog import Box
from ...catalog.boxes import Shape
from ..torchfile import Name
from ..torchfile.unpickle import Interpreter
from ..torchfile.values import as_counts, as_shape
from .places import Places

K = TypeVar("K")
V = TypeVar("V")

_GET = rb"(?:h.|j....)"
_COUNT = rb"(?:K.|M..|J...[\0-\x7f]|\x8a\x05....[\0-\x7f])"
_CAPTURED_COUNT = rb"(?:[KMJ]|\x8a\x05)((?<=K).|(?<=M)..|(?<=J)...[\0-\x7f]|(?<=\x05)....[\0-\x7f])"
_SIZE = rb"%b(?:%b(?:\x85|%b(?:\x86|%b\x87))|\(%b{4,32}t)\x94\x85\x94R\x94" % (_GET, *[_COUNT] * 4)
_NEW = rb"\)\x81\x94\}\x94\("  # an object and the dict of its attributes, which take a memo entry each
_PARTS = {b"G": _GET, b"C": _COUNT, b"V": _CAPTURED_COUNT, b"S": _SIZE, b"O": _NEW}


def _compile(pattern: bytes) -> re.Pattern[bytes]:
    return re.compile(re.sub(rb"<(.)>", lambda match: _PARTS[match[1]], pattern), re.DOTALL)


_CHUNK = _compile(rb"(<G>)<O>(<G>)(<S>|<G>)(<G>)(<S>|<G>)ub")
_PLACE = _compile(
    rb"(<G><O><G>)(\x8c.[^\x94]*\x94|<G>)(<G>)(?:<C>|N)(<G>)(<S>)ub(<G><O><G><G><G>)<V>(<G>)<V>(<G>N|)ub",
)
_REFERENCES = _compile(rb"(<G>)|<O>|N")
_COUNTS = _compile(rb"<V>|\(|.*")
_MEMO_OF_AN_OBJECT, _MEMO_OF_A_SIZE = 2, 3
_LONGEST_GET = 5
_METADATA = "torch.distributed.checkpoint.metadata"
_CHUNK_FIELDS = [Name(_METADATA, "ChunkStorageMetadata"), "offsets", "sizes"]
_INDEX_FIELDS = [Name(_METADATA, "MetadataIndex"), "fqn", "index", "offset"]
_STORAGE_INFO = Name("torch.distributed.checkpoint.filesystem", "_StorageInfo")
_MOST_CACHED = 1 << 16
_OPERATIONS_IN_A_RECORD = 8  # what one counts towards the limit, by the time and memory that it takes


class _Cache(dict[K, V], Generic[K, V]):
    """A memo entry never changes, so equal bytes always stand for equal values."""

    def __init__(self, compute: Callable[[K], V]) -> None:
        self._compute = compute

    def __missing__(self, key: K) -> V:
        if len(self) == _MOST_CACHED:
            self.clear()
        value = self[key] = self._compute(key)
        return value


class _OtherRecord(Exception):
    """The bytes look like a record, but refer to another class or attribute."""


class ChunkRecords:
    """A shortcut for `unpickle`. It gives a Box for a chunk, and adds a chunk's place to `places`."""

    def __init__(self, places: Places, checked_name: Callable[[Any], str]) -> None:
        self.storage_data: Any = None  # the dict that lacks the items that went to `places`
        self._places, self._checked_name = places, checked_name
        self._memo: dict[int, Any] = {}
        self._boxes, self._corners = _Cache(self._box), _Cache(self._corner)
        self._files, self._entries = _Cache(self._file), _Cache(self._entry)

    def __call__(self, pickle: Interpreter, position: int) -> tuple[int, int]:
        self._memo = pickle.memo
        container, items = pickle.open_container()
        if type(container) is list:
            return self._read_chunks(pickle, position)
        if type(container) is dict and items % 2 == 0 and (self.storage_data is None or self.storage_data is container):
            end, operations = self._read_places(pickle, position)
            self.storage_data = container if operations else self.storage_data
            return end, operations
        return position, 0

    def _read_chunks(self, pickle: Interpreter, position: int) -> tuple[int, int]:
        data, stack, boxes, first = pickle.data, pickle.stack, self._boxes, len(pickle.stack)
        size, limit = pickle.memo_size, pickle.next_needed(pickle.memo_size)
        try:
            while match := _CHUNK.match(data, position):
                box, entries = boxes[match[0]]
                if size + entries > limit:
                    break
                stack.append(box)
                size, position = size + entries, match.end()
        except _OtherRecord:
            pass
        pickle.memo_size = size
        return position, (len(stack) - first) * _OPERATIONS_IN_A_RECORD

    def _read_places(self, pickle: Interpreter, position: int) -> tuple[int, int]:
        data, files, corners, names, number = pickle.data, self._files, self._corners, self._entries, int.from_bytes
        size, limit, count = pickle.memo_size, pickle.next_needed(pickle.memo_size), 0
        try:
            while match := _PLACE.match(data, position):
                head, key, index_field, offset_field, corner, info, offset, length_field, length, tail = match.groups()
                file = files[head, index_field, offset_field, info, length_field, tail]
                name, rows, entries = names[key]
                if size + entries > limit:
                    if limit != size + _MEMO_OF_AN_OBJECT or len(key) <= _LONGEST_GET:
                        break
                    self._memo[limit] = name  # a rank's further chunks of this tensor refer to it
                    if size + entries > (limit := pickle.next_needed(limit + 1)):
                        break
                rows.extend((corners[corner], file, number(offset, "little"), number(length, "little")))
                size, position, count = size + entries, match.end(), count + 1
        except _OtherRecord:
            pass
        pickle.memo_size = size
        return position, count * _OPERATIONS_IN_A_RECORD

    def _box(self, record: bytes) -> tuple[Box, int]:
        """The box, and the number of memo entries that its record takes."""
        match = _CHUNK.match(record)
        assert match is not None
        if self._fetch(match[1] + match[2] + match[4]) != _CHUNK_FIELDS:
            raise _OtherRecord
        new_sizes = sum(len(size) > _LONGEST_GET for size in match.group(3, 5))
        return Box(
            self._size(match[3]), as_shape(self._size(match[5]))
        ), _MEMO_OF_AN_OBJECT + new_sizes * _MEMO_OF_A_SIZE

    def _corner(self, size: bytes) -> int:
        return self._places.corner_number(self._size(size))

    def _file(self, references: tuple[bytes, ...]) -> int:
        values = self._fetch(b"".join(references))
        name = values.pop(6)
        expected = [*_INDEX_FIELDS, _STORAGE_INFO, "relative_path", "offset", "length"]
        if values not in (expected, [*expected, "transform_descriptors"]):
            raise _OtherRecord
        return self._places.file_number(self._checked_name(name))

    def _entry(self, key: bytes) -> tuple[str, array[int], int]:
        """The entry's key, its rows, and the number of memo entries that a record with these bytes takes."""
        entries = 2 * _MEMO_OF_AN_OBJECT + _MEMO_OF_A_SIZE
        if key[0] != 0x8C:
            name = self._checked_name(*self._fetch(key))
        elif key[1] == len(key) - 3:
            name, entries = self._checked_name(key[2:-1].decode()), entries + 1
        else:
            raise _OtherRecord
        return name, self._places.rows[name], entries

    def _size(self, pickled: bytes) -> Shape:
        end = 2 if pickled.startswith(b"h") else _LONGEST_GET
        (value,) = self._fetch(pickled[:end])
        if len(pickled) == end:
            return as_counts(value)
        if value != Name("torch", "Size"):
            raise _OtherRecord
        return as_counts([int.from_bytes(count, "little") for count in _COUNTS.findall(pickled, end) if count])

    def _fetch(self, operations: bytes) -> list[Any]:
        try:
            return [self._memo[int.from_bytes(get[1:], "little")] for get in _REFERENCES.findall(operations) if get]
        except KeyError:  # a reference into the record itself
            raise _OtherRecord from None
