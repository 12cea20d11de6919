"""A safetensors file, or a folder of them as Hugging Face lays it out. Exports have this format."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence

from ...catalog import Catalog
from ...errors import DamagedCheckpoint
from ...planned import PlannedFiles
from ...storage import Listing, Store
from ..base import CheckpointPlan, ExportRequest, Format, ReadOptions, ResumeRequest
from .conventions import ADAPTER, INDEX_SUFFIX, MODEL, OPTIMIZER, PIECES_FILE, SUFFIX, stem_of
from .header import damaged_headers
from .plan import plan_folder, plan_one_file

_OTHER_MODELS = {ADAPTER, "diffusion_pytorch_model", "consolidated"}


class Safetensors(Format):
    name = "safetensors"
    sharded = False

    def is_own_file(self, name: str) -> bool:
        return stem_of(name) is not None

    def read(self, store: Store, paths: Sequence[str], options: ReadOptions) -> Catalog:
        from .reader import read_catalog

        return read_catalog(store, paths[0], options.key)

    def plan(self, catalog: Catalog, request: ExportRequest | ResumeRequest) -> CheckpointPlan:
        if not isinstance(request, ExportRequest):
            return super().plan(catalog, request)
        options, assets, name = request
        files = plan_folder(catalog, options, assets) if name is None else [plan_one_file(catalog, options, name)]
        return CheckpointPlan(PlannedFiles.of(files))

    def is_listed(self, listing: Listing, is_root: bool) -> bool:
        """Many kinds of data are stored as safetensors, so a model needs a usual file name or a config."""
        stems = set(filter(None, map(stem_of, listing.files)))
        if MODEL in stems or any(map(PIECES_FILE.fullmatch, listing.files)):
            return True
        return len(stems := stems - {OPTIMIZER} or stems) == 1 and (
            is_root or stems <= _OTHER_MODELS or "config.json" in listing.files
        )

    def belongs_to_sibling(self, folder: str, parent: Listing) -> bool:
        """DCP's HuggingFaceStorageWriter leaves the ranks' pieces there when it has joined them."""
        return folder == "sharded" and MODEL + INDEX_SUFFIX in parent.files

    def peek_step(self, store: Store, path: str) -> None:
        """Such a step is known by its folder's name alone."""

    def config_dirs(self, store: Store, path: str) -> list[str]:
        return [path if store.is_folder(path) else os.path.dirname(path)]

    def find_damage(self, store: Store, path: str, on_one_node: bool) -> Iterator[DamagedCheckpoint]:
        names = store.listing(path).files if store.is_folder(path) else ()
        return damaged_headers(store, (os.path.join(path, name) for name in names if name.endswith(SUFFIX)))
