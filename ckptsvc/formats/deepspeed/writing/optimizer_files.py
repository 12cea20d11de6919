"""The contents of the `*_optim_states.pt` files that DeepSpeed's `load_checkpoint` reads."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import count
from typing import Any

from ....catalog import WEIGHT, Catalog, Json
from ...param_groups import hyperparameters
from ...torchfile import Name, Opaque
from ...torchfile.fields import lookup
from ...torchfile.new_tensors import scalar
from ...torchfile.pickling import instance, ordered_dict
from .buffers import Buffer, PlannedGroup, Share
from .passthrough import Passthrough
from .target import Target

_SCALERS = "deepspeed.runtime.fp16.loss_scaler"
_SCALER_PROGRESS = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


class OptimizerFiles:
    def __init__(
        self,
        catalog: Catalog,
        target: Target,
        passthrough: Passthrough,
        groups: Sequence[PlannedGroup],
        warnings: list[str],
    ) -> None:
        self._path = catalog.path
        self._target = target
        self._version = passthrough.version
        self._config = target.full_config()
        self._warnings = warnings
        numbers = count()
        self._groups = [
            self._hyperparameters(group.hyperparameters) | {"params": [next(numbers) for _ in group.buffers]}
            for group in groups
        ]
        self._buffers = [buffer for group in groups for buffer in group.buffers]
        self._scalars = [_scalars(buffer, group) for group in groups for buffer in group.buffers]
        gaps = [buffer.gaps for buffer in self._buffers]
        # Without this key DeepSpeed assumes no gaps, which saves each rank's file a zero for every parameter.
        self._gaps = {"param_alignment_paddings": gaps} if any(map(any, gaps)) else {}
        self._scaler = _loss_scaler(target, passthrough.loss_scaler() if catalog.training.precision == "fp16" else {})

    def name(self, rank: int) -> str:
        return f"{'bf16_' if self._target.precision == 'bf16' else ''}zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"

    def tree(self, rank: int) -> dict[str, Any]:
        target, buffers = self._target, self._buffers
        shares = [buffer.share(rank) for buffer in buffers]
        states = {
            number: {
                **self._scalars[number],
                **{state: buffer.partition(state, shares[number]).tensor() for state in buffer.states},
            }
            for number, buffer in enumerate(buffers)
            if buffer.states or buffer.scalars
        }
        inner = {"state": states, "param_groups": self._groups}
        masters = [buffer.partition(WEIGHT, share).tensor() for buffer, share in zip(buffers, shares, strict=True)]
        tree: dict[str, Any] = {}
        if not target.uses_bf16_optimizer:
            dynamic = self._scaler.state["dynamic"]
            tree = {
                "zero_stage": target.stage,
                "loss_scaler": self._scaler,
                "dynamic_loss_scale": dynamic,
                "overflow": False,
            }
        if target.stage == 3:
            tree |= {"partition_count": target.world_size, "optimizer_state_dict": inner, "fp32_flat_groups": masters}
        else:
            tree |= {
                "base_optimizer_state": inner,
                "single_partition_of_fp32_groups": masters,
                "group_paddings": [buffer.plan.length - buffer.plan.needed[rank] for buffer in buffers],
                **self._gaps,
                "partition_count": [target.world_size] * len(buffers),
                "param_slice_mappings": list(map(_slices, shares)),
                "ds_version": self._version,
            }
        return {"optimizer_state_dict": tree, "ds_config": self._config, "ds_version": self._version}

    def _hyperparameters(self, saved: dict[str, Json]) -> dict[str, Any]:
        """Loading replaces all of a group's hyperparameters, so every one that the optimizer reads must be here."""
        group = hyperparameters(self._path, saved, self._target.config, self._warnings)
        if self._target.uses_own_adam and "betas" in group:
            group.setdefault("bias_correction", True)
        return group


def _scalars(buffer: Buffer, group: PlannedGroup) -> dict[str, Any]:
    """`step` stays an int, which DeepSpeed's kernels need and torch converts. Muon's inner torch Adam does not."""
    if {"use_muon", "foreach"} <= group.hyperparameters.keys() and type(step := buffer.scalars.get("step")) is int:
        return buffer.scalars | {"step": scalar(step)}
    return buffer.scalars


def _slices(share: Share) -> Opaque:
    """Only ds_to_universal reads these."""
    return ordered_dict(
        {
            p.name: instance(
                "deepspeed.utils.tensor_fragment", "fragment_address", {"numel": stop - start, "start": at}
            )
            for p, at, start, stop in zip(share.parameters, share.positions, share.starts, share.stops, strict=True)
        }
    )


def _loss_scaler(target: Target, saved: dict[str, Any]) -> Opaque:
    """Loading replaces the entire scaler, so this has the config's settings and the source's scale and counters."""

    def configured(key: str, default: Any) -> Any:
        value = lookup(target.config, "fp16", key)
        return value if type(value) in (int, float, bool) else default

    fixed = configured("loss_scale", 0) if target.precision == "fp16" else 1.0
    if fixed:
        return instance(_SCALERS, "LossScaler", {"cur_scale": fixed, "dynamic": False})
    attributes = {
        "cur_scale": 2 ** configured("initial_scale_power", 16),
        "dynamic": True,
        "cur_iter": 0,
        "last_overflow_iter": -1,
        "scale_factor": 2.0,
        "scale_window": configured("loss_scale_window", 1000),
        "min_scale": configured("min_loss_scale", 1),
        "delayed_shift": configured("hysteresis", 2),
        "cur_hysteresis": configured("hysteresis", 2),
        "consecutive_hysteresis": configured("consecutive_hysteresis", False),
        "raise_error_at_min_scale": True,
        "dtype": Name("torch", "float16"),
    }
    return instance(
        _SCALERS, "DynamicLossScaler", attributes | {key: saved[key] for key in _SCALER_PROGRESS if key in saved}
    )
