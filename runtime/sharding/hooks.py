"""Stage 3: gathers each module's parameters for its forward and backward, and other parameters when they are used."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo

from ..errors import ConfigError
from .fetcher import Fetcher
from .leaf_modules import parameters_to_gather, z3_leaf_module
from .markers import MarkerChain
from .partitioned import PartitionedShard, is_placeholder, shard_of_placeholder
from .saved_tensors import SavedWeights
from .shard import Shard, shard_of

NO_COMPILE = "torch.compile cannot trace stage 3's gathers. Use stage 2, or do not compile the model."


@dataclass
class _Call:
    """A module whose forward is running."""

    module: nn.Module
    saved_tensor_hooks: AbstractContextManager[Any]
    held: list[PartitionedShard] = field(default_factory=list)
    marked: list[PartitionedShard] = field(default_factory=list)  # those of `held` that have a start marker
    first_node: int = 0  # the sequence number of the first autograd node that the forward itself may create


class _Held(NamedTuple):
    full: Tensor
    param_class: type


class GatherHooks:
    def __init__(self, root: nn.Module, fetcher: Fetcher, before_forward: Callable[[nn.Module], bool]) -> None:
        self.fetcher = fetcher
        self.used: set[Shard] = set()
        """The parameters that were gathered since the last micro-batch ended."""
        self._before_forward = before_forward
        self.saved_weights = SavedWeights(fetcher, self.values_in_backward)
        self._calls: list[_Call] = []
        self._held: dict[PartitionedShard, _Held] = {}
        self._held_for_backward: dict[PartitionedShard, None] = {}
        self._chain = self._last_forward = MarkerChain(fetcher.device)
        self._in_backward = False
        self._maybe_alone = False  # in a forward that other ranks may not run, which must not affect later gathers
        self._awaits_backward = False  # between a training forward and its backward
        self._shards = _partitioned(root.parameters())
        self._modules = [module for module in root.modules() if not isinstance(module, torch.jit.ScriptModule)]
        self._handles = []
        for shard in self._shards:
            shard.gatherer = self
        for module in self._modules:
            if _partitioned(module._parameters.values()):
                module._parameters = _GatherOnAccess(module._parameters, self._on_access)
            self._handles += [
                module.register_forward_pre_hook(_ModuleHook(self._pre_forward), prepend=True),
                module.register_forward_hook(_ModuleHook(self._post_forward), always_call=True),
            ]

    def remove(self) -> None:
        self.end_micro_batch()
        for handle in self._handles:
            handle.remove()
        for module in self._modules:
            if isinstance(module._parameters, _GatherOnAccess):
                module._parameters = dict(module._parameters)
        for shard in self._shards:
            shard.gatherer = None

    def can_gather(self, differentiable: bool) -> bool:
        """Whether every rank can be expected to be running this same code, as a gather requires."""
        builds_loss = (differentiable and torch.is_grad_enabled()) or _inside_autograd_function()
        return bool(self._calls) or autograd_is_running() or (self._awaits_backward and builds_loss)

    def gather_for_op(self, placeholder: Tensor, needs_memory: bool = False) -> Tensor:
        """The values of a parameter that is used outside its own module. `needs_memory` keeps its address valid."""
        shard = shard_of_placeholder(placeholder)
        if self._calls:
            self._hold_for_call([shard])
        elif needs_memory or (_inside_autograd_function() and not autograd_is_running()):
            self._hold_for_backward([shard])
        else:
            full = self.values_in_backward(shard)
            attach: Any = _AttachGradient.apply
            return attach(placeholder, full) if placeholder.requires_grad and torch.is_grad_enabled() else full
        return shard.param if placeholder is shard.param else shard.param.detach()

    def begin_backward(self) -> list[Tensor]:
        """Returns further roots for the backward, which run the last forward's markers whatever the loss depends on."""
        self._in_backward = True
        self.fetcher.begin_pass("backward")
        return [] if self._last_forward.head is None else [self._last_forward.head]

    def end_micro_batch(self) -> None:
        self._end_backward()
        self._chain = self._last_forward = MarkerChain(self.fetcher.device)
        self._awaits_backward = False
        self.used = set()

    def unwind(self) -> None:
        """Reshard the modules whose forward was interrupted. torch runs no forward hooks after a KeyboardInterrupt."""
        while self._calls:
            self._post_forward(self._calls[-1].module)

    def _pre_forward(self, module: nn.Module, args: Any) -> None:
        if not self._calls:
            self._chain = MarkerChain(self.fetcher.device)
            if autograd_is_running():  # an activation checkpoint is recomputing
                self._join_backward()
            else:
                self._end_backward()  # one that raised never ended
                self._last_forward = self._chain
                self._maybe_alone = not self._before_forward(module)
                self.fetcher.begin_pass(None if self._maybe_alone else module)
                self._awaits_backward = self._awaits_backward or torch.is_grad_enabled()
        call = _Call(module, self.saved_weights.scope())
        call.saved_tensor_hooks.__enter__()
        self._calls.append(call)
        if shards := _partitioned(parameters_to_gather(module)):
            self._hold_for_call(shards, recompute=self.saved_weights.are_delegated())
        call.first_node = torch._C._autograd._get_sequence_nr()

    def _post_forward(self, module: nn.Module, args: Any = None, output: Any = None) -> Any:
        if not self._calls or self._calls[-1].module is not module:  # an earlier hook raised before `_pre_forward`
            return None
        call = self._calls.pop()
        needed = self._needed_in_backward(call)
        call.saved_tensor_hooks.__exit__(None, None, None)
        self._release(call.held)
        if call.marked:
            self._chain.add(partial(self._pre_backward, needed))
        if self._calls:
            return None
        if not self._in_backward:
            self._maybe_alone = False
            self.fetcher.end_pass()
        return self._chain.attach_to(output)

    def _needed_in_backward(self, call: _Call) -> list[PartitionedShard]:
        """This must not depend on which weights this rank saved for backward: other ranks may have saved others."""
        if not call.marked or self.saved_weights.are_delegated():  # a checkpoint's recomputation gathers them itself
            return []
        if type(call.module).forward is nn.Embedding.forward:
            return []
        has_graph = torch._C._autograd._get_sequence_nr() > call.first_node
        trains = any(shard.param.requires_grad for shard in call.marked)
        return call.marked if has_graph or trains or z3_leaf_module(call.module) else []

    def _pre_backward(self, shards: list[PartitionedShard]) -> None:
        self._join_backward()
        self._hold_for_backward(shards)

    def _post_backward(self, shards: Iterable[PartitionedShard]) -> None:
        held = [shard for shard in shards if shard in self._held_for_backward]
        for shard in held:
            del self._held_for_backward[shard]
        self._release(held)

    def _join_backward(self) -> None:
        """Take part in a backward that this model's engine did not start."""
        if not self._in_backward and not self._calls:
            self.begin_backward()
            after_backward(self._end_backward)

    def _end_backward(self) -> None:
        self.unwind()
        self._post_backward(list(self._held_for_backward))
        if self._in_backward:
            self._in_backward = False
            self.fetcher.end_pass()

    def _on_access(self, param: Tensor) -> None:
        if self._calls and shard_of_placeholder(param).gatherer is self:
            self.gather_for_op(param)

    def _hold_for_call(self, shards: list[PartitionedShard], recompute: bool = False) -> None:
        call, new = self._calls[-1], self._hold(shards)
        call.held += new
        trained = [shard.param for shard in new if shard.param.requires_grad]
        if (new or recompute) and self._chain.add(partial(self._post_backward, new), trained, recompute):
            call.marked += new

    def _hold_for_backward(self, shards: list[PartitionedShard]) -> None:
        self._held_for_backward |= dict.fromkeys(self._hold(shards))

    def _hold(self, shards: list[PartitionedShard]) -> list[PartitionedShard]:
        """Unshard those that are not held yet, and return them."""
        new = [shard for shard in shards if shard not in self._held]
        for shard, full in zip(new, self.fetcher.acquire(new) if new else (), strict=True):
            shard.unshard(full)
            self._held[shard] = _Held(full, type(shard.param))
            shard.param.__class__ = _watching(type(shard.param))
        if not self._maybe_alone:
            self.used.update(new)
        return new

    def _release(self, shards: Sequence[PartitionedShard]) -> None:
        for shard in shards:
            full, shard.param.__class__ = self._held.pop(shard)
            if shard.param.data_ptr() != full.data_ptr() and shard.param.shape == full.shape:
                full.copy_(shard.param.detach())  # the module assigned to `data`, as a norm constraint does
            shard.reshard()
        for shard in shards:
            self.fetcher.release(shard)

    def values_in_backward(self, shard: PartitionedShard) -> Tensor:
        """The full weight, gathered for this one use unless it is held."""
        if shard in self._held:
            return self._held[shard].full.detach()
        (full,) = self.fetcher.acquire([shard])
        self.fetcher.release(shard)
        self.used.add(shard)
        return full.detach()


def autograd_is_running() -> bool:
    return torch._C._current_graph_task_id() != -1


def after_backward(callback: Callable[[], None]) -> None:
    """Call `callback` when the backward that is running ends without an error."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def _inside_autograd_function() -> bool:
    """The forward of a custom Function turns off forward-mode gradients as well, which `no_grad` does not."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def _partitioned(params: Iterable[Tensor | None]) -> list[PartitionedShard]:
    shards = (shard_of(param) for param in params if param is not None)
    return list(dict.fromkeys(shard for shard in shards if isinstance(shard, PartitionedShard)))


class _GatherOnAccess(dict[str, Any]):
    """A module's `_parameters`. In a forward, `module.weight` gathers the weight, because it may be passed to C++."""

    def __init__(self, parameters: dict[str, Any], on_access: Callable[[Tensor], None]) -> None:
        super().__init__(parameters)
        self._on_access = on_access

    def __getitem__(self, name: str) -> Any:
        param = super().__getitem__(name)
        if is_placeholder(param):
            self._on_access(param)
        return param

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (), None, None, iter(self.items())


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

    def __init__(self, action: Callable[..., Any] | None = None) -> None:
        self._action = action

    def __call__(self, *arguments: Any) -> Any:
        if self._action is None:
            return None
        if torch.compiler.is_compiling():
            _refuse_compile()
        return self._action(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return _ModuleHook, ()


@_disable_dynamo  # or the compiler would take the error for a reason to run the hook uncompiled
def _refuse_compile() -> None:
    raise ConfigError(NO_COMPILE)


@cache
def _watching(own_class: type) -> type:
    """A parameter class that counts a use of `data` as a change, since a write through it moves no version counter."""
    plain: Any = Tensor.data

    def data(param: Tensor) -> Any:
        if (shard := shard_of(param)) is not None:
            shard.data_accesses += 1
        return plain.__get__(param)

    return type(own_class.__name__, (own_class,), {"data": property(data, plain.__set__)})
