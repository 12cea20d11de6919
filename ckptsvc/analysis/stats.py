"""Statistics of each weight and optimizer state."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, repeat

import numpy as np

from ..catalog import WEIGHT, Catalog, DType, Parameter, Tensor
from ..formats import Source
from ..progress import Progress
from ..reading import UnreadBytes
from ..storage import Store
from .adam import FIRST_MOMENT, AdamUpdate
from .arithmetic import LONGEST_PLAIN_DOT, ratio
from .outliers import OutlierScores
from .scan import Array, Block, Held, Scan
from .selection import Selection
from .summary import ValueSummary
from .tensor_stats import PackedRows
from .tensor_stats import TensorStats as TensorStats

# For each tensor of a job its summary, the Adam update's sum of squares, and for each its first non-finite element.
_Part = tuple[list[ValueSummary], float, list[int | None]]
_FEWEST_ROWS = 4
_STACK_ELEMENTS = 1 << 15


@dataclass(frozen=True)
class Stats:
    path: str
    chosen: str
    step: int | None
    tensors: Sequence[TensorStats]
    corrupt: list[str]  # a message for each failed checksum. Statistics of those bytes are not reliable
    warnings: list[str]


def measure(store: Store, source: Source, selection: Selection, progress: Progress | None = None) -> Stats:
    """In the order of the model's state dict."""
    catalog = source.catalog
    selection.check(catalog)
    chosen = selection.parameters(catalog).items()
    scan = Scan(store, catalog.checksums, progress, _measure_small_tensors)
    outliers, packed, jobs = OutlierScores(), PackedRows(), _Jobs(catalog, selection)
    for job, part in scan.run_in_rank_order(lambda: chain.from_iterable(jobs.of(*named) for named in chosen)):
        for state, tensor, summary, first in zip(job.recipe.states, job.tensors, part[0], part[2], strict=True):
            outliers.add(job.name, state, tensor, summary.peak if summary.bins else None)
            update_ratio = job.update_ratio(summary, part[1]) if state == WEIGHT else None
            packed.append(job.name, state, tensor, summary, update_ratio, first)
    corrupt = [
        f"{mismatch}." for mismatch in scan.finish(UnreadBytes.SKIP if selection.is_partial else UnreadBytes.READ)
    ]
    return report(source, selection, packed.rows(outliers.scores()), corrupt)


def report(source: Source, selection: Selection, rows: Sequence[TensorStats], corrupt: list[str]) -> Stats:
    catalog = source.catalog
    warnings = [*catalog.warnings, *selection.warnings(catalog)]
    if catalog.optimizer_problem and selection.states != (WEIGHT,):
        warnings.append(f"Some optimizer state is left out: {catalog.optimizer_problem}.")
    if catalog.missing:
        warnings.append(f"{len(catalog.missing):,} of the model's weights were never stored.")
    return Stats(catalog.path, source.chosen, catalog.training.step, rows, corrupt, warnings)


@dataclass(eq=False, frozen=True)
class _Recipe:
    """What a job computes. Jobs of small tensors that share one are measured together."""

    states: tuple[str, ...]
    update: AdamUpdate | None
    is_stackable: bool


class _Jobs:
    """Adam's update needs the same elements of three tensors at once. Other tensors get a job each."""

    def __init__(self, catalog: Catalog, selection: Selection) -> None:
        self._catalog, self._selection = catalog, selection
        self._recipes: dict[object, list[_Recipe]] = {}  # by all that they depend on

    def of(self, name: str, parameter: Parameter) -> list[_Job]:
        tensors = parameter.tensors
        key = (parameter.group, parameter.step, *[(state, t.dtype, t.shape) for state, t in tensors.items()])
        if key not in self._recipes:
            self._recipes[key] = list(self._plan(parameter))
        return [_Job(name, [*map(tensors.__getitem__, recipe.states)], recipe) for recipe in self._recipes[key]]

    def _plan(self, parameter: Parameter) -> Iterator[_Recipe]:
        tensors, update = self._selection.tensors(parameter), AdamUpdate.of(self._catalog, parameter)
        if update and tensors.keys() >= {WEIGHT, FIRST_MOMENT, update.second_moment}:
            together = tuple(state for state, tensor in tensors.items() if tensor.shape == parameter.weight.shape)
            yield _Recipe(together, update, _is_stackable([tensors.pop(state) for state in together]))
        yield from (_Recipe((state,), None, _is_stackable([tensor])) for state, tensor in tensors.items())


def _is_stackable(tensors: list[Tensor]) -> bool:
    return all(tensor.dtype.widened is DType.F32 and 0 < tensor.numel <= LONGEST_PLAIN_DOT for tensor in tensors)


@dataclass(slots=True)
class _Job:
    name: str
    tensors: list[Tensor]
    recipe: _Recipe

    def measure(self, block: Block) -> _Part:
        update = self.recipe.update
        kept = {FIRST_MOMENT: "first", update.second_moment: "second"} if update else {}
        values, summaries, firsts = {}, [], []
        for state, tensor in zip(self.recipe.states, self.tensors, strict=True):
            values[state] = block.read(tensor, kept.get(state, "values"))
            summaries.append(ValueSummary.of(values[state], block))
            firsts.append(_first_non_finite(summaries[-1], values[state], block.start))
        if update is None:
            return summaries, 0.0, firsts
        return summaries, update.squares(values[FIRST_MOMENT], values[update.second_moment], block), firsts

    def merge(self, earlier: _Part, later: _Part) -> _Part:
        firsts = [second if first is None else first for first, second in zip(earlier[2], later[2], strict=True)]
        return list(map(ValueSummary.merged, earlier[0], later[0])), earlier[1] + later[1], firsts

    def update_ratio(self, summary: ValueSummary, squares: float) -> float | None:
        """`summary` is the weight's."""
        update = self.recipe.update
        if update is None or summary.nans or summary.infinities:
            return None
        return ratio(update.scale * math.sqrt(squares), summary.norm)


def _first_non_finite(summary: ValueSummary, values: Array, start: int) -> int | None:
    return start + int(np.isfinite(values).argmin()) if summary.nans or summary.infinities else None


def _measure_small_tensors(jobs: Sequence[tuple[_Job, Held]], block: Block) -> dict[int, _Part]:
    """For a small tensor the time goes into calling numpy, so similar tensors become the rows of one array."""
    stacks: defaultdict[_Recipe, list[tuple[_Job, Held]]] = defaultdict(list)
    for job, held in jobs:
        if job.recipe.is_stackable:
            stacks[job.recipe].append((job, held))
    parts: dict[int, _Part] = {}
    for recipe, stack in stacks.items():
        height = 1 + _STACK_ELEMENTS // sum(tensor.numel for tensor in stack[0][0].tensors)
        for at in range(0, len(stack), height) if len(stack) >= _FEWEST_ROWS else ():
            rows = stack[at : at + height]
            parts.update(zip((id(job) for job, _ in rows), _measure_stack(recipe, rows, block), strict=True))
    return parts


def _measure_stack(recipe: _Recipe, jobs: Sequence[tuple[_Job, Held]], block: Block) -> list[_Part]:
    rows = block.read_rows([pair for job, held in jobs for pair in zip(job.tensors, held, strict=True)])
    summaries, count = ValueSummary.of_rows(rows, block), len(recipe.states)
    firsts: list[int | None] = [None] * len(rows)
    if not np.isfinite(rows).all():
        firsts = list(map(_first_non_finite, summaries, rows, repeat(0)))
    squares = [0.0] * len(jobs)
    if recipe.update:
        moments = (recipe.states.index(state) for state in (FIRST_MOMENT, recipe.update.second_moment))
        squares = recipe.update.squares_of_rows(*(rows[at::count] for at in moments))
    starts = range(0, len(rows), count)
    return [(summaries[at : at + count], squares[at // count], firsts[at : at + count]) for at in starts]
