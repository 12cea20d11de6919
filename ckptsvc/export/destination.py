"""Where output goes, and which existing files it may replace."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from typing import Any

from ..documents import parse_object
from ..errors import AccessDenied, DamagedCheckpoint, NotFound, OutputError, Unsupported
from ..formats import Source, format_of, sharded_format
from ..formats.asset_names import is_asset_name
from ..formats.plain_torch import names as torch_names
from ..formats.safetensors import conventions
from ..formats.safetensors.conventions import INDEX_SUFFIX, OPTIMIZER, OPTIMIZER_JSON, SUFFIX
from ..formats.safetensors.header import read_metadata
from ..planned import PlannedFile, PlannedFiles
from ..reading import TensorReader
from ..storage import File, Store, urls
from ..storage.transaction import JOURNAL, STAGING_PREFIX, Journal, interrupted_files
from ..wording import option, some

_LOADED_FIRST = {stem + suffix for stem in conventions.WEIGHT_STEMS for suffix in (SUFFIX, INDEX_SUFFIX)} | {
    stem + suffix for stem in torch_names.WEIGHT_STEMS for suffix in (".bin", torch_names.INDEX_SUFFIX)
}


@dataclass(frozen=True)
class Destination:
    """The place of an export. With `overwrite` it replaces the files of an earlier export, and never any others."""

    path: str
    overwrite: bool
    one_file: bool

    @property
    def folder(self) -> str:
        return os.path.dirname(self.path) if self.one_file else self.path

    def refuse_source(self, source: Source) -> None:
        catalog = source.catalog
        sharded = format_of(catalog).sharded
        folders = {os.path.dirname(file.path) for file in catalog.files} if sharded else set()
        inside = any(urls.lies_in(self.path, folder) for folder in folders)
        # The run folder is refused too: its config.json is the trainer's, and readers would prefer its shards.
        taken = [catalog.path, *(file.path for file in catalog.files), *source.asset_dirs[: 2 if sharded else 1]]
        if inside or urls.resolved(self.path) in map(urls.resolved, taken):
            raise _is_source(self.path)

    def old_files(self, planned: PlannedFiles) -> list[str]:
        """The files that the export replaces, starting with the one that a loader looks for."""
        store = Store()
        if not store.exists(self.path):
            return []
        if store.is_folder(self.path) == self.one_file:
            kinds = ("a folder", "a file") if self.one_file else ("a file", "a folder")
            raise OutputError(
                f"{self.path} is {kinds[0]}, and the output is {kinds[1]}. Choose another path.", "output_exists"
            )
        present = [os.path.basename(self.path)] if self.one_file else self._model_files(store, planned)
        found = {name: _export_metadata(store, os.path.join(self.folder, name)) for name in present}
        old = [name for name, metadata in found.items() if metadata is not None]
        interrupted = [] if self.one_file else interrupted_files(self.path)
        if not self.one_file:
            assets = {*filter(is_asset_name, interrupted), *_listed_assets(list(filter(None, found.values())))}
            old += [name for name in sorted(assets) if _regular_file(store, os.path.join(self.path, name))]
        known = {*old, *present}
        in_the_way = [file.name for file in planned.files if file.name not in known and self._differs(store, file)]
        if foreign := [*(name for name, metadata in found.items() if metadata is None), *in_the_way]:
            raise OutputError(
                f"{self.folder} holds {some(foreign, 4)}, which no export wrote. ckptsvc never replaces other files, "
                f"even with {option('overwrite', True)}. Move them away or choose another path.",
                "output_exists",
            )
        if old and not self.overwrite:
            raise OutputError(
                f"{self.path} already holds {'an unfinished' if interrupted else 'an'} export. Replace it with "
                f"{option('overwrite', True)}, or choose another path.",
                "output_exists",
                option="overwrite",
            )
        return sorted(old, key=lambda name: name not in _LOADED_FIRST)

    def _model_files(self, store: Store, planned: PlannedFiles) -> list[str]:
        """A loader would read any of these with the new export or instead of it, even if their names differ."""
        listing = store.listing(self.path)
        if sharded_format(listing):
            raise OutputError(f"{self.path} holds a checkpoint. Write somewhere else.", "output_exists")
        names = (*listing.files, *listing.folders)
        stems = (*conventions.WEIGHT_STEMS, OPTIMIZER)
        # Loaders prefer safetensors, so a safetensors export may stand beside another program's pytorch_model.bin.
        writes_torch = torch_names.stem_of(planned.names[-1]) is not None
        torch_files = filter(torch_names.stem_of, names)
        return [
            *(name for name in names if name == OPTIMIZER_JSON or conventions.stem_of(name) in stems),
            *(name for name in torch_files if writes_torch or _export_metadata(store, listing.child(name))),
        ]

    def _differs(self, store: Store, planned: PlannedFile) -> bool:
        """Whether a file of this name exists with other bytes. Replacing an identical file loses nothing."""
        path = os.path.join(self.folder, planned.name)
        if not store.exists(path):
            return False
        if (file := _regular_file(store, path)) is None or file.size != planned.size:
            return True
        with store.reader() as reader:
            expected = bytearray(planned.size)
            planned.fill(0, memoryview(expected), TensorReader(reader))
            return reader.read(file, 0, file.size) != expected


@dataclass(frozen=True)
class EmptyFolder:
    """The place of a new checkpoint. It never replaces a finished one, since training may have resumed from that."""

    folder: str
    is_jobs_own: bool = False  # then it may hold the output of an attempt that was killed just after it finished

    def refuse_source(self, source: Source) -> None:
        if urls.lies_in(self.folder, source.catalog.path):
            raise _is_source(self.folder)

    def old_files(self, planned: PlannedFiles) -> list[str]:
        """Only what an interrupted write of a checkpoint has left."""
        store = Store()
        if not store.exists(self.folder):
            return []
        journal, old = Journal.read(self.folder), interrupted_files(self.folder)
        last = planned.names[-1]
        begun = list(journal.new) if journal and last in journal.new and last not in old else []
        if not begun:
            old = []
        if self.is_jobs_own:
            names = list(reversed(planned.names))
            sizes = store.sizes([os.path.join(self.folder, name) for name in names])
            old = [name for name, size in zip(names, sizes, strict=True) if size is not None]
        allowed = {JOURNAL, *(name.partition("/")[0] for name in old)}
        allowed |= {name.partition("/")[0] for name in begun if "/" in name}  # made before its first file is moved
        try:
            listing = store.listing(self.folder)
            empty = all(name in allowed or name.startswith(STAGING_PREFIX) for name in listing.files + listing.folders)
        except (AccessDenied, DamagedCheckpoint, NotFound):  # a file, or unreadable
            empty = False
        if not empty:
            raise OutputError(f"{self.folder} exists and is not an empty folder. Choose a new path.", "output_exists")
        return old


def _is_source(path: str) -> OutputError:
    return OutputError(f"{path} is part of the source checkpoint. Write somewhere else.", "output_is_source")


def _listed_assets(metadata: list[dict[str, Any]]) -> set[str]:
    """An export's tensor files list the config and tokenizer files that were copied with them."""
    names: set[str] = set()
    for text in {str(entry.get(conventions.ASSETS_KEY, "[]")) for entry in metadata}:
        try:
            names.update(name for name in json.loads(text) if is_asset_name(name))
        except (ValueError, TypeError, RecursionError):
            continue
    return names


def _regular_file(store: Store, path: str) -> File | None:
    try:
        return store.file(path)
    except DamagedCheckpoint:
        return None


def _export_metadata(store: Store, path: str) -> dict[str, Any] | None:
    """None for a file that ckptsvc did not export."""
    try:
        file = store.file(path)
        with store.reader() as reader:
            if path.endswith(".json"):
                document = parse_object(reader.read_document(file), file)
                metadata = document.get("metadata") if path.endswith(".index.json") else document
            elif path.endswith(torch_names.FILE_SUFFIXES):
                from ..formats.plain_torch import plan

                metadata = plan.read_metadata(file, reader)
            else:
                metadata = read_metadata(file, reader)
    except (AccessDenied, DamagedCheckpoint, Unsupported):
        return None
    return metadata if isinstance(metadata, dict) and conventions.VERSION_KEY in metadata else None
