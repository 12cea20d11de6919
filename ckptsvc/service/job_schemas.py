"""The bodies of the routes under /v1/jobs."""

from __future__ import annotations

import dataclasses
from datetime import datetime, timezone
from typing import Annotated, Any

from pydantic import BaseModel, Field

from ..jobs import model
from ..jobs.model import State
from .options import JobOptions, StrictModel
from .schemas import Fault, FileItem

MOST_ITEMS = 10_000


class JobRequest(StrictModel):
    checkpoints: list[str] = Field([], max_length=MOST_ITEMS, description="Ids.")
    pattern: Annotated[
        str | None, Field(max_length=1000, description="Also every checkpoint whose name or id matches this glob.")
    ] = None
    options: JobOptions = JobOptions()


class JobItem(BaseModel):
    checkpoint: str
    name: str
    state: State
    attempts: int
    bytes_done: int
    bytes_total: int = Field(description="0 until the item has been planned.")
    output: str = Field(description="The folder or the bucket URL, which exists once the item has succeeded.")
    files: list[FileItem]
    warnings: list[str]
    problem: Fault | None

    @classmethod
    def of(cls, item: model.Item) -> JobItem:
        result = item.result
        return cls(
            checkpoint=item.key,
            name=item.name,
            state=item.state,
            attempts=item.attempts,
            bytes_done=item.bytes_done,
            bytes_total=item.bytes_total,
            output=_text(item.output),
            files=[FileItem(name=_text(name), size=size) for name, size in sorted(result.files.items())],
            warnings=list(map(_text, result.warnings)),
            problem=Fault(detail=_text(result.message), **result.error_fields) if result.code else None,
        )


class Job(BaseModel):
    id: str
    state: State = Field(description="`failed` if any item failed; the others are converted all the same.")
    options: dict[str, Any]
    created_at: datetime
    finished_at: datetime | None
    bytes_done: int
    bytes_total: int = Field(description="Of the items that are running or have succeeded.")
    items: list[JobItem]

    @classmethod
    def of(cls, job: model.Job) -> Job:
        return cls(
            id=job.id,
            state=job.state,
            options=dataclasses.asdict(job.options),
            created_at=datetime.fromtimestamp(job.created_at, timezone.utc),
            finished_at=None if job.finished_at is None else datetime.fromtimestamp(job.finished_at, timezone.utc),
            bytes_done=sum(item.bytes_done for item in job.items),
            bytes_total=sum(item.bytes_total for item in job.items),
            items=list(map(JobItem.of, job.items)),
        )


def _text(text: str) -> str:
    return text.encode(errors="replace").decode()  # a path may not be valid Unicode
