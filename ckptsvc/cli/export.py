"""`ckptsvc convert`, `average` and `get`."""

import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable

from .. import conversion
from ..export.report import Report
from ..options import FLOAT_TYPES, OPTIONS
from ..wording import byte_size, counted
from . import arguments, terminal

_DTYPES = "|".join(FLOAT_TYPES)


def register(commands: arguments.Commands) -> None:
    about = "Write a checkpoint's weights, and optionally its optimizer state, as safetensors."
    parser = commands.add("convert", _convert, about, "runs/a model --dtype bf16")
    arguments.add_source(parser)
    parser.add_argument("output", metavar="OUT", help="a folder, or one file if it ends in .safetensors")
    add_conversion(parser)

    about = "Write the mean of a run's last steps, or of several checkpoints of one model."
    parser = commands.add("average", _average, about, "runs/a model --last 5 --dtype bf16")
    arguments.add_source(parser, nargs="+")
    parser.add_argument("output", metavar="OUT", help="a folder, or one file if it ends in .safetensors")
    add_conversion(parser)

    about = "Write one parameter's weight and optimizer states, without reading the rest."
    parser = commands.add("get", _get, about, "runs/a lm_head.weight head.safetensors")
    arguments.add_source(parser)
    parser.add_argument("name", metavar="NAME", help="the parameter")
    parser.add_argument("output", metavar="OUT.safetensors", help="the file to write")
    about = "only this state, such as weight or exp_avg; repeatable"
    parser.add_argument("--state", action="append", default=[], metavar="NAME", help=about)
    parser.add_argument("--rows", metavar="A:B", help="only these rows of the first dimension, as in a Python slice")
    parser.add_argument("--dtype", metavar=_DTYPES, help="the type of the weight; optimizer states stay fp32")
    _add_writing(parser)
    arguments.add_json(parser)


def add_conversion(parser: ArgumentParser) -> None:
    """The options that `convert` and `batch` share, except those for reading the source."""
    arguments.add_options(parser, "what to export", [name for name in OPTIONS if name not in arguments.READING])
    _add_writing(parser)
    parser.add_argument("--scheduler", metavar="ADDRESS", help="spread the work over this Dask cluster")
    parser.add_argument("--dry-run", action="store_true", help="check and report, but write nothing")
    arguments.add_json(parser)


def _add_writing(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("how to write").add_argument
    add("--overwrite", action="store_true", help="replace an earlier export; other files are never replaced")
    add("--no-fsync", dest="fsync", action="store_false", help="do not wait for the disk: unsafe if the power fails")


def _average(args: Namespace) -> None:
    _convert(args, conversion.average)


def _convert(args: Namespace, convert: Callable[..., Report] = conversion.convert) -> None:
    began = time.perf_counter()
    options = {name: value for name, value in vars(args).items() if name not in ("source", "json")}
    with terminal.progress_bar("Converting") as progress:
        report = convert(args.source, **options, progress=progress)
    _show(report, time.perf_counter() - began, args.json)


def _get(args: Namespace) -> None:
    began = time.perf_counter()
    report = conversion.save_state(
        arguments.open_source(args),
        args.name,
        args.output,
        states=args.state,
        rows=args.rows,
        dtype=args.dtype,
        overwrite=args.overwrite,
        fsync=args.fsync,
    )
    _show(report, time.perf_counter() - began, args.json)


def _show(report: Report, seconds: float, as_json: bool) -> None:
    if as_json:
        terminal.print_json(report)
    else:
        what = f"{counted(report.tensor_count, 'tensor')}, {byte_size(report.size)}, to {report.output}"
        terminal.print_line(f"Took {report.source} ({report.chosen})")
        terminal.print_line(f"Would write {what}" if report.dry_run else f"Wrote {what} in {seconds:.2f} s")
        if len(report.files) > 1:
            terminal.print_table(
                [("", name, byte_size(size)) for name, size in sorted(report.files.items())], numeric=(2,)
            )
        for note in report.notes:
            terminal.print_line(f"note: {note}")
    terminal.warn(report.warnings)
