"""A job and its items as plain values."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, Literal

from ..documents import error_fields
from ..errors import CkptsvcError
from ..options import ExportOptions

State = Literal["queued", "running", "succeeded", "failed", "cancelled"]
UNFINISHED: tuple[State, ...] = ("queued", "running")


@dataclass(frozen=True)
class Result:
    """How an attempt ended: with the files that it wrote, or with an error."""

    files: dict[str, int] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    input_version: str = ""  # a hash of the source, its assets and the options
    output_version: str = ""  # hashes of the files as they were written
    code: str | None = None
    message: str = ""
    file: str | None = None
    rank: int | None = None
    option: str | None = None

    @classmethod
    def of(cls, error: CkptsvcError) -> Result:
        return cls(message=str(error), **error_fields(error))

    @property
    def error_fields(self) -> dict[str, Any]:
        return {"code": self.code, "file": self.file, "rank": self.rank, "option": self.option}


@dataclass(frozen=True)
class Item:
    key: str  # unique within its job
    name: str
    source: str
    output: str
    overwrite: bool = True  # so that a retry can replace what a killed attempt had already published
    state: State = "queued"
    attempts: int = 0
    bytes_done: int = 0
    bytes_total: int = 0
    result: Result = field(default_factory=Result)


@dataclass(frozen=True)
class Job:
    id: str
    number: int  # increases with each job
    state: State
    options: ExportOptions
    folder: str
    created_at: float
    finished_at: float | None
    items: list[Item]


def state_of(items: Collection[State]) -> State:
    """A job's state, from the set of its items' states."""
    if any(state in items for state in UNFINISHED):
        return "queued" if set(items) == {"queued"} else "running"
    return "cancelled" if "cancelled" in items else "failed" if "failed" in items else "succeeded"
