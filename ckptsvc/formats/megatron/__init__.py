"""Megatron-LM's and Megatron-core's checkpoints, which Megatron-Bridge and NeMo 2 write too."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence

from ...catalog import Catalog
from ...catalog.boxes import coordinates
from ...errors import DamagedCheckpoint
from ...storage import File, Listing, Store
from ..base import Format, ReadOptions
from ..dcp import Dcp

RANK_FOLDER = re.compile(r"mp_rank_[0-9]{2,5}(_[0-9]{3,5}){0,2}")
LEGACY_FILES = ("model_optim_rng.pt", "distrib_optim.pt")
_NEMO_WEIGHTS, _NEMO_CONTEXT = "weights", "context"


class Megatron(Format):
    name = "megatron"
    has_iteration_file = True

    def is_own_file(self, name: str) -> bool:
        return name in (*LEGACY_FILES, "common.pt")

    def recognises(self, listing: Listing) -> bool:
        has_metadata = "metadata.json" in listing.files or "common.pt" in listing.files
        return (has_metadata and Dcp().recognises(listing)) or _is_nemo(listing) or _is_legacy(listing)

    def step_of_file(self, path: str) -> str:
        folder = os.path.dirname(path)
        return os.path.dirname(folder) if RANK_FOLDER.fullmatch(os.path.basename(folder)) else folder

    def read(self, store: Store, paths: Sequence[str], options: ReadOptions) -> Catalog:
        listings = list(map(store.listing, paths))
        if _is_legacy(listings[0]):
            from .legacy import read_legacy

            return read_legacy(store, listings)
        from .torch_dist import read_torch_dist

        if _is_nemo(listings[0]):
            listings = [store.listing(listing.child(_NEMO_WEIGHTS)) for listing in listings]
        return read_torch_dist(store, paths[0], listings, options.describe_only) or Dcp().read(store, paths, options)

    def config_dirs(self, store: Store, path: str) -> list[str]:
        own = (os.path.join(path, "tokenizer"), os.path.join(path, _NEMO_CONTEXT, "nemo_tokenizer"))
        return [path, *own, os.path.dirname(path)]

    def place_in_mesh(self, catalog: Catalog, file: File) -> dict[str, int]:
        """A legacy file's rank counts only the model-parallel ranks."""
        if file.name not in LEGACY_FILES:
            return super().place_in_mesh(catalog, file)
        degrees = catalog.training.model_parallel
        axes = [axis for axis in ("pipeline", "expert", "tensor") if axis in degrees]
        return dict(zip(axes, coordinates(file.rank or 0, tuple(degrees[axis] for axis in axes)), strict=True))

    def find_damage(self, store: Store, path: str, on_one_node: bool) -> Iterator[DamagedCheckpoint]:
        from .legacy import damaged_files

        return damaged_files(store, store.listing(path))


def _is_legacy(listing: Listing) -> bool:
    return any(map(RANK_FOLDER.fullmatch, listing.folders))


def _is_nemo(listing: Listing) -> bool:
    has_files = any(not name.startswith(".") for name in listing.files)
    return _NEMO_WEIGHTS in listing.folders and _NEMO_CONTEXT in listing.folders and not has_files
