"""Planning each rank's files, streaming them, and committing once."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass

from ..catalog import Catalog, Json
from ..errors import OutputError
from ..export.files import PlannedFile
from ..export.threads import Threads
from ..export.work import Progress, Work
from ..formats import Source
from ..formats.run_files import LATEST
from ..reading import ChecksumVerifier, TensorReader, UnreadBytes
from ..storage import Reader, Store
from ..storage.commit import STAGING_PREFIX, Staging, require_space
from ..wording import counted
from .archive import Archive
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
    _require_free(folder, catalog)
    notes = ["The script must build its optimizer's groups as before, in the same order: DeepSpeed loads by position."]
    if catalog.format == "native":
        notes.append("DeepSpeed restores neither random states nor the position of the data loader.")
    elif catalog.training.stage == 0:
        notes.append(
            "Stage 0 does not mark frozen parameters. If its optimizer was given any, DeepSpeed cannot load this."
        )
    with store.reader() as reader:
        writing = _Writing(store, reader, catalog, target)
        files = writing.run(folder, plan_companions(store, catalog.path, target, notes), fsync, progress)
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

    def run(self, folder: str, small: list[PlannedFile], fsync: bool, progress: Progress | None) -> dict[str, int]:
        small = [*small, PlannedFile(LATEST, self._tag.encode())]
        total = self._optimizer_file(0).size * self._world_size
        archives = self._archives()
        archive: Archive | None = next(archives)
        total += archive.size * self._models.count if archive else 0
        total += sum(file.size for file in small)
        require_space(folder, total)
        clamped = progress and (lambda done, total: progress(min(done, total), total))  # the ranks differ a little
        work = Work(self._store, ChecksumVerifier(self._catalog.checksums), total, clamped)
        threads, sizes = Threads(work), {}
        with Staging(folder, durable=fsync) as staging:
            while archive:
                sizes[archive.name] = archive.size
                with staging.create(archive.name, sizes[archive.name]) as staged:
                    threads.copy(archive, range(archive.data_size), staged)
                    for offset, record in archive.records():
                        staged.write(offset, memoryview(record))
                del archive  # before the next is planned
                archive = next(archives, None)
            threads.fill(small, staging)
            sizes |= {file.name: file.size for file in small}
            work.audit.finish(self._reader, UnreadBytes.READ)
            staging.commit(list(sizes), lambda: _require_free(folder, self._catalog))
        if progress:
            progress(total, total)
        if work.overflows:
            self.warnings.append(f"{counted(work.overflows.total(), 'weight')} became infinite in the training dtype.")
        return sizes

    def _archives(self) -> Iterator[Archive]:
        yield from map(self._model_file, range(self._models.count))
        yield from map(self._optimizer_file, range(self._world_size))

    def _optimizer_file(self, rank: int) -> Archive:
        name = f"{self._tag}/{self._optimizers.name(rank)}"
        return Archive.of(name, self._optimizers.tree(rank), self._carrier.first.storage)

    def _model_file(self, rank: int) -> Archive:
        carried = self._carrier.of(rank)
        archive = Archive.of(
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


def _require_free(folder: str, catalog: Catalog) -> list[str]:
    """Nothing is ever replaced: what lies there may be a checkpoint that training has gone on from."""
    if os.path.join(os.path.realpath(folder), "").startswith(os.path.join(os.path.realpath(catalog.path), "")):
        raise OutputError(f"{folder} is part of the source checkpoint. Write somewhere else.", "output_is_source")
    try:
        taken = os.path.lexists(folder) and any(not name.startswith(STAGING_PREFIX) for name in os.listdir(folder))
    except OSError:
        taken = True
    if taken:
        raise OutputError(f"{folder} exists and is not an empty folder. Choose a new path.", "output_exists")
    return []
