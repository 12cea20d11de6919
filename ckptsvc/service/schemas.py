"""The bodies of JSON responses, where the library's own descriptions do not serve as they are."""

from __future__ import annotations

from typing import Generic, Literal, TypeVar

from pydantic import BaseModel, Field

from ..descriptions import GroupSummary

T = TypeVar("T")
Health = Literal["ok", "incomplete", "damaged", "unsupported", "unreadable"]


class Page(BaseModel, Generic[T]):
    items: list[T]
    next_page_token: str = Field(description="Pass it as page_token for the next page. Empty on the last.")


class Fault(BaseModel):
    code: str
    detail: str
    file: str | None = Field(None, description="The file that caused the error.")
    rank: int | None = Field(None, description="The rank that wrote that file.")
    option: str | None = Field(None, description="The option to give or change.")


class CheckpointItem(BaseModel):
    id: str
    name: str = Field(description="The path from the served root.")
    path: str
    health: Health = Field(description="Judged from metadata and file sizes; the tensors' bytes are not scanned.")
    problem: Fault | None = None
    step: int | None = None
    format: str | None = None
    stage: int | None = None
    world_size: int | None = None
    precision: str | None = None
    size: int | None = None
    tensor_count: int | None = None
    element_count: int | None = None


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


class FileItem(BaseModel):
    name: str
    size: int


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
