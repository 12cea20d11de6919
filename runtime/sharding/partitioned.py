"""Stage 3: a parameter of which a rank holds only its shard.

While it is sharded, the parameter is a *placeholder*. It keeps its identity, shape and dtype, but its memory is a
single NaN that refuses `data_ptr`, and its class intercepts every torch function.
A function that needs the values gathers them if all ranks are known to be running the same code, and raises otherwise.
So the parameter works wherever the model uses it, and is never read or saved as an empty tensor.
While it is unsharded, it is an ordinary parameter.
"""

import copy
from collections.abc import Callable
from enum import Enum
from functools import cache, partial
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.utils._pytree import tree_leaves, tree_map

from ..collectives import Collectives
from ..errors import PartitionedParameterError
from ..offload import OffloadBackend
from .shard import Shard, gather_full

_VALUE_PROPERTIES = frozenset({"data", "T", "mT", "H", "mH", "real", "imag"})
_METADATA = frozenset(
    {
        *("size", "dim", "ndimension", "numel", "nelement", "element_size", "__len__", "__hash__", "__dir__"),
        *("is_floating_point", "is_complex", "is_signed", "is_conj", "is_neg", "is_inference", "_is_view"),
        *("get_device", "is_pinned", "is_shared", "storage_offset", "_has_compatible_shallow_copy_type"),
        *("requires_grad_", "register_hook", "register_post_accumulate_grad_hook", "retain_grad", "__delete__"),
        *("new", "new_empty", "new_zeros", "new_ones", "new_full", "new_tensor", "result_type"),
        *("empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like"),
    }
)
_MEMORY = frozenset({"data_ptr", "untyped_storage", "storage", "_typed_storage", "stride", "is_contiguous"})
_CONVERSIONS = frozenset({"to", "cpu", "cuda", "float", "half", "bfloat16", "double", "type"})


class ZeroParamStatus(Enum):
    """DeepSpeed's scripts gather the parameters that have a `ds_id` and are NOT_AVAILABLE, as every placeholder is."""

    AVAILABLE = 1
    NOT_AVAILABLE = 2
    INFLIGHT = 3


class InitContext(Protocol):
    def make_plain(self, shards: list["PartitionedShard"], keep: list[Tensor]) -> None:
        """Make partitioned parameters ordinary ones again. Those in `keep` are not partitioned meanwhile."""

    def track(self, param: Tensor) -> None:
        """Partition this new parameter later, although no module has registered it."""


class Gatherer(Protocol):
    def can_gather(self, differentiable: bool) -> bool: ...

    def gather_for_op(self, placeholder: Tensor, needs_memory: bool = False) -> Tensor: ...


active_inits: list[InitContext] = []
"""The `zero.Init` contexts that are active, innermost last."""


class PartitionedShard(Shard):
    partitioned = True

    def __init__(
        self,
        param: Any,
        name: str,
        shard_group: Collectives,
        fragment: Tensor,
        dtype: torch.dtype,
        backend: OffloadBackend,
    ) -> None:
        super().__init__(param, name, shard_group)
        self._backend = backend
        self.weight = backend.allocate(self.split.shard_numel, dtype)
        self.weight.write(fragment)
        self.gatherer: Gatherer | None = None
        """Set by the engine's hooks."""
        self._own_class: type = param._zero.shard._own_class if is_placeholder(param) else type(param)
        self._unshard_count = 0
        param.__class__ = self._own_class
        param._zero = _Link(self)
        param.ds_shape, param.ds_numel = self.shape, self.split.numel
        self.present_as(dtype, shard_group.device)

    def present_as(self, dtype: torch.dtype, device: torch.device) -> None:
        """Set the placeholder's dtype and device. Under `zero.Init` they are those that the parameter was made with."""
        nan = torch.full((), torch.nan if dtype.is_floating_point else 0, dtype=dtype, device=device)
        torch._C._set_throw_on_mutable_data_ptr(nan)
        self.placeholder_data = nan.expand(self.shape)
        if not self.unsharded:
            self.param.__class__ = self._own_class
            self._become_placeholder()

    @property
    def unsharded(self) -> bool:
        return self._unshard_count > 0

    def unshard(self, full: Tensor) -> None:
        """Make the parameter an ordinary tensor with these values, until the matching `reshard`."""
        self._unshard_count += 1
        if self._unshard_count == 1:
            self.param.__class__ = self._own_class
            self.param.data = full

    def reshard(self) -> None:
        self._unshard_count -= 1
        if self._unshard_count == 0:
            self._become_placeholder()

    def make_plain(self, full: Tensor | None = None) -> Tensor:
        """Stop partitioning the parameter, and return its values. Without `full` it gathers them. Collective."""
        param: Any = self.param
        if full is None:
            (full,) = gather_full([(self, self.weight)])
        full = full.to(self.placeholder_data.device, self.placeholder_data.dtype)
        param.__class__ = self._own_class
        param.data = full
        del param._zero, param.ds_shape, param.ds_numel
        self.unregister()
        return full

    def copy_of_param(self) -> Tensor:
        """A new partitioned parameter with the same values. Each rank copies its own shard, without communication."""
        param = torch.nn.Parameter(self.placeholder_data, self.param.requires_grad)
        weight = self.weight
        shard = PartitionedShard(param, self.name, self.shard_group, weight.read(), weight.dtype, self._backend)
        shard.dp_group = self.dp_group
        return param

    def _become_placeholder(self) -> None:
        self.param.data = self.placeholder_data
        self.param.__class__ = _intercepting(self._own_class)


def is_placeholder(value: object) -> bool:
    return "_is_placeholder" in vars(type(value))


class _Link:
    """A parameter's reference to its shard, which keeps the shard alive."""

    def __init__(self, shard: PartitionedShard) -> None:
        self.shard = shard

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a gathered parameter is pickled as an ordinary one


@cache
def _intercepting(own_class: type) -> type:
    members = {
        "_is_placeholder": True,
        "ds_id": property(lambda self: id(self._zero.shard)),
        "ds_status": property(lambda self: ZeroParamStatus.NOT_AVAILABLE),
        "__torch_function__": classmethod(_intercept),
        "__repr__": lambda self: f"Partitioned parameter of shape {tuple(self.shape)} and dtype {self.dtype}",
        "__reduce_ex__": lambda self, protocol: _refuse(self._zero.shard, "saving it"),
        "__deepcopy__": _deepcopy,
    }
    return type(own_class.__name__, (own_class,), members)


def _deepcopy(placeholder: Tensor, memo: dict[int, Any]) -> Any:
    shard = shard_of_placeholder(placeholder)
    if shard.owner is not None or placeholder is not shard.param:
        return _refuse(shard, "copying it")
    if not active_inits:  # PEFT copies the modules in `modules_to_save`
        return shard.copy_of_param() if shard._own_class is torch.nn.Parameter else _refuse(shard, "copying it")
    active_inits[-1].make_plain([shard], [])  # models clone layers, as nn.TransformerEncoder does
    clone = copy.deepcopy(placeholder, memo)
    active_inits[-1].track(clone)
    return clone


def _intercept(cls: type, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
    kwargs = kwargs or {}
    name = getattr(func, "__name__", "")
    if name in ("__get__", "__set__"):
        attribute = func.__self__.__name__  # type: ignore[attr-defined]
        if attribute not in _VALUE_PROPERTIES:
            return _unintercepted(func, args, kwargs)
        if name == "__set__" and args[1] is args[0]:  # Module.to, when there is nothing to convert
            return None
        name = attribute if name == "__get__" else "data="
    if name in _METADATA:
        return _unintercepted(func, args, kwargs)
    if name in ("grad", "backward"):  # these name parameters as the inputs of a derivative, and need no values
        return _call_with(lambda param: _unintercepted(get_gradient_edge, (param,), {}), func, args, kwargs)
    if name in _CONVERSIONS:
        converted = _convert_without_values(func, args, kwargs)
        if converted is not None:
            return converted

    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    shards = list(dict.fromkeys(shard_of_placeholder(tensor) for tensor in tensors if is_placeholder(tensor)))
    if not shards:
        raise PartitionedParameterError(f"{name} got a partitioned parameter inside an object. Pass it in a list.")
    gatherer = shards[0].gatherer
    if shards[0].owner is None and active_inits and (name == "data_ptr" or name not in _MEMORY):
        active_inits[-1].make_plain(shards, tensors)
        return _call_with(lambda view: shard_of_placeholder(view).param.detach(), func, args, kwargs)
    # One rank may log or save alone, through `data` or `detach`. That must raise, and not start a gather.
    differentiable = name not in ("data", "detach", *_MEMORY) and any(shards[0].param is tensor for tensor in tensors)
    if gatherer is not None and gatherer.can_gather(differentiable and name != "data="):
        # Unlike `data`, `detach` shares the version counter, by which the fetcher notices writes.
        if name == "data":
            return gatherer.gather_for_op(args[0]).detach()
        if name != "data=":
            return _call_with(partial(gatherer.gather_for_op, needs_memory=name in _MEMORY), func, args, kwargs)
        if _can_replace(shards[0], args[1]):
            gatherer.gather_for_op(args[0]).detach().copy_(args[1].detach())
            return None
    return _without_gather(name, shards[0], func, args, kwargs)


def _without_gather(name: str, shard: PartitionedShard, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    if name in _MEMORY and name != "data_ptr":
        return _unintercepted(func, args, kwargs)
    if name in ("data", "detach"):
        # state_dict() comes here for every parameter, also when its caller wants only the gathered ones.
        view: Any = shard.placeholder_data.detach()
        view._zero = args[0]._zero
        view.__class__ = _intercepting(Tensor)
        return view
    if name in _CONVERSIONS and _probe(func, args, kwargs).dtype == shard.placeholder_data.dtype:
        return args[0]  # `module.cpu()`, as Lightning calls after training: the config decides where shards are stored
    if name in ("copy_", "data=") and isinstance(args[1], Tensor) and not is_placeholder(args[1]):
        source = args[1]
        if name == "copy_" or _can_replace(shard, source):
            shard.assign(source.expand(shard.shape))  # load_state_dict: each rank needs only its own fragment
            return args[0] if name == "copy_" else None
    return _refuse(shard, name)


def _can_replace(shard: PartitionedShard, source: Any) -> bool:
    return isinstance(source, Tensor) and (source.shape, source.dtype) == (shard.shape, shard.weight.dtype)


def _convert_without_values(func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """The result of `param.to(...)` if that changes nothing, or of `x.to(param)`; otherwise None."""
    probes = _emptied(args)
    if not is_placeholder(args[0]):
        return _unintercepted(func, probes, kwargs)
    result = _unintercepted(func, probes, kwargs)
    return args[0] if result is probes[0] else result if isinstance(result, str) else None


def _probe(func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """The result of a conversion on an empty tensor like the placeholder."""
    return _unintercepted(func, _emptied(args), kwargs)


def _emptied(args: Any) -> list[Any]:
    return [_unintercepted(Tensor.new_empty, (arg, 0), {}) if is_placeholder(arg) else arg for arg in args]


def _call_with(values_of: Callable[[Tensor], Any], func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    args, kwargs = tree_map(lambda leaf: values_of(leaf) if is_placeholder(leaf) else leaf, (args, kwargs))
    return func(*args, **kwargs)


def _unintercepted(func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    with torch._C.DisableTorchFunctionSubclass():
        return func(*args, **kwargs)


def shard_of_placeholder(placeholder: Any) -> PartitionedShard:
    shard: PartitionedShard = placeholder._zero.shard
    return shard


def _refuse(shard: PartitionedShard, action: str) -> NoReturn:
    if action in _CONVERSIONS:
        hint = "Set the dtype in the config."
    elif shard.owner is None:
        hint = (
            "If this code builds or changes the model, as get_peft_model does, move it inside zero.Init. Otherwise "
            "call initialize first, or on every rank use `with runtime.zero.GatheredParameters(params):`."
        )
    else:
        hint = (
            "On every rank, use `with runtime.zero.GatheredParameters(params):` around this code, "
            "or take a full copy with engine.consolidated_state_dict()."
        )
    raise PartitionedParameterError(
        f"{shard.name} {tuple(shard.shape)} is partitioned across ranks, and {action} needs all of its values. {hint}"
    )
