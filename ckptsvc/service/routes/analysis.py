"""The routes that read values: verify, stats, heat maps and diff, for one step and over a run."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated

from anyio import to_thread
from fastapi import APIRouter, Depends, Query, Request, Response

from ...analysis.diff import Diff, check_top, compare, most_changed
from ...analysis.distance import Tolerance
from ...analysis.findings import RunVerification, Verification
from ...analysis.heatmap import HeatMap, heat_map
from ...analysis.ranking import Order
from ...analysis.runs import RunStep, verify_step, verify_steps
from ...analysis.selection import Selection
from ...analysis.series import Series, StepRange, follow
from ...analysis.stats import Stats
from ...analysis.verify import verify_source
from ...catalog import WEIGHT
from ...errors import CkptsvcError
from ...formats import Source
from ...inspection import JUMP
from ..parameters import Key, Segment
from ..problems import RESPONSES
from ..registry import Entry, Registry
from ..runs import Run, Runs
from ..scans import CachedStats, ScanExecutor, StatsByContent, new_result_cache, raise_if_disconnected
from .paging import PagedReport, Pages, Paging

States = Annotated[list[str], Query(default_factory=list, description="Only these, repeated or with commas.")]
STATS, DIFF, SERIES = PagedReport(Stats, "tensors"), PagedReport(Diff, "tensors"), PagedReport(Series, "tracks")
_Plan = tuple[int, Callable[[], object]]  # the number of bytes that a function will read, and the function


def _selection(
    include: Annotated[list[str], Query(default_factory=list, description="Only names that match these globs.")],
    states: States,
) -> Selection:
    return Selection.of(include, states)


SelectionQuery = Annotated[Selection, Depends(_selection)]


def routes(registry: Registry) -> APIRouter:
    router = APIRouter(prefix="/v1", responses=RESPONSES)
    store, runs, executor, results = registry.store, Runs(registry), ScanExecutor(), new_result_cache()
    by_content = StatsByContent(store)

    def version(id: str, key: str | None) -> object:
        return runs.version(registry.entry(id).step), key

    def stats_of(step: RunStep, key: str | None, selection: Selection) -> CachedStats:
        cache_key = (runs.version(step.step), key), selection
        measured: CachedStats = results.get(cache_key, None, lambda: by_content.measure(step.open(), selection))
        return measured

    def size_of(entries: Sequence[Entry], key: str | None) -> int:
        summaries = (registry.health(entry, key) for entry in entries)
        return 1 + sum(summary.size for summary in summaries if not isinstance(summary, CkptsvcError))

    async def scan(request: Request, plan: Callable[[], _Plan]) -> Response:
        """`plan` reads only metadata."""
        return await executor.answer(request, *await to_thread.run_sync(plan))

    def plan_stats(id: str, key: str | None, selection: Selection, order: str, paging: Paging) -> _Plan:
        size = 0 if (version(id, key), selection) in results else _size(registry.source(id, key), selection)
        step = runs.step(registry.entry(id), key)
        return size, lambda: STATS.page(stats_of(step, key, selection).in_order(order), paging)

    @router.get("/checkpoints/{id}/verify", response_model=Verification)
    async def verify_checkpoint(request: Request, id: Segment, key: Key = None) -> Response:
        """Check every checksum and value, without caching. A damaged step gives status 200 and findings."""

        def plan() -> _Plan:
            entry = registry.entry(id)
            return size_of([entry], key), partial(
                verify_step, runs.step(entry, key), partial(verify_source, store), "as given"
            )

        return await scan(request, plan)

    @router.get("/checkpoints/{id}/stats", response_model=STATS.model)
    async def get_stats(
        request: Request,
        id: Segment,
        selection: SelectionQuery,
        paging: Pages,
        sort: Order = "outlier",
        key: Key = None,
    ) -> Response:
        """Statistics of each weight and optimizer state. They are cached until the step's files change."""
        return await scan(request, partial(plan_stats, id, key, selection, sort, paging))

    @router.get("/checkpoints/{id}/parameters/{name}/stats", response_model=STATS.model)
    async def get_parameter_stats(
        request: Request, id: Segment, name: Segment, states: States, key: Key = None
    ) -> Response:
        """Statistics of one parameter's weight and states. No other tensor is read."""

        def plan() -> _Plan:
            registry.source(id, key).catalog.parameter(name)
            return plan_stats(id, key, Selection.of(name, states), "model", Paging())

        return await scan(request, plan)

    @router.get("/checkpoints/{id}/parameters/{name}/heatmap", response_model=HeatMap)
    async def get_heat_map(
        request: Request, id: Segment, name: Segment, state: str = WEIGHT, key: Key = None
    ) -> Response:
        """The tensor's magnitudes on a grid of at most 64 by 128 cells."""

        def plan() -> _Plan:
            cache_key, source = (version(id, key), name, state), registry.source(id, key)
            tensor = source.catalog.tensor(name, state)
            work = partial(results.get, cache_key, None, partial(heat_map, store, source.catalog, tensor))
            return 0 if cache_key in results else tensor.numel * tensor.dtype.size, work

        return await scan(request, plan)

    @router.get("/checkpoints/{id}/diff/{other}", response_model=DIFF.model)
    async def get_diff(
        request: Request,
        id: Segment,
        other: Segment,
        selection: SelectionQuery,
        paging: Pages,
        exclude: Annotated[list[str], Query(default_factory=list, description="Not the names that match these globs.")],
        top: Annotated[int | None, Query(description="Only so many tensors, those that changed most.")] = None,
        atol: float = 0,
        rtol: float = 0,
        key: Key = None,
        key_a: Annotated[str | None, Query(description="As `key`, for the first checkpoint only.")] = None,
        key_b: Annotated[str | None, Query(description="As `key`, for the other checkpoint only.")] = None,
    ) -> Response:
        """Compare two steps. Values agree if |a - b| <= atol + rtol * |b|, or if both are NaN."""
        check_top(top)
        tolerance, selection = Tolerance(atol, rtol), replace(selection, exclude=tuple(exclude))
        a, b = (id, key_a or key), (other, key_b or key)

        def make() -> Diff:
            return compare(store, registry.source(*a), registry.source(*b), selection, tolerance)

        def plan() -> _Plan:
            cache_key = version(*a), version(*b), selection, tolerance
            size = 0 if cache_key in results else 2 * _size(registry.source(*a), selection)
            return size, lambda: DIFF.page(most_changed(results.get(cache_key, None, make), top), paging)

        return await scan(request, plan)

    @router.get("/runs/{id}/verify", response_model=RunVerification)
    async def verify_run(request: Request, id: Segment, key: Key = None) -> Response:
        """Verify every step, and name the last intact one."""

        def verify(source: Source) -> Verification:
            raise_if_disconnected(request)
            return verify_source(store, source)

        def plan() -> _Plan:
            run = runs.get(id)
            return size_of(run.entries, key), lambda: verify_steps(store, run.path, runs.steps(run, key), verify)

        return await scan(request, plan)

    @router.get("/runs/{id}/stats", response_model=SERIES.model)
    async def get_run_stats(
        request: Request,
        id: Segment,
        selection: SelectionQuery,
        paging: Pages,
        steps: Annotated[str, Query(description="FIRST:LAST, both included. Either may be left out.")] = ":",
        jump: Annotated[
            float, Query(description="Report a weight that changes by this factor, or a state by twice it.")
        ] = JUMP,
        key: Key = None,
    ) -> Response:
        """Follow tensors across the steps, and flag their jumps."""
        wanted = StepRange.parse(steps)

        def measure(step: RunStep) -> Stats:
            raise_if_disconnected(request)
            return stats_of(step, key, selection).stats

        def work(run: Run) -> object:
            cache_key = tuple(runs.version(entry.step) for entry in run.entries), key, selection, wanted, jump
            make = partial(follow, run.path, runs.steps(run, key), wanted, jump, measure)
            # The first page is never taken from the cache, because a step that was skipped may be readable again.
            return SERIES.page(results.get(cache_key, None, make) if paging.page_token else make(), paging)

        def plan() -> _Plan:
            run = runs.get(id)
            one_name = len(selection.include) == 1 and not set(selection.include[0]) & set("*?[")
            return 1 if one_name else size_of(run.entries, key), partial(work, run)

        return await scan(request, plan)

    return router


def _size(source: Source, selection: Selection) -> int:
    chosen = selection.parameters(source.catalog).values()
    return sum(t.numel * t.dtype.size for parameter in chosen for t in selection.tensors(parameter).values())
