"""Read any trainer's sharded checkpoint, and write it as a model to serve or a checkpoint to resume."""

from importlib import import_module
from typing import TYPE_CHECKING

from ._version import __version__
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

# Start-up is much of a conversion's time, so each module is imported when one of its names is first used.
_MODULES = {
    "checkpoint": ("Checkpoint", "open"),
    "client": ("Client",),
    "conversion": ("average", "convert"),
    "export.report": ("Report",),
    "inspection": ("diff", "stats", "stats_over_steps", "verify", "verify_run"),
    "listing": ("ls",),
    "resharding": ("reshard",),
}

if TYPE_CHECKING:
    from .checkpoint import Checkpoint, open
    from .client import Client
    from .conversion import average, convert
    from .export.report import Report
    from .inspection import diff, stats, stats_over_steps, verify, verify_run
    from .listing import ls
    from .resharding import reshard
else:

    def __getattr__(name: str) -> object:
        for module, names in _MODULES.items():
            if name in names:
                return getattr(import_module(f".{module}", __name__), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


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
