"""`ckptsvc.reshard`: rewriting a checkpoint so that DeepSpeed or FSDP resumes it, on any number of ranks."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial

from .catalog import Catalog, Json
from .catalog.wrappers import with_adapter_names
from .checkpoint import read_options
from .errors import ExportRefused, UsageError
from .export.assets import find_assets
from .export.destination import EmptyFolder
from .export.write import WriteOptions, write
from .formats import PlanOptions, ResumeRequest, Source, format_named, format_of, open_source, read_extras
from .formats.base import CheckpointPlan
from .options import ExportOptions, PathLike, as_path
from .progress import Progress
from .reading import TensorReader, UnreadBytes
from .reshard_options import ReshardOptions
from .settings_file import read_settings
from .storage import Reader, Store, urls
from .transforms import Context
from .transforms.architectures import is_saved_model, trainer_of
from .transforms.base import with_names
from .transforms.live import for_transformers
from .transforms.rename import rename
from .transforms.ties import with_copies_tied
from .wording import counted, option, some


@dataclass(frozen=True)
class Resharded:
    source: str  # the step that was read
    chosen: str  # why that step
    step: int | None
    output: str
    world_size: int | None
    stage: int | None  # None for DCP
    files: dict[str, int]  # the size of each
    size: int
    settings: dict[str, Json]  # what the resuming run's DeepSpeed config must have, by dotted key
    notes: list[str]
    warnings: list[str]


def reshard(
    source: PathLike,
    output: PathLike,
    *,
    world_size: int | None = None,
    to: str = "deepspeed",
    stage: int | None = None,
    ds_config: PathLike | None = None,
    tag: str | None = None,
    step: int | None = None,
    shard_dirs: Iterable[PathLike] = (),
    tp_rules: PathLike | None = None,
    key: str | None = None,
    assets_from: PathLike | None = None,
    strip_prefix: str | None = None,
    rename: Mapping[str, str] | Iterable[str] = (),
    fsync: bool = True,
    scheduler: str | None = None,
    progress: Progress | None = None,
) -> Resharded:
    """Write a new folder, which DeepSpeed resumes on `world_size` ranks, or with `to="dcp"` FSDP on any number.

    The keywords are the options of `ckptsvc reshard`. `progress` is called as by `convert`.
    """
    shared = ExportOptions.of({name: value for name, value in locals().items() if name != "to"})
    config = None if ds_config is None else as_path(ds_config)
    options = ReshardOptions(**shared.given, target=to, world_size=world_size, stage=stage, ds_config=config)
    if (folder := as_path(output)) == "-":
        raise UsageError("A checkpoint cannot be written to stdout. Give the folder that the run will load from.")
    store = Store()
    opened = open_source(store, as_path(source), tag, step, read_options(options))
    how = WriteOptions(fsync=fsync, scheduler=scheduler, progress=progress)
    return write_resharded(store, opened, options, EmptyFolder(urls.absolute(folder)), how)


def write_resharded(
    store: Store, source: Source, options: ReshardOptions, to: EmptyFolder, how: WriteOptions
) -> Resharded:
    """Reshard a source that is already open."""
    saved = source.catalog
    config = None if options.ds_config is None else read_settings(store, options.ds_config, option("ds_config"))
    with store.reader() as reader:
        plan = plan_resharded(store, reader, source, options, config)
        to.refuse_source(source)
        how = replace(how, input_version=lambda: (saved.path, saved.version, saved.key, options, config))
        written = write(store, saved, plan.files, to, UnreadBytes.READ, how)
    warnings = list(plan.warnings)
    if written.overflows:
        warnings.append(f"{counted(written.overflows.total(), 'weight')} became infinite in the training dtype.")
    return Resharded(
        source=saved.path,
        chosen=source.chosen,
        step=saved.training.step,
        output=to.folder,
        world_size=options.world_size,
        stage=plan.stage,
        files=written.sizes,
        size=sum(written.sizes.values()),
        settings=plan.settings,
        notes=plan.notes,
        warnings=warnings,
    )


def plan_resharded(
    store: Store, reader: Reader, source: Source, options: ReshardOptions, config: dict[str, Json] | None = None
) -> CheckpointPlan:
    """`config` is the content of `options.ds_config`. The plan's files need `reader` to stay open."""
    saved = source.catalog
    _require_optimizer_state(saved)
    catalog = _for_resuming_model(store, source, with_copies_tied(saved, TensorReader(reader)), options)
    is_renamed = catalog.parameters.keys() != saved.parameters.keys()
    extras_of = partial(read_extras, store, saved)
    resuming = PlanOptions(options.world_size, options.stage, config)
    request = ResumeRequest(store, reader, extras_of, resuming, is_renamed, format_of(saved).sharded)
    plan = format_named(options.target).plan(catalog, request)
    warnings = [*catalog.warnings, *plan.warnings, *_precision_warnings(catalog)]
    return replace(plan, warnings=list(dict.fromkeys(warnings)))


def _require_optimizer_state(catalog: Catalog) -> None:
    catalog.require_optimizer_names()
    if not any(parameter.group is not None and parameter.weight.numel for parameter in catalog.stored):
        reason = f" for this model: {catalog.no_optimizer_reason}" if catalog.no_optimizer_reason else " to resume from"
        raise ExportRefused(
            f"{catalog.path} holds no optimizer state{reason}. To start a new run from its weights, convert it.",
            "optimizer_unavailable",
        )


def _for_resuming_model(store: Store, source: Source, catalog: Catalog, options: ReshardOptions) -> Catalog:
    """With the names and layouts that the model has in memory."""
    if trainer_of(catalog) or is_saved_model(catalog):
        catalog = for_transformers(catalog, find_assets(store, source.asset_dirs, options).configs.model)
        if options.target == "deepspeed" and not any(group.order for group in catalog.groups):
            raise ExportRefused(
                f"The order of this model's parameters in transformers is not known, and DeepSpeed loads by position. "
                f"Use {option('to', 'dcp')}, which loads by name.",
                "optimizer_unavailable",
                option="to",
            )
    catalog = with_names(catalog, with_adapter_names(catalog.parameters))
    return rename(catalog, Context(catalog, options))


def _precision_warnings(catalog: Catalog) -> list[str]:
    rounded = [p.name for p in catalog.stored if p.group is not None and p.weight.dtype.size < 4]
    if catalog.format != "safetensors" or not rounded:
        return []
    return [
        f"The export has 16-bit weights for {some(rounded, 3)}, so the run resumes from rounded master weights. "
        f"An export with {option('dtype', 'fp32')} keeps them exact."
    ]
