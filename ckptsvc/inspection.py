"""`ckptsvc.verify`, `stats` and `diff`, and `verify_run` and `stats_over_steps` for all steps of a run.

Each function imports its analysis module when it is called, so that a plain conversion does not load numpy.
`progress` is called with the bytes done and the total bytes. For a run, both are those of the current step.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from .checkpoint import Checkpoint, read_options
from .errors import DamagedCheckpoint, UsageError
from .formats import one_model_of_each, open_source, open_step, steps_at, steps_of_one_run
from .options import ExportOptions, PathLike, as_path
from .progress import Progress
from .storage import Store
from .storage.snapshot import listing_once

if TYPE_CHECKING:
    from .analysis.diff import Diff
    from .analysis.findings import RunVerification, Verification
    from .analysis.runs import RunStep
    from .analysis.series import Series
    from .analysis.stats import Stats

Names = str | Iterable[str]
JUMP = 4.0


def verify(
    source: PathLike | Checkpoint,
    *,
    tag: str | None = None,
    step: int | None = None,
    shard_dirs: Iterable[PathLike] = (),
    tp_rules: PathLike | None = None,
    key: str | None = None,
    progress: Progress | None = None,
) -> Verification:
    """Check every checksum and value of one step. Damage is reported in `findings` and `verdict`, and not raised."""
    from .analysis.runs import verify_unopened
    from .analysis.verify import verify_source

    options = ExportOptions.for_reading(locals())
    try:
        checkpoint = _opened(source, options, tag, step)
    except DamagedCheckpoint as error:
        if error.code == "checkpoint_changed" or isinstance(source, Checkpoint):
            raise
        store = Store()
        return verify_unopened(store, store.absolute(as_path(source)), error, options.shard_dirs)
    return verify_source(checkpoint._store, checkpoint._source, progress)


def verify_run(
    run: PathLike,
    *,
    shard_dirs: Iterable[PathLike] = (),
    tp_rules: PathLike | None = None,
    key: str | None = None,
    progress: Progress | None = None,
) -> RunVerification:
    """Verify every step of a run, and name the last one that is intact."""
    from .analysis.runs import verify_steps
    from .analysis.verify import verify_source

    store = Store().keeping_headers()
    path, steps = _list_run(store, run, ExportOptions.for_reading(locals()), every_model=True)
    return verify_steps(store, path, steps, partial(verify_source, store, progress=progress))


def stats(
    source: PathLike | Checkpoint,
    *,
    include: Names = (),
    states: Names = (),
    sort: str = "outlier",
    tag: str | None = None,
    step: int | None = None,
    shard_dirs: Iterable[PathLike] = (),
    tp_rules: PathLike | None = None,
    key: str | None = None,
    progress: Progress | None = None,
) -> Stats:
    """Statistics of each weight and optimizer state whose name matches a glob of `include`. No others are read."""
    from .analysis.ranking import check_order, ranked
    from .analysis.selection import Selection
    from .analysis.stats import measure

    check_order(sort)
    checkpoint = _opened(source, ExportOptions.for_reading(locals()), tag, step)
    result = measure(checkpoint._store, checkpoint._source, Selection.of(include, states), progress)
    return replace(result, tensors=ranked(result.tensors, sort))


def stats_over_steps(
    run: PathLike,
    *,
    steps: str = ":",
    include: Names = (),
    states: Names = (),
    jump: float = JUMP,
    shard_dirs: Iterable[PathLike] = (),
    tp_rules: PathLike | None = None,
    key: str | None = None,
    progress: Progress | None = None,
) -> Series:
    """Follow tensors over the steps "FIRST:LAST" of a run, and flag weights that change by the factor `jump`.

    An optimizer state is flagged if it changes by twice that factor.
    """
    from .analysis.selection import Selection
    from .analysis.series import StepRange, follow
    from .analysis.stats import measure

    wanted, selection, store = StepRange.parse(steps), Selection.of(include, states), Store()
    path, listed = _list_run(store, run, ExportOptions.for_reading(locals()))
    return follow(path, listed, wanted, jump, lambda step: measure(store, step.open(), selection, progress))


def diff(
    a: PathLike | Checkpoint,
    b: PathLike | Checkpoint,
    *,
    atol: float = 0.0,
    rtol: float = 0.0,
    include: Names = (),
    states: Names = (),
    key: str | None = None,
    key_a: str | None = None,
    key_b: str | None = None,
    exclude: Names = (),
    top: int | None = None,
    progress: Progress | None = None,
) -> Diff:
    """Compare two checkpoints of any formats. Values agree if |a - b| <= atol + rtol * |b|, or if both are NaN.

    `key` picks the state dict or model on both sides. `key_a` and `key_b` replace it for one side, so
    `diff(run, run, key_a="model", key_b="ema")` compares a model with its EMA.

    Tensors are matched across wrappers, ties, adapters, and transformers' live and saved names. With `top`, the
    result's `tensors` are only so many, those that changed most.
    """
    from .analysis.diff import check_top, compare, most_changed
    from .analysis.distance import Tolerance
    from .analysis.selection import Selection

    check_top(top)
    tolerance, selection = Tolerance(atol, rtol), Selection.of(include, states, exclude)
    first, second = _opened(a, ExportOptions(key=key_a or key)), _opened(b, ExportOptions(key=key_b or key))
    return most_changed(compare(first._store, first._source, second._source, selection, tolerance, progress), top)


def _opened(
    source: PathLike | Checkpoint, options: ExportOptions, tag: str | None = None, step: int | None = None
) -> Checkpoint:
    if not isinstance(source, Checkpoint):
        store = listing_once(Store().keeping_headers(), as_path(source))
        return Checkpoint(store, open_source(store, as_path(source), tag, step, read_options(options)))
    given = [name for name, value in {"tag": tag, "step": step, **options.given}.items() if value is not None]
    if given:
        raise UsageError(f"This checkpoint is open already. Give {given[0]} to ckptsvc.open.", option=given[0])
    return source


def _list_run(
    store: Store, run: PathLike, options: ExportOptions, every_model: bool = False
) -> tuple[str, list[RunStep]]:
    from .analysis.runs import ONE_OF_MANY, RunStep

    path, reading = store.absolute(as_path(run)), read_options(options)
    steps = steps_at(store, path)
    if options.key is not None or not every_model:
        steps = one_model_of_each(store, steps, options.key)
    if not every_model:
        steps = steps_of_one_run(path, steps)
    return path, [
        RunStep.of(store, step, partial(open_step, store, step, ONE_OF_MANY, reading), options.shard_dirs)
        for step in steps
    ]
