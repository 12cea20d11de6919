"""`ckptsvc stats`."""

from __future__ import annotations

import math
import sys
from argparse import ArgumentParser, Namespace
from dataclasses import replace
from itertools import chain, repeat, zip_longest
from typing import TYPE_CHECKING

from .. import inspection
from ..analysis.ranking import ORDERS
from ..analysis.rows import headed, sorted_rows
from ..errors import UsageError
from ..wording import counted
from . import arguments, terminal
from .terminal import number

if TYPE_CHECKING:
    from ..analysis.histogram import Histogram
    from ..analysis.series import Jump, Series, Track
    from ..analysis.stats import Stats, TensorStats

_SPARKLINE_WIDTH = 16
_COLUMNS = "NAME STATE MIN MAX MEAN STD NORM ZEROS NAN INF UPDATE OUTLIER RANK HISTOGRAM"


def register(commands: arguments.Commands) -> None:
    about = "Show statistics of each weight and optimizer state, outliers first, or follow them across steps."
    parser = commands.add("stats", _stats, about, "runs/a --include '*.mlp.*' --steps 100:500")
    arguments.add_source(parser)
    add_selection(parser)
    add = parser.add_argument
    add("--sort", choices=ORDERS, metavar="ORDER", help=f"{', '.join(ORDERS)} (default: outlier)")
    add("--top", type=int, metavar="N", help="show only the first N tensors")
    add("--steps", metavar="A:B", help="follow the tensors over these steps of a run, both included; `:` means all")
    about = f"with --steps, flag weights that change by this factor, states by twice it (default: {inspection.JUMP:g})"
    add("--jump", type=float, metavar="FACTOR", help=about)
    arguments.add_json(parser)


def add_selection(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("what to read").add_argument
    add("--include", action="append", default=[], metavar="GLOB", help="only names that match; repeatable")
    add("--state", action="append", default=[], help="only this state, such as weight or exp_avg; repeatable")


def _stats(args: Namespace) -> None:
    if args.steps is not None:
        return _follow(args)
    if args.jump is not None:
        raise UsageError("--jump compares steps, so give it with --steps.")
    if args.top is not None and args.top < 1:
        raise UsageError(f"--top takes a number from 1 up, not {args.top}.")
    checkpoint = arguments.open_source(args)
    with terminal.progress_bar("Reading") as progress:
        result = inspection.stats(
            checkpoint, include=args.include, states=args.state, sort=args.sort or "outlier", progress=progress
        )
    del checkpoint  # frees its catalog before the table is built
    (terminal.print_json if args.json else _show)(replace(result, tensors=result.tensors[: args.top]))
    terminal.warn([*result.warnings, *result.corrupt])
    terminal.exit_with(bool(result.corrupt))


def _follow(args: Namespace) -> None:
    if any(option is not None for option in (args.tag, args.step, args.sort, args.top)):
        raise UsageError("--steps follows tensors over a run. Leave out --tag, --step, --sort and --top.")
    with terminal.progress_bar("Reading") as progress:
        series = inspection.stats_over_steps(
            args.source,
            steps=args.steps,
            include=args.include,
            states=args.state,
            jump=inspection.JUMP if args.jump is None else args.jump,
            progress=progress,
            **arguments.reading_options(args),
        )
    (terminal.print_json if args.json else _show_series)(series)
    terminal.warn(
        [*(f"Skipped {step.path}: {step.message}" for step in series.skipped), *series.warnings, *series.corrupt]
    )
    terminal.exit_with(bool(series.corrupt))


def _show(result: Stats) -> None:
    terminal.print_line(f"Took {result.path} ({result.chosen})")
    terminal.print_line()
    levels = " ▁▂▃▄▅▆▇█" if "utf" in (sys.stdout.encoding or "").lower() else " .:-=+*#@"
    terminal.print_table(chain([_COLUMNS.split()], map(_cells, result.tensors, repeat(levels))), numeric=range(2, 13))


def _cells(row: TensorStats, levels: str) -> list[str]:
    return [
        row.name,
        row.state,
        *["-" if value is None else f"{value:.4g}" for value in (row.min, row.max, row.mean, row.std, row.norm)],
        "-" if row.zero_share is None else f"{100 * row.zero_share:.3g}%",
        str(row.nan_count),
        str(row.inf_count),
        number(row.update_ratio),
        "-" if row.outlier is None else f"{row.outlier:.1f}",
        _rank(row.non_finite_rank if row.nan_count or row.inf_count else row.peak_rank),
        _sparkline(row.histogram, levels),
    ]


def _sparkline(histogram: Histogram | None, levels: str) -> str:
    """A histogram as one line of bars, from the minimum to the maximum. A bin that is not empty is always visible."""
    if histogram is None:
        return ""
    per_bar = math.ceil(len(histogram.counts) / _SPARKLINE_WIDTH)
    bars = list(map(sum, zip_longest(*[iter(histogram.counts)] * per_bar, fillvalue=0)))
    tallest, top = max(bars), len(levels) - 1
    return "".join([levels[-(-bar * top // tallest)] for bar in bars])


def _show_series(series: Series) -> None:
    """Tensors that jumped come first. The table of jumps is printed last, so that it stays on the screen."""
    jumped = {(jump.name, jump.state, jump.step) for jump in series.jumps}
    order = {key: at for at, key in enumerate(dict.fromkeys((jump.name, jump.state) for jump in series.jumps))}
    head = ["NAME", "STATE", *(f"{step} " for step in series.steps)]
    tracks = sorted_rows(series.tracks, lambda track: order.get((track.name, track.state), len(order)))

    def cells(track: Track) -> list[str]:
        norms = {point.step: "not finite" if point.non_finite_count else number(point.norm) for point in track.points}
        marked = (norms.get(s, "-") + ("!" if (track.name, track.state, s) in jumped else " ") for s in series.steps)
        return [track.name, track.state, *marked]

    terminal.print_line(f"Norms over {counted(len(series.steps), 'step')} of {series.path}")
    terminal.print_line()
    terminal.print_table(headed(head, tracks, cells), numeric=range(2, len(head)))
    terminal.print_line()
    if not series.jumps:
        terminal.print_line("No jumps.")
        return
    head = ["JUMP", "NAME", "STATE", "FIGURE", "BEFORE", "AFTER", "FACTOR", "RANK"]
    terminal.print_table(headed(head, series.jumps, _jump_cells), numeric=range(4, 8))


def _rank(rank: int | None) -> str:
    return "-" if rank is None else str(rank)


def _jump_cells(jump: Jump) -> list[str]:
    numbers = map(number, (jump.before, jump.after, jump.factor))
    rank = _rank(jump.non_finite_rank if jump.figure == "non_finite" else jump.peak_rank)
    return [f"{jump.from_step} -> {jump.step}", jump.name, jump.state, jump.figure, *numbers, rank]
