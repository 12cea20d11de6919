"""What every format is given."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class ReadOptions:
    """The options that decide which catalog a step gives."""

    shard_dirs: tuple[str, ...] = ()  # the folders of other nodes
    tp_rules: str | None = None  # the path of a file that says how tensor-parallel pieces join
    key: str | None = None  # which of several state dicts or models to read
    allow_missing: bool = False  # if the fp32 masters were deleted, read the 16-bit weights


DEFAULT_READ_OPTIONS = ReadOptions()
