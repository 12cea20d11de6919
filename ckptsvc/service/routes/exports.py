"""The routes that tell what an export would hold, send it as one archive, and tell how a download ended."""

from dataclasses import replace
from typing import Annotated, Literal

from fastapi import APIRouter, Depends, Query, Request, Response

from ...options import OPTIONS, ExportOptions
from ...reshard_options import RUN_OPTIONS, ReshardOptions
from ..aims import aims_of
from ..archives import Archive, folder_name
from ..download_outcomes import DownloadOutcome
from ..downloads import DownloadServer, get_and_head
from ..exports import ExportPlans
from ..parameters import ExportQuery, Key, Segment, sentence
from ..previews import preview_export, preview_reshard
from ..problems import RESPONSES
from ..registry import Registry
from ..schemas import Aims, ExportPreview, ReshardPreview


def _with_optimizer(
    options: ExportQuery, optimizer: Annotated[bool, Query(description=sentence(OPTIONS["optimizer"]))] = False
) -> ExportOptions:
    return replace(options, optimizer=optimizer)


def _reshard_options(
    rename: Annotated[list[str], Query(default_factory=list, description=sentence(OPTIONS["rename"]))],
    to: Annotated[Literal["deepspeed", "dcp"], Query(description=sentence(RUN_OPTIONS["to"]))] = "deepspeed",
    world_size: Annotated[int | None, Query(description=sentence(RUN_OPTIONS["world_size"]))] = None,
    stage: Annotated[int | None, Query(ge=1, le=3, description=sentence(RUN_OPTIONS["stage"]))] = None,
    strip_prefix: Annotated[str | None, Query(description=sentence(OPTIONS["strip_prefix"]))] = None,
    key: Key = None,
) -> ReshardOptions:
    return ReshardOptions(
        target=to, world_size=world_size, stage=stage, strip_prefix=strip_prefix, rename=tuple(rename), key=key
    )


FolderQuery = Annotated[ExportOptions, Depends(_with_optimizer)]
ReshardQuery = Annotated[ReshardOptions, Depends(_reshard_options)]


def routes(registry: Registry, exports: ExportPlans, downloads: DownloadServer) -> APIRouter:
    router = APIRouter(prefix="/v1", responses=RESPONSES)

    @router.get("/checkpoints/{id}/aims")
    def get_aims(id: Segment, key: Key = None) -> Aims:
        """What the step can be exported for, and the weights that it lacks."""
        return aims_of(registry, registry.source(id, key), key)

    @router.get("/checkpoints/{id}/export")
    def get_export_preview(id: Segment, options: FolderQuery) -> ExportPreview:
        """The files and warnings of `ckptsvc convert` with these options, or why it would refuse."""
        export = exports.export(registry.source(id, options.key, options.allow_missing), options)
        return preview_export(export.summary, options, folder_name(id))

    @get_and_head(router, "/checkpoints/{id}/export.tar")
    def get_export_archive(request: Request, id: Segment, options: FolderQuery) -> Response:
        """Those files as one folder in an uncompressed tar file, assembled on the fly."""
        source = registry.source(id, options.key, options.allow_missing)
        modified = max(file.modified_ns for file in source.catalog.files) / 1e9
        files = list(exports.plan(source, options).values())
        return downloads.respond(request, Archive.of(folder_name(id), files, modified))

    @router.get("/checkpoints/{id}/reshard")
    def get_reshard_preview(id: Segment, options: ReshardQuery) -> ReshardPreview:
        """The size, settings and warnings of `ckptsvc reshard` with these options, or why it would refuse."""
        return preview_reshard(registry.store, registry.source(id, options.key), options)

    @router.get("/downloads/{download_id}")
    async def get_download_outcome(download_id: Segment) -> DownloadOutcome:
        """How a recent download with this `download_id` in its query has gone, and why it failed."""
        return downloads.outcomes.get(download_id)

    return router
