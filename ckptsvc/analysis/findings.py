"""What `verify` reports."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from ..errors import CkptsvcError, FilesAbsent
from ..storage import relative_to_step

Severity = Literal["fault", "warning"]
Verdict = Literal["intact", "faulty", "unverified", "skipped"]
WORKING_COPY = "working_copy"  # the `state` of a finding in the model's 16-bit copy of a weight


@dataclass(frozen=True, slots=True)
class Finding:
    """One kind of problem in the part of one tensor that one file holds. Fields that are not known are None."""

    severity: Severity
    code: str
    message: str
    parameter: str | None = None
    state: str | None = None
    count: int | None = None
    first_index: int | None = None  # in row-major order
    first_position: list[int] | None = None  # the same element, with one index for each dimension
    rank: int | None = None
    file: str | None = None  # its path from the step
    suspects: list[str] | None = None  # every parameter in the bytes of a failed checksum


@dataclass(frozen=True)
class Verification:
    """The verdict is `unverified` if this user or release cannot read the step, and `skipped` if it changed."""

    path: str
    chosen: str
    step: int | None
    verdict: Verdict
    findings: list[Finding] = field(default_factory=list)
    tensor_count: int = 0
    checked_bytes: int = 0  # read, and compared with a checksum
    unchecked_bytes: int = 0  # read, but the checkpoint has no checksum for them


@dataclass(frozen=True)
class RunVerification:
    """The verdict is `intact` only if every remaining step is intact and `latest` names one of them."""

    path: str
    verdict: Verdict
    last_intact: str | None
    last_intact_step: int | None
    steps: list[Verification]
    findings: list[Finding]  # about the run folder itself


def findings_of(error: CkptsvcError, folders: Sequence[str], severity: Severity = "fault") -> list[Finding]:
    """One for each file that the error is about. The first of `folders` is the step. An error about one has no file."""
    files = [(error.file, error.rank)]
    if isinstance(error, FilesAbsent) and error.files:
        files = [(os.path.join(error.folder or folders[0], name), rank) for name, rank in error.files]
    return [
        Finding(severity, error.code, str(error), rank=rank, file=relative_to_step(path, folders[0]))
        if path is not None and path not in folders
        else Finding(severity, error.code, str(error))
        for path, rank in files
    ]


def verdict_of(findings: Sequence[Finding]) -> Verdict:
    return "faulty" if any(finding.severity == "fault" for finding in findings) else "intact"
