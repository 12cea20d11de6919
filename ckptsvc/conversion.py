"""`ckptsvc.convert`, `ckptsvc.average`, and `save_state`, which exports one parameter for `ckptsvc get`."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from .checkpoint import Checkpoint, read_options
from .errors import DamagedCheckpoint, UsageError
from .export import report as reports
from .export.assets import Assets, find_assets
from .export.destination import Destination
from .export.inputs import Inputs, find_inputs
from .export.plan import Plan, plan_export, plan_parameter, require_optimizer_state
from .export.report import Report
from .export.ties import with_proven_ties
from .export.write import WriteOptions, write
from .formats import Source, open_source
from .formats.plain_torch.names import FILE_SUFFIXES
from .formats.safetensors.conventions import SUFFIX
from .options import OPTIONS, ExportOptions, PathLike, as_path, as_tuple, parse_rows
from .planned import PlannedFiles
from .progress import Progress
from .reading import UnreadBytes
from .storage import Store, urls
from .storage.snapshot import listing_once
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
    base: PathLike | None = None,
    merge_lora: bool = False,
    dequantize: bool = False,
    last: int | None = None,
    weights: str | Iterable[float] = "uniform",
    average_with: Iterable[PathLike] = (),
    to: str = "safetensors",
    overwrite: bool = False,
    fsync: bool = True,
    dry_run: bool = False,
    scheduler: str | None = None,
    progress: Progress | None = None,
) -> Report:
    """Write a checkpoint as safetensors: a folder, or one file if `output` ends in .safetensors.

    The keywords are the options of `ckptsvc convert`. `progress` is called with the bytes done and the total bytes. It
    may be called from any thread, but never concurrently. If it raises, the conversion stops and leaves no output.
    A large conversion that was interrupted resumes when it is called again.
    """
    options = ExportOptions.of(locals())
    return _convert([source], output, tag, step, options, overwrite, WriteOptions(fsync, dry_run, scheduler, progress))


def average(
    sources: PathLike | Iterable[PathLike],
    output: PathLike,
    *,
    last: int | None = None,
    weights: str | Iterable[float] = "uniform",
    tag: str | None = None,
    step: int | None = None,
    overwrite: bool = False,
    fsync: bool = True,
    dry_run: bool = False,
    scheduler: str | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> Report:
    """Write the mean of several `sources`, or of the `last` steps of one run. `options` are as for `convert`.

    `weights` is "uniform", "linear" or a number for each source, from the oldest step to the newest.
    """
    if unknown := [name for name in options if name not in OPTIONS]:
        raise TypeError(f"average() got an unexpected keyword argument {unknown[0]!r}")
    paths, given = as_tuple(sources), ExportOptions.of({**options, "last": last, "weights": weights})
    if not paths or (len(paths) == 1 and last is None and not given.average_with):
        raise UsageError(f"Give at least two sources, or one run with {option('last')}.", option="last")
    given = replace(given, average_with=(*given.average_with, *map(as_path, paths[:-1])))
    return _convert(paths, output, tag, step, given, overwrite, WriteOptions(fsync, dry_run, scheduler, progress))


def _convert(
    sources: Sequence[PathLike],
    output: PathLike,
    tag: str | None,
    step: int | None,
    options: ExportOptions,
    overwrite: bool,
    how: WriteOptions,
) -> Report:
    one_file = _names_one_file(as_path(output), options)
    path = output_path(output)
    to = Destination(path, overwrite, one_file)
    ignored = "assets_from" if options.combines or options.to == "hf" else None  # it may have settings, such as LoRA's
    if to.one_file and (name := next((n for n in options.given if OPTIONS[n].needs_folder and n != ignored), None)):
        raise UsageError(f"{path} is one file, and {option(name)} needs a folder. Name a folder.", option=name)
    store = Store().keeping_headers()
    uses_optimizer = options.optimizer or options.trainable_only or options.adapter or options.combines
    reading = replace(read_options(options), weights_only=not uses_optimizer)
    seen = listing_once(store, as_path(sources[-1]))
    opened = [open_source(seen, as_path(source), tag, step, reading) for source in sources]
    return export(store, find_inputs(seen, opened, options, find=partial(_assets_for, to)), to, how)


def _assets_for(
    to: Destination, store: Store, folders: Sequence[str], options: ExportOptions, base_dirs: Sequence[str]
) -> Assets:
    if not to.one_file or options.combines or options.to == "hf":
        return find_assets(store, folders, options, base_dirs)
    if options.adapter:  # no asset is copied, but the configs tell whether the embeddings were resized
        with contextlib.suppress(DamagedCheckpoint):
            return find_assets(store, folders, options)
    return Assets()


def export(store: Store, inputs: Inputs, to: Destination, how: WriteOptions) -> Report:
    """Convert inputs that are already open."""
    for source, _ in inputs.all:
        to.refuse_source(source)
    options, (source, assets) = inputs.options, inputs.combined()
    if options.optimizer:
        require_optimizer_state(store, source)
    catalog = with_proven_ties(store, source.catalog, options, assets.configs)
    plan = plan_export(catalog, options, assets, os.path.basename(to.path) if to.one_file else None)
    is_subset = options.include or options.exclude or options.adapter
    how = replace(how, input_version=lambda: (catalog.path, catalog.key, inputs.output_decided_by(store)))
    report = _run(store, source, plan, to, UnreadBytes.READ_IF_CHEAP if is_subset else UnreadBytes.READ, how)
    lacks_config = not to.one_file and not options.adapter and assets.configs.model is None and not plan.catalog.config
    report.notes[:0] = reports.input_notes(inputs)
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
    to.refuse_source(checkpoint._source)
    return _run(checkpoint._store, checkpoint._source, plan, to, UnreadBytes.READ_IF_CHEAP, WriteOptions(fsync))


def output_path(output: PathLike) -> str:
    if (path := as_path(output)) == "-":
        raise UsageError("Output cannot go to stdout, because its parts are written in parallel. Name a path.")
    return urls.absolute(path)


def _names_one_file(output: str, options: ExportOptions) -> bool:
    """Refuses a file name of another format. Otherwise the user would get a folder named pytorch_model.bin."""
    own = FILE_SUFFIXES if options.to == "torch" else (SUFFIX,)
    kind = "torch.save" if options.to == "torch" else "safetensors"
    if (output if options.to == "torch" else output_path(output)).endswith(own):
        return True
    if output.lower().endswith((*_OTHER_FORMATS, SUFFIX)) and not os.path.exists(output):
        for_torch = f", or give {option('to', 'torch')}" if output.endswith(FILE_SUFFIXES) else ""
        raise UsageError(
            f"{output} looks like a file of another format than {kind}. Name a file that ends in {own[0]}, or a "
            f"folder{for_torch}. If this is the folder's name, end it with a slash."
        )
    return False


def _run(store: Store, source: Source, plan: Plan, to: Destination, unread: UnreadBytes, how: WriteOptions) -> Report:
    catalog = source.catalog
    written = write(store, catalog, PlannedFiles.of(plan.files), to, unread, how)
    return Report(
        source=catalog.path,
        chosen=source.chosen,
        step=catalog.training.step,
        output=to.path,
        files={file.name: file.size for file in plan.files},
        size=plan.size,
        tensor_count=plan.tensor_count,
        missing=list(plan.catalog.missing),
        from_16_bit=reports.from_16_bit(plan),
        overflows=dict(sorted(written.overflows.items())),
        checked_bytes=written.checked_bytes,
        unchecked_bytes=written.unchecked_bytes,
        dry_run=how.dry_run,
        notes=reports.tensor_notes(plan, written.unchecked_bytes),
        warnings=[*plan.warnings, *reports.loss_warnings(plan, written.overflows)],
    )
