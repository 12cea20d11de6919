"""Stage 3: leaf modules, whose submodules' parameters are all gathered together, and external parameters.

Inside a leaf module, ranks may call different submodules, as the ranks of a mixture of experts do.
"""

from collections.abc import Iterable

from torch import Tensor, nn

from ..config import LeafModuleConfig

_LEAF = "_z3_leaf"
_EXTERNAL = "_z3_external_parameters"


def set_z3_leaf_modules(
    model: nn.Module, leaf_module_classes: Iterable[type | str], raise_if_not_found: bool = True
) -> list[nn.Module]:
    """Make leaves of the modules of these classes, given as types or names, and return them. Call it on every rank."""
    return _set(model, leaf_module_classes, True, raise_if_not_found)


def unset_z3_leaf_modules(
    model: nn.Module, leaf_module_classes: Iterable[type | str], raise_if_not_found: bool = True
) -> list[nn.Module]:
    return _set(model, leaf_module_classes, False, raise_if_not_found)


def z3_leaf_module(model: nn.Module) -> bool:
    return bool(vars(model).get(_LEAF))


def get_z3_leaf_modules(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if z3_leaf_module(module)]


def set_configured_leaves(model: nn.Module, config: LeafModuleConfig) -> None:
    for name, module in model.named_modules():
        if _is_of(module, config.classes) or name in config.names or name.endswith(config.name_suffixes):
            vars(module)[_LEAF] = True


def register_external_parameter(module: nn.Module, parameter: Tensor) -> None:
    """Gather another module's parameter for every forward and backward of `module`.

    Only code that torch does not see needs this, such as a C++ extension that is given a stored reference to it.
    """
    external = vars(module).setdefault(_EXTERNAL, [])
    if not any(parameter is known for known in external):
        external.append(parameter)


def parameters_to_gather(module: nn.Module) -> list[Tensor]:
    """The parameters that are gathered before the module's forward."""
    parts = module.modules() if z3_leaf_module(module) else [module]
    own = (param for part in parts for param in (*part._parameters.values(), *vars(part).get(_EXTERNAL, ())))
    return [param for param in own if param is not None]


def _set(model: nn.Module, classes: Iterable[type | str], is_leaf: bool, required: bool) -> list[nn.Module]:
    listed = list(classes)
    found = [module for module in model.modules() if _is_of(module, listed)]
    if required and not found:
        raise ValueError(f"The model has no module of the classes {listed}.")
    for module in found:
        vars(module)[_LEAF] = is_leaf
    return found


def _is_of(module: nn.Module, classes: Iterable[type | str]) -> bool:
    own = type(module)
    names = (own.__name__, f"{own.__module__}.{own.__qualname__}")
    return any(wanted in names if isinstance(wanted, str) else isinstance(module, wanted) for wanted in classes)
