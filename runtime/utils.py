"""DeepSpeed's `utils`: chiefly, reading and writing one parameter's sharded state.

`full` functions use the parameter's shape. Their getters are collective. Their setters are not, but every rank must
pass the same value. `local` functions use this rank's flat shard of ceil(n / ranks) elements, padding included. Getters
return copies, and None for a frozen parameter.

Checks use only facts that all ranks share, and come before any collective, so a wrong call fails on every rank.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from .collectives import batches
from .config.loading import did_you_mean
from .data import RepeatingLoader
from .errors import PhaseError
from .log import log_dist, logger
from .offload import FlatBuffer
from .sharding.leaf_modules import get_z3_leaf_modules, set_z3_leaf_modules, unset_z3_leaf_modules, z3_leaf_module
from .sharding.model import ShardedModel, model_of
from .sharding.shard import Shard, gather_full, shard_of
from .training.trainer import Phase, Trainer, trainer_of

__all__ = [
    "RepeatingLoader",
    "get_z3_leaf_modules",
    "log_dist",
    "logger",
    "safe_get_full_fp32_param",
    "safe_get_full_grad",
    "safe_get_full_optimizer_state",
    "safe_get_full_tensors",
    "safe_get_local_fp32_param",
    "safe_get_local_grad",
    "safe_get_local_optimizer_state",
    "safe_set_full_fp32_param",
    "safe_set_full_grad",
    "safe_set_full_optimizer_state",
    "safe_set_local_fp32_param",
    "safe_set_local_grad",
    "safe_set_local_optimizer_state",
    "safe_update_full_grad_vectorized",
    "set_z3_leaf_modules",
    "unset_z3_leaf_modules",
    "z3_leaf_module",
]

_WEIGHT = "weight"
_GRAD = "grad"


def safe_get_full_tensors(params: Iterable[Tensor], state: str = _WEIGHT) -> list[Tensor | None]:
    """The "weight", "grad" or a named optimizer state of many parameters, gathered in shared collectives."""
    shards = [_shard(param) for param in params]
    if len({shard.owner for shard in shards}) > 1:
        raise ValueError("These parameters belong to different engines. Make one call for each.")
    if shards and state == _GRAD:
        _gradients_of(shards[0], collective=True)
    found = [_find(shard, state) for shard in shards]
    buffers = [(shard, buffer) for shard, buffer in zip(shards, found, strict=True) if isinstance(buffer, FlatBuffer)]
    full_tensors = gather_full(buffers, state)
    return [
        _unscaled(shard, state, next(full_tensors)) if isinstance(entry, FlatBuffer) else _copy_scalar(entry)
        for shard, entry in zip(shards, found, strict=True)
    ]


def safe_get_full_fp32_param(param: Tensor) -> Tensor | None:
    return safe_get_full_tensors([param], _WEIGHT)[0]


def safe_get_full_grad(param: Tensor) -> Tensor | None:
    """The mean gradient so far, without loss scale and not yet clipped; None if no rank used the parameter."""
    return safe_get_full_tensors([param], _GRAD)[0]


def safe_get_full_optimizer_state(param: Tensor, optim_state_key: str) -> Tensor | None:
    return safe_get_full_tensors([param], optim_state_key)[0]


def safe_get_local_fp32_param(param: Tensor) -> Tensor | None:
    return _get_local(_shard(param), _WEIGHT)


def safe_get_local_grad(param: Tensor) -> Tensor | None:
    shard = _shard(param)
    _gradients_of(shard, collective=False)
    return _get_local(shard, _GRAD)


def safe_get_local_optimizer_state(param: Tensor, optim_state_key: str) -> Tensor | None:
    return _get_local(_shard(param), optim_state_key)


def safe_set_full_fp32_param(param: Tensor, value: Tensor) -> None:
    """Set master and weight, also of a frozen parameter. The next forward pass uses the new value."""
    shard = _shard(param)
    _refuse_during_backward(shard)
    shard.assign(_full(shard, value))


def safe_set_full_grad(param: Tensor, value: Tensor) -> None:
    shard = _shard(param)
    fragment = shard.split.fragment_of(_full(shard, value))
    _set_grad(shard, _gradients_of(shard, collective=True), fragment)


def safe_set_full_optimizer_state(param: Tensor, value: Tensor, optim_state_key: str) -> None:
    shard = _shard(param)
    _set_state(shard, optim_state_key, value, lambda: shard.split.fragment_of(_full(shard, value)))


def safe_set_local_fp32_param(param: Tensor, value: Tensor) -> None:
    """Set this rank's shard. In stages 1 and 2 all ranks must call it, since each holds the full weight."""
    shard = _shard(param)
    _refuse_during_backward(shard)
    shard.assign_fragment(_fragment(shard, value))
    model = _model(shard)
    if model.zero.stage < 3:
        model.gather_replicas([shard])


def safe_set_local_grad(param: Tensor, value: Tensor) -> None:
    shard = _shard(param)
    trainer = _gradients_of(shard, collective=False)
    if shard.master is not None and not shard.has_grad:  # the other ranks could not know that it now has one
        raise PhaseError(f"No rank used {shard.name}, so it has no gradient. Give it one with safe_set_full_grad.")
    _set_grad(shard, trainer, _fragment(shard, value))


def safe_set_local_optimizer_state(param: Tensor, value: Tensor, optim_state_key: str) -> None:
    shard = _shard(param)
    _set_state(shard, optim_state_key, value, lambda: _fragment(shard, value))


def safe_update_full_grad_vectorized(
    param_list: Iterable[Tensor], update_func: Callable[[Tensor, Tensor], Tensor]
) -> None:
    """Replace each gradient by `update_func(grad, param)`, holding one bucket of full gradients at a time."""
    shards = list(dict.fromkeys(_shard(param) for param in param_list))
    if not shards:
        return
    for batch in batches(shards, lambda shard: shard.split.numel, shards[0].shard_group.bucket_limit):
        params = [shard.param for shard in batch]
        for param, grad in zip(params, safe_get_full_tensors(params, _GRAD), strict=True):
            if grad is not None:
                safe_set_full_grad(param, update_func(grad, param))


def _shard(param: Tensor) -> Shard:
    shard = shard_of(param)
    if shard is None or shard.owner is None:
        raise PhaseError(
            "This is not a parameter of a live engine's model. Pass the parameter itself, after initialize."
        )
    shard.sync_from_param(master=False)
    return shard


def _model(shard: Shard) -> ShardedModel:
    model = model_of(shard)
    assert model is not None
    return model


def _trainer(shard: Shard) -> Trainer:
    trainer = trainer_of(_model(shard))
    if trainer is None:
        raise PhaseError("This engine has no optimizer. Give initialize one, or name one in the config.")
    return trainer


def _refuse_during_backward(shard: Shard) -> None:
    trainer = trainer_of(_model(shard))
    if trainer is not None and trainer.phase is Phase.BACKWARD:
        raise PhaseError(f"{shard.name} cannot be set while backward is running. Set it before or after.")


def _gradients_of(shard: Shard, collective: bool) -> Trainer:
    """Check that gradients exist. If they are not averaged yet, a `collective` call averages them, and others raise."""
    trainer = _trainer(shard)
    if trainer.phase in (Phase.NO_GRADIENTS, Phase.BACKWARD):
        raise PhaseError(
            f"The gradient of {shard.name} is not available: {trainer.phase.value}. "
            "Use it after engine.backward(loss) and before engine.step()."
        )
    if trainer.phase is Phase.ACCUMULATING and not collective:
        raise PhaseError(
            f"The gradient of {shard.name} has no local shard: {trainer.phase.value}. "
            "Wait for the last micro-batch of the step, or use the full gradient."
        )
    if collective:
        trainer.average()
    else:
        trainer.prepare_local_gradient(shard)
    return trainer


def _find(shard: Shard, state: str) -> Any:
    """The buffer that holds a state, or its value if it is one like `step`, or None if the parameter lacks it."""
    if state == _WEIGHT:
        shard.sync_from_param()
        return shard.master
    if state == _GRAD:
        return shard.grad if shard.has_grad else None
    trainer = _trainer(shard)
    if state in shard.state or state in shard.scalars:
        return shard.state.get(state, shard.scalars.get(state))
    if shard.master is None:
        return None
    others = _model(shard).shards.values()
    if any(state in other.state or state in other.scalars for other in others):
        return None
    known = dict.fromkeys(key for other in others for key in (*other.state, *other.scalars))
    if not known and not trainer.updates:
        raise PhaseError(f"There is no {state} yet: the optimizer makes its state in the first step. Ask after that.")
    raise KeyError(f"The optimizer has no state {state!r}. {did_you_mean(state, known) if known else ''}".strip())


def _unscaled(shard: Shard, state: str, copy: Tensor) -> Tensor:
    if state != _GRAD:
        return copy
    return copy.to(torch.promote_types(copy.dtype, torch.float32)).div_(_trainer(shard).scaler.scale)


def _copy_scalar(value: Any) -> Tensor | None:
    return None if value is None else torch.as_tensor(value).clone()


def _get_local(shard: Shard, state: str) -> Tensor | None:
    found = _find(shard, state)
    if not isinstance(found, FlatBuffer):
        return _copy_scalar(found)
    values = found.read().to(shard.shard_group.device, copy=True)
    values[shard.split.fragment_numel :] = 0
    return _unscaled(shard, state, values)


def _set_grad(shard: Shard, trainer: Trainer, fragment: Tensor) -> None:
    if shard.master is None:
        raise ValueError(f"{shard.name} is frozen or not in the optimizer, so it cannot have a gradient.")
    trainer.set_gradient(shard, fragment.to(shard.master.dtype) * trainer.scaler.scale)


def _set_state(shard: Shard, state: str, value: Tensor, fragment: Callable[[], Tensor]) -> None:
    found = _find(shard, state)
    if found is None or state in (_WEIGHT, _GRAD):
        raise PhaseError(f"{shard.name} has no optimizer state {state!r}: it is frozen, or has had no update yet.")
    if isinstance(found, FlatBuffer):
        found.write(fragment())
    elif isinstance(found, Tensor):
        found.copy_(torch.as_tensor(value).reshape(found.shape))
    else:
        shard.scalars[state] = type(found)(value)


def _full(shard: Shard, value: Tensor) -> Tensor:
    if value.shape != shard.shape:
        if value.shape != (shard.split.numel,):
            raise ValueError(f"{shard.name} has shape {tuple(shard.shape)}, but the value has {tuple(value.shape)}.")
        return value.detach().reshape(shard.shape)
    return value.detach()


def _fragment(shard: Shard, value: Tensor) -> Tensor:
    if value.numel() != shard.split.shard_numel:
        raise ValueError(
            f"Each rank's shard of {shard.name} has {shard.split.shard_numel} elements with its padding, "
            f"but the value has {value.numel()}."
        )
    return value.detach().reshape(-1)[: shard.split.fragment_numel]
