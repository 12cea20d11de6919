"""For `verify`: checking a step's files one by one, and the data in them that the catalog does not use."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

from zlib_ng.zlib_ng import crc32

from ... import limits
from ...catalog import Catalog, Checksums, Extent
from ...errors import CkptsvcError, DamagedCheckpoint
from ...storage import File, Listing, Reader, Store, damaged
from ...storage.files import changed
from ..base import UnusedData, UnusedTensor
from ..torchfile import StoredTensor, TorchFiles, zipdir
from .files.names import is_shard_name, rank_in

_DEEPEST_KEY = 12
_LARGEST_CHECKED_AT_ONCE = 256 << 10


def find_damage(store: Store, step: Listing, on_one_node: bool) -> Iterator[DamagedCheckpoint]:
    """An error for each file that is empty, cut or malformed, and for each that only higher ranks have."""
    ranks: dict[tuple[str, str], set[int]] = {}  # by the parts of the name before and after the rank
    with store.reader() as reader:
        for name in filter(is_shard_name, step.files):
            if (rank := rank_in(name)) is not None:
                before, _, after = name.partition(f"pp_rank_{rank}_")
                ranks.setdefault((before, after), set()).add(rank)
            try:
                TorchFiles(reader).open(store.file(step.child(name), rank))
            except DamagedCheckpoint as error:
                yield error
            except CkptsvcError:
                continue
    for (before, after), present in ranks.items() if on_one_node else ():
        for rank in sorted(set(range(min(max(present), limits.RANKS))) - present):
            file = File(step.child(f"{before}pp_rank_{rank}_{after}"), 0, 0, 0, rank)
            yield damaged(file, "is missing", "shard_missing")


def unused_data(
    store: Store, catalog: Catalog, checked: Mapping[File, Checksums]
) -> Iterator[UnusedData | DamagedCheckpoint]:
    """Client state, the other ranks' buffers, and optimizer state that has no parameter name."""
    used = [file for file in catalog.files if file.name.endswith(".pt")]
    listing, names = store.listing(catalog.path), {file.name for file in used}
    unopened = [listing.child(name) for name in listing.files if is_shard_name(name) and name not in names]
    with store.reader() as reader:
        opener = TorchFiles(reader)
        entries: list[File | str] = [*used, *unopened]
        reader.expect(used)
        for entry in entries:
            try:
                file = entry if isinstance(entry, File) else _opened(store, opener, entry)
                extents = dict(_unlisted(file, reader, checked.get(file) or Checksums(())))
                intact = {
                    extent
                    for extent, is_tensor in extents.items()
                    if not is_tensor and _is_intact(file, extent, reader)
                }
                checksums = Checksums(extents.keys() - intact)
                floats = _floats(opener, file, checksums) if any(extents.values()) else []
                yield UnusedData(file, checksums, floats, sum(extent.stop - extent.start for extent in intact))
            except DamagedCheckpoint as error:
                if error.code == "checkpoint_changed":
                    raise
                yield error


def _is_intact(file: File, extent: Extent, reader: Reader) -> bool:
    """Small members are checked at once: a bucket has just sent them with their headers."""
    size = extent.stop - extent.start
    return size <= _LARGEST_CHECKED_AT_ONCE and crc32(reader.read(file, extent.start, size)) == extent.crc


def _opened(store: Store, opener: TorchFiles, path: str) -> File:
    """A file that reading the catalog did not need."""
    if not store.exists(path):
        raise changed(File(path, 0, 0, 0))
    return opener.open(store.file(path, rank_in(path.rpartition("/")[2]))).file


def _unlisted(file: File, reader: Reader, listed: Checksums) -> Iterator[tuple[Extent, bool]]:
    """The zip members outside `listed`, each with whether it is a storage larger than one number."""
    if not reader.read_start(file, len(zipdir.SIGNATURE)).startswith(zipdir.SIGNATURE):
        return  # torch's older container has no checksums
    directory = zipdir.ZipDirectory(file, reader)
    members = sorted((member for member in directory.members if member.size), key=lambda member: member.header_offset)
    for member, end in zip(members, [*(member.header_offset for member in members[1:]), file.size], strict=False):
        if member.crc and next(listed.touching(member.header_offset, end), None) is None:
            start = directory.data_offset(member)
            yield Extent(start, start + member.size, member.crc), b"/data/" in member.name and member.size > 8


def _floats(opener: TorchFiles, file: File, unlisted: Checksums) -> list[UnusedTensor]:
    source = opener.open(file)
    found = []
    room = 2 * file.size  # a bound on the bytes to scan, since any number of views can share a storage
    for keys, stored in _tensors_in(source.root, (), set()):
        size = math.prod(stored.shape) * stored.dtype.size
        if stored.dtype.is_float and stored.dtype.size < size <= min(room, stored.storage.size):
            tensor = source.tensor(stored)
            offset = tensor.locate(0)[1]
            if next(unlisted.touching(offset, offset + 1), None) is not None:
                found.append(UnusedTensor(keys, tensor, "optimizer" in "".join(keys[:1]) or "optim" in file.name))
                room -= size
    return found


def _tensors_in(value: Any, keys: tuple[str, ...], seen: set[int]) -> Iterator[tuple[tuple[str, ...], StoredTensor]]:
    if type(value) not in (StoredTensor, dict, list, tuple) or id(value) in seen or len(keys) > _DEEPEST_KEY:
        return
    seen.add(id(value))
    if type(value) is StoredTensor:
        yield keys, value
        return
    for key, item in value.items() if type(value) is dict else enumerate(value):
        name = key[:200] if type(key) is str else str(key) if type(key) is int and abs(key) < 2**63 else "?"
        yield from _tensors_in(item, (*keys, name), seen)
