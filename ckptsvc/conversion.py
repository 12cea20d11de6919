"""`ckptsvc.convert`, and its sibling for one parameter."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from .checkpoint import Checkpoint, PathLike, as_path, as_paths
from .errors import UsageError
from .export import options as parse
from .export import report as reports
from .export.assets import Assets, find_assets
from .export.destination import Destination
from .export.options import ExportOptions
from .export.plan import Plan, plan_folder, plan_one_file, plan_state
from .export.report import Report
from .export.work import Progress
from .export.write import Manner, Written, write
from .formats import ReadOptions, Source, open_source
from .formats.safetensors.conventions import SUFFIX
from .reading import UnreadBytes
from .storage import Store, urls

_OTHER_FORMATS = (".bin", ".pt", ".pth", ".npz", ".gguf", ".onnx", ".safetensor")


@dataclass(frozen=True)
class Recipe:
    """The options that decide what an export holds, as plain values. `convert`, `batch` and jobs all take these."""

    optimizer: bool = False
    dtype: str = "fp32"
    shard_dirs: tuple[str, ...] = ()
    tp_rules: str | None = None
    assets_from: str | None = None
    allow_missing: bool = False
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    trainable_only: bool = False
    adapter: bool = False
    strip_prefix: str | None = None
    rename: tuple[str, ...] = ()
    tied: str = "copy"
    max_shard_size: int | str | None = None

    def parsed(self) -> ExportOptions:
        size = self.max_shard_size
        return ExportOptions(
            optimizer=self.optimizer,
            dtype=parse.parse_dtype(self.dtype),
            allow_missing=self.allow_missing,
            include=tuple(self.include),
            exclude=tuple(self.exclude),
            trainable_only=self.trainable_only,
            adapter=self.adapter,
            strip_prefix=self.strip_prefix or "",
            rename=parse.parse_renames(self.rename),
            tied_once=parse.parse_tied(self.tied),
            max_shard_size=parse.DEFAULT_SHARD_SIZE if size is None else parse.parse_size(size),
        )

    @property
    def paths(self) -> list[str]:
        """The files and folders that it names."""
        return [path for path in (*self.shard_dirs, self.tp_rules, self.assets_from) if path is not None]

    def with_absolute_paths(self) -> Recipe:
        def absolute(path: str) -> str:
            return urls.absolute(as_path(path))

        return replace(
            self,
            shard_dirs=tuple(map(absolute, self.shard_dirs)),
            tp_rules=self.tp_rules and absolute(self.tp_rules),
            assets_from=self.assets_from and absolute(self.assets_from),
        )

    def open(self, store: Store, path: str, tag: str | None = None, step: int | None = None) -> Source:
        return open_source(store, path, tag, step, ReadOptions(self.shard_dirs, self.tp_rules))

    def assets(self, store: Store, surroundings: Sequence[str]) -> Assets:
        folder = None if self.assets_from is None else store.absolute(self.assets_from)
        return find_assets(store, surroundings, folder)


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
    overwrite: bool = False,
    fsync: bool = True,
    dry_run: bool = False,
    scheduler: str | None = None,
    progress: Progress | None = None,
) -> Report:
    """Write a checkpoint as safetensors: a folder, or one file if `output` ends in .safetensors.

    The keywords are the options of `ckptsvc convert`. `progress` is called with the bytes done and the bytes in all,
    from any thread but never twice at once; if it raises, the conversion stops and leaves nothing behind.
    """
    recipe = Recipe(
        optimizer=optimizer,
        dtype=dtype,
        shard_dirs=tuple(as_paths(shard_dirs)),
        tp_rules=None if tp_rules is None else as_path(tp_rules),
        assets_from=None if assets_from is None else as_path(assets_from),
        allow_missing=allow_missing,
        include=parse.parse_patterns(include),
        exclude=parse.parse_patterns(exclude),
        trainable_only=trainable_only,
        adapter=adapter,
        strip_prefix=strip_prefix,
        tied=tied,
        max_shard_size=max_shard_size,
    )
    options = replace(recipe.parsed(), rename=parse.parse_renames(rename))  # in a mapping, OLD may hold a `=`
    _refuse_other_formats(as_path(output))
    path = output_path(output)
    to = Destination(path, overwrite, one_file=path.endswith(SUFFIX))
    if to.one_file and (max_shard_size is not None or assets_from is not None):
        raise UsageError(
            f"{path} is one file, which --max-shard-size and --assets-from do not apply to. Name a folder."
        )
    store = Store()
    opened = recipe.open(store, as_path(source), tag, step)
    assets = None if to.one_file else recipe.assets(store, opened.surroundings)
    return export(store, opened, assets, options, to, Manner(fsync, dry_run, scheduler, progress))


def export(
    store: Store, source: Source, assets: Assets | None, options: ExportOptions, to: Destination, manner: Manner
) -> Report:
    """A folder, or without `assets` one file."""
    catalog = source.catalog
    if assets is None:
        plan = plan_one_file(catalog, options, os.path.basename(to.path))
    else:
        plan = plan_folder(catalog, options, assets)
    report = _run(store, source, plan, to, UnreadBytes.READ_IF_CHEAP if options.narrows else UnreadBytes.READ, manner)
    report.notes.extend(reports.conversion_notes(catalog, plan, options, assets))
    report.warnings.extend(assets.warnings if assets else [])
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
    cut = None if rows is None else parse.parse_rows(rows)
    cast = None if dtype is None else parse.parse_dtype(dtype)
    plan = plan_state(checkpoint._catalog, name, os.path.basename(path), states, cut, cast)
    to = Destination(path, overwrite, one_file=True)
    return _run(checkpoint._store, checkpoint._source, plan, to, UnreadBytes.READ_IF_CHEAP, Manner(fsync))


def output_path(output: PathLike) -> str:
    if (path := as_path(output)) == "-":
        raise UsageError("Output cannot go to stdout, as it is written in many places at once. Name a path.")
    return urls.absolute(path)


def _refuse_other_formats(output: str) -> None:
    """Habit from other converters would make a folder named pytorch_model.bin."""
    if output.lower().endswith(_OTHER_FORMATS) and not os.path.exists(output):
        raise UsageError(
            f"{output} looks like a file of another format, and ckptsvc writes safetensors. Name a file that ends in "
            f"{SUFFIX}, or a folder; if this is the folder's name, end it with a slash."
        )


def _run(store: Store, source: Source, plan: Plan, to: Destination, gaps: UnreadBytes, manner: Manner) -> Report:
    catalog = source.catalog
    to.refuse_source(source)
    to.replaceable(plan.files)
    to.require_space(plan.size)
    written = Written(Counter(), 0, 0) if manner.dry_run else write(store, catalog, plan, to, gaps, manner)
    return Report(
        source=catalog.path,
        chosen=source.chosen,
        step=catalog.training.step,
        output=to.path,
        files={file.name: file.size for file in plan.files},
        size=plan.size,
        tensor_count=sum(len(file.outputs) for file in plan.files if file.name.endswith(SUFFIX)),
        missing=plan.selection.missing,
        from_16_bit=reports.from_16_bit(plan),
        overflows=dict(sorted(written.overflows.items())),
        checked_bytes=written.checked_bytes,
        unchecked_bytes=written.unchecked_bytes,
        dry_run=manner.dry_run,
        notes=reports.provenance_notes(catalog, plan, written.unchecked_bytes),
        warnings=[*catalog.warnings, *plan.selection.warnings, *reports.loss_warnings(plan, written.overflows)],
    )
