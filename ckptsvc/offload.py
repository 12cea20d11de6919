"""The rule for whether a DeepSpeed config turns offload on. ckptsvc and the training runtime both use it."""

from collections.abc import Mapping
from typing import Any, Literal

_FIRST_STAGE = {"optimizer": 1, "param": 3}
_DEPRECATED_SWITCH = {"optimizer": "cpu_offload", "param": "cpu_offload_param"}


def offload_device(config: Any, what: Literal["optimizer", "param"], stage: int) -> str:
    """Where the config offloads `what` to in this ZeRO stage: "none", "cpu" or "nvme".

    The block's `device` decides. A block without one offloads nothing, and neither does a stage that is too low.
    """
    zero = config.get("zero_optimization") if isinstance(config, Mapping) else None
    if not isinstance(zero, Mapping) or stage < _FIRST_STAGE[what]:
        return "none"
    block = zero.get(f"offload_{what}")
    if isinstance(block, Mapping) and block.get("device") in ("cpu", "nvme"):
        return str(block["device"])
    return "cpu" if zero.get(_DEPRECATED_SWITCH[what]) is True else "none"
