"""DeepSpeed's FusedAdam and DeepSpeedCPUAdam, implemented with torch's fused Adam. Both run on any device."""

from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from ..errors import ConfigError

__all__ = ["DeepSpeedCPUAdam", "FusedAdam"]


class FusedAdam(torch.optim.Adam):
    """Adam, with weight decay decoupled as in AdamW unless `adam_w_mode` is false."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
    ) -> None:
        first, second = map(float, betas)
        super().__init__(
            params, lr, (first, second), eps, weight_decay, amsgrad, fused=True, decoupled_weight_decay=adam_w_mode
        )
        if not bias_correction:
            for settings in (self.defaults, *self.param_groups):
                settings.setdefault("bias_correction", False)

    def _init_group(self, group: dict[str, Any], *lists: list[Any]) -> Any:
        """torch's kernel always corrects the bias. Given a huge step count, its correction factors are exactly 1."""
        has_complex = super()._init_group(group, *lists)  # type: ignore[no-untyped-call]
        if not group.get("bias_correction", True):
            steps = lists[-1]
            steps[:] = [torch.full_like(step.add_(1), 2.0**40) for step in steps]
        return has_complex


class DeepSpeedCPUAdam(FusedAdam):
    """The same optimizer under the argument names of DeepSpeed's host version."""

    def __init__(self, model_params: ParamsT, *args: Any, **kwargs: Any) -> None:
        order = ("lr", "bias_correction", "betas", "eps", "weight_decay", "amsgrad", "adamw_mode")
        options = dict(zip((*order, "fp32_optimizer_states"), args, strict=False), **kwargs)
        if not options.pop("fp32_optimizer_states", True):
            raise ConfigError("Optimizer state is always fp32. Remove fp32_optimizer_states.")
        decoupled = options.pop("adamw_mode", True)
        super().__init__(model_params, adam_w_mode=decoupled, **options)
