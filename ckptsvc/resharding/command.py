"""Planning each rank's files, streaming them, and committing once."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass

from ..catalog import Catalog, Json
from ..export.destination import EmptyFolder
from ..export.write import WriteOptions, write
from ..formats import Source
from ..formats.run_files import LATEST
from ..planned import PlannedFile, PlannedFiles
from ..progress import Progress
from ..reading import ChecksumVerifier, TensorReader, UnreadBytes
from ..storage import Reader, Store
from ..wording import counted
from .archive import plan_torch_file
from .buffers import plan_groups
from .carried import Carried, Carrier
from .companions import plan_companions
from .model_files import ModelFiles
from .optimizer_files import OptimizerFiles
from .target import Target


@dataclass(frozen=True)
class Resharded:
    source: str  # the step that was taken
    chosen: str  # and why
    step: int | None
    output: str
    world_size: int
    stage: int
    files: dict[str, int]  # the size of each
    size: int
    settings: dict[str, Json]  # what the resuming run's DeepSpeed config must have, by dotted key
    notes: list[str]
    warnings: list[str]


def write_resharded(
    store: Store, source: Source, target: Target, folder: str, fsync: bool, progress: Progress | None
) -> Resharded:
    catalog = source.catalog
    to = EmptyFolder(folder)
    to.refuse_source(source)
    notes = ["The script must build its optimizer's groups as before, in the same order: DeepSpeed loads by position."]
    if catalog.format == "native":
        notes.append("DeepSpeed restores neither random states nor the position of the data loader.")
    elif catalog.training.stage == 0:
        notes.append(
            "Stage 0 does not mark frozen parameters. If its optimizer was given any, DeepSpeed cannot load this."
        )
    with store.reader() as reader:
        writing = _Writing(store, reader, catalog, target)
        planned = writing.plan(plan_companions(store, catalog.path, target, notes))
        written = write(store, catalog, planned, to, UnreadBytes.READ, WriteOptions(fsync, progress=progress))
    files = written.sizes
    if written.overflows:
        writing.warnings.append(
            f"{counted(written.overflows.total(), 'weight')} became infinite in the training dtype."
        )
    return Resharded(
        source=catalog.path,
        chosen=source.chosen,
        step=catalog.training.step,
        output=folder,
        world_size=target.world_size,
        stage=target.stage,
        files=files,
        size=sum(files.values()),
        settings=target.settings,
        notes=notes,
        warnings=list(dict.fromkeys([*catalog.warnings, *target.warnings, *writing.warnings])),
    )


class _Writing:
    """Only one file's plan is in memory at a time."""

    def __init__(self, store: Store, reader: Reader, catalog: Catalog, target: Target) -> None:
        self._store, self._reader, self._catalog, self._world_size = store, reader, catalog, target.world_size
        self._tag = os.path.basename(catalog.path)
        self.warnings: list[str] = []
        self._carrier = Carrier(store, reader, catalog)
        groups = plan_groups(catalog, target, self._carrier.in_fp32(), self.warnings)
        self._optimizers = OptimizerFiles(catalog, target, self._carrier, groups, self.warnings)
        self._models = ModelFiles(catalog, target, self._carrier, groups, self.warnings)

    def plan(self, small: list[PlannedFile]) -> PlannedFiles:
        small = [*small, PlannedFile(LATEST, self._tag.encode())]
        models, ranks = range(self._models.count), range(self._world_size)
        shards = [
            f"{self._tag}/{name}" for name in (*map(self._models.name, models), *map(self._optimizers.name, ranks))
        ]
        size = self._optimizer_file(0).size * len(ranks)
        first = [self._model_file(0)]
        size += first[0].size * len(models) + sum(file.size for file in small)

        def files() -> Iterator[PlannedFile]:
            yield first.pop()
            yield from map(self._model_file, models[1:])
            yield from map(self._optimizer_file, ranks)
            yield from small

        return PlannedFiles([*shards, *(file.name for file in small)], files(), size, shards[-1])

    def _optimizer_file(self, rank: int) -> PlannedFile:
        name = f"{self._tag}/{self._optimizers.name(rank)}"
        return plan_torch_file(name, self._optimizers.tree(rank), self._carrier.first.storage)

    def _model_file(self, rank: int) -> PlannedFile:
        carried = self._carrier.of(rank)
        archive = plan_torch_file(
            f"{self._tag}/{self._models.name(rank)}", self._models.tree(rank, carried), carried.storage
        )
        self._check_client_tensors(carried)
        return archive

    def _check_client_tensors(self, carried: Carried) -> None:
        """The catalog has no checksums for them, and new ones must not vouch for corrupt bytes."""
        audit = ChecksumVerifier(self._carrier.checksums(carried))
        tensors = TensorReader(self._reader, audit)
        for tensor in carried.borrowed:
            tensors.read(tensor, 0, min(1, tensor.numel), tensor.dtype)
        audit.finish(self._reader, UnreadBytes.READ)
