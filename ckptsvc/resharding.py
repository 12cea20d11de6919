"""`ckptsvc.reshard`: rewriting a checkpoint so that DeepSpeed resumes it at another world size or ZeRO stage."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

from .catalog import Json
from .checkpoint import read_options
from .errors import UsageError
from .export.destination import EmptyFolder
from .export.write import WriteOptions, write
from .formats import PlanOptions, ResumeRequest, Source, format_named, open_source, read_extras
from .options import ExportOptions, PathLike, as_path
from .progress import Progress
from .reading import UnreadBytes
from .settings_file import read_settings
from .storage import Store, urls
from .wording import counted, option


@dataclass(frozen=True)
class Resharded:
    source: str  # the step that was read
    chosen: str  # why that step
    step: int | None
    output: str
    world_size: int
    stage: int
    files: dict[str, int]  # the size of each
    size: int
    settings: dict[str, Json]  # what the resuming run's DeepSpeed config must have, by dotted key
    notes: list[str]
    warnings: list[str]


def reshard(
    source: PathLike,
    output: PathLike,
    *,
    world_size: int,
    stage: int | None = None,
    ds_config: PathLike | None = None,
    tag: str | None = None,
    step: int | None = None,
    shard_dirs: Iterable[PathLike] = (),
    key: str | None = None,
    fsync: bool = True,
    scheduler: str | None = None,
    progress: Progress | None = None,
) -> Resharded:
    """Write a new run folder, from which DeepSpeed's `load_checkpoint` resumes on `world_size` ranks.

    The keywords are the options of `ckptsvc reshard`. `progress` is called as by `convert`.
    """
    how_to_read = read_options(ExportOptions.of(locals()))
    if (folder := as_path(output)) == "-":
        raise UsageError("A checkpoint cannot be written to stdout. Give the folder that DeepSpeed will load from.")
    store = Store()
    config = None if ds_config is None else read_settings(store, as_path(ds_config), option("ds_config"))
    opened = open_source(store, as_path(source), tag, step, how_to_read)
    how_to_write = WriteOptions(fsync=fsync, scheduler=scheduler, progress=progress)
    return write_resharded(store, opened, PlanOptions(world_size, stage, config), urls.absolute(folder), how_to_write)


def write_resharded(store: Store, source: Source, options: PlanOptions, folder: str, how: WriteOptions) -> Resharded:
    """Reshard a source that is already open."""
    catalog, to = source.catalog, EmptyFolder(folder)
    with store.reader() as reader:
        request = ResumeRequest(store, reader, partial(read_extras, store, catalog), options)
        plan = format_named("deepspeed").plan(catalog, request)
        to.refuse_source(source)
        written = write(store, catalog, plan.files, to, UnreadBytes.READ, how)
    warnings = [*catalog.warnings, *plan.warnings]
    if written.overflows:
        warnings.append(f"{counted(written.overflows.total(), 'weight')} became infinite in the training dtype.")
    return Resharded(
        source=catalog.path,
        chosen=source.chosen,
        step=catalog.training.step,
        output=folder,
        world_size=options.world_size,
        stage=plan.stage,
        files=written.sizes,
        size=sum(written.sizes.values()),
        settings=plan.settings,
        notes=plan.notes,
        warnings=list(dict.fromkeys(warnings)),
    )
