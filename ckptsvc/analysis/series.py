"""Following tensors across the steps of a run, to find the step at which values jumped."""

from __future__ import annotations

import copy
import math
import re
import statistics
import struct
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Literal, NamedTuple

from ..catalog import WEIGHT
from ..errors import CkptsvcError, NotFound, UsageError
from ..wording import option, some
from .arithmetic import finite
from .rows import Rows
from .runs import STEP_CHANGED, RunStep
from .stats import Stats, TensorStats

_BASELINE_STEPS = 3
_POINT = struct.Struct("qddqqdq")  # a Point, with NaN or -1 in place of None
_NOT_IN_THIS_STEP = ("parameter_not_found", "state_not_found")


@dataclass(frozen=True, slots=True)
class Point:
    step: int
    norm: float | None
    peak: float | None
    peak_rank: int | None
    non_finite_count: int
    update_ratio: float | None
    non_finite_rank: int | None = None


@dataclass(frozen=True, slots=True)
class Track:
    name: str
    state: str
    points: list[Point]


@dataclass(frozen=True, slots=True)
class Jump:
    name: str
    state: str
    figure: Literal["norm", "peak", "non_finite"]
    from_step: int
    step: int
    before: float
    after: float
    factor: float | None  # None for values that stopped being finite
    peak_rank: int | None  # the rank that holds the largest finite magnitude after the jump
    non_finite_rank: int | None = None  # the rank that holds the first NaN or infinity after it


@dataclass(frozen=True)
class SkippedStep:
    path: str
    step: int | None
    code: str  # an error code: checkpoint_changed if the trainer deleted or rewrote the step
    message: str


@dataclass(frozen=True)
class Series:
    path: str
    steps: list[int]
    jumps: list[Jump]  # the earliest first, and within a step weights before states, each by size
    tracks: Sequence[Track]
    skipped: list[SkippedStep]
    corrupt: list[str]
    warnings: list[str]
    paths: list[str] = field(default_factory=list)  # of each of `steps`


class StepRange(NamedTuple):
    """Both ends are included. None means no limit."""

    first: int | None = None
    last: int | None = None

    @classmethod
    def parse(cls, text: str) -> StepRange:
        match = re.fullmatch(r"([0-9]{0,18}):([0-9]{0,18})", str(text).strip())
        if match is None or (match[1] and match[2] and int(match[1]) > int(match[2])):
            raise UsageError(
                f"{option('steps')} takes FIRST:LAST, such as 100:500, or 100: or : for open ends, not {text!r}.",
                option="steps",
            )
        return cls(*(int(end) if end else None for end in match.groups()))

    def includes(self, number: int) -> bool:
        return (self.first is None or self.first <= number) and (self.last is None or number <= self.last)


def follow(
    path: str, steps: Sequence[RunStep], wanted: StepRange, factor: float, measure: Callable[[RunStep], Stats]
) -> Series:
    """`steps` come oldest first. One step's statistics are in memory at a time."""
    if not factor > 1:
        raise UsageError(f"{option('jump')} takes a factor above 1, not {factor:g}.", option="jump")
    numbers: list[int] = []
    paths: list[str] = []
    skipped: list[SkippedStep] = []
    corrupt: list[str] = []
    warnings: dict[str, None] = {}
    errors: list[CkptsvcError] = []
    points: dict[tuple[str, str], bytearray] = {}
    for step, number in _within(path, steps, wanted, skipped):
        try:
            stats = measure(step)
        except CkptsvcError as error:
            code, message = (
                ("checkpoint_changed", STEP_CHANGED) if step.changed_during(error) else (error.code, str(error))
            )
            skipped.append(SkippedStep(step.step.path, number, code, message))
            errors.append(copy.copy(error))  # without the traceback, which would keep the catalog alive
            continue
        numbers.append(number)
        paths.append(step.step.path)
        corrupt += stats.corrupt
        warnings |= dict.fromkeys(stats.warnings)
        for row in stats.tensors:
            points.setdefault((sys.intern(row.name), sys.intern(row.state)), bytearray()).extend(_pack(number, row))
        del stats  # free them before the next step is measured
    if not numbers:
        raise next((error for error in errors if error.code in _NOT_IN_THIS_STEP), errors[-1])
    tracks = Rows(list(points), partial(_unpack, points))
    jumps = sorted((jump for track in tracks for jump in _jumps(track, factor)), key=_report_order)
    return Series(path, numbers, jumps, tracks, skipped, corrupt, list(warnings), paths)


def _within(
    path: str, steps: Sequence[RunStep], wanted: StepRange, skipped: list[SkippedStep]
) -> list[tuple[RunStep, int]]:
    for step in steps:
        if step.number is None:
            skipped.append(SkippedStep(step.step.path, None, "step_unknown", "Its step number is not known."))
    chosen = [(step, step.number) for step in steps if step.number is not None and wanted.includes(step.number)]
    if not chosen:
        numbers = some((step.number for step in steps if step.number is not None), 12)
        advice = f"The steps there are: {numbers}." if numbers else "None of its steps has a known number."
        raise NotFound(f"{path} holds no numbered step in that range. {advice}", "step_not_found")
    return chosen


def _pack(step: int, row: TensorStats) -> bytes:
    norm, peak, update = (math.nan if value is None else value for value in (row.norm, row.peak, row.update_ratio))
    rank, nan_rank = (-1 if rank is None else rank for rank in (row.peak_rank, row.non_finite_rank))
    return _POINT.pack(step, norm, peak, rank, row.nan_count + row.inf_count, update, nan_rank)


def _unpack(points: Mapping[tuple[str, str], bytearray], key: tuple[str, str]) -> Track:
    return Track(
        *key,
        [
            Point(step, finite(norm), finite(peak), _rank(rank), non_finite, finite(update), _rank(nan_rank))
            for step, norm, peak, rank, non_finite, update, nan_rank in _POINT.iter_unpack(points[key])
        ],
    )


def _rank(packed: int) -> int | None:
    return None if packed < 0 else packed


def _jumps(track: Track, factor: float) -> Iterator[Jump]:
    if track.state != WEIGHT:
        factor *= 2  # moments follow the last few batches, and swing widely in a healthy run
    for at, now in enumerate(track.points[1:], 1):
        earlier = track.points[max(0, at - _BASELINE_STEPS) : at]
        before = earlier[-1]
        about = (track.name, track.state)
        if now.non_finite_count and not before.non_finite_count:
            yield Jump(
                *about, "non_finite", before.step, now.step, 0, now.non_finite_count, None, None, now.non_finite_rank
            )
            continue
        found = []
        for figure in ("norm", "peak"):
            history, after = [value for p in earlier if (value := getattr(p, figure))], getattr(now, figure)
            if after is None or not getattr(before, figure):  # growth from zero has no factor
                continue
            # Compare with the recent median too, so that recovering from a dip or a spike is not another jump.
            changes = after / history[-1], after / statistics.median_low(history)
            # Moments shrink whenever gradients do, so a fall in a moment counts only if it reaches zero.
            fell = after == 0 or (track.state == WEIGHT and max(changes) <= 1 / factor)
            if min(changes) >= factor or fell:
                change = min(changes[0], 1e300)
                found.append(Jump(*about, figure, before.step, now.step, history[-1], after, change, now.peak_rank))
        if found:
            yield max(found, key=lambda jump: _magnitude(jump.factor))


def _report_order(jump: Jump) -> tuple[int, bool, bool, float]:
    return jump.step, jump.factor is not None, jump.state != WEIGHT, -_magnitude(jump.factor)


def _magnitude(factor: float | None) -> float:
    return max(factor, 1 / factor) if factor else float("inf")
