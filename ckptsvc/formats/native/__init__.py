"""The checkpoints that `runtime` writes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ...catalog import Catalog
from ...errors import DamagedCheckpoint
from ...storage import File, Store
from ..base import Extras, Format, ReadOptions
from ..safetensors.header import damaged_headers
from .names import MANIFEST, parse_shard_name


class Native(Format):
    name = "native"
    has_tags = True

    def is_own_file(self, name: str) -> bool:
        return name == MANIFEST

    def read(self, store: Store, paths: Sequence[str], options: ReadOptions) -> Catalog:
        from .reader import read_parts

        if len(parts := read_parts(store, list(map(store.listing, paths)))) == 1:
            return parts[0]
        from .parts import join_parts

        return join_parts(store, parts, options)

    def peek_step(self, store: Store, path: str) -> int | None:
        from .reader import peek_step

        return peek_step(store, store.listing(path))

    def mesh(self, catalog: Catalog) -> dict[str, int]:
        return {**catalog.training.model_parallel, "data": catalog.training.world_size or 1}

    def place_in_mesh(self, catalog: Catalog, file: File) -> dict[str, int]:
        if not catalog.training.model_parallel and catalog.key is None:
            return {} if file.rank is None else {"data": file.rank}
        part, rank = divmod(catalog.files.index(file), catalog.training.world_size or 1)
        return {**dict.fromkeys(catalog.training.model_parallel, part), "data": rank}

    def read_extras(self, store: Store, catalog: Catalog, rank: int) -> Extras:
        from .extras import read_extras

        return read_extras(store, catalog, rank)


class UncommittedNative(Native):
    """Shards without a manifest. Reading them raises an error which says that the save did not finish."""

    def is_own_file(self, name: str) -> bool:
        return parse_shard_name(name) is not None

    def find_damage(self, store: Store, path: str, on_one_node: bool) -> Iterator[DamagedCheckpoint]:
        listing = store.listing(path)
        return damaged_headers(store, map(listing.child, filter(self.is_own_file, listing.files)))
