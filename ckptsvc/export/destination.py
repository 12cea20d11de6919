"""What an export may replace: the files of an earlier export, when asked to, and nothing else."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..documents import parse_object
from ..errors import AccessDenied, DamagedCheckpoint, OutputError, Unsupported
from ..formats import Source, format_of, sharded_format
from ..formats.safetensors import conventions
from ..formats.safetensors.conventions import ADAPTER, INDEX_SUFFIX, MODEL, OPTIMIZER, OPTIMIZER_JSON, SUFFIX
from ..formats.safetensors.header import read_metadata
from ..reading import TensorReader
from ..storage import File, Store, commit, urls
from ..wording import some
from .assets import is_asset_name
from .files import PlannedFile


@dataclass(frozen=True)
class Destination:
    path: str
    overwrite: bool
    one_file: bool
    contested: bool = False  # an earlier attempt at this export may still be running, or cleaning up

    @property
    def folder(self) -> str:
        return os.path.dirname(self.path) if self.one_file else self.path

    @property
    def in_bucket(self) -> bool:
        return urls.is_url(self.path)

    def holds_any(self, names: Sequence[str]) -> bool:
        return any(Store().exists(os.path.join(self.folder, name)) for name in names)

    def require_space(self, size: int) -> None:
        if not self.in_bucket:
            commit.require_space(self.folder, size)

    def refuse_source(self, source: Source) -> None:
        catalog = source.catalog
        sharded = format_of(catalog).sharded
        # A run folder is off limits too: its config.json is the trainer's, and its shards would win over the export.
        folders = {os.path.dirname(file.path) for file in catalog.files} if sharded else set()
        inside = any(urls.lies_in(self.path, folder) for folder in folders)
        taken = [catalog.path, *(file.path for file in catalog.files), *source.asset_dirs[: 2 if sharded else 1]]
        if inside or urls.resolved(self.path) in map(urls.resolved, taken):
            raise OutputError(
                f"{self.path} is part of the source checkpoint. Write somewhere else.", "output_is_source"
            )

    def replaceable(self, files: Sequence[PlannedFile]) -> list[str]:
        """The files in the folder that make way for `files`, the one by which a loader finds the model first."""
        store = Store()
        if not store.exists(self.path):
            return []
        if store.is_folder(self.path) == self.one_file:
            kinds = ("a folder", "a file") if self.one_file else ("a file", "a folder")
            raise OutputError(
                f"{self.path} is {kinds[0]}, and the output is {kinds[1]}. Choose another path.", "output_exists"
            )
        present = [os.path.basename(self.path)] if self.one_file else self._model_files(store)
        found = {name: _our_metadata(store, os.path.join(self.folder, name)) for name in present}
        earlier = [name for name, metadata in found.items() if metadata is not None]
        if not self.one_file:
            earlier += self._earlier_assets(store, [metadata for metadata in found.values() if metadata])
        in_the_way = [
            file.name for file in files if file.name not in (*earlier, *present) and self._differs(store, file)
        ]
        if foreign := [*(name for name, metadata in found.items() if metadata is None), *in_the_way]:
            raise OutputError(
                f"{self.folder} holds {some(foreign, 4)}, which no export wrote. ckptsvc never replaces other files, "
                "even with --overwrite. Move them away or choose another path.",
                "output_exists",
            )
        if earlier and not self.overwrite:
            raise OutputError(
                f"{self.path} already holds an export. Replace it with --overwrite, or choose another path.",
                "output_exists",
            )
        return sorted(earlier, key=lambda name: name not in (MODEL + SUFFIX, MODEL + INDEX_SUFFIX, ADAPTER + SUFFIX))

    def _model_files(self, store: Store) -> list[str]:
        """Any of these would be loaded with the new export or in its place, whether or not it has the same name."""
        listing = store.listing(self.path)
        if sharded_format(listing):
            raise OutputError(f"{self.path} holds a checkpoint. Write somewhere else.", "output_exists")
        names = (*listing.files, *listing.folders)
        stems = (MODEL, ADAPTER, OPTIMIZER)
        return [name for name in names if name == OPTIMIZER_JSON or conventions.stem_of(name) in stems]

    def _earlier_assets(self, store: Store, metadata: list[dict[str, Any]]) -> list[str]:
        names: set[str] = set()
        for text in {str(entry.get(conventions.ASSETS_KEY, "[]")) for entry in metadata}:
            try:
                names.update(name for name in json.loads(text) if is_asset_name(name))
            except (ValueError, TypeError, RecursionError):
                continue
        return [name for name in sorted(names) if _regular_file(store, os.path.join(self.path, name))]

    def _differs(self, store: Store, planned: PlannedFile) -> bool:
        """Whether a file of this name is there with other bytes. Replacing one by its equal loses nothing."""
        path = os.path.join(self.folder, planned.name)
        if not store.exists(path):
            return False
        if (file := _regular_file(store, path)) is None or file.size != planned.size:
            return True
        with store.reader() as reader:
            expected = bytearray(planned.size)
            planned.fill(0, memoryview(expected), TensorReader(reader))
            return reader.read(file, 0, file.size) != expected


def _regular_file(store: Store, path: str) -> File | None:
    try:
        return store.file(path)
    except DamagedCheckpoint:
        return None


def _our_metadata(store: Store, path: str) -> dict[str, Any] | None:
    """None for a file that ckptsvc did not export."""
    try:
        file = store.file(path)
        with store.reader() as reader:
            if path.endswith(".json"):
                document = parse_object(reader.read_document(file), file)
                metadata = document.get("metadata") if path.endswith(INDEX_SUFFIX) else document
            else:
                metadata = read_metadata(file, reader)
    except (AccessDenied, DamagedCheckpoint, Unsupported):
        return None
    return metadata if isinstance(metadata, dict) and conventions.VERSION_KEY in metadata else None
