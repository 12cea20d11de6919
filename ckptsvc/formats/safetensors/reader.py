"""A safetensors file, or a folder of them as Hugging Face lays it out, as a catalog."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field, replace

from ...catalog import Catalog, Group, Parameter, Tensor, Training
from ...documents import parse_object
from ...storage import File, Listing, Reader, Store, damaged
from ...wording import some
from ..errors import DEFAULT_KEY, ambiguous_model, empty_placeholders_warning, other_models_warning, unknown_key
from ..run_files import read_weight_map
from . import conventions, optimizer_json
from .conventions import INDEX_SUFFIX, MODEL, OPTIMIZER, OPTIMIZER_JSON, PIECES_FILE, SUFFIX
from .header import read_header
from .pieces import holds_pieces, read_pieces

_FURTHER_MODEL = re.compile(r"model_[0-9]+|.*ema.*")  # Accelerate numbers its second and later models


@dataclass
class _FileSet:
    """One file, or the numbered shards of one."""

    files: list[File] = field(default_factory=list)
    tensors: dict[str, Tensor] = field(default_factory=dict)
    ours: list[tuple[File, dict[str, str]]] = field(default_factory=list)  # the metadata of files that we exported

    def add(self, file: File, reader: Reader) -> dict[str, Tensor]:
        header = read_header(file, reader)
        if repeated := sorted(header.tensors.keys() & self.tensors.keys()):
            raise damaged(file, f"repeats {some(repeated, 3)} from another shard", "shard_mismatch")
        if conventions.is_ours(header.metadata, file):
            self.ours.append((file, header.metadata))
        self.files.append(file)
        self.tensors.update(header.tensors)
        return header.tensors


def stems_in(listing: Listing) -> list[str]:
    return sorted({stem for name in listing.files if (stem := conventions.stem_of(name))})


def read_catalog(store: Store, path: str, key: str | None = None) -> Catalog:
    """The path of a numbered shard or of an index means the complete set of shards."""
    folder, name = (path, "") if store.is_folder(path) else os.path.split(path)
    with store.reader() as reader:
        if name.endswith(SUFFIX) and not conventions.shard_count(name):
            weights = _FileSet()
            weights.add(store.file(path), reader)
            return _catalog(path, weights, _FileSet(), None, [])
        listing = store.listing(folder)
        candidates = [name] if name or MODEL in stems_in(listing) else listing.files
        piece = next(filter(PIECES_FILE.fullmatch, candidates), None)
        if piece and holds_pieces(read_header(store.file(listing.child(piece)), reader)):
            return read_pieces(store, reader, listing)
        models = [] if name else [stem for stem in stems_in(listing) if stem != OPTIMIZER] or [OPTIMIZER]
        stem = conventions.stem_of(name) or _model_stem(folder, models, key)
        weights = _read_set(store, reader, listing, stem, prefer_shards=bool(name))
        warnings = []
        if key is None and (further := list(filter(_FURTHER_MODEL.fullmatch, models))):
            warnings.append(other_models_warning(stem, (other for other in further if other != stem)))
        if not name and {stem + SUFFIX, stem + INDEX_SUFFIX} <= set(listing.files):
            warnings.append(f"{stem}{SUFFIX} was taken, as transformers would, and not the shards beside it.")
        states, document = _FileSet(), None
        if (
            stem in conventions.WEIGHT_STEMS
            and weights.ours
            and (OPTIMIZER_JSON in listing.files or OPTIMIZER in stems_in(listing))
        ):
            states = _read_set(store, reader, listing, OPTIMIZER, prefer_shards=False)
            states.files.append(file := store.file(listing.child(OPTIMIZER_JSON)))
            document = (file, reader.read_document(file))
        catalog = _catalog(folder, weights, states, document, warnings)
    return replace(catalog, key=stem, keys=tuple(models)) if len(models) > 1 or key == stem else catalog


def _model_stem(folder: str, stems: list[str], key: str | None) -> str:
    """The key of a model is the name of its file, without the shard numbers and the suffix."""
    if key in stems:
        return str(key)
    if key not in (None, DEFAULT_KEY) and len(stems) > 1:
        raise unknown_key(folder, str(key), stems)
    if MODEL not in stems and len(stems) > 1:
        raise ambiguous_model(folder, stems)
    return MODEL if MODEL in stems else stems[0]


def _read_set(store: Store, reader: Reader, listing: Listing, stem: str, prefer_shards: bool) -> _FileSet:
    result = _FileSet()
    members = [name for name in listing.files if conventions.stem_of(name) == stem]
    shards = [name for name in members if name.endswith(SUFFIX) and conventions.shard_count(name)]
    if not prefer_shards and (stem + SUFFIX in members or not members):
        result.add(store.file(listing.child(stem + SUFFIX)), reader)
    elif stem + INDEX_SUFFIX in listing.files:
        index = store.file(listing.child(stem + INDEX_SUFFIX))
        for name, promised in read_weight_map(index, reader, SUFFIX).items():
            found = result.add(file := store.file(listing.child(name)), reader)
            if absent := [tensor for tensor in promised if tensor not in found]:
                raise damaged(file, f"lacks {some(absent, 3)}, which {index.name} places in it", "shard_mismatch")
        result.files.append(index)
    elif len(set(map(conventions.shard_count, shards))) == 1:
        for name in sorted({*shards, *conventions.numbered_like(shards[0])}):  # some writers begin with a shard 0
            result.add(store.file(listing.child(name)), reader)
    else:
        raise damaged(listing.child(stem + INDEX_SUFFIX), "is missing, and the shards are not one set", "shard_missing")
    return result


def _catalog(
    path: str, weights: _FileSet, states: _FileSet, document: tuple[File, bytes | str] | None, warnings: list[str]
) -> Catalog:
    parameters = {name: Parameter(name, "unknown", tensor) for name, tensor in weights.tensors.items()}
    step = _step(weights, states)
    groups: list[Group] = []
    if weights.ours and conventions.OPTIMIZER_KEY in weights.ours[0][1]:
        document = (weights.ours[0][0], weights.ours[0][1][conventions.OPTIMIZER_KEY])
    if document is not None:
        file, text = document
        description = parse_object(text, file)
        conventions.is_ours(description, file)
        unclaimed = dict((states if states.files else weights).tensors)
        groups = optimizer_json.attach(description, file, parameters, unclaimed)
        if not states.files:
            parameters = {name: parameter for name, parameter in parameters.items() if name in unclaimed}
        elif unclaimed:
            raise damaged(file, f"does not describe {some(unclaimed, 3)}", "shard_mismatch")
    for file, metadata in weights.ours:
        for alias, name in parse_object(metadata.get(conventions.TIED_KEY, "{}"), file, "a list of ties").items():
            if isinstance(name, str) and name in parameters:
                original, own = parameters[name], weights.tensors.get(alias)
                # A stored copy is read from its own bytes, because another tool may have changed it and kept the
                # metadata.
                parameters[alias] = original if own is None else replace(original, name=alias, weight=own)
    if empty := [name for name, tensor in weights.tensors.items() if tensor.shape == (0,) and not weights.ours]:
        warnings.append(empty_placeholders_warning(empty))
    files = (*weights.files, *states.files)
    return Catalog("safetensors", path, files, parameters, tuple(groups), Training(step), warnings=tuple(warnings))


def _step(weights: _FileSet, states: _FileSet) -> int | None:
    steps = {metadata.get(conventions.STEP_KEY, ""): file for file, metadata in (*weights.ours, *states.ours)}
    if len(steps) > 1:
        first, second, *_ = steps.values()
        raise damaged(second, f"is from another step than {first.name}", "shard_mismatch")
    step = next(iter(steps), "")
    return int(step) if step.isdecimal() and len(step) < 19 else None
