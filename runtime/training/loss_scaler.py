"""Loss scaling for fp16."""

from ..config import Fp16Config


class LossScaler:
    """The factor on the loss. It is 1 without fp16, and adapts to overflows when `loss_scale` is 0."""

    def __init__(self, config: Fp16Config) -> None:
        self._config = config
        self.dynamic = config.enabled and config.loss_scale == 0
        self.scale = (config.loss_scale or 2.0**config.initial_scale_power) if config.enabled else 1.0
        self._overflows_left = config.hysteresis
        self._clean_steps = 0

    def update(self, overflow: bool) -> None:
        if not self.dynamic:
            return
        if overflow:
            self._back_off()
            return
        grow = self._clean_steps > 0 and self._clean_steps % self._config.loss_scale_window == 0
        if grow:
            self.scale *= 2
        if grow or self._config.consecutive_hysteresis:
            self._overflows_left = self._config.hysteresis
        self._clean_steps += 1

    def state_dict(self) -> dict[str, float]:
        return {"scale": self.scale, "overflows_left": self._overflows_left, "clean_steps": self._clean_steps}

    def load_state_dict(self, state: dict[str, float]) -> None:
        """Resume a dynamic scale. A fixed one stays as the config has it."""
        if self.dynamic:
            self.scale = state["scale"]
            self._overflows_left = int(state["overflows_left"])
            self._clean_steps = int(state["clean_steps"])

    def _back_off(self) -> None:
        self._clean_steps = 0
        if self._overflows_left > 1:
            self._overflows_left -= 1
        elif self.scale > self._config.min_loss_scale:
            self.scale = max(self.scale / 2, self._config.min_loss_scale)
        else:
            raise FloatingPointError(
                f"Gradients are not finite even at fp16.min_loss_scale ({self.scale:g}), so training cannot go on. "
                "Check the data and the learning rate, or use bf16."
            )
