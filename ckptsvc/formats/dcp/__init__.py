"""PyTorch's distributed checkpoints (DCP), as FSDP writes them."""

from __future__ import annotations

import re
from collections.abc import Sequence

from ...catalog import Catalog
from ...storage import Listing, Store
from ..base import CheckpointPlan, ExportRequest, Format, ReadOptions, ResumeRequest
from .folders import METADATA, is_optimizer_folder, step_folders


class Dcp(Format):
    name = "dcp"

    def is_own_file(self, name: str) -> bool:
        return name.endswith(".distcp") or re.fullmatch(METADATA, name) is not None

    def read(self, store: Store, paths: Sequence[str], options: ReadOptions) -> Catalog:
        from .reader import read_catalog

        return read_catalog(store, paths, options.key, options.describe_only)

    def plan(self, catalog: Catalog, request: ExportRequest | ResumeRequest) -> CheckpointPlan:
        from .writing import plan_checkpoint

        if not isinstance(request, ResumeRequest):
            return super().plan(catalog, request)
        return plan_checkpoint(catalog, request)

    def folders(self, store: Store, path: str) -> list[str]:
        return step_folders(store, path)

    def belongs_to_sibling(self, folder: str, parent: Listing) -> bool:
        return is_optimizer_folder(folder, parent)
