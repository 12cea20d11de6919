"""A model that torch.save wrote whole: pytorch_model.bin and its shards, Lightning's .ckpt, any .pt or .pth."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence

from ...catalog import Catalog
from ...errors import DamagedCheckpoint
from ...planned import PlannedFiles
from ...storage import Listing, Store
from ..base import CheckpointPlan, ExportRequest, Format, ReadOptions, ResumeRequest
from . import names


class PlainTorch(Format):
    name = "torch"
    sharded = False

    def is_own_file(self, name: str) -> bool:
        return names.may_hold_a_model(name)

    def read(self, store: Store, paths: Sequence[str], options: ReadOptions) -> Catalog:
        from .reader import read_catalog

        return read_catalog(store, paths[0], options.key)

    def plan(self, catalog: Catalog, request: ExportRequest | ResumeRequest) -> CheckpointPlan:
        from .plan import plan_files

        if not isinstance(request, ExportRequest):
            return super().plan(catalog, request)
        return CheckpointPlan(PlannedFiles.of(plan_files(catalog, request)))

    def steps_of(self, listing: Listing) -> list[str]:
        """Hugging Face's files make their folder a step. Any other file is a step by itself."""
        return [listing.path] if names.hugging_face_stem(listing) else list(map(listing.child, names.saves(listing)))

    def is_listed(self, listing: Listing, is_root: bool) -> bool:
        """Many kinds of data are stored with torch.save, so only a checkpoint's usual file names count."""
        return is_root or any(map(names.is_usual, listing.files))

    def config_dirs(self, store: Store, path: str) -> list[str]:
        return [path if store.is_folder(path) else os.path.dirname(path)]

    def find_damage(self, store: Store, path: str, on_one_node: bool) -> Iterator[DamagedCheckpoint]:
        from ..torchfile import damaged_archives

        files = store.listing(path).files if store.is_folder(path) else ()
        shards = (name for name in files if names.stem_of(name) and name.endswith(".bin"))
        return damaged_archives(store, ((os.path.join(path, name), None) for name in shards))
