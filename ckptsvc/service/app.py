"""Building the FastAPI application."""

from __future__ import annotations

import contextlib
import logging
import os
import threading
from collections.abc import AsyncIterator
from itertools import takewhile

import anyio
from fastapi import FastAPI

from .._version import __version__
from ..errors import CkptsvcError
from ..wording import counted, some
from . import page
from .downloads import DownloadServer
from .exports import ExportPlans
from .job_service import JobService, JobsUnavailable, open_job_service
from .middleware import errors, routing
from .middleware.access import AccessControl
from .middleware.limits import RequestLimits
from .middleware.monitoring import Monitor
from .registry import Registry
from .routes import analysis, checkpoints, hub, jobs, runs
from .routes import exports as export_routes
from .schemas import Status
from .settings import Settings

_MAX_OTHER_REQUESTS = 256
_STEPS_TRIED_AT_START = 5
logger = logging.getLogger("ckptsvc")


def create_app(settings: Settings) -> FastAPI:
    registry, downloads = Registry(settings.roots), DownloadServer(settings.max_downloads)
    exports, access, monitor = ExportPlans(registry), AccessControl(settings), Monitor()
    job_service = open_job_service(settings, registry, monitor.item_ended)
    monitor.gauge("downloads_active", "Downloads in progress.", lambda: downloads.active)
    if isinstance(job_service, JobService):
        registry.save_catalogs_in(os.path.join(job_service.database.folder, "catalogs"))
        count = job_service.database.count_items
        monitor.gauge("job_items_queued", "Items that wait for a worker.", lambda: count("queued"))
        monitor.gauge("job_items_running", "Items being converted.", lambda: count("running"))

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        threading.Thread(target=_log_what_is_served, args=(registry,), daemon=True).start()
        if isinstance(job_service, JobsUnavailable):
            logger.warning("%s", job_service.reason)
            yield
            return
        logger.info("Job records are in %s, and outputs in %s", job_service.database.folder, job_service.outputs.path)
        job_service.runner.start()
        try:
            yield
        finally:
            await anyio.to_thread.run_sync(job_service.close)

    app = FastAPI(
        title="ckptsvc",
        version=__version__,
        summary="Weights and optimizer states of sharded checkpoints, as safetensors.",
        docs_url=None,  # these two pages load scripts from a CDN, which could read the web page's token
        redoc_url=None,
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
        lifespan=lifespan,
    )
    # A request passes through these from the last to the first.
    max_requests = settings.max_downloads + _MAX_OTHER_REQUESTS
    app.add_middleware(downloads.outcomes.record)
    app.add_middleware(routing.head_as_get)
    app.add_middleware(RequestLimits, max_requests=max_requests, body_seconds=settings.stall_timeout)
    app.add_middleware(access.guard)
    app.add_middleware(monitor.observe)
    app.add_middleware(routing.match_on_raw_path)
    app.add_middleware(routing.with_http_wording)
    errors.install(app)
    app.include_router(checkpoints.routes(registry, exports, downloads))
    app.include_router(export_routes.routes(registry, exports, downloads))
    app.include_router(runs.routes(registry))
    app.include_router(analysis.routes(registry))
    app.include_router(jobs.routes(job_service, downloads))
    app.include_router(hub.routes(registry, exports, downloads))
    app.include_router(access.routes())
    app.include_router(monitor.routes())
    app.include_router(page.routes())

    @app.get("/healthz")
    async def health() -> Status:
        """Answers while the server runs. Touches no checkpoint."""
        return Status(status="ok", version=__version__)

    access.describe(app)
    return app


def _log_what_is_served(registry: Registry) -> None:
    """An empty root only gets a warning, because a run may save there later."""
    if not (entries := registry.entries()):
        logger.warning(
            "No checkpoint lies under %s yet. Check the path, unless a run is about to save there.",
            some(map(ascii, registry.roots)),
        )
        return
    found = counted(len(entries), "step")
    failures = list(
        takewhile(
            lambda health: isinstance(health, CkptsvcError), map(registry.health, entries[:_STEPS_TRIED_AT_START])
        )
    )
    if len(failures) == len(entries[:_STEPS_TRIED_AT_START]):
        logger.warning(
            "Found %s, but none of those tried opens. /v1/checkpoints gives the reason for each. The first: %a",
            found,
            str(failures[0]),
        )
    else:
        logger.info("Found %s. /v1/checkpoints lists them.", found)
