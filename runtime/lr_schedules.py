"""DeepSpeed's learning rate schedules, with its argument names and its values at every step."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

__all__ = ["LRRangeTest", "OneCycle", "WarmupCosineLR", "WarmupDecayLR", "WarmupLR"]

PerGroup = float | Sequence[float]


class _Schedule(ABC):
    """A learning rate that depends only on `last_batch_iteration`, which is -1 until the first `step`."""

    def __init__(self, optimizer: Optimizer, last_batch_iteration: int) -> None:
        self.optimizer = optimizer
        self.last_batch_iteration = last_batch_iteration
        self._apply()

    @abstractmethod
    def get_lr(self) -> list[float]: ...

    def get_last_lr(self) -> list[float]:
        return self.get_lr()

    def step(self, last_batch_iteration: int | None = None) -> None:
        following = self.last_batch_iteration + 1
        self.last_batch_iteration = following if last_batch_iteration is None else last_batch_iteration
        self._apply()

    def state_dict(self) -> dict[str, int]:
        return {"last_batch_iteration": self.last_batch_iteration}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.step(state["last_batch_iteration"])

    def _apply(self) -> None:
        for group, rate in zip(self.optimizer.param_groups, self.get_lr(), strict=True):
            set_hyperparameters(group, {"lr": rate})


class _Warmup:
    def __init__(self, steps: int, kind: str) -> None:
        _require_positive(steps, "warmup_num_steps")
        if kind not in ("log", "linear"):
            raise ValueError(f'warmup_type is {kind!r}, but it should be "log" or "linear"')
        self.steps = max(2, steps)
        self._linear = kind == "linear"

    def progress(self, step: int) -> float:
        """From 0 at the start to 1 at the end of the warm-up and after it."""
        step = max(step, 0)
        return min(1.0, step / self.steps if self._linear else math.log(step + 1, self.steps))


class WarmupLR(_Schedule):
    """Rises from `warmup_min_lr` to `warmup_max_lr` (by default the optimizer's rate) and stays there."""

    def __init__(
        self,
        optimizer: Optimizer,
        warmup_min_lr: PerGroup = 0.0,
        warmup_max_lr: PerGroup | None = None,
        warmup_num_steps: int = 1000,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        peak = _rates(optimizer) if warmup_max_lr is None else warmup_max_lr
        self._low = _per_group(optimizer, warmup_min_lr, "warmup_min_lr")
        self._high = _per_group(optimizer, peak, "warmup_max_lr")
        self._warmup = _Warmup(warmup_num_steps, warmup_type)
        super().__init__(optimizer, last_batch_iteration)

    def get_lr(self) -> list[float]:
        return _between(self._low, self._high, self._fraction(self.last_batch_iteration))

    def _fraction(self, step: int) -> float:
        return self._warmup.progress(step)


class WarmupDecayLR(WarmupLR):
    """`WarmupLR`, then a straight line back to `warmup_min_lr` at `total_num_steps`."""

    def __init__(
        self,
        optimizer: Optimizer,
        total_num_steps: int,
        warmup_min_lr: PerGroup = 0.0,
        warmup_max_lr: PerGroup = 0.001,
        warmup_num_steps: int = 1000,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        self._total = _require_positive(total_num_steps, "total_num_steps")
        super().__init__(optimizer, warmup_min_lr, warmup_max_lr, warmup_num_steps, warmup_type, last_batch_iteration)

    def _fraction(self, step: int) -> float:
        if step < self._warmup.steps:
            return self._warmup.progress(step)
        return max(0, self._total - step) / max(1, self._total - self._warmup.steps)


class WarmupCosineLR(_Schedule):
    """Rises to the optimizer's rate, then falls along a cosine to `cos_min_ratio` of it."""

    def __init__(
        self,
        optimizer: Optimizer,
        total_num_steps: int,
        warmup_min_ratio: float = 0.0,
        warmup_num_steps: int = 1000,
        cos_min_ratio: float = 0.0001,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        self._peaks = _rates(optimizer)
        self._warmup = _Warmup(warmup_num_steps, warmup_type)
        self._decay_steps = max(1, _require_positive(total_num_steps, "total_num_steps") - self._warmup.steps)
        self._first_ratio = float(warmup_min_ratio)
        self._last_ratio = float(cos_min_ratio)
        super().__init__(optimizer, last_batch_iteration)

    def get_lr(self) -> list[float]:
        step = self.last_batch_iteration
        if step < 0:
            floor, fraction = 0.0, 0.0
        elif step < self._warmup.steps:
            floor, fraction = self._first_ratio, self._warmup.progress(step)
        else:
            angle = math.pi * min(1.0, (step + 1 - self._warmup.steps) / self._decay_steps)
            floor, fraction = self._last_ratio, (1 + math.cos(angle)) / 2
        return [peak * (floor + (1 - floor) * fraction) for peak in self._peaks]


class LRRangeTest(_Schedule):
    """A learning rate that keeps growing, for finding the largest one that trains."""

    def __init__(
        self,
        optimizer: Optimizer,
        lr_range_test_min_lr: PerGroup = 1e-3,
        lr_range_test_step_size: int = 2000,
        lr_range_test_step_rate: float = 1.0,
        lr_range_test_staircase: bool = False,
        last_batch_iteration: int = -1,
    ) -> None:
        self._first = _per_group(optimizer, lr_range_test_min_lr, "lr_range_test_min_lr")
        self._interval = _require_positive(lr_range_test_step_size, "lr_range_test_step_size")
        self._growth = lr_range_test_step_rate
        self._staircase = lr_range_test_staircase
        super().__init__(optimizer, last_batch_iteration)

    def get_lr(self) -> list[float]:
        intervals = (self.last_batch_iteration + 1) / self._interval
        factor = 1 + self._growth * (math.floor(intervals) if self._staircase else intervals)
        return [rate * factor for rate in self._first]


class OneCycle(_Schedule):
    """One rise and fall of the rate, with Adam's first beta moving the other way, and then a decay."""

    def __init__(
        self,
        optimizer: Optimizer,
        cycle_min_lr: PerGroup,
        cycle_max_lr: PerGroup,
        decay_lr_rate: float = 0.0,
        cycle_first_step_size: int = 2000,
        cycle_second_step_size: int | None = None,
        cycle_first_stair_count: int = 0,
        cycle_second_stair_count: int | None = None,
        decay_step_size: int = 0,
        cycle_momentum: bool = True,
        cycle_min_mom: PerGroup = 0.8,
        cycle_max_mom: PerGroup = 0.9,
        decay_mom_rate: float = 0.0,
        last_batch_iteration: int = -1,
    ) -> None:
        self._rise = _require_positive(cycle_first_step_size, "cycle_first_step_size")
        self._fall = self._rise if cycle_second_step_size is None else cycle_second_step_size
        if self._fall < 0:
            raise ValueError(f"cycle_second_step_size is {self._fall}, but it should not be negative")
        self._rise_stairs = cycle_first_stair_count
        self._fall_stairs = self._rise_stairs if cycle_second_stair_count is None else cycle_second_stair_count
        self._low = _per_group(optimizer, cycle_min_lr, "cycle_min_lr")
        self._high = _per_group(optimizer, cycle_max_lr, "cycle_max_lr")
        self._low_beta = _per_group(optimizer, cycle_min_mom, "cycle_min_mom")
        self._high_beta = _per_group(optimizer, cycle_max_mom, "cycle_max_mom")
        self._decay_interval = decay_step_size
        self._rate_decay = decay_lr_rate
        self._beta_growth = decay_mom_rate
        self._cycles_beta = cycle_momentum and "betas" in optimizer.defaults
        super().__init__(optimizer, last_batch_iteration)

    def get_lr(self) -> list[float]:
        divisor = 1 + self._rate_decay * self._decay_intervals()
        return [rate / divisor for rate in _between(self._low, self._high, self._fraction())]

    def get_mom(self) -> list[tuple[float, float]] | None:
        return self._betas(self._fraction())

    def _betas(self, fraction: float) -> list[tuple[float, float]] | None:
        if not self._cycles_beta:
            return None
        factor = 1 + self._beta_growth * self._decay_intervals()
        # DeepSpeed's cycle also fixes the second beta, and results should match.
        return [(beta * factor, 0.99) for beta in _between(self._high_beta, self._low_beta, fraction)]

    def _fraction(self) -> float:
        length = self._rise + self._fall
        if self.last_batch_iteration >= length:
            return 0.0
        step = (self.last_batch_iteration + 1) % length
        if step <= self._rise:
            above, span, stairs = step, self._rise, self._rise_stairs
        else:
            above, span, stairs = length - step, self._fall, self._fall_stairs
        return (above * stairs // span) / stairs if stairs > 0 else above / span

    def _decay_intervals(self) -> float:
        past = self.last_batch_iteration - self._rise - self._fall
        return (past + 1) / self._decay_interval if past >= 0 and self._decay_interval else 0.0

    def _apply(self) -> None:
        super()._apply()
        started = self.last_batch_iteration >= 0  # DeepSpeed takes its first step with the lowest beta
        for group, betas in zip(
            self.optimizer.param_groups, self._betas(self._fraction() if started else 1) or (), strict=False
        ):
            group["betas"] = betas


def set_hyperparameters(group: dict[str, Any], values: Mapping[str, Any]) -> None:
    """A tensor learning rate is filled in place, because a compiled or captured optimizer step refers to it."""
    for key, value in values.items():
        if key == "lr" and isinstance(group.get(key), Tensor):
            group[key].fill_(float(value))
        else:
            group[key] = value


def _rates(optimizer: Optimizer) -> list[float]:
    return [float(group["lr"]) for group in optimizer.param_groups]


def _between(starts: list[float], ends: list[float], fraction: float) -> list[float]:
    return [start + (end - start) * fraction for start, end in zip(starts, ends, strict=True)]


def _per_group(optimizer: Optimizer, value: PerGroup, name: str) -> list[float]:
    groups = len(optimizer.param_groups)
    values = list(value) if isinstance(value, Sequence) else [value] * groups
    if len(values) != groups:
        raise ValueError(f"{name} has {len(values)} values, but there should be one for each of {groups} groups")
    return [float(item) for item in values]


def _require_positive(value: int, name: str) -> int:
    if not isinstance(value, int | float) or value <= 0:
        raise ValueError(f"{name} is {value!r}, but it should be a positive number")
    return value
