"""The routes under /v1/checkpoints."""

import copy
from dataclasses import asdict
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request, Response

from ... import descriptions
from ...documents import error_fields
from ...errors import AccessDenied, AmbiguousModel, CkptsvcError, NotFound, Unsupported, UsageError
from ...export.plan import plan_parameter
from ...options import parse_rows
from ...reading import UnreadBytes
from ..downloads import Download, DownloadServer, get_and_head
from ..exports import ExportPlans
from ..parameters import ExportQuery, Key, Segment
from ..problems import RESPONSES
from ..registry import Entry, Examined, Registry, listing_order
from ..runs import Runs
from ..schemas import CheckpointDetail, CheckpointItem, Fault, FileItem, Health, Page
from .paging import Pages, token_after

FloatType = Literal["fp32", "bf16", "fp16"]

_INCOMPLETE = ("shard_missing", "file_empty", "file_cut", "checkpoint_changed")


def routes(registry: Registry, exports: ExportPlans, downloads: DownloadServer) -> APIRouter:
    router = APIRouter(prefix="/v1/checkpoints", responses=RESPONSES)
    runs = Runs(registry)

    @router.get("")
    def list_checkpoints(
        paging: Pages, run: Annotated[str | None, Query(description="Only the steps of the run with this id.")] = None
    ) -> Page[CheckpointItem]:
        """Every step under the roots, in the order of their paths and numbers. Only those on the page are opened."""
        listed = registry.entries() if run is None else runs.get(run).entries
        entries, token = paging.page_of(listed, listing_order, default_size=100)
        found = registry.examined_until_deadline(entries)
        if len(found) < len(entries):
            token = token_after(listing_order(entries[len(found) - 1]))
        items = [CheckpointItem(**_describe(*pair)) for pair in zip(entries, found, strict=False)]
        return Page(items=items, next_page_token=token)

    @router.get("/{id}")
    def get_checkpoint(id: Segment, key: Key = None) -> CheckpointDetail:
        """One step's summary. For a step that does not open, `health` and `problem` say why."""
        entry = registry.entry(id)
        found = registry.examined(entry, key)
        if key is not None and isinstance(found.health, NotFound | UsageError):  # the key is wrong, not the checkpoint
            raise copy.copy(found.health)
        return CheckpointDetail(**_describe(entry, found))

    @router.get("/{id}/parameters")
    def list_parameters(id: Segment, paging: Pages, key: Key = None) -> Page[descriptions.ParameterRow]:
        """Every name of the model's state dict, in its order."""
        catalog = registry.source(id, key).catalog
        names = list(catalog.parameters)
        numbers, token = paging.page_of(range(len(names)), lambda number: [f"{number:09}"], default_size=1000)
        return Page(items=[descriptions.parameter_row(catalog, names[at]) for at in numbers], next_page_token=token)

    @router.get("/{id}/parameters/{name}")
    def get_parameter(id: Segment, name: Segment, key: Key = None) -> descriptions.ParameterDetail:
        """One parameter, with the fragment map of its weight and of each optimizer state."""
        return descriptions.parameter_detail(registry.source(id, key).catalog, name)

    @get_and_head(router, "/{id}/parameters/{name}/state")
    def get_state(
        request: Request,
        id: Segment,
        name: Segment,
        states: Annotated[list[str], Query(default_factory=list, description="Only these, repeated or with commas.")],
        rows: Annotated[str | None, Query(description="Only the rows START:STOP.")] = None,
        dtype: Annotated[
            FloatType | None, Query(description="The type of the weight; states are never narrowed.")
        ] = None,
        key: Key = None,
    ) -> Response:
        """A safetensors file with `weight` and each optimizer state, and the step and hyperparameters as metadata."""
        catalog = registry.source(id, key).catalog
        wanted = [state.strip() for listed in states for state in listed.split(",") if state.strip()]
        cut = None if rows is None else parse_rows(rows)
        plan = plan_parameter(catalog, name, f"{name}.safetensors", wanted, cut, dtype)
        return downloads.respond(request, Download.of(registry.store, catalog, plan.files[0], key, UnreadBytes.SKIP))

    @get_and_head(router, "/{id}/tensors")
    def get_tensors(
        request: Request,
        id: Segment,
        dtype: Annotated[
            FloatType | None, Query(description="Cast the weights; by default they are as stored.")
        ] = None,
        key: Key = None,
    ) -> Response:
        """Every stored weight and optimizer state as one safetensors file. `ckptsvc.open(URL)` reads ranges of it."""
        return downloads.respond(request, exports.tensors(registry.source(id, key), dtype, key))

    @router.get("/{id}/files")
    def list_files(id: Segment, options: ExportQuery, paging: Pages) -> Page[FileItem]:
        """The files that `ckptsvc convert --optimizer` would write."""
        planned = [
            download.file
            for download in exports.files(registry.source(id, options.key, options.allow_missing), options)
        ]
        files, token = paging.page_of(planned, lambda file: [file.name], default_size=1000)
        return Page(items=[FileItem(name=file.name, size=file.size) for file in files], next_page_token=token)

    @get_and_head(router, "/{id}/files/{file:path}")
    def get_file(request: Request, id: Segment, file: Segment, options: ExportQuery) -> Response:
        """One of those files, assembled on the fly with exactly the bytes that `convert` writes."""
        return downloads.respond(
            request, exports.file(registry.source(id, options.key, options.allow_missing), options, file)
        )

    return router


def _describe(entry: Entry, examined: Examined) -> dict[str, Any]:
    found, path = examined.health, entry.step.path.encode(errors="replace").decode()
    about = {"id": entry.id, "name": entry.name, "path": path, "version": examined.version}
    named_step = next(iter(entry.step.named_numbers), None)
    if not isinstance(found, CkptsvcError):
        return asdict(found) | about | {"health": "ok", "step": named_step if found.step is None else found.step}
    error = Fault(detail=str(found), **error_fields(found))
    return about | {"health": _health(found), "problem": error, "step": named_step}


def _health(error: CkptsvcError) -> Health:
    if isinstance(error, AmbiguousModel):
        return "ambiguous"
    if isinstance(error, Unsupported):
        return "unsupported"
    if isinstance(error, AccessDenied):
        return "unreadable"
    return "incomplete" if error.code in _INCOMPLETE else "damaged"
