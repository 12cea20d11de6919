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

from ..catalog import WEIGHT, Catalog, Parameter, Tensor
from ..formats import Source
from ..reading import UnreadBytes
from ..storage import Store
from .adam import FIRST_MOMENT, AdamUpdate
from .arithmetic import finite, ratio
from .histogram import Histogram
from .moments import Moments
from .outliers import Peers
from .rows import Rows
from .scan import Block, Progress, Scan
from .selection import Selection

_Part = tuple[list[Moments], float]  # for each tensor, and the update's sum of squares


@dataclass(slots=True)
class TensorStats:
    """The figures are those of the finite values, and None where there are none. `std` divides by their count."""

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
    outlier: float | None = None  # how far `peak` stands above its peers', in standard deviations
    update_ratio: float | None = None  # of a weight under Adam: the norm of its next update, over its own
    histogram: Histogram | None = None


@dataclass(frozen=True)
class Stats:
    path: str
    chosen: str
    step: int | None
    tensors: Sequence[TensorStats]
    corrupt: list[str]  # the checksums that failed: figures from those bytes are not what the trainer saved
    warnings: list[str]


def measure(store: Store, source: Source, selection: Selection, progress: Progress | None = None) -> Stats:
    """In the order of the model's state dict."""
    catalog = source.catalog
    selection.check(catalog)
    chosen = selection.parameters(catalog).items()
    scan, peers, packed = Scan(store, catalog.checksums, progress), Peers(), []
    for job, part in scan.run(lambda: chain.from_iterable(_jobs(catalog, *named, selection) for named in chosen)):
        for row in job.rows(part):
            peers.add(row)
            packed.append(_pack(row))
    corrupt = [f"{mismatch}." for mismatch in scan.finish(UnreadBytes.SKIP if selection.narrows else UnreadBytes.READ)]
    return report(source, selection, Rows(range(len(packed)), partial(_unpack, packed, peers.scores())), corrupt)


def report(source: Source, selection: Selection, rows: Sequence[TensorStats], corrupt: list[str]) -> Stats:
    catalog = source.catalog
    warnings = [*catalog.warnings, *selection.warnings(catalog)]
    if catalog.optimizer_problem and selection.states != (WEIGHT,):
        warnings.append(f"Some optimizer state is left out: {catalog.optimizer_problem}.")
    if catalog.missing:
        warnings.append(f"{len(catalog.missing):,} of the model's weights were never stored.")
    return Stats(catalog.path, source.chosen, catalog.training.step, rows, corrupt, warnings)


_all_but_histogram = attrgetter(*(field.name for field in fields(TensorStats)[:-1]))


def _pack(row: TensorStats) -> bytes:
    if (histogram := row.histogram) is None:
        return marshal.dumps((_all_but_histogram(row), None))
    tallest = max(histogram.counts)
    counts = array(
        "B" if tallest < 2**8 else "H" if tallest < 2**16 else "I" if tallest < 2**32 else "Q", histogram.counts
    )
    return marshal.dumps((_all_but_histogram(row), (histogram.start, histogram.width, counts.typecode, bytes(counts))))


def _unpack(packed: Sequence[bytes], scores: Sequence[float], at: int) -> TensorStats:
    figures, bins = marshal.loads(packed[at])
    row = TensorStats(*figures)
    row.outlier = finite(scores[at])
    row.histogram = bins and Histogram(bins[0], bins[1], array(*bins[2:]).tolist())
    return row


def _jobs(catalog: Catalog, name: str, parameter: Parameter, selection: Selection) -> Iterator[_Job]:
    """Adam's update needs the same elements of three tensors at once. Any other is read by itself."""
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
        values, moments = {}, []
        for state, tensor in zip(self.states, self.tensors, strict=True):
            values[state] = block.read(tensor, kept.get(state, "values"))
            moments.append(Moments.of(values[state], block))
        if self.update is None:
            return moments, 0.0
        return moments, self.update.squares(values[FIRST_MOMENT], values[self.update.second_moment], block)

    def merge(self, earlier: _Part, later: _Part) -> _Part:
        return list(map(Moments.followed_by, earlier[0], later[0])), earlier[1] + later[1]

    def rows(self, part: _Part) -> Iterator[TensorStats]:
        for state, tensor, moments in zip(self.states, self.tensors, part[0], strict=True):
            row = _row(self.name, state, tensor, moments)
            if state == WEIGHT and self.update and moments.finite == tensor.numel:
                row.update_ratio = ratio(self.update.scale * math.sqrt(part[1]), moments.norm)
            yield row


def _row(name: str, state: str, tensor: Tensor, moments: Moments) -> TensorStats:
    about = (name, state, list(tensor.shape), tensor.dtype.full_name, tensor.numel, moments.nans, moments.infinities)
    if moments.bins is None:
        return TensorStats(*about, zero_share=0.0 if tensor.numel else None)
    return TensorStats(
        *about,
        zero_share=moments.zeros / tensor.numel,
        min=moments.low,
        max=moments.high,
        mean=finite(moments.mean),
        std=finite(moments.std),
        norm=finite(moments.norm),
        peak=moments.peak,
        peak_index=moments.peak_index,
        peak_rank=tensor.locate(moments.peak_index)[0].rank,
        histogram=moments.bins.histogram(),
    )
