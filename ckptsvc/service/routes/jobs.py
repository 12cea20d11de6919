"""The routes under /v1/jobs."""

from typing import Annotated

from fastapi import APIRouter, Header, Request, Response

from ...errors import OutputError
from ...jobs.model import UNFINISHED
from ..downloads import DownloadServer, get_and_head
from ..job_service import JobService, JobsUnavailable
from ..middleware.routing import public_path
from ..parameters import Segment
from ..problems import RESPONSES
from ..schemas import MAX_ITEMS, Job, JobRequest, Page
from .paging import Pages, token_after

_CANCEL_SECONDS = 2
IdempotencyKey = Annotated[
    str | None, Header(min_length=1, max_length=255, description="Repeating a key returns the same job.")
]


def routes(opened: JobService | JobsUnavailable, downloads: DownloadServer) -> APIRouter:
    router = APIRouter(prefix="/v1/jobs", responses=RESPONSES)

    def service() -> JobService:
        if isinstance(opened, JobsUnavailable):
            raise OutputError(opened.reason, "jobs_unavailable")
        return opened

    @router.post("", status_code=202)
    def submit_job(
        body: JobRequest, request: Request, response: Response, idempotency_key: IdempotencyKey = None
    ) -> Job:
        """Convert checkpoints, each into a folder under the output root. Jobs continue after a restart."""
        id = service().submit(body, idempotency_key)
        response.headers["Location"] = public_path(request, f"{router.prefix}/{id}")
        return get_job(id, response)

    @router.get("")
    def list_jobs(paging: Pages) -> Page[Job]:
        """The newest first. A page ends early if its jobs would have more than 10,000 items in all."""
        jobs: list[Job] = []
        room, token = MAX_ITEMS, ""
        for job in service().runner.jobs_before(paging.last_number()):
            if jobs and (len(jobs) == paging.size(default=20) or len(job.items) > room):
                return Page(items=jobs, next_page_token=token)
            jobs.append(Job.of(job))
            room, token = room - len(job.items), token_after([str(job.number)])
        return Page(items=jobs, next_page_token="")

    @router.get("/{id}")
    def get_job(id: Segment, response: Response) -> Job:
        """The job's progress, and the result of each item."""
        job = service().runner.job(id)
        if job.state in UNFINISHED:
            response.headers["Retry-After"] = "1"
        return Job.of(job)

    @router.post("/{id}/cancel")
    def cancel_job(id: Segment, response: Response) -> Job:
        """Stop a job. Finished items are kept, and partial outputs are removed. A finished job is not changed."""
        service().runner.cancel(id)
        service().runner.wait(id, _CANCEL_SECONDS)
        return get_job(id, response)

    @router.delete("/{id}", status_code=204)
    def delete_job(id: Segment) -> None:
        """Remove a finished job's record and the files that it wrote."""
        service().delete(id)

    @get_and_head(router, "/{id}/items/{checkpoint}/files/{file:path}")
    def get_job_file(request: Request, id: Segment, checkpoint: Segment, file: Segment) -> Response:
        """One file of an item that has succeeded."""
        return downloads.respond(request, service().result_file(id, checkpoint, file))

    @get_and_head(router, "/{id}/items/{checkpoint}/export.tar")
    def get_job_archive(request: Request, id: Segment, checkpoint: Segment) -> Response:
        """All its files, as one folder in an uncompressed tar file."""
        return downloads.respond(request, service().result_archive(id, checkpoint))

    return router
