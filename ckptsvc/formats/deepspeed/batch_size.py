"""The batch size that a run had, and the settings that keep it on another number of ranks."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from ...catalog import Training

_LARGEST_MICRO_BATCH = 1 << 20


class Batch(NamedTuple):
    """`size` is the global batch size: `micro` x `accumulation` x the number of data-parallel ranks."""

    size: int
    micro: int
    accumulation: int


def configured_batch(config: Mapping[str, Any], world_size: int | None) -> tuple[int | None, int | None]:
    """The global and the micro batch size, or None. A DeepSpeed config may give any two of its three batch settings."""
    size, micro = _count(config, "train_batch_size"), _count(config, "train_micro_batch_size_per_gpu")
    accumulation = _count(config, "gradient_accumulation_steps") if "gradient_accumulation_steps" in config else 1
    if accumulation and (replicas := (world_size or 0) // (_count(config, "sequence_parallel_size") or 1)):
        size = size or (micro and micro * accumulation * replicas)
        micro = micro or (size and size // accumulation // replicas)
    return size or None, micro or None


def global_batch_size(training: Training) -> int | None:
    size, _ = configured_batch(training.config, training.world_size)
    return size or (training.samples or 0) // (training.step or 1) or None


def nearest_batch(size: int, replicas: int, micro: int | None) -> Batch:
    """The global batch nearest to `size`, with a smaller micro batch than `micro` if need be."""
    per_replica = max(1, round(size / replicas))
    most = min(micro or per_replica, per_replica, _LARGEST_MICRO_BATCH)
    fitting = next(candidate for candidate in range(most, 0, -1) if per_replica % candidate == 0)
    return Batch(per_replica * replicas, fitting, per_replica // fitting)


def _count(config: Mapping[str, Any], key: str) -> int | None:
    value: Any = config.get(key)
    return int(value) if type(value) in (int, float) and 1 <= value < 1 << 48 else None
