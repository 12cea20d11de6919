"""The routes that tell how the served steps belong together: as runs, and as the models of one step."""

import os
from typing import Annotated

from fastapi import APIRouter, Query

from ...formats import DEFAULT_KEY, models_of_step
from ..parameters import Segment
from ..problems import RESPONSES
from ..registry import Registry, listing_order
from ..runs import Runs
from ..schemas import LeftOutItem, ModelItem, Page, RunItem
from .paging import Pages


def routes(registry: Registry) -> APIRouter:
    router = APIRouter(prefix="/v1", responses=RESPONSES)
    runs = Runs(registry)

    @router.get("/runs")
    def list_runs(
        paging: Pages,
        checkpoint: Annotated[str | None, Query(description="Only the run of this step, even a pruned one.")] = None,
    ) -> Page[RunItem]:
        """The steps under the roots, grouped by the folder that their trainer saved to. None is opened."""
        found = runs.all() if checkpoint is None else list(filter(None, [runs.of_step(checkpoint)]))
        page, token = paging.page_of(found, lambda run: listing_order(run.entries[0]), default_size=100)
        items = [RunItem(id=run.id, name=run.name, checkpoints=[entry.id for entry in run.entries]) for run in page]
        return Page(items=items, next_page_token=token)

    @router.get("/checkpoints/{id}/models")
    def list_models(id: Segment, paging: Pages) -> Page[ModelItem]:
        """Each model that was saved at this step, such as an EMA or a critic, with the id and `key` that read it."""
        own = registry.entry(id)
        ids = {entry.step: entry.id for entry in registry.last_entries()} | {own.step: id}
        # Folders that lie directly in a run's folder, and not in one for their step, are unrelated.
        has_step_folder = os.path.dirname(own.step.path) != own.step.run_folder(registry.store)
        steps = models_of_step(registry.store, own.step, list(ids)) if has_step_folder else [own.step]
        models = []
        for step in steps if own.step in steps else [own.step]:
            name = os.fsencode(step.tag).decode(errors="replace") if len(steps) > 1 else DEFAULT_KEY
            keys = registry.keys(own) if step == own.step else []
            by_key = [ModelItem(name=key, checkpoint=id, key=key) for key in keys]
            models += by_key or [ModelItem(name=name, checkpoint=ids[step], key=None)]
        numbers, token = paging.page_of(range(len(models)), lambda number: [f"{number:09}"], default_size=100)
        return Page(items=[models[number] for number in numbers], next_page_token=token)

    @router.get("/left-out")
    def list_left_out(paging: Pages) -> Page[LeftOutItem]:
        """Safetensors and torch.save files under the roots that are not listed as checkpoints, one for each folder."""
        page, token = paging.page_of(registry.left_out(), lambda pair: pair[:1], default_size=100)
        return Page(items=[LeftOutItem(name=name, reason=reason) for name, reason in page], next_page_token=token)

    return router
