"""verl's FSDP checkpoints: for each rank, a torch.save of its DTensors or ShardedTensors and of its optimizer."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence

from ...catalog import Catalog
from ...errors import DamagedCheckpoint
from ...storage import Store
from ..base import Format, ReadOptions

RANK_FILE = re.compile(
    r"(?P<part>model|optim)_world_size_(?P<size>[1-9][0-9]{0,8})_rank_(?P<rank>0|[1-9][0-9]{0,8})\.pt"
)


class Verl(Format):
    name = "verl"
    has_iteration_file = True

    def is_own_file(self, name: str) -> bool:
        return RANK_FILE.fullmatch(name) is not None

    def read(self, store: Store, paths: Sequence[str], options: ReadOptions) -> Catalog:
        from .reader import read_catalog

        return read_catalog(store, list(map(store.listing, paths)), options)

    def config_dirs(self, store: Store, path: str) -> list[str]:
        return [path, os.path.join(path, "huggingface"), os.path.join(path, "lora_adapter"), os.path.dirname(path)]

    def find_damage(self, store: Store, path: str, on_one_node: bool) -> Iterator[DamagedCheckpoint]:
        from ..torchfile import damaged_archives

        listing = store.listing(path)
        matches = filter(None, map(RANK_FILE.fullmatch, listing.files))
        return damaged_archives(store, ((listing.child(match[0]), int(match["rank"])) for match in matches))
