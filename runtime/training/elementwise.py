"""Finds out whether an optimizer gives the same result on flat pieces of a tensor as on the whole."""

import copy
from collections import defaultdict
from enum import Enum
from functools import partial
from typing import Any

import torch
from torch import Tensor, optim
from torch.optim import Optimizer

from ..errors import ConfigError
from ..ops.adam import DeepSpeedCPUAdam, FusedAdam
from ..ops.lion import FusedLion

_ELEMENTWISE = (
    *(optim.Adam, optim.AdamW, optim.SGD, optim.Adagrad, optim.Adadelta, optim.Adamax, optim.ASGD, optim.NAdam),
    *(optim.RAdam, optim.RMSprop, optim.Rprop, FusedAdam, DeepSpeedCPUAdam, FusedLion),
)
_NOT_ELEMENTWISE = {
    "muon": "it orthogonalises whole matrices",
    "adafactor": "it keeps statistics for each row and column",
    "lamb": "it scales each tensor's update by that tensor's norm",
    "lars": "it scales each tensor's update by that tensor's norm",
    "shampoo": "it preconditions whole matrices",
}
_UNUSABLE = {
    "lbfgs": "it evaluates the loss many times in a step",
    "sparseadam": "it needs sparse gradients, and the averaged ones are dense",
}
_PIECES = [slice(0, 13), slice(13, 48)]


class Granularity(Enum):
    """How an optimizer's update can be split without changing the result."""

    CHUNKS = "flat pieces, over any number of calls of `step`"
    ONE_CALL = "flat pieces, but `step` counts its calls"
    FULL = "only full tensors in their own shape"


def granularity(optimizer: Optimizer, sharded: bool, trust: bool) -> Granularity:
    """Test the optimizer, and raise if `sharded` would change its result. `trust` accepts one that cannot be tested."""
    if is_known(optimizer):
        return Granularity.CHUNKS
    name = type(optimizer).__name__
    if reason := _known(optimizer, _UNUSABLE):
        raise ConfigError(f"{name} cannot be used: {reason}. Use another optimizer, such as AdamW.")
    if not sharded:
        return Granularity.FULL
    reason = _known(optimizer, _NOT_ELEMENTWISE)
    if reason is None:
        try:
            with torch.random.fork_rng(devices=[]), torch.device("cpu"):
                found = _by_trial(optimizer)
        except Exception as error:
            if trust:
                return Granularity.ONE_CALL
            raise ConfigError(
                f"Could not confirm that {name} treats each element on its own, which sharding needs: {error}. "
                "If it does, set zero_allow_untested_optimizer to true. Otherwise use stage 0."
            ) from error
        if found is not Granularity.FULL:
            return found
        reason = "in a trial, its result on a matrix differed from its result on pieces of that matrix"
    raise ConfigError(
        f"{name} is not elementwise ({reason}), so flat shards would train it wrongly. "
        "Use stage 0, or an elementwise optimizer such as AdamW."
    )


def is_known(optimizer: Optimizer) -> bool:
    return type(optimizer) in _ELEMENTWISE


def sample_state(optimizer: Optimizer, group: dict[str, Any]) -> dict[str, Any] | None:
    """What the optimizer keeps for a parameter of this group after a step. None if that cannot be tested."""
    if _known(optimizer, _NOT_ELEMENTWISE):
        return None  # its states depend on the parameter's shape
    param = torch.nn.Parameter(torch.ones(2, 2, device="cpu"))
    param.grad = torch.ones_like(param)
    try:
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):
            clone = _copy_optimizer(optimizer, group, [param])
            clone.step()
    except Exception:
        return None
    return {key: value for key, value in clone.state[param].items() if value is not None}


def _known(optimizer: Optimizer, reasons: dict[str, str]) -> str | None:
    names = [cls.__name__.lower() for cls in type(optimizer).__mro__]
    return next((reason for word, reason in reasons.items() if any(name.endswith(word) for name in names)), None)


def _by_trial(optimizer: Optimizer) -> Granularity:
    found = Granularity.CHUNKS
    for group in optimizer.param_groups:
        trial = partial(_trial, optimizer, group)
        full = trial(None)
        if not full.isfinite().all() or not torch.equal(full, trial(None)):
            raise ValueError("its updates are random or not finite")
        try:
            apart = torch.cat([trial([piece]) for piece in _PIECES])  # as on two ranks
        except (RuntimeError, ValueError, IndexError, AssertionError):
            return Granularity.FULL
        if not torch.allclose(full, apart, rtol=1e-4, atol=1e-6):
            return Granularity.FULL
        if not torch.allclose(full, trial(_PIECES), rtol=1e-4, atol=1e-6):  # as in two chunks
            found = Granularity.ONE_CALL
    return found


def _trial(optimizer: Optimizer, group: dict[str, Any], pieces: list[slice] | None) -> Tensor:
    """How far a copy of the optimizer moves a small matrix, or flat pieces of it that get a call of `step` each."""
    generator = torch.Generator().manual_seed(0)
    start, *grads = torch.randn(7, 48, generator=generator) * torch.linspace(0.1, 3, 48)

    def cut(flat: Tensor) -> list[Tensor]:
        return [flat.clone().view(6, 8)] if pieces is None else [flat[piece].clone() for piece in pieces]

    params = [torch.nn.Parameter(values) for values in cut(start)]
    clone = _copy_optimizer(optimizer, group, params)
    for grad in grads:
        for param, values in zip(params, cut(grad), strict=True):
            param.grad = values
            clone.step()
            param.grad = None
    return torch.cat([(param.detach() - first).view(-1) for param, first in zip(params, cut(start), strict=True)])


def _copy_optimizer(optimizer: Optimizer, group: dict[str, Any], params: list[torch.nn.Parameter]) -> Optimizer:
    clone = object.__new__(type(optimizer))
    shared = {id(param): param for each in optimizer.param_groups for param in each["params"]}
    # A scheduler wraps `step` on the instance, and a copy of that wrapper would step the original.
    own = {key: value for key, value in vars(optimizer).items() if key not in ("step", "state", "param_groups")}
    vars(clone).update(copy.deepcopy({key: {} if key.endswith("_hooks") else own[key] for key in own}, shared))
    settings = copy.deepcopy({key: value for key, value in group.items() if key not in ("params", "param_names")})
    if settings.get("lr") is not None:
        settings["lr"] = 0.1  # large enough to show a difference, and a warm-up may have set it to 0
    clone.state = defaultdict(dict)
    clone.param_groups = [{**settings, "params": params}]
    return clone
