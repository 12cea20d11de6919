"""One saved file: its object tree, and where the tensors in that tree lie."""

from __future__ import annotations

import hashlib
import math
import re
import struct
from collections.abc import Iterable, Iterator
from typing import Any

from ... import documents, limits
from ...catalog import Checksums, DType, Extent, Json, SingleFile, Tensor, row_major_strides
from ...errors import CkptsvcError, DamagedCheckpoint
from ...storage import File, Reader, Store, damaged
from . import legacy, zipdir
from .inert import Name, Opaque
from .unpickle import Shortcut, Truncated, unpickle
from .values import Storage, StoredTensor, builders

_STRUCT_CODES = {
    DType.BOOL: "?",
    DType.U8: "B",
    DType.I8: "b",
    DType.I16: "h",
    DType.I32: "i",
    DType.I64: "q",
    DType.F16: "e",
    DType.F32: "f",
    DType.F64: "d",
}
_PICKLE_BYTES_KEPT = 2 << 20
_LARGE_PICKLE = 128 << 10
# Matches a storage's key, its memo index and its device. No tree keeps the device of a storage.
_DEVICE = re.compile(
    rb"X[\x01-\x09]\0\0\0[0-9]{1,9}(?:q.|r....)X[\x05-\x07]\0\0\0([a-z]{3,4}:[0-9]{1,2})[qr]", re.DOTALL
)


def decode_numbers(raw: bytes, dtype: DType) -> tuple[Any, ...]:
    """A few stored elements as Python numbers, without numpy. Empty for a type that has none."""
    if dtype is DType.BF16:
        raw, dtype = b"".join(b"\0\0" + raw[at : at + 2] for at in range(0, len(raw), 2)), DType.F32
    return struct.unpack(f"<{len(raw) // dtype.size}{_STRUCT_CODES[dtype]}", raw) if dtype in _STRUCT_CODES else ()


class TorchFiles:
    """Opens the files of one checkpoint, and collects the checksums of the storages that were asked for."""

    def __init__(self, reader: Reader, verbatim: bool = False) -> None:
        self.reader = reader
        self._verbatim = verbatim
        self.checksums: dict[File, Checksums] = {}
        # Ranks often write the very same pickle, and interpreting it is most of the cost of opening a file.
        self._trees: dict[bytes, Any] = {}
        self._bytes_kept = 0
        # Only the latest large one, kept separately so that small ones do not evict it.
        self._large_tree: dict[bytes, Any] = {}
        self._alike: set[tuple[File, int, int]] = set()  # the size and CRC of each pickle that equals this file's
        self._unlike: set[File] = set()  # whose pickle differed from another's, as it does with a rank's own state

    def open(self, file: File) -> TorchFile:
        start = self.reader.read_start(file, 32)
        if legacy.is_legacy(start):
            root, offsets = legacy.read_legacy(file, self.reader, self._verbatim)
            return TorchFile(file, root, self, None, offsets)
        if not start.startswith(zipdir.SIGNATURE):
            problem = "is cut short" if file.size < 32 else "was not written by torch.save, or its start is corrupt"
            raise damaged(file, problem)
        directory = zipdir.ZipDirectory(file, self.reader)
        if (order := directory.member("byteorder")) and order.size == 3 and directory.read(order) == b"big":
            raise legacy.big_endian(file)
        pickle = directory.member("data.pkl")
        assert pickle is not None
        if pickle.size > limits.PICKLE_BYTES:
            raise limits.exceeded(file, "bytes of pickle", limits.PICKLE_BYTES)
        return TorchFile(file, self._tree(directory.read(pickle), file), self, directory, {})

    def open_if_alike(self, file: File, other: TorchFile) -> TorchFile | None:
        """The file, if it has the same large pickle as `other`. None of its tensors can be located.

        Only the first entry of its directory is read, and its pickle only if that entry has a new checksum.
        """
        known = other.directory.member("data.pkl") if other.directory else None
        if known is None or not known.crc or known.size < _LARGE_PICKLE or other.file in self._unlike:
            return None
        try:
            if not self.reader.read_start(file, 32).startswith(zipdir.SIGNATURE):
                return None
            directory = zipdir.ZipDirectory(file, self.reader, only_first=True)
        except DamagedCheckpoint:
            return None  # opening it in full gives the cause
        pickle = directory.member("data.pkl")
        if pickle is None or not pickle.crc or pickle.size > limits.PICKLE_BYTES:
            return None
        key = (other.file, pickle.size, pickle.crc)
        if key not in self._alike and (pickle.size, pickle.crc) != (known.size, known.crc):
            if self._tree(directory.read(pickle), file) is not other.root:
                self._unlike.add(other.file)
                return None
            self._alike.add(key)
        return TorchFile(file, other.root, self, directory, {})

    def require_complete(self, file: File) -> None:
        """Raise if the file is cut short or is no archive. A zip's pickle is not read."""
        if self.reader.read_start(file, 32).startswith(zipdir.SIGNATURE):
            zipdir.ZipDirectory(file, self.reader)
        else:
            self.open(file)

    def _tree(self, pickle: bytes, file: File) -> Any:
        key = hashlib.sha256(_without_device(pickle, self._verbatim)).digest()
        is_large = len(pickle) > _PICKLE_BYTES_KEPT
        trees = self._large_tree if is_large else self._trees
        if key in trees:
            return trees[key]
        if is_large:
            trees.clear()
        elif (kept := self._bytes_kept + len(pickle)) > _PICKLE_BYTES_KEPT:
            trees.clear()
            self._bytes_kept = len(pickle)
        else:
            self._bytes_kept = kept
        try:
            shortcut = _shortcut_for(pickle, self._verbatim)
            root, _ = unpickle(pickle, 0, builders({}, self._verbatim), file, shortcut=shortcut)
        except Truncated:
            raise damaged(file, "holds a malformed pickle (it has no end)") from None
        trees[key] = root
        return root


class TorchFile:
    def __init__(
        self, file: File, root: Any, opener: TorchFiles, directory: zipdir.ZipDirectory | None, offsets: dict[str, int]
    ) -> None:
        self.file = file
        self.root = root
        self.directory = directory
        self._opener = opener
        self._offsets = offsets
        self.data_file, self._data_start = file, 0
        self.extents: list[Extent] = []  # of the storages that were located
        self._expanded: set[StoredTensor] = set()
        self._repeated_bytes = 0

    def embed_in(self, file: File, offset: int) -> None:
        """This archive is a part of `file` that starts at `offset`, and its tensors are to be read from there."""
        self.data_file, self._data_start = file, offset

    def tensor(self, stored: StoredTensor) -> Tensor:
        limits.check_shape(self.file, stored.shape)
        if 0 in stored.shape:
            return Tensor(stored.shape, stored.dtype, SingleFile(self.data_file, 0))
        strides = None if _is_contiguous(stored) else stored.strides
        if strides and stored not in self._expanded and (added := _repeated_bytes(stored)):
            self._expanded.add(stored)
            self._repeated_bytes += added
            if self._repeated_bytes > limits.REPEATED_BYTES:
                raise limits.exceeded(self.file, "bytes that expanded tensors repeat", limits.REPEATED_BYTES)
        return Tensor(
            stored.shape, stored.dtype, SingleFile(self.data_file, self._data_start + self._offset(stored), strides)
        )

    def flat_offset(self, stored: StoredTensor) -> int:
        """The first byte of a tensor whose elements must lie one after another."""
        if 0 in stored.shape:
            return 0
        if not _is_contiguous(stored):
            raise damaged(self.file, "holds a partition that is not contiguous")
        return self._offset(stored)

    def crc_of(self, stored: StoredTensor) -> int:
        """The checksum of a tensor that is its whole storage, in order. 0 for any other, or if none was recorded."""
        is_whole = math.prod(stored.shape) * stored.dtype.size == stored.storage.size and _is_contiguous(stored)
        return self._member(stored.storage).crc if self.directory and is_whole and stored.storage.size else 0

    def record_checksums(self) -> None:
        """Call once every tensor of interest has been located."""
        if self.extents:
            self._opener.checksums[self.file] = Checksums(self.extents)

    def plain(self, value: Any) -> Json:
        """The value as JSON can hold it. One-element tensors become numbers, and objects their class's name."""
        return documents.plain(value, self.plain_leaf)

    def plain_leaf(self, value: Any) -> Json:
        kind = type(value)
        if kind is StoredTensor:
            number = self._number(value)
            return f"<tensor {list(value.shape)}>" if number is None else number
        if kind is Name:
            return f"{value.module}.{value.name}"[:200]
        return f"<{self.plain_leaf(value.maker) if kind is Opaque and type(value.maker) is Name else kind.__name__}>"

    def _number(self, stored: StoredTensor) -> Any:
        if math.prod(stored.shape) != 1:
            return None
        offset = self._offset(stored)
        if self.directory and stored.storage.size <= 4096:
            self.directory.read(self._member(stored.storage))  # for its checksum
        return next(
            iter(decode_numbers(self._opener.reader.read(self.file, offset, stored.dtype.size), stored.dtype)), None
        )

    def _offset(self, stored: StoredTensor) -> int:
        storage = stored.storage
        last = stored.offset + sum((size - 1) * step for size, step in zip(stored.shape, stored.strides, strict=True))
        if (last + 1) * stored.dtype.size > storage.size:
            raise damaged(self.file, "is corrupt: a tensor reaches past the end of its storage")
        if self.directory:
            member = self._member(storage)
            if storage.key not in self._offsets:
                start = self._offsets[storage.key] = self.directory.data_offset(member)
                if member.crc:
                    start += self._data_start
                    self.extents.append(Extent(start, start + member.size, member.crc))
        elif storage.key not in self._offsets:
            raise damaged(self.file, "is corrupt: a tensor's storage is absent")
        return self._offsets[storage.key] + stored.offset * stored.dtype.size

    def _member(self, storage: Storage) -> zipdir.Member:
        assert self.directory is not None
        member = self.directory.member(f"data/{storage.key}")
        if member is None or member.size != storage.size:
            raise damaged(self.file, f"is corrupt: its member data/{storage.key} is absent or has the wrong size")
        return member


def damaged_archives(store: Store, paths: Iterable[tuple[str, int | None]]) -> Iterator[DamagedCheckpoint]:
    """Open each file, given with its rank, by itself."""
    with store.reader() as reader:
        for path, rank in paths:
            try:
                TorchFiles(reader).open(store.file(path, rank))
            except DamagedCheckpoint as error:
                yield error
            except CkptsvcError:
                continue


def _shortcut_for(pickle: bytes, verbatim: bool) -> Shortcut | None:
    if len(pickle) < _LARGE_PICKLE:
        return None
    from .items import ItemReader  # compiling its patterns costs more than they save on a small pickle

    return ItemReader(verbatim)


def _repeated_bytes(stored: StoredTensor) -> int:
    """Bytes that a view has beyond its storage. With a stride of 0, four stored bytes can describe terabytes."""
    return max(0, math.prod(stored.shape) * stored.dtype.size - stored.storage.size)


def _without_device(pickle: bytes, only_of_storages: bool) -> bytes:
    """The pickles of stage 3's ranks differ only in their GPU's name. Without it, they are parsed only once."""
    if (match := _DEVICE.search(pickle)) is None:
        return pickle
    device = pickle[match.start(1) - 5 : match.end(1)]
    if only_of_storages and pickle.count(device) != _DEVICE.findall(pickle).count(match[1]):
        return pickle
    return pickle.replace(device, b"X\0\0\0\0")


def _is_contiguous(stored: StoredTensor) -> bool:
    expected = row_major_strides(stored.shape)
    return all(size == 1 or a == b for size, a, b in zip(stored.shape, stored.strides, expected, strict=True))
