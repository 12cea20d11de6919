"""ZeRO training on torch.distributed. An ordinary DeepSpeed script runs with `import runtime as deepspeed`."""

from importlib.util import find_spec as _find_spec

if _missing := [name for name in ("torch", "safetensors") if _find_spec(name) is None]:
    raise ModuleNotFoundError(
        f"The training runtime needs {' and '.join(_missing)}. Install ckptsvc with its extra `train`. "
        "If you need a particular build of torch, install that first.",
        name=_missing[0],
    )

from . import checkpointing, comm, lr_schedules, ops, utils, zero
from .accelerator import get_accelerator
from .comm import init_distributed
from .engine import Engine
from .entry import add_config_arguments, initialize
from .errors import CheckpointError, ConfigError, PartitionedParameterError, PhaseError
from .integrations import replace_deepspeed
from .persistence.plain_optimizer import load_optimizer
from .version import VERSION as __version__

DeepSpeedEngine = Engine

__all__ = [
    "CheckpointError",
    "ConfigError",
    "DeepSpeedEngine",
    "Engine",
    "PartitionedParameterError",
    "PhaseError",
    "__version__",
    "add_config_arguments",
    "checkpointing",
    "comm",
    "get_accelerator",
    "init_distributed",
    "initialize",
    "load_optimizer",
    "lr_schedules",
    "ops",
    "replace_deepspeed",
    "utils",
    "zero",
]
