"""ZeRO: sharded optimizer state, gradients and parameters."""

from ..persistence.pretrained import load_pretrained
from ..sharding.leaf_modules import register_external_parameter
from ..sharding.partitioned import ZeroParamStatus
from .gathered import GatheredParameters
from .init import Init

__all__ = ["GatheredParameters", "Init", "ZeroParamStatus", "load_pretrained", "register_external_parameter"]
