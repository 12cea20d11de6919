"""`ckptsvc stats`."""

from __future__ import annotations

import math
import sys
from argparse import ArgumentParser, Namespace
from dataclasses import replace
from typing import TYPE_CHECKING

from .. import inspection
from ..analysis.ranking import ORDERS
from ..analysis.rows import headed, sorted_rows
from ..errors import UsageError
from ..wording import counted
from . import arguments, terminal
from .terminal import figure

if TYPE_CHECKING:
    from ..analysis.histogram import Histogram
    from ..analysis.series import Jump, Series, Track
    from ..analysis.stats import Stats, TensorStats

_SPARK_WIDTH = 16
_HEAD = [
    "NAME",
    "STATE",
    "MIN",
    "MAX",
    "MEAN",
    "STD",
    "NORM",
    "ZEROS",
    "NAN",
    "INF",
    "UPDATE",
    "OUTLIER",
    "RANK",
    "HISTOGRAM",
]


def register(commands: arguments.Commands) -> None:
    about = "Show statistics of each weight and optimizer state, outliers first, or follow them across steps."
    parser = commands.add("stats", _stats, about, "runs/a --include '*.mlp.*' --steps 100:500")
    arguments.add_source(parser)
    add_selection(parser)
    add = parser.add_argument
    add("--sort", choices=ORDERS, metavar="ORDER", help=f"{', '.join(ORDERS)} (default: outlier)")
    add("--top", type=int, metavar="N", help="show only the first N tensors")
    add("--steps", metavar="A:B", help="follow the tensors over these steps of a run, both included; : is all")
    about = f"with --steps, the change to flag in a weight; in a state, twice it (default: {inspection.JUMP:g})"
    add("--jump", type=float, metavar="FACTOR", help=about)
    arguments.add_json(parser)


def add_selection(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("what to read").add_argument
    add("--include", action="append", default=[], metavar="GLOB", help="only names that match; repeatable")
    add("--state", action="append", default=[], help="only this state, such as weight or exp_avg; repeatable")


def _stats(given: Namespace) -> None:
    if given.steps is not None:
        return _follow(given)
    if given.jump is not None:
        raise UsageError("--jump compares steps, so give it with --steps.")
    if given.top is not None and given.top < 1:
        raise UsageError(f"--top takes a number from 1 up, not {given.top}.")
    checkpoint = arguments.open_source(given)
    with terminal.progress_bar("Reading") as progress:
        result = inspection.stats(
            checkpoint, include=given.include, states=given.state, sort=given.sort or "outlier", progress=progress
        )
    (terminal.say_json if given.json else _show)(replace(result, tensors=result.tensors[: given.top]))
    terminal.warn([*result.warnings, *result.corrupt])
    terminal.exit_with(bool(result.corrupt))


def _follow(given: Namespace) -> None:
    if any(option is not None for option in (given.tag, given.step, given.sort, given.top)):
        raise UsageError("--steps follows tensors over a run, so give it without --tag, --step, --sort or --top.")
    with terminal.progress_bar("Reading") as progress:
        series = inspection.stats_over_steps(
            given.source,
            steps=given.steps,
            include=given.include,
            states=given.state,
            jump=inspection.JUMP if given.jump is None else given.jump,
            progress=progress,
            **arguments.reading_options(given),
        )
    (terminal.say_json if given.json else _show_series)(series)
    terminal.warn(
        [*(f"Skipped {step.path}: {step.message}" for step in series.skipped), *series.warnings, *series.corrupt]
    )
    terminal.exit_with(bool(series.corrupt))


def _show(result: Stats) -> None:
    terminal.say(f"Took {result.path} ({result.chosen})")
    terminal.say()
    terminal.say_table(headed(_HEAD, result.tensors, _cells), numeric=range(2, 13))


def _cells(row: TensorStats) -> list[str]:
    return [
        row.name,
        row.state,
        *map(figure, (row.min, row.max, row.mean, row.std, row.norm)),
        "-" if row.zero_share is None else f"{100 * row.zero_share:.3g}%",
        str(row.nan_count),
        str(row.inf_count),
        figure(row.update_ratio),
        "-" if row.outlier is None else f"{row.outlier:.1f}",
        "-" if row.peak_rank is None else str(row.peak_rank),
        _spark(row.histogram),
    ]


def _spark(histogram: Histogram | None) -> str:
    """From the least value to the greatest. A bin with anything in it shows, however little."""
    if histogram is None:
        return ""
    levels = " ▁▂▃▄▅▆▇█" if "utf" in (sys.stdout.encoding or "").lower() else " .:-=+*#@"
    per_bar = math.ceil(len(histogram.counts) / _SPARK_WIDTH)
    bars = [sum(histogram.counts[at : at + per_bar]) for at in range(0, len(histogram.counts), per_bar)]
    tallest = max(bars)
    return "".join(levels[math.ceil(bar / tallest * (len(levels) - 1))] for bar in bars)


def _show_series(series: Series) -> None:
    """Tensors that jumped come first, and the jumps last, where they stay on the screen."""
    jumped = {(jump.name, jump.state, jump.step) for jump in series.jumps}
    order = {key: at for at, key in enumerate(dict.fromkeys((jump.name, jump.state) for jump in series.jumps))}
    head = ["NAME", "STATE", *(f"{step} " for step in series.steps)]
    tracks = sorted_rows(series.tracks, lambda track: order.get((track.name, track.state), len(order)))

    def cells(track: Track) -> list[str]:
        norms = {point.step: "not finite" if point.non_finite_count else figure(point.norm) for point in track.points}
        marked = (norms.get(s, "-") + ("!" if (track.name, track.state, s) in jumped else " ") for s in series.steps)
        return [track.name, track.state, *marked]

    terminal.say(f"Norms over {counted(len(series.steps), 'step')} of {series.path}")
    terminal.say()
    terminal.say_table(headed(head, tracks, cells), numeric=range(2, len(head)))
    terminal.say()
    if not series.jumps:
        terminal.say("No jumps.")
        return
    head = ["JUMP", "NAME", "STATE", "FIGURE", "BEFORE", "AFTER", "FACTOR", "RANK"]
    terminal.say_table(headed(head, series.jumps, _jump_cells), numeric=range(4, 8))


def _jump_cells(jump: Jump) -> list[str]:
    figures = map(figure, (jump.before, jump.after, jump.factor))
    rank = "-" if jump.peak_rank is None else str(jump.peak_rank)
    return [f"{jump.from_step} -> {jump.step}", jump.name, jump.state, jump.figure, *figures, rank]
