"""From a manifest to a catalog. No shard is opened: the manifest holds the whole fragment map."""

from __future__ import annotations

import base64
import contextlib
import math
from array import array
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from ... import limits
from ...catalog import (
    WEIGHT,
    Catalog,
    DType,
    EvenSplit,
    Group,
    Kind,
    Parameter,
    Partitions,
    SingleFile,
    Tensor,
    Training,
    partition_numel,
)
from ...catalog.checksums import BlockChecksums, Checksums
from ...documents import plain
from ...errors import FilesAbsent, Unsupported
from ...storage import File, Listing, Store, damaged
from ...wording import some
from ..deepspeed import DeepSpeed
from ..errors import missing_files
from .manifest import read_manifest, unpacked
from .names import MANIFEST, ShardName, parse_shard_name

T = TypeVar("T")
# Shared strings save memory.
_KINDS: dict[str, Kind] = {"trainable": "trainable", "frozen": "frozen", "buffer": "buffer"}


def peek_step(store: Store, listing: Listing) -> int:
    file, manifest = open_manifest(store, [listing])
    with checking_structure(file):
        return _count(manifest["training"]["step"])


def open_manifest(store: Store, listings: Sequence[Listing]) -> tuple[File, dict[str, Any]]:
    holder = next((listing for listing in listings if MANIFEST in listing.files), None)
    if holder is None:
        raise FilesAbsent(
            f"{listings[0].path} is incomplete: it has shards but no {MANIFEST}, so its save is still running or was "
            "interrupted. Wait for it, or use another step.",
            files=[(MANIFEST, None)],
        )
    file = store.file(holder.child(MANIFEST))
    with store.reader() as reader:
        return file, read_manifest(file, reader)


@contextlib.contextmanager
def checking_structure(file: File) -> Iterator[None]:
    """Report any structural error as damage. A file that passes its checksum and has one was not written by us."""
    try:
        yield
    except (AttributeError, LookupError, OverflowError, RecursionError, TypeError, ValueError) as error:
        raise damaged(file, f"does not follow the runtime's format ({type(error).__name__}: {error})") from None


def read_parts(store: Store, listings: Sequence[Listing]) -> list[Catalog]:
    """What each model-parallel rank saved. Without an mpu there is one part."""
    file, manifest = open_manifest(store, listings)
    with checking_structure(file):
        if not 0 < len(manifest["parts"]) <= limits.RANKS:
            raise ValueError("it has no parts, or too many")
        return [_catalog(store, listings, file, manifest, part) for part in range(len(manifest["parts"]))]


def read_part(store: Store, listings: Sequence[Listing], part: int = 0, parts: int = 1) -> Catalog:
    """The part of the model that one of `parts` model-parallel ranks saved."""
    file, manifest = open_manifest(store, listings)
    with checking_structure(file):
        if len(manifest["parts"]) != parts:
            raise Unsupported(
                f"{listings[0].path} was saved by {len(manifest['parts'])} model-parallel ranks, not {parts}, and only "
                "the script knows how their parts join. Load it with the runtime and an mpu of that size."
            )
        return _catalog(store, listings, file, manifest, part)


def _catalog(store: Store, listings: Sequence[Listing], file: File, manifest: dict[str, Any], part: int) -> Catalog:
    described = manifest["parts"][part]
    shards = _Shards(store, listings, described["files"])
    groups = tuple(
        Group(_settings(group["hyperparameters"]), tuple(_typed(name, str) for name in group["parameters"]))
        for group in described["groups"]
    )
    training, parameters = manifest["training"], _parameters(described["parameters"], shards, len(groups))
    if any(parameters[name].group != number for number, group in enumerate(groups) for name in group.order):
        raise ValueError("a group lists a parameter of another")
    return Catalog(
        format="native",
        path=listings[0].path,
        files=(*shards.files, file),
        parameters=parameters,
        groups=groups,
        training=Training(
            step=_count(training["step"]),
            stage=_count(training["stage"]),
            world_size=len(shards.files),
            precision=plain(_typed(training["precision"], str)),
            writer=plain(_typed(manifest["writer"], str)),
            skipped_steps=_count(training["skipped_steps"]),
            samples=_count(training["samples"]),
            config=_settings(training["config"]),
        ),
        checksums=shards.checksums,
        missing={_typed(name, str): "the trainer left the frozen weights out" for name in described["missing"]},
        warnings=_other_saves(listings[0]),
    )


class _Shards:
    def __init__(self, store: Store, listings: Sequence[Listing], described: list[dict[str, Any]]) -> None:
        if len(described) > limits.RANKS:
            raise limits.exceeded(listings[0].path, "ranks", limits.RANKS)
        holders = {name: listing for listing in reversed(listings) for name in listing.files}
        self._folder = listings[0].path
        self.checksums: dict[File, Checksums] = {}
        self._sections = [_typed(entry["sections"], dict) for entry in described]
        self._partitions: dict[int, Partitions] = {}
        self._shapes: dict[tuple[int, ...], tuple[int, ...]] = {}
        # Parsing the names also ensures that no path leads out of the folder.
        names = [_typed(parse_shard_name(entry["name"]), ShardName) for entry in described]
        if absent := [(str(name), name.rank) for name in names if str(name) not in holders]:
            raise missing_files(listings[0].path, absent)
        if not names or len({name.rank for name in names}) < len(names):
            raise ValueError("it lists no shard, or a rank twice")
        self.files = store.files([(holders[str(name)].child(str(name)), name.rank) for name in names])
        for file, entry in zip(self.files, described, strict=True):
            _require_size(store, file, _count(entry["size"]))
            crcs = array("I", base64.b64decode(entry["crc32"], validate=True))
            block_size = _count(entry["block_size"])
            if not block_size or len(crcs) != -(-file.size // block_size):
                raise ValueError(f"the checksums do not cover {file.name}")
            self.checksums[file] = BlockChecksums(file.size, block_size, crcs)

    def tensor(self, described: dict[str, Any]) -> Tensor:
        dtype, offset = DType[described["dtype"]], _count(described["offset"])
        shape = tuple(map(_count, described["shape"]))
        limits.check_shape(self._folder, shape)
        shape = self._shapes.setdefault(shape, shape)
        if offset % dtype.size:
            raise ValueError("a tensor is misaligned")
        if not _typed(described["split"], bool):
            return Tensor(shape, dtype, SingleFile(self.files[0], _count(self._sections[0][str(dtype.size)]) + offset))
        rows = EvenSplit(
            self._section(dtype.size), partition_numel(math.prod(shape), len(self.files)), offset // dtype.size
        )
        return Tensor(shape, dtype, rows)

    def _section(self, item_size: int) -> Partitions:
        if item_size not in self._partitions:
            starts = [_count(sections[str(item_size)]) for sections in self._sections]
            sizes = [max(0, file.size - start) for file, start in zip(self.files, starts, strict=True)]
            self._partitions[item_size] = Partitions(self.files, starts, sizes)
        return self._partitions[item_size]


def _require_size(store: Store, file: File, size: int) -> None:
    if file.size != size:
        with store.reader() as reader:
            reader.read_start(file, 1)  # raises a clear error for an empty file or a Git LFS pointer
        problem, code = ("is cut short", "file_cut") if file.size < size else ("is too long", "malformed_file")
        raise damaged(file, f"{problem}: it has {file.size:,} bytes, and the manifest says {size:,}", code)


def _parameters(described: dict[str, Any], shards: _Shards, group_count: int) -> dict[str, Parameter]:
    """Each entry is dropped once it is read, to limit peak memory."""
    stored = {}
    scalars: dict[str, dict[str, Any]] = {}
    for name, packed in described.items():
        if "tied_to" not in (entry := unpacked(packed)):
            tensors = {state: shards.tensor(tensor) for state, tensor in entry["tensors"].items()}
            group, kind = entry["group"], entry["kind"]
            if kind not in _KINDS or (group is not None and _count(group) >= group_count):
                raise ValueError(f"{name} has no such kind or group")
            if (alike := repr(entry["scalars"])) not in scalars:
                scalars[alike] = _settings(entry["scalars"])
            stored[name] = Parameter(name, _KINDS[kind], tensors.pop(WEIGHT), tensors, scalars[alike], group)
            described[name] = None
    return {name: stored[entry["tied_to"] if entry else name] for name, entry in described.items()}


def _other_saves(listing: Listing) -> tuple[str, ...]:
    names = some((name for name in listing.files if DeepSpeed().is_own_file(name)), 3)
    return (f"DeepSpeed saved under the same tag, and its files are ignored: {names}.",) if names else ()


def _typed(value: Any, kind: type[T]) -> T:
    if type(value) is not kind:
        raise TypeError(f"a {type(value).__name__} stands for a {kind.__name__}")
    return value


def _settings(value: Any) -> dict[str, Any]:
    """Settings are never truncated, because a run resumes from them."""
    return _typed(plain(value, most=limits.JSON_BYTES), dict)


def _count(value: Any) -> int:
    if not 0 <= _typed(value, int) < 1 << 62:
        raise ValueError("a count is out of range")
    return int(value)
