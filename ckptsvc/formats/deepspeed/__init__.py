"""DeepSpeed's checkpoints."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from ...catalog import Catalog, Checksums
from ...errors import DamagedCheckpoint
from ...storage import File, Store
from ..base import CheckpointPlan, ExportRequest, Extras, Format, ReadOptions, ResumeRequest, UnusedData
from .files.names import is_shard_name, place_in


class DeepSpeed(Format):
    """Each method imports its own code, which keeps start-up short."""

    name = "deepspeed"
    has_tags = True

    def is_own_file(self, name: str) -> bool:
        return is_shard_name(name)

    def read(self, store: Store, paths: Sequence[str], options: ReadOptions) -> Catalog:
        from .reader import read_catalog

        return read_catalog(store, list(map(store.listing, paths)), options)

    def peek_step(self, store: Store, path: str) -> int | None:
        from .reader import peek_step

        return peek_step(store, store.listing(path))

    def mesh(self, catalog: Catalog) -> dict[str, int]:
        """Expert parallelism divides the data-parallel ranks, and so is no further axis."""
        degrees, data = catalog.training.model_parallel, catalog.training.world_size
        mesh = {"pipeline": degrees.get("pipeline"), "data": data, "tensor": degrees.get("tensor")}
        return {axis: size for axis, size in mesh.items() if size}

    def place_in_mesh(self, catalog: Catalog, file: File) -> dict[str, int]:
        tensor_degree = catalog.training.model_parallel.get("tensor", 1)
        place = place_in(file.name, tensor_degree) | ({} if file.rank is None else {"data": file.rank})
        return {axis: place[axis] for axis in self.mesh(catalog) if axis in place}

    def find_damage(self, store: Store, path: str, on_one_node: bool) -> Iterator[DamagedCheckpoint]:
        from .damage import find_damage

        return find_damage(store, store.listing(path), on_one_node)

    def may_hold_unused_data(self, file: File) -> bool:
        return file.name.endswith(".pt")

    def unused_data(
        self, store: Store, catalog: Catalog, checked: Mapping[File, Checksums]
    ) -> Iterator[UnusedData | DamagedCheckpoint]:
        from .damage import unused_data

        return unused_data(store, catalog, checked)

    def read_extras(self, store: Store, catalog: Catalog, rank: int) -> Extras:
        from .extras import read_extras

        return read_extras(store, catalog, rank)

    def plan(self, catalog: Catalog, request: ExportRequest | ResumeRequest) -> CheckpointPlan:
        from .writing import plan_checkpoint

        if not isinstance(request, ResumeRequest):
            return super().plan(catalog, request)
        return plan_checkpoint(catalog, request)
