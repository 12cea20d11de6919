"""The files of DCP's HuggingFaceStorageWriter, in which each rank saves its pieces of the tensors.

Full shapes are stored nowhere, so the files of the last ranks could be lost without leaving a gap.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Mapping
from functools import lru_cache

from ... import limits
from ...catalog import Catalog, Json, Parameter, Tensor, Tile, TilingError, Training, partition_numel, tiled
from ...catalog.boxes import Shape
from ...documents import parse_object
from ...errors import AccessDenied, DamagedCheckpoint, FilesAbsent
from ...storage import File, Listing, Reader, Store, damaged
from ..errors import missing_file_advice, missing_files, wrong_file
from ..torchfile.values import as_shape
from .conventions import PIECES_FILE
from .header import Header, read_header

_OFFSETS_KEY = "DCP_SHARDING_INFO"
_EMBEDDING = re.compile(r"(.*\.)?(embed_tokens|tok_embeddings|wte|word_embeddings|embed_in)\.weight")
_NORM = re.compile(r".*(norm\w*|\bln_\w+)\.weight", re.IGNORECASE)


def saved_offsets(header: Header, file: File) -> Mapping[str, Shape]:
    return _parse_offsets(header.metadata.get(_OFFSETS_KEY, "{}"), file)


@lru_cache(maxsize=4)
def _parse_offsets(text: str, file: File) -> Mapping[str, Shape]:
    try:
        return {name: as_shape(entry["saved_offsets"]) for name, entry in parse_object(text, file, "a header").items()}
    except (KeyError, TypeError, ValueError):
        raise damaged(file, f"is corrupt: its {_OFFSETS_KEY} is malformed") from None


def holds_pieces(header: Header) -> bool:
    return _OFFSETS_KEY in header.metadata


def read_pieces(store: Store, reader: Reader, listing: Listing) -> Catalog:
    matches = list(filter(None, map(PIECES_FILE.fullmatch, listing.files)))
    files = store.files([(listing.child(match[0]), max(0, int(match["rank"]) - 1)) for match in matches])
    tiles: dict[str, list[Tile]] = {}
    for file, match in zip(files, matches, strict=True):
        if match["count"] != matches[0]["count"]:
            raise wrong_file(file, f"is from another save than {files[0].name}")
        offsets = saved_offsets(header := read_header(file, reader), file)
        for name, tensor in header.tensors.items():
            if name not in offsets or len(offsets[name]) != len(tensor.shape):
                raise damaged(file, f"is corrupt: it does not say where its piece of {name} belongs")
            tiles.setdefault(name, []).append(Tile.at(offsets[name], tensor))
    is_split = any(len(pieces) > 1 for pieces in tiles.values())
    _require_all_files(listing, matches, is_split)
    tensors = {name: _join(listing.path, name, pieces) for name, pieces in tiles.items()}
    ranks = int(matches[-1]["rank"])
    config_file, config = _config(store, reader, listing.path)
    if evidence := _lost_rows(tensors, tiles, config):
        following = matches[-1][0].replace(matches[-1]["rank"], f"{ranks + 1:05d}", 1)
        raise FilesAbsent(
            f"The files of the last ranks, from shard-{ranks + 1:05d}-* on, are missing from {listing.path}: "
            f"{evidence}. Copy them from where they were saved, or use another step.",
            files=[(following, ranks)],
        )
    is_confirmed = any(map(_EMBEDDING.fullmatch, tensors)) and any(map(_NORM.fullmatch, tensors))
    unconfirmed = (
        f"These files do not record the tensors' full shapes. The shapes are right only if {ranks} was the number of "
        "ranks that saved."
    )
    return Catalog(
        "safetensors",
        listing.path,
        tuple(files),
        {name: Parameter(name, "unknown", tensor) for name, tensor in tensors.items()},
        training=Training(world_size=ranks, writer="PyTorch DCP"),
        warnings=() if is_confirmed else (unconfirmed,),
        consulted=(config_file,) if config_file else (),
    )


def _require_all_files(listing: Listing, matches: list[re.Match[str]], is_split: bool) -> None:
    """If no tensor is split, each was saved by whichever rank was chosen for it, so a rank may lack a file."""
    ranks, count = int(matches[-1]["rank"]), int(matches[0]["count"])
    if ranks * count > limits.TENSORS:
        raise limits.exceeded(listing.path, "files", limits.TENSORS)
    present = {(int(match["rank"]), int(match["number"])) for match in matches}
    numbers, savers = {number for _, number in present}, {rank for rank, _ in present}
    absent = [
        (f"shard-{rank:05d}-model-{number:05d}-of-{count:05d}.safetensors", rank - 1)
        for rank in range(1, ranks + 1)
        for number in range(1, count + 1)
        if (rank, number) not in present and (is_split or number not in numbers or rank not in savers)
    ]
    if absent:
        raise missing_files(listing.path, absent)


def _join(folder: str, name: str, tiles: list[Tile]) -> Tensor:
    filled = [tile for tile in tiles if tile.box.numel] or tiles[:1]
    try:
        if len({len(tile.box.shape) for tile in tiles}) > 1:
            raise TilingError("differ in their number of dimensions")
        shape = tuple(
            map(max, zip(*([at + size for at, size in zip(*t.box, strict=True)] for t in filled), strict=True))
        )
        limits.check_shape(folder, shape)
        return tiled(shape, filled)
    except TilingError as problem:
        names = ", ".join(tile.source.locate(0)[0].name for tile in filled[:8] if tile.box.numel)
        message = f"{folder} has pieces of {name} that {problem}, in {names}. {missing_file_advice()}"
        raise DamagedCheckpoint(message, "shard_mismatch") from None


def _config(store: Store, reader: Reader, folder: str) -> tuple[File | None, dict[str, Json]]:
    """With consolidation, the pieces are in the subfolder `sharded` of the model's folder."""
    above = [os.path.dirname(folder)] if os.path.basename(folder) == "sharded" else []
    for path in filter(store.exists, (os.path.join(place, "config.json") for place in (folder, *above))):
        with contextlib.suppress(AccessDenied):
            config = parse_object(reader.read_document(file := store.file(path)), file)
            return file, config["text_config"] if type(config.get("text_config")) is dict else config
    return None, {}


def _lost_rows(tensors: dict[str, Tensor], tiles: dict[str, list[Tile]], config: dict[str, Json]) -> str | None:
    """FSDP splits dimension 0 alone. So the embedding keeps its width, which a norm must have as its length."""
    embedding = next((name for name in tensors if _EMBEDDING.fullmatch(name) and len(tensors[name].shape) == 2), None)
    if embedding is None:
        return None

    def is_start_of(name: str, full: int) -> bool:
        """Whether its pieces are the first of those that splitting `full` rows over more ranks gives."""
        rows = [tile.box.shape[0] for tile in tiles[name]]
        if tensors[name].shape[0] >= full or len(set(rows)) > 1 or not rows[0]:
            return False
        return partition_numel(full, partition_numel(full, rows[0])) == rows[0]

    rows, width = tensors[embedding].shape
    if type(vocabulary := config.get("vocab_size")) is int and is_start_of(embedding, vocabulary):
        return f"{embedding} has {rows} rows, and config.json says {vocabulary}"
    norms = [name for name in tensors if _NORM.fullmatch(name) and len(tensors[name].shape) == 1]
    if not any(tensors[name].shape == (width,) for name in norms):
        for name in (name for name in norms if is_start_of(name, width)):
            return f"{name} has {tensors[name].shape[0]} elements, and the embedding is {width} wide"
    return None
