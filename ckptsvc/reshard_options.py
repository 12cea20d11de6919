"""The options of `reshard`: the run that will resume, and those export options that apply to it too."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from . import limits
from .errors import UsageError
from .options import OPTIONS, ExportOptions, Option
from .wording import option

TARGETS = ("deepspeed", "dcp")
MODEL_OPTIONS = ("assets_from", "strip_prefix", "rename")
# The flags' help and the web page's controls follow from these.
RUN_OPTIONS = {
    "to": Option(TARGETS[0], "the format that the resuming run loads", choices=TARGETS, label="Format"),
    "world_size": Option(None, "the resuming run's number of ranks; optional for dcp", "N", label="Ranks"),
    "stage": Option(None, "its ZeRO stage (default: its config's)", choices=("1", "2", "3"), label="ZeRO stage"),
    "ds_config": Option(
        None,
        "its DeepSpeed config (default: the one that the source ran with)",
        "FILE",
        is_path=True,
        label="DeepSpeed config",
    ),
}


def applies_to_reshard(name: str) -> bool:
    return name in MODEL_OPTIONS or OPTIONS[name].for_reading


@dataclass(frozen=True)
class ReshardOptions(ExportOptions):
    """Job records store these names too. `target` is the keyword `to`, which means something else for an export."""

    target: str = TARGETS[0]
    world_size: int | None = None
    stage: int | None = None
    ds_config: str | None = None  # a path

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in self.given:
            if not applies_to_reshard(name):
                raise UsageError(f"{option(name)} does not apply to reshard. Leave it out.", option=name)
        if self.target not in TARGETS:
            choices = " or ".join(map(repr, TARGETS))
            raise UsageError(f"{option('to')} takes {choices}, not {self.target!r}.", option="to")
        ranks = self.world_size
        if ranks is None and self.target == "deepspeed":
            raise UsageError(
                f"Give the resuming run's number of ranks as {option('world_size')}, or use {option('to', 'dcp')}.",
                option="world_size",
            )
        if ranks is not None and (type(ranks) is not int or not 1 <= ranks <= limits.RANKS):
            message = f"{option('world_size')} takes a number of ranks from 1 to {limits.RANKS:,}, not {ranks!r}."
            raise UsageError(message, option="world_size")
        if self.stage is not None and self.target == "dcp":
            raise UsageError(f"DCP has no ZeRO stage. Leave out {option('stage')}.", option="stage")


def job_options(fields: Mapping[str, Any]) -> ExportOptions:
    """The inverse of `dataclasses.asdict`, for a job of either kind."""
    return (ReshardOptions if "target" in fields else ExportOptions)(**fields)
