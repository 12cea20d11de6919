"""Inspect sharded ZeRO checkpoints and reassemble their weights and optimizer states into safetensors."""

from ._version import __version__
from .checkpoint import Checkpoint, open
from .client import Client
from .conversion import average, convert
from .errors import (
    AccessDenied,
    CkptsvcError,
    DamagedCheckpoint,
    ExportRefused,
    ModelMismatch,
    NotFound,
    OutputError,
    Unsupported,
    UsageError,
)
from .export.report import Report
from .inspection import diff, stats, stats_over_steps, verify, verify_run
from .listing import ls
from .resharding import reshard

__all__ = [
    "AccessDenied",
    "Checkpoint",
    "CkptsvcError",
    "Client",
    "DamagedCheckpoint",
    "ExportRefused",
    "ModelMismatch",
    "NotFound",
    "OutputError",
    "Report",
    "Unsupported",
    "UsageError",
    "__version__",
    "average",
    "convert",
    "diff",
    "ls",
    "open",
    "reshard",
    "stats",
    "stats_over_steps",
    "verify",
    "verify_run",
]
