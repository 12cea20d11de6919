"""DeepSpeed's module tree, as far as trainers and scripts import from it, filled with the runtime's objects."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from .. import checkpointing, comm, lr_schedules, ops, utils, zero
from ..accelerator import get_accelerator
from ..engine import Engine
from ..entry import add_config_arguments
from ..errors import ConfigError
from ..training.optimizer import ZeroOptimizer
from ..version import VERSION
from . import zero_to_fp32
from .engine import clone_tensors_for_torch_save, initialize
from .optimizers import DeepSpeedCPUAdagrad, DeepSpeedCPULion

_ABSENT = "DeepSpeed is replaced by ckptsvc's runtime here, which has no {}. Run without the replacement to use it."


def _public(module: ModuleType) -> dict[str, Any]:
    return {name: getattr(module, name) for name in module.__all__}


_MODULES: dict[str, dict[str, Any]] = {
    "": {
        "__version__": VERSION,
        "is_ckptsvc_runtime": True,
        "DeepSpeedConfigError": ConfigError,
        "DeepSpeedEngine": Engine,
        "DeepSpeedOptimizer": ZeroOptimizer,
        "add_config_arguments": add_config_arguments,
        "get_accelerator": get_accelerator,
        "init_distributed": comm.init_distributed,
        "initialize": initialize,
        "log_dist": utils.log_dist,
        "logger": utils.logger,
    },
    ".accelerator": {"get_accelerator": get_accelerator},
    ".checkpoint.utils": {"clone_tensors_for_torch_save": clone_tensors_for_torch_save},
    ".checkpointing": _public(checkpointing),
    ".comm": _public(comm) | {"__getattr__": comm.__getattr__},
    ".launcher.runner": {"DEEPSPEED_ENVIRONMENT_NAME": ".deepspeed_env"},  # `accelerate launch` imports it
    ".ops.adagrad": {"DeepSpeedCPUAdagrad": DeepSpeedCPUAdagrad},
    ".ops.adam": _public(ops.adam),
    ".ops.lion": _public(ops.lion) | {"DeepSpeedCPULion": DeepSpeedCPULion},
    ".runtime.activation_checkpointing.checkpointing": _public(checkpointing),
    ".runtime.base_optimizer": {"DeepSpeedOptimizer": ZeroOptimizer},
    ".runtime.dataloader": {"RepeatingLoader": utils.RepeatingLoader},
    ".runtime.engine": {"DeepSpeedEngine": Engine},
    ".runtime.lr_schedules": _public(lr_schedules) | {"VALID_LR_SCHEDULES": lr_schedules.__all__},
    ".runtime.zero": _public(zero),
    # transformers swaps this function and restores it. Nothing calls it, since `zero.Init` wraps no constructors.
    ".runtime.zero.partition_parameters": _public(zero) | {"zero_wrapper_for_fp_tensor_constructor": None},
    ".utils": _public(utils),
    ".utils.logging": {"log_dist": utils.log_dist, "logger": utils.logger},
    ".utils.zero_to_fp32": _public(zero_to_fp32),
    ".zero": _public(zero),
}


def register_modules() -> None:
    """Put the whole tree into `sys.modules`. The libraries reach some submodules by attribute, with no import."""
    made: dict[str, ModuleType] = {}

    def module_at(name: str) -> ModuleType:
        if name not in made:
            made[name] = module = ModuleType(name)
            spec = ModuleSpec(name, None, is_package=True)
            vars(module).update(__spec__=spec, __path__=[], __package__=name, __getattr__=_explaining_absence(name))
            parent, _, child = name.rpartition(".")
            if parent:
                setattr(module_at(parent), child, module)
        return made[name]

    for suffix, members in _MODULES.items():
        vars(module_at(f"deepspeed{suffix}")).update(members)
    sys.modules.update(made)
    sys.meta_path.append(_AbsentModuleFinder())


def _explaining_absence(module: str) -> Callable[[str], Any]:
    def get_attribute(name: str) -> Any:
        raise AttributeError(_ABSENT.format(f"{module}.{name}"))

    return get_attribute


class _AbsentModuleFinder:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        if name.startswith("deepspeed."):
            raise ModuleNotFoundError(_ABSENT.format(name), name=name)
