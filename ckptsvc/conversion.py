"""`ckptsvc.convert`, and `save_state`, which exports one parameter for `ckptsvc get`."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Mapping, Sequence

from .checkpoint import Checkpoint, read_options
from .errors import DamagedCheckpoint, UsageError
from .export import report as reports
from .export.assets import Assets, find_assets
from .export.destination import Destination
from .export.plan import Plan, plan_export, plan_parameter, require_optimizer_state
from .export.report import Report
from .export.write import WriteOptions, write
from .formats import Source, open_source
from .formats.safetensors.conventions import SUFFIX
from .options import OPTIONS, ExportOptions, PathLike, as_path, parse_rows
from .planned import PlannedFiles
from .progress import Progress
from .reading import UnreadBytes
from .storage import Store, urls
from .wording import option

_OTHER_FORMATS = (".bin", ".pt", ".pth", ".npz", ".gguf", ".onnx", ".safetensor")


def convert(
    source: PathLike,
    output: PathLike,
    *,
    optimizer: bool = False,
    dtype: str = "fp32",
    tag: str | None = None,
    step: int | None = None,
    shard_dirs: Iterable[PathLike] = (),
    tp_rules: PathLike | None = None,
    assets_from: PathLike | None = None,
    allow_missing: bool = False,
    include: str | Iterable[str] = (),
    exclude: str | Iterable[str] = (),
    trainable_only: bool = False,
    adapter: bool = False,
    strip_prefix: str | None = None,
    rename: Mapping[str, str] | Iterable[str] = (),
    tied: str = "copy",
    max_shard_size: int | str | None = None,
    key: str | None = None,
    keep_fp32: str | Iterable[str] = (),
    overwrite: bool = False,
    fsync: bool = True,
    dry_run: bool = False,
    scheduler: str | None = None,
    progress: Progress | None = None,
) -> Report:
    """Write a checkpoint as safetensors: a folder, or one file if `output` ends in .safetensors.

    The keywords are the options of `ckptsvc convert`. `progress` is called with the bytes done and the total bytes. It
    may be called from any thread, but never concurrently. If it raises, the conversion stops and leaves no output.
    """
    options = ExportOptions.of(locals())
    _refuse_other_formats(as_path(output))
    path = output_path(output)
    to = Destination(path, overwrite, one_file=path.endswith(SUFFIX))
    if to.one_file and (name := next((name for name in options.given if OPTIONS[name].needs_folder), None)):
        raise UsageError(f"{path} is one file, and {option(name)} needs a folder. Name a folder.", option=name)
    store = Store()
    opened = open_source(store, as_path(source), tag, step, read_options(options))
    assets = _assets_for(to, store, opened, options)
    return export(store, opened, assets, options, to, WriteOptions(fsync, dry_run, scheduler, progress))


def _assets_for(to: Destination, store: Store, source: Source, options: ExportOptions) -> Assets:
    if not to.one_file:
        return find_assets(store, source.asset_dirs, options)
    if options.adapter:  # no asset is copied, but the configs tell whether the embeddings were resized
        with contextlib.suppress(DamagedCheckpoint):
            return find_assets(store, source.asset_dirs, options)
    return Assets()


def export(
    store: Store, source: Source, assets: Assets, options: ExportOptions, to: Destination, how: WriteOptions
) -> Report:
    """Convert a source that is already open."""
    if options.optimizer:
        require_optimizer_state(store, source)
    plan = plan_export(source.catalog, options, assets, os.path.basename(to.path) if to.one_file else None)
    is_subset = options.include or options.exclude or options.adapter
    report = _run(store, source, plan, to, UnreadBytes.READ_IF_CHEAP if is_subset else UnreadBytes.READ, how)
    lacks_config = not to.one_file and not options.adapter and assets.configs.model is None
    report.notes.extend(reports.conversion_notes(plan, options, lacks_config))
    return report


def save_state(
    checkpoint: Checkpoint,
    name: str,
    output: PathLike,
    *,
    states: Sequence[str] = (),
    rows: str | None = None,
    dtype: str | None = None,
    overwrite: bool = False,
    fsync: bool = True,
) -> Report:
    path = output_path(output)
    if not path.endswith(SUFFIX):
        raise UsageError(f"{path} must end in {SUFFIX}: the arguments are SRC NAME OUT{SUFFIX}.")
    row_slice = None if rows is None else parse_rows(rows)
    plan = plan_parameter(checkpoint._catalog, name, os.path.basename(path), states, row_slice, dtype)
    to = Destination(path, overwrite, one_file=True)
    return _run(checkpoint._store, checkpoint._source, plan, to, UnreadBytes.READ_IF_CHEAP, WriteOptions(fsync))


def output_path(output: PathLike) -> str:
    if (path := as_path(output)) == "-":
        raise UsageError("Output cannot go to stdout, because its parts are written in parallel. Name a path.")
    return urls.absolute(path)


def _refuse_other_formats(output: str) -> None:
    """Otherwise a user who expects a torch file would get a folder named pytorch_model.bin."""
    if output.lower().endswith(_OTHER_FORMATS) and not os.path.exists(output):
        raise UsageError(
            f"{output} looks like a file of another format, and ckptsvc writes safetensors. Name a file that ends in "
            f"{SUFFIX}, or a folder. If this is the folder's name, end it with a slash."
        )


def _run(store: Store, source: Source, plan: Plan, to: Destination, unread: UnreadBytes, how: WriteOptions) -> Report:
    catalog = source.catalog
    to.refuse_source(source)
    written = write(store, catalog, PlannedFiles.of(plan.files), to, unread, how)
    return Report(
        source=catalog.path,
        chosen=source.chosen,
        step=catalog.training.step,
        output=to.path,
        files={file.name: file.size for file in plan.files},
        size=plan.size,
        tensor_count=sum(len(file.outputs) for file in plan.files if file.name.endswith(SUFFIX)),
        missing=list(plan.catalog.missing),
        from_16_bit=reports.from_16_bit(plan),
        overflows=dict(sorted(written.overflows.items())),
        checked_bytes=written.checked_bytes,
        unchecked_bytes=written.unchecked_bytes,
        dry_run=how.dry_run,
        notes=reports.tensor_notes(plan, written.unchecked_bytes),
        warnings=[*plan.warnings, *reports.loss_warnings(plan, written.overflows)],
    )
