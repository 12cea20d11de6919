"""`ckptsvc inspect`."""

import math
from argparse import Namespace
from dataclasses import replace

from ..checkpoint import Checkpoint, read_options
from ..descriptions import FragmentRow, ParameterDetail, ParameterRow, Summary
from ..formats import open_source
from ..options import ExportOptions, as_path
from ..storage import Store
from ..wording import byte_size, counted, some
from . import arguments, terminal


def register(commands: arguments.Commands) -> None:
    parser = commands.add(
        "inspect", _inspect, "Show what a checkpoint holds, from its metadata alone.", "runs/a lm_head.weight"
    )
    arguments.add_source(parser)
    parser.add_argument("name", nargs="?", metavar="NAME", help="show this parameter's fragment map")
    arguments.add_json(parser)


def _open(args: Namespace) -> Checkpoint:
    if args.source.startswith(("http://", "https://")):
        return arguments.open_source(args)
    store, options = Store(), read_options(ExportOptions.for_reading(arguments.reading_options(args)))
    return Checkpoint(
        store, open_source(store, as_path(args.source), args.tag, args.step, replace(options, describe_only=True))
    )


def _inspect(args: Namespace) -> None:
    checkpoint = _open(args)
    summary = checkpoint.summary()
    detail = None if args.name is None else checkpoint.describe(args.name)
    if args.json and detail:
        terminal.print_json(
            {"path": summary.path, "chosen": summary.chosen, **vars(detail), "warnings": summary.warnings}
        )
    elif args.json:
        terminal.print_json({**vars(summary), "parameters": checkpoint.parameters()})
    elif detail:
        _show_parameter(summary, detail)
    else:
        _show_summary(summary, checkpoint._catalog.no_optimizer_reason)
        terminal.print_line()
        _show_table(checkpoint.parameters())
    terminal.warn(summary.warnings)


def _show_summary(summary: Summary, no_optimizer_reason: str | None) -> None:
    run = [
        summary.writer or summary.format,
        summary.stage is not None and f"stage {summary.stage}",
        summary.rank_count and counted(summary.rank_count, "rank"),
        *(f"{kind} parallel {size}" for kind, size in summary.model_parallel.items()),
        summary.precision,
    ]
    trainable = f" ({summary.trainable_element_count:,} trainable)" if summary.groups else ""
    skipped = f" ({summary.skipped_steps:,} skipped)" if summary.skipped_steps else ""
    no_state = f"no state: {no_optimizer_reason}" if no_optimizer_reason and not summary.groups else "no state"
    rows = [
        ("Checkpoint", f"{summary.path} ({summary.chosen})"),
        ("Format", ", ".join(str(part) for part in run if part)),
        ("Step", "not recorded" if summary.step is None else f"{summary.step:,}{skipped}"),
        ("Files", f"{summary.file_count:,}, {byte_size(summary.size)}"),
        ("Tensors", f"{summary.tensor_count:,}, {summary.element_count:,} elements{trainable}"),
        ("Optimizer", summary.optimizer_problem or ", ".join(summary.states) or no_state),
    ]
    if len(summary.mesh) > 1:
        rows.insert(2, ("Mesh", " x ".join(f"{axis} {size}" for axis, size in summary.mesh.items())))
    if summary.offload_optimizer is not None:
        rows.insert(2, ("Offload", _offload(summary)))
    if summary.not_checked:
        rows.append(("Not checked", f"{summary.not_checked}; `ckptsvc verify` checks them"))
    if summary.keys:
        rows.insert(1, ("Key", f"{summary.key or 'none'} (choose with --key: {some(summary.keys, 100)})"))
    for index, group in enumerate(summary.groups):
        rows.append(
            (f"Group {index}", f"{counted(group.parameter_count, 'tensor')}  {_settings(group.hyperparameters)}")
        )
    if summary.missing:
        rows.append(("Never stored", some(summary.missing, 100)))
    terminal.print_table(rows)


def _show_table(parameters: list[ParameterRow]) -> None:
    rows = [("NAME", "SHAPE", "DTYPE", "KIND", "STATES")]
    for row in parameters:
        kind = f"tied to {row.tied_to}" if row.tied_to else "" if row.kind == "unknown" else row.kind
        rows.append((row.name, str(row.shape), row.dtype, kind, ", ".join(row.states[1:])))
    terminal.print_table(rows)


def _show_parameter(summary: Summary, detail: ParameterDetail) -> None:
    tie = f", tied to {detail.tied_to}" if detail.tied_to else ""
    about = [
        ("Checkpoint", f"{summary.path} ({summary.chosen})"),
        ("Parameter", f"{detail.name} {detail.shape}, {detail.kind}{tie}"),
    ]
    if detail.group is not None:
        about.append((f"Group {detail.group}", f"step {detail.step}  {_settings(detail.hyperparameters)}"))
    terminal.print_table(about)
    terminal.print_line()
    rows = [("STATE", "ELEMENTS", "RANK", "FILE", "OFFSET", "DTYPE")]
    for state, fragments in detail.fragments.items():
        for row in fragments:
            rank = "" if row.rank is None else str(row.rank)
            if len(summary.mesh) > 1 and row.place:
                rank = ", ".join(f"{axis} {index}" for axis, index in row.place.items())
            stored = f"{row.dtype}, strides {row.strides}" if row.strides else row.dtype
            rows.append((state, _elements(row), rank, row.file, str(row.offset), stored))
    terminal.print_table(rows, numeric=(2, 4))


def _offload(summary: Summary) -> str:
    devices = {"optimizer": summary.offload_optimizer, "parameters": summary.offload_param}
    return ", ".join(f"{what} to {device}" for what, device in devices.items() if device != "none") or "none"


def _elements(row: FragmentRow) -> str:
    if row.corner is None or row.shape is None:
        return f"{row.start}:{row.stop}"
    box = f"[{', '.join(f'{at}:{at + size}' for at, size in zip(row.corner, row.shape, strict=True))}]"
    return box if row.stop - row.start == math.prod(row.shape) else f"{row.start}:{row.stop} of {box}"


def _settings(hyperparameters: dict[str, object]) -> str:
    """Without those that are None or False, which are most of them."""
    return " ".join(
        f"{key}={value}" for key, value in hyperparameters.items() if value is not None and value is not False
    )
