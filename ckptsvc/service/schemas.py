"""The bodies of JSON requests and responses. Their class names are public, as schemas in openapi.json."""

from __future__ import annotations

import dataclasses
from datetime import datetime, timezone
from typing import Annotated, Any, Generic, Literal, TypeVar

from pydantic import BaseModel, Field

from ..descriptions import GroupSummary
from ..jobs import model
from ..jobs.model import State
from .parameters import JobOptions, StrictModel

MAX_ITEMS = 10_000  # in one job
T = TypeVar("T")
Health = Literal["ok", "incomplete", "damaged", "unsupported", "unreadable", "ambiguous"]


class Page(BaseModel, Generic[T]):
    items: list[T]
    next_page_token: str = Field(description="Pass it as page_token for the next page. Empty on the last.")


class Fault(BaseModel):
    """An error, as part of another response."""

    code: str
    detail: str
    file: str | None = Field(None, description="The file that caused the error.")
    rank: int | None = Field(None, description="The rank that wrote that file.")
    option: str | None = Field(None, description="The option to give or change.")


class CheckpointItem(BaseModel):
    id: str
    name: str = Field(description="The path from the served root.")
    path: str
    health: Health = Field(description="From metadata and file sizes only. The tensors' bytes are not read.")
    problem: Fault | None = None
    step: int | None = None
    format: str | None = None
    stage: int | None = None
    world_size: int | None = None
    precision: str | None = None
    size: int | None = None
    tensor_count: int | None = None
    element_count: int | None = None
    rank_count: int | None = Field(
        None, description="All ranks. With DeepSpeed, `world_size` is the data-parallel ones."
    )
    mesh: dict[str, int] = Field({}, description="The size of each axis of the ranks, if the checkpoint records them.")
    version: str | None = Field(None, description="Changes when one of the step's files does.")


class CheckpointDetail(CheckpointItem):
    writer: str | None = None
    skipped_steps: int | None = None
    model_parallel: dict[str, int] = {}
    samples: int | None = None
    offload_optimizer: str | None = None
    offload_param: str | None = None
    file_count: int | None = None
    trainable_element_count: int | None = None
    states: list[str] = []
    groups: list[GroupSummary] = []
    optimizer_problem: str | None = None
    missing: list[str] = []
    warnings: list[str] = []
    key: str | None = Field(None, description="The state dict or model that was read.")
    keys: list[str] = Field([], description="The choices for `key`, if the checkpoint holds several.")
    not_checked: str | None = Field(None, description="What opening a very large checkpoint left for `verify`.")


class RunItem(BaseModel):
    id: str
    name: str = Field(description="The path from the served root.")
    checkpoints: list[str] = Field(description="The ids of its steps, in the order of their names.")


class ModelItem(BaseModel):
    name: str
    checkpoint: str = Field(description="The id. A model in a folder of its own has its own id.")
    key: str | None


class LeftOutItem(BaseModel):
    name: str = Field(description="The path from the served root.")
    reason: str


class FileItem(BaseModel):
    name: str
    size: int


class Aim(BaseModel):
    name: Literal["model", "adapter", "merged", "average", "state", "resume"]
    options: dict[str, Any] = Field(description="The options to start from. Those of `resume` are a job's `reshard`.")


class MissingWeights(BaseModel):
    names: list[str]
    all_named: bool = Field(description="False if there may be others, whose names the checkpoint does not record.")


class Aims(BaseModel):
    aims: list[Aim]
    missing: MissingWeights | None = Field(description="Weights of the model that the checkpoint never stored.")
    warnings: list[str]
    base: str | None = Field(description="The id of the adapter's base model, if exactly one such model is served.")
    base_name: str | None = Field(description="That model, as adapter_config.json names it.")
    earlier_steps: int = Field(description="How many steps of the run `last` can average this one with.")
    quantized: bool
    source: str = Field(description="The path that means exactly this step to the command line.")


class LoaderClass(BaseModel):
    library: Literal["transformers", "diffusers"]
    name: str


class ExportPreview(BaseModel):
    folder: str = Field(description="The folder in the archive, and the archive's name without .tar.")
    files: list[FileItem]
    size: int
    lacks_weights: bool = Field(description="Whether it lacks weights that the checkpoint never stored.")
    warnings: list[str]
    notes: list[str]
    loader: LoaderClass | None = Field(description="The class whose from_pretrained loads it, or an adapter's base.")
    revision: str | None = Field(description="The revision under /hub that has the same files, if there is one.")


class ReshardPreview(BaseModel):
    file_count: int
    size: int = Field(description="An estimate.")
    settings: dict[str, Any] = Field(description="What the resuming run's DeepSpeed config must have, by dotted key.")
    warnings: list[str]
    notes: list[str]


class Status(BaseModel):
    status: Literal["ok"]
    version: str


class Problem(Fault):
    """RFC 9457, with a `code` that programs can rely on."""

    type: str = "about:blank"
    title: str
    status: int
    instance: str
    kind: str | None = Field(None, description="The class of the library's error, such as DamagedCheckpoint.")


class JobReshard(StrictModel):
    """The run that will resume, as for `ckptsvc reshard`."""

    to: Literal["deepspeed", "dcp"] = "deepspeed"
    world_size: int | None = Field(None, description="Its number of ranks. Optional for dcp.")
    stage: Literal[1, 2, 3] | None = Field(None, description="Its ZeRO stage.")
    ds_config: str | None = Field(None, description="Its DeepSpeed config: an absolute path under the served roots.")


class JobRequest(StrictModel):
    checkpoints: list[str] = Field([], max_length=MAX_ITEMS, description="Ids.")
    pattern: Annotated[
        str | None, Field(max_length=1000, description="Also every checkpoint whose name or id matches this glob.")
    ] = None
    options: JobOptions = JobOptions()
    reshard: JobReshard | None = Field(None, description="Write checkpoints that a trainer resumes, and not exports.")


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
    state: State = Field(description="`failed` if any item failed; the others are still converted.")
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
