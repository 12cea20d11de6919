"""Comparing two checkpoints tensor by tensor, whatever their formats, names, stages and world sizes."""

from __future__ import annotations

import marshal
import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from operator import attrgetter

from ..catalog import WEIGHT, DType, Tensor
from ..errors import UsageError
from ..formats import Source, read_model_config
from ..progress import Progress
from ..reading import UnreadBytes
from ..storage import Store
from ..wording import option
from .alignment import aligned
from .arithmetic import finite, ratio
from .distance import Distance, Tolerance
from .pairing import Pair, Pairing, TensorName, ValueChange, comparison_warnings
from .rows import Rows, sorted_rows
from .scan import BLOCK_ELEMENTS, Block, Scan
from .selection import Selection

_BLOCK_ELEMENTS = BLOCK_ELEMENTS // 2  # both sides are held as float64


@dataclass(frozen=True)
class Side:
    path: str
    chosen: str
    step: int | None


@dataclass(frozen=True, slots=True)
class TensorDiff:
    """The statistics cover the elements that are finite on both sides. They are None if the shapes differ."""

    name: str
    state: str
    equal: bool
    shape_a: list[int]
    shape_b: list[int]
    dtype_a: str
    dtype_b: str
    differing_count: int | None = None  # the elements outside the tolerance
    first_index: int | None = None
    non_finite_count: int | None = None  # the differing elements that are NaN or infinite on either side
    max_abs: float | None = None
    relative: float | None = None  # norm(a - b) / norm(a)
    cosine: float | None = None
    norm_a: float | None = None
    distance: float | None = None  # norm(a - b)
    from_zero: bool = False  # a is all zeros and b is not, so the change has no relative size


@dataclass(frozen=True)
class Diff:
    a: Side
    b: Side
    equal: bool  # false too if a checksum fails
    optimizer_compared: bool
    only_in_a: list[TensorName]
    only_in_b: list[TensorName]
    scalars: list[ValueChange]
    hyperparameters: list[ValueChange]  # reported, but they do not affect `equal`
    corrupt: list[str]
    warnings: list[str]
    tensors: Sequence[TensorDiff]  # the tensors that both sides have, in the order of a
    # These cover all compared tensors, even if `tensors` was cut to the most changed.
    compared_count: int = 0
    differing_count: int = 0
    relative: float | None = None  # of all weights together. None if none was compared, or all began at zero
    changed_most: TensorName | None = None  # a weight if any changed, in the order of `largest_change_first`


def compare(
    store: Store, a: Source, b: Source, selection: Selection, tolerance: Tolerance, progress: Progress | None = None
) -> Diff:
    configs = ((read_model_config(store, side.asset_dirs) or (None, None))[1] for side in (a, b))
    catalogs = aligned(a.catalog, b.catalog, *configs)
    selection.check(*catalogs)
    warnings = [*selection.warnings(*catalogs), *comparison_warnings(*catalogs, selection)]
    pairing = Pairing(*catalogs, selection)
    scan = Scan(store, {**a.catalog.checksums, **b.catalog.checksums}, progress)
    # An export widens 16-bit weights, which must not make it differ from its source.
    exported = a.catalog.format != b.catalog.format
    packed, differing = [], 0
    norm = distance = 0.0
    most: TensorDiff | None = None
    has_weights = False
    tied: dict[tuple[str, str], Distance] = {}
    for job, found in scan.run_in_rank_order(
        lambda: (_Job(pair, tolerance) for pair in pairing.pairs()), _BLOCK_ELEMENTS
    ):
        found = tied.setdefault(job.pair.tie, found) if job.pair.tie else found
        row = _row(job, found, exported)
        differing += not row.equal
        if row.state == WEIGHT and row.shape_a == row.shape_b and not job.pair.repeated:
            has_weights = True
            norm, distance = math.hypot(norm, found.norm_a), math.hypot(distance, found.norm_difference)
        if row.differing_count:
            most = min(most or row, row, key=lambda row: (row.state != WEIGHT, largest_change_first(row)))
        packed.append(marshal.dumps(_fields_of_row(row)))
    corrupt = [
        f"{found}." for found in scan.finish(UnreadBytes.SKIP if selection.is_partial else UnreadBytes.READ_IF_CHEAP)
    ]
    only_in_a, only_in_b = pairing.unmatched()
    scalars, hyperparameters = pairing.changes()
    if not packed and only_in_a and only_in_b:
        warnings.append(
            f"The two sides have no name in common, so nothing was compared. One has {only_in_a[0].name}, and the "
            f"other {only_in_b[0].name}."
        )
    return Diff(
        a=Side(a.catalog.path, a.chosen, a.catalog.training.step),
        b=Side(b.catalog.path, b.chosen, b.catalog.training.step),
        equal=not (differing or only_in_a or only_in_b or scalars or corrupt),
        optimizer_compared=pairing.with_optimizer,
        only_in_a=only_in_a,
        only_in_b=only_in_b,
        scalars=scalars,
        hyperparameters=hyperparameters,
        corrupt=corrupt,
        warnings=warnings,
        tensors=Rows(packed, _unpack),
        compared_count=len(packed),
        differing_count=differing,
        relative=(ratio(distance, norm) if distance else 0.0) if has_weights else None,
        changed_most=TensorName(most.name, most.state) if most else None,
    )


def largest_change_first(row: TensorDiff) -> tuple[bool, bool, bool, float]:
    """Non-finite values come first, then changes from zero by their size, then the others by relative change."""
    size = row.distance if row.relative is None else row.relative
    return (
        row.equal or not (row.differing_count or row.shape_a != row.shape_b),
        not row.non_finite_count,
        row.relative is not None,
        -(size or 0),
    )


def check_top(top: int | None) -> None:
    if top is not None and (type(top) is not int or top < 1):
        raise UsageError(f"{option('top')} takes a whole number of at least 1, not {top!r}.", option="top")


def most_changed(diff: Diff, top: int | None) -> Diff:
    """With only the `top` tensors that changed most, the largest change first."""
    if top is None:
        return diff
    return replace(diff, tensors=sorted_rows(diff.tensors, largest_change_first)[: min(top, diff.differing_count)])


_fields_of_row = attrgetter(*(field.name for field in fields(TensorDiff)))


def _unpack(packed: bytes) -> TensorDiff:
    return TensorDiff(*marshal.loads(packed))


@dataclass(frozen=True, slots=True)
class _Job:
    pair: Pair
    tolerance: Tolerance

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        a, b = self.pair.a, self.pair.b
        return () if self.pair.repeated or a.shape != b.shape else (a, b)

    def measure(self, block: Block) -> Distance:
        return Distance.of(block.read(self.pair.a, "a"), block.read(self.pair.b, "b"), self.tolerance, block)

    def merge(self, earlier: Distance, later: Distance) -> Distance:
        return earlier.merged(later)


def _row(job: _Job, found: Distance, exported: bool) -> TensorDiff:
    name, state, a, b, *_ = job.pair
    about = (list(a.shape), list(b.shape), a.dtype.full_name, b.dtype.full_name)
    if a.shape != b.shape:
        return TensorDiff(name, state, False, *about)
    same_type = (
        a.dtype is b.dtype
        or (exported and DType.F32 in (a.dtype, b.dtype) and a.dtype.widened is b.dtype.widened)
        or (not job.tolerance.exact and a.dtype.is_float and b.dtype.is_float)
    )
    has_cosine = found.norm_a and found.norm_b and finite(found.cosine) is not None
    return TensorDiff(
        name,
        state,
        same_type and not found.differing,
        *about,
        differing_count=found.differing,
        first_index=found.first,
        non_finite_count=found.non_finite,
        max_abs=finite(found.largest),
        relative=ratio(found.norm_difference, found.norm_a) if found.norm_difference else 0.0,
        cosine=1.0 if not found.norm_difference else max(-1.0, min(1.0, found.cosine)) if has_cosine else None,
        norm_a=finite(found.norm_a),
        distance=finite(found.norm_difference),
        from_zero=bool(found.norm_difference) and not found.norm_a,
    )
