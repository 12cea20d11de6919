"""Stage 3: gathers each module's parameters around its forward, and any other parameter when it is used."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from .fetcher import Fetcher
from .partitioned import PartitionedShard, shard_of_placeholder
from .saved_tensors import SavedWeights
from .shard import Shard, shard_of


@dataclass
class _Call:
    """A module whose forward is running."""

    module: nn.Module
    saving: AbstractContextManager[Any]
    unsharded: dict[PartitionedShard, Tensor] = field(default_factory=dict)
    external: list[Shard] = field(default_factory=list)
    own_classes: dict[Shard, type] = field(default_factory=dict)  # of the parameters that are watched


class _AttachGradient(torch.autograd.Function):
    """A parameter's gathered values, with the gradient flowing back to the parameter."""

    @staticmethod
    def forward(ctx: Any, param: Tensor, full: Tensor) -> Tensor:
        return full.detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return grads[0], None


class _ModuleHook:
    """A hook that does nothing in a copy of the module, so that a gathered model can be copied or pickled."""

    def __init__(self, action: Callable[[nn.Module], None] | None = None) -> None:
        self._action = action

    def __call__(self, module: nn.Module, *_: Any) -> None:
        if self._action is not None:
            self._action(module)

    def __reduce__(self) -> tuple[Any, ...]:
        return _ModuleHook, ()


class GatherHooks:
    def __init__(self, root: nn.Module, fetcher: Fetcher, before_forward: Callable[[], None]) -> None:
        self.fetcher = fetcher
        self._saved = SavedWeights(fetcher)
        self._before_forward = before_forward
        self._calls: list[_Call] = []
        self._in_backward = False
        self._awaits_backward = False  # between a training forward and its backward
        self._shards: dict[nn.Module, list[Shard]] = {}
        self._handles = []
        for module in root.modules():
            own = [shard_of(param) for param in module.parameters(recurse=False)]
            self._shards[module] = [shard for shard in own if shard is not None]
            for shard in own:
                if isinstance(shard, PartitionedShard):
                    shard.gatherer = self
            if not isinstance(module, torch.jit.ScriptModule):
                self._handles += [
                    module.register_forward_pre_hook(_ModuleHook(self._enter), prepend=True),
                    module.register_forward_hook(_ModuleHook(self._leave), always_call=True),
                ]

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()
        for shards in self._shards.values():
            for shard in shards:
                if isinstance(shard, PartitionedShard):
                    shard.gatherer = None

    def can_gather(self, differentiable: bool) -> bool:
        """Whether every rank can be expected to be running this same code, as a gather requires."""
        builds_loss = self._awaits_backward and differentiable and torch.is_grad_enabled()
        return bool(self._calls) or self._in_backward or builds_loss

    def gather_for_op(self, placeholder: Tensor) -> Tensor:
        """The values of a parameter that is used outside its own module."""
        shard = shard_of_placeholder(placeholder)
        (full,) = self.fetcher.acquire([shard])
        if self._calls and shard not in self._calls[-1].external:
            self._calls[-1].external.append(shard)
        else:
            self.fetcher.release(shard)
        attach: Any = _AttachGradient.apply
        return attach(placeholder, full) if placeholder.requires_grad and torch.is_grad_enabled() else full

    @contextmanager
    def backward_pass(self, keep_gathered: Sequence[Shard]) -> Iterator[None]:
        """Run a backward. With `keep_gathered`, those weights are gathered first and no trace is followed."""
        self.fetcher.acquire(keep_gathered)
        self.fetcher.begin_pass(None if keep_gathered else "backward")
        self._in_backward = True
        try:
            yield
        finally:
            self.unwind()
            self._in_backward = self._awaits_backward = False
            for shard in keep_gathered:
                self.fetcher.release(shard)
            self.fetcher.end_pass()

    def unwind(self) -> None:
        """Reshard the modules whose forward was interrupted. torch runs no forward hooks after a KeyboardInterrupt."""
        while self._calls:
            self._leave(self._calls[-1].module)

    def _enter(self, module: nn.Module) -> None:
        if not self._calls and not self._in_backward:
            self._before_forward()
            self.fetcher.begin_pass(module)
            self._awaits_backward = self._awaits_backward or torch.is_grad_enabled()
        call = _Call(module, self._saved.scope())
        call.saving.__enter__()
        self._calls.append(call)
        shard: Shard
        if shards := [shard for shard in self._shards[module] if isinstance(shard, PartitionedShard)]:
            for shard, full in zip(shards, self.fetcher.acquire(shards), strict=True):
                shard.unshard(full)
                call.unsharded[shard] = full
        for shard in self._shards[module]:
            if shard.partitioned or shard.master not in (
                None,
                shard.weight,
            ):  # writes must reach the shard or the master
                own_class = call.own_classes[shard] = type(shard.param)
                shard.param.__class__ = _watching(own_class)

    def _leave(self, module: nn.Module) -> None:
        if not self._calls or self._calls[-1].module is not module:  # an earlier hook raised before `_enter`
            return
        call = self._calls.pop()
        call.saving.__exit__(None, None, None)
        for shard, own_class in call.own_classes.items():
            shard.param.__class__ = own_class
        for shard, full in call.unsharded.items():
            if shard.param.data_ptr() != full.data_ptr() and shard.param.shape == full.shape:
                full.copy_(shard.param.detach())  # the module assigned to `data`, as a norm constraint does
            shard.reshard()
        for shard in (*call.unsharded, *call.external):
            self.fetcher.release(shard)
        if not self._calls and not self._in_backward:
            self.fetcher.end_pass()


@cache
def _watching(own_class: type) -> type:
    """A parameter class that counts a use of `data` as a change, since a write through it moves no version counter."""
    plain: Any = Tensor.data

    def data(param: Tensor) -> Any:
        if (shard := shard_of(param)) is not None:
            shard.data_accesses += 1
        return plain.__get__(param)

    return type(own_class.__name__, (own_class,), {"data": property(data, plain.__set__)})
