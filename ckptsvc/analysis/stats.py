"""Statistics of each weight and optimizer state."""

from __future__ import annotations

import marshal
import math
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from functools import partial
from itertools import chain
from operator import attrgetter

import numpy as np

from ..catalog import WEIGHT, Catalog, Parameter, Tensor
from ..formats import Source
from ..progress import Progress
from ..reading import UnreadBytes
from ..storage import Store
from .adam import FIRST_MOMENT, AdamUpdate
from .arithmetic import finite, ratio
from .histogram import Histogram
from .outliers import OutlierScores
from .rows import Rows
from .scan import Block, Scan
from .selection import Selection
from .summary import ValueSummary

# For each tensor of a job its summary, the Adam update's sum of squares, and for each its first non-finite element.
_Part = tuple[list[ValueSummary], float, list[int | None]]


@dataclass(slots=True)
class TensorStats:
    """The statistics describe the finite values, and are None if there are none. `std` divides by their count."""

    name: str
    state: str
    shape: list[int]
    dtype: str
    element_count: int
    nan_count: int
    inf_count: int
    zero_share: float | None = None
    min: float | None = None
    max: float | None = None
    mean: float | None = None
    std: float | None = None
    norm: float | None = None
    peak: float | None = None  # the largest magnitude
    peak_index: int | None = None
    peak_rank: int | None = None
    outlier: float | None = None  # how far `peak` is above that of similar tensors, in standard deviations
    update_ratio: float | None = None  # for a weight trained with Adam: norm(update) / norm(weight)
    histogram: Histogram | None = None
    non_finite_index: int | None = None  # the first NaN or infinity, in row-major order
    non_finite_rank: int | None = None  # the rank that holds it; `peak_rank` is that of the largest finite value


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
    scan, outliers, packed = Scan(store, catalog.checksums, progress), OutlierScores(), _PackedRows()
    for job, part in scan.run_in_rank_order(
        lambda: chain.from_iterable(_jobs(catalog, *named, selection) for named in chosen)
    ):
        for row, tensor in zip(job.rows(part), job.tensors, strict=True):
            outliers.add(row.name, row.state, tensor, row.peak)
            packed.append(row, tensor)
    corrupt = [
        f"{mismatch}." for mismatch in scan.finish(UnreadBytes.SKIP if selection.is_partial else UnreadBytes.READ)
    ]
    return report(source, selection, Rows(range(len(packed)), partial(packed.row, outliers.scores())), corrupt)


def report(source: Source, selection: Selection, rows: Sequence[TensorStats], corrupt: list[str]) -> Stats:
    catalog = source.catalog
    warnings = [*catalog.warnings, *selection.warnings(catalog)]
    if catalog.optimizer_problem and selection.states != (WEIGHT,):
        warnings.append(f"Some optimizer state is left out: {catalog.optimizer_problem}.")
    if catalog.missing:
        warnings.append(f"{len(catalog.missing):,} of the model's weights were never stored.")
    return Stats(catalog.path, source.chosen, catalog.training.step, rows, corrupt, warnings)


_figures_of = attrgetter(*(field.name for field in fields(TensorStats)[5:]))  # those after `element_count`
_Kind = tuple[tuple[int, ...], str, int]  # shape, dtype and element count


class _PackedRows:
    """About 200 bytes for each row."""

    def __init__(self) -> None:
        self._names: list[str] = []
        self._states: list[str] = []
        self._kinds: list[_Kind] = []
        self._shared: dict[_Kind, _Kind] = {}
        self._packed: list[bytes] = []

    def __len__(self) -> int:
        return len(self._packed)

    def append(self, row: TensorStats, tensor: Tensor) -> None:
        histogram, row.histogram, bins = row.histogram, None, None
        if histogram is not None:
            highest = max(histogram.counts)
            code = "B" if highest < 2**8 else "H" if highest < 2**16 else "I" if highest < 2**32 else "Q"
            bins = (histogram.start, histogram.width, code, array(code, histogram.counts).tobytes())
        self._names.append(row.name)
        self._states.append(row.state)
        kind = (tensor.shape, row.dtype, row.element_count)
        self._kinds.append(self._shared.setdefault(kind, kind))
        self._packed.append(marshal.dumps((_figures_of(row), bins)))

    def row(self, scores: Sequence[float], at: int) -> TensorStats:
        (shape, dtype, count), (figures, bins) = self._kinds[at], marshal.loads(self._packed[at])
        row = TensorStats(self._names[at], self._states[at], list(shape), dtype, count, *figures)
        row.outlier = finite(scores[at])
        row.histogram = bins and Histogram(bins[0], bins[1], array(*bins[2:]).tolist())
        return row


def _jobs(catalog: Catalog, name: str, parameter: Parameter, selection: Selection) -> Iterator[_Job]:
    """Adam's update needs the same elements of three tensors at once. Other tensors get a job each."""
    tensors = selection.tensors(parameter)
    update = AdamUpdate.of(catalog, parameter)
    if update and tensors.keys() >= {WEIGHT, FIRST_MOMENT, update.second_moment}:
        together = [state for state, tensor in tensors.items() if tensor.shape == parameter.weight.shape]
        yield _Job(name, together, [tensors.pop(state) for state in together], update)
    yield from (_Job(name, [state], [tensor], None) for state, tensor in tensors.items())


@dataclass(frozen=True, slots=True)
class _Job:
    name: str
    states: list[str]
    tensors: list[Tensor]
    update: AdamUpdate | None

    def measure(self, block: Block) -> _Part:
        kept = {FIRST_MOMENT: "first", self.update.second_moment: "second"} if self.update else {}
        values, summaries = {}, []
        firsts: list[int | None] = []
        for state, tensor in zip(self.states, self.tensors, strict=True):
            values[state] = block.read(tensor, kept.get(state, "values"))
            summaries.append(summary := ValueSummary.of(values[state], block))
            is_finite = not (summary.nans or summary.infinities)
            firsts.append(None if is_finite else block.start + int(np.isfinite(values[state]).argmin()))
        if self.update is None:
            return summaries, 0.0, firsts
        return summaries, self.update.squares(values[FIRST_MOMENT], values[self.update.second_moment], block), firsts

    def merge(self, earlier: _Part, later: _Part) -> _Part:
        firsts = [second if first is None else first for first, second in zip(earlier[2], later[2], strict=True)]
        return list(map(ValueSummary.merged, earlier[0], later[0])), earlier[1] + later[1], firsts

    def rows(self, part: _Part) -> Iterator[TensorStats]:
        for state, tensor, summary, first in zip(self.states, self.tensors, part[0], part[2], strict=True):
            row = _row(self.name, state, tensor, summary)
            if first is not None:
                row.non_finite_index, row.non_finite_rank = first, tensor.locate(first)[0].rank
            if state == WEIGHT and self.update and summary.finite == tensor.numel:
                row.update_ratio = ratio(self.update.scale * math.sqrt(part[1]), summary.norm)
            yield row


def _row(name: str, state: str, tensor: Tensor, summary: ValueSummary) -> TensorStats:
    about = (name, state, list(tensor.shape), tensor.dtype.full_name, tensor.numel, summary.nans, summary.infinities)
    if summary.bins is None:
        return TensorStats(*about, zero_share=0.0 if tensor.numel else None)
    return TensorStats(
        *about,
        zero_share=summary.zeros / tensor.numel,
        min=summary.low,
        max=summary.high,
        mean=finite(summary.mean),
        std=finite(summary.std),
        norm=finite(summary.norm),
        peak=summary.peak,
        peak_index=summary.peak_index,
        peak_rank=tensor.locate(summary.peak_index)[0].rank,
        histogram=summary.bins.histogram(),
    )
