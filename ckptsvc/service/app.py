"""The application, put together."""

from __future__ import annotations

import contextlib
import logging
import threading
from collections.abc import AsyncIterator
from itertools import takewhile

import anyio
from fastapi import FastAPI

from .._version import __version__
from ..errors import CkptsvcError
from ..wording import counted, some
from . import analysis, checkpoints, hub, jobs, page, problems, routing
from .access import Gate
from .admission import Admission
from .downloads import Downloads
from .exports import Exports
from .job_desk import JobDesk, NoDesk, open_desk
from .monitoring import Monitor
from .registry import Registry
from .schemas import Status
from .settings import Settings

_REQUESTS_BESIDE_DOWNLOADS = 256
_STEPS_TRIED_AT_START = 5
logger = logging.getLogger("ckptsvc")


def create_app(settings: Settings) -> FastAPI:
    registry, downloads = Registry(settings.roots), Downloads(settings.max_downloads)
    exports, gate, monitor = Exports(registry.store), Gate(settings), Monitor()
    desk = open_desk(settings, registry, monitor.item_ended)
    monitor.gauge("downloads_active", "Downloads in progress.", lambda: downloads.active)
    if isinstance(desk, JobDesk):
        count = desk.database.count_items
        monitor.gauge("job_items_queued", "Items that wait for a worker.", lambda: count("queued"))
        monitor.gauge("job_items_running", "Items being converted.", lambda: count("running"))

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        threading.Thread(target=_log_what_is_served, args=(registry,), daemon=True).start()
        if isinstance(desk, NoDesk):
            logger.warning("%s", desk.reason)
            yield
            return
        logger.info("Job records are in %s, and outputs in %s", desk.database.folder, desk.outputs.path)
        desk.runner.start()
        try:
            yield
        finally:
            await anyio.to_thread.run_sync(desk.close)

    app = FastAPI(
        title="ckptsvc",
        version=__version__,
        summary="Weights and optimizer states of sharded checkpoints, as safetensors.",
        docs_url=None,  # both pages would run a CDN's scripts where the web page keeps a token
        redoc_url=None,
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
        lifespan=lifespan,
    )
    # A request passes through these from the last to the first.
    most_requests = settings.max_downloads + _REQUESTS_BESIDE_DOWNLOADS
    app.add_middleware(routing.head_as_get)
    app.add_middleware(Admission, most_requests=most_requests, body_seconds=settings.stall_timeout)
    app.add_middleware(gate.guard)
    app.add_middleware(monitor.observe)
    app.add_middleware(routing.match_on_raw_path)
    app.add_middleware(routing.with_http_wording)
    problems.install(app)
    app.include_router(checkpoints.routes(registry, exports, downloads))
    app.include_router(analysis.routes(registry))
    app.include_router(jobs.routes(desk, downloads))
    app.include_router(hub.routes(registry, exports, downloads))
    app.include_router(gate.routes())
    app.include_router(monitor.routes())
    app.include_router(page.routes())

    @app.get("/healthz")
    async def health() -> Status:
        """Answers while the server runs. Touches no checkpoint."""
        return Status(status="ok", version=__version__)

    gate.describe(app)
    return app


def _log_what_is_served(registry: Registry) -> None:
    """A root with nothing to read is no reason to stop, since a run may yet save there."""
    if not (entries := registry.entries()):
        logger.warning(
            "No checkpoint lies under %s yet. Check the path, unless a run is about to save there.",
            some(map(ascii, registry.roots)),
        )
        return
    found = counted(len(entries), "step")
    faults = list(
        takewhile(
            lambda health: isinstance(health, CkptsvcError), map(registry.health, entries[:_STEPS_TRIED_AT_START])
        )
    )
    if len(faults) == len(entries[:_STEPS_TRIED_AT_START]):
        logger.warning(
            "Found %s, but none of those tried opens. /v1/checkpoints tells why for each. The first: %a",
            found,
            str(faults[0]),
        )
    else:
        logger.info("Found %s. /v1/checkpoints lists them.", found)
