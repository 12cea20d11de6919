"""`ckptsvc convert` and `ckptsvc get`."""

import time
from argparse import ArgumentParser, Namespace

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

    about = "Write one parameter's weight and optimizer states, reading little else."
    parser = commands.add("get", _get, about, "runs/a lm_head.weight head.safetensors")
    arguments.add_source(parser)
    parser.add_argument("name", metavar="NAME", help="the parameter")
    parser.add_argument("output", metavar="OUT.safetensors", help="the file to write")
    about = "only this state, such as weight or exp_avg; repeatable"
    parser.add_argument("--state", action="append", default=[], metavar="NAME", help=about)
    parser.add_argument("--rows", metavar="A:B", help="only these rows of the first dimension, as in a Python slice")
    parser.add_argument("--dtype", metavar=_DTYPES, help="the type of the weight; states are never narrowed")
    _add_writing(parser)
    arguments.add_json(parser)


def add_conversion(parser: ArgumentParser) -> None:
    """The options that `convert` and `batch` share, but for those that find the source."""
    arguments.add_options(parser, "what to export", [name for name in OPTIONS if name not in arguments.READING])
    _add_writing(parser)
    parser.add_argument("--scheduler", metavar="ADDRESS", help="spread the work over this Dask cluster")
    parser.add_argument("--dry-run", action="store_true", help="check and report, but write nothing")
    arguments.add_json(parser)


def _add_writing(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("how to write").add_argument
    add("--overwrite", action="store_true", help="replace an earlier export; nothing else is ever touched")
    add("--no-fsync", dest="fsync", action="store_false", help="do not wait for the disk: unsafe if the power fails")


def _convert(given: Namespace) -> None:
    began = time.perf_counter()
    options = {name: value for name, value in vars(given).items() if name != "json"}
    with terminal.progress_bar("Converting") as progress:
        report = conversion.convert(**options, progress=progress)
    _show(report, time.perf_counter() - began, given.json)


def _get(given: Namespace) -> None:
    began = time.perf_counter()
    report = conversion.save_state(
        arguments.open_source(given),
        given.name,
        given.output,
        states=given.state,
        rows=given.rows,
        dtype=given.dtype,
        overwrite=given.overwrite,
        fsync=given.fsync,
    )
    _show(report, time.perf_counter() - began, given.json)


def _show(report: Report, seconds: float, as_json: bool) -> None:
    if as_json:
        terminal.say_json(report)
    else:
        what = f"{counted(report.tensor_count, 'tensor')}, {byte_size(report.size)}, to {report.output}"
        terminal.say(f"Took {report.source} ({report.chosen})")
        terminal.say(f"Would write {what}" if report.dry_run else f"Wrote {what} in {seconds:.2f} s")
        if len(report.files) > 1:
            terminal.say_table(
                [("", name, byte_size(size)) for name, size in sorted(report.files.items())], numeric=(2,)
            )
        for note in report.notes:
            terminal.say(f"note: {note}")
    terminal.warn(report.warnings)
