"""The training config: DeepSpeed's JSON, checked and with its defaults filled in."""

from .loading import ConfigSource, load_config
from .models import (
    ActivationConfig,
    BatchSizes,
    Component,
    Config,
    Fp16Config,
    LeafModuleConfig,
    OffloadConfig,
    ZeroConfig,
)

__all__ = [
    "ActivationConfig",
    "BatchSizes",
    "Component",
    "Config",
    "ConfigSource",
    "Fp16Config",
    "LeafModuleConfig",
    "OffloadConfig",
    "ZeroConfig",
    "load_config",
]
