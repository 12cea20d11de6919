"""Stage 3: the `ds_*` attributes that Lightning and TRL read from every parameter, without checking that they exist."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ..sharding.hooks import GatherHooks
from ..sharding.model import ShardedModel
from ..sharding.partitioned import ZeroParamStatus
from ..sharding.saved_tensors import SavedWeights


def add_deepspeed_attributes(model: ShardedModel, hooks: GatherHooks) -> None:
    for shard in model.shards.values():
        vars(shard.param).update(
            ds_numel=shard.split.numel,
            ds_shape=shard.shape,
            ds_status=ZeroParamStatus.AVAILABLE,  # a placeholder's class overrides it
            partition_numel=partial(int, shard.split.shard_numel),
        )
    hooks.saved_weights = _SavedWithStatus(hooks.fetcher, hooks.values_in_backward)


class _SavedParameter(NamedTuple):
    packed: Any
    requires_grad: bool


class _SavedWithStatus(SavedWeights):
    """TRL's loss reads `ds_status` from the weight in `ctx.saved_tensors`, which under DeepSpeed is the parameter."""

    def pack(self, tensor: Tensor) -> Any:
        packed = super().pack(tensor)
        return _SavedParameter(packed, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else packed

    def unpack(self, saved: Any) -> Tensor:
        if not isinstance(saved, _SavedParameter):
            return super().unpack(saved)
        values = super().unpack(saved.packed)
        vars(values)["ds_status"] = ZeroParamStatus.AVAILABLE
        if not saved.requires_grad:
            return values
        wrapper = Tensor._make_subclass(_DetachesToOriginal, values)
        vars(wrapper)["original"] = values
        return wrapper


class _DetachesToOriginal(Tensor):
    """If a saved tensor required a gradient, autograd detaches what the unpack hook returns, which drops attributes.

    Autograd lets a subclass supply the result of that `detach`, and this one supplies the tensor that has them.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, lambda wrapper: vars(wrapper)["original"], (args, kwargs or {}))
        result = func(*args, **kwargs)
        if func is torch.ops.aten.detach.default:
            vars(result).update(vars(args[0]))
        return result
