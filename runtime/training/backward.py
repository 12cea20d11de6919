"""Notices when a backward that reaches an engine's parameters starts and ends, whoever started it.

There are three kinds: `engine.backward(loss)`, a plain `loss.backward()`, and another engine's `backward` whose graph
includes this model, as in a GAN.
"""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..errors import PhaseError
from ..sharding.hooks import after_backward, autograd_is_running
from .loss_scaler import LossScaler


class Listener(Protocol):
    def begin_backward(self, root: Any, from_other_engine: bool) -> None:
        """`root` is the autograd node that the backward reached first, or None if that is not known."""

    def end_backward(self, completed: bool) -> None: ...


_engine_backward: list["BackwardTracker"] = []
"""While `engine.backward` runs: that engine's tracker, then those of the other engines that it has reached."""
_scaled_by: list["BackwardTracker"] = []
"""While a plain backward runs: the trackers whose `scale` was applied to the loss."""


class BackwardTracker:
    def __init__(self, listener: Listener, scaler: LossScaler, accumulation: int) -> None:
        self._listener = listener
        self._scaler = scaler
        self._accumulation = accumulation
        self._running = False
        self._factor = 1.0  # for the gradients of the backward that is running
        self._end_is_queued = False
        self._root: Any = None

    def run(self, loss: Tensor, more_roots: Callable[[], list[Tensor]], retain_graph: bool) -> None:
        """`engine.backward`. The loss is already divided by the accumulation count."""
        outer, completed = _engine_backward[:], False
        self._begin(loss.grad_fn, 1.0, from_other_engine=False)
        _engine_backward[:] = [self]
        try:
            roots = more_roots()
            grads = [None, *(root.detach() for root in roots)]
            torch.autograd.backward([loss * self._scaler.scale, *roots], grads, retain_graph)
            completed = True
        finally:
            reached, _engine_backward[:] = _engine_backward[:], outer
            for tracker in reversed(reached):
                tracker._end(completed)

    def scale(self, loss: Tensor) -> Tensor:
        scaled = loss * self._scaler.scale
        if scaled.requires_grad:
            scaled.register_hook(self._on_scaled_loss)  # type: ignore[no-untyped-call]
        return scaled

    def watch_outputs(self, output: Any) -> None:
        """A parameter's hook may run in the inner backward of a reentrant checkpoint, which ends too early."""
        for tensor in tree_leaves(output):
            if isinstance(tensor, Tensor) and tensor.grad_fn is not None:
                tensor.register_hook(self._on_output_gradient)  # type: ignore[no-untyped-call]

    def on_gradient(self, grad: Tensor | None) -> Tensor | None:
        """The hook for a gradient that is about to be accumulated. Returns the gradient to use instead, if any."""
        if (self._running and self._factor == 1) or not is_accumulating():
            return None
        if not self._running and _engine_backward:
            self._begin(None, self._scaler.scale / _engine_backward[0]._scaler.scale, from_other_engine=True)
            _engine_backward.append(self)
        elif not self._running:
            self._begin(self._root, self._scaler.scale / self._applied_scale() / self._accumulation, False)
            self._queue_end()
        return None if grad is None or self._factor == 1 else grad * self._factor

    def recover(self) -> None:
        """End a plain backward that raised, and so never ran its callbacks."""
        if not autograd_is_running():
            _scaled_by.clear()
            self._end(completed=False)

    def _applied_scale(self) -> float:
        if _scaled_by:
            return (self if self in _scaled_by else _scaled_by[0])._scaler.scale
        if self._scaler.dynamic or self._scaler.scale != 1:
            raise PhaseError("fp16 needs a scaled loss. Call engine.backward(loss) or engine.scale(loss).backward().")
        return 1.0

    def _on_scaled_loss(self, _: Tensor) -> None:
        _scaled_by.append(self)
        after_backward(_scaled_by.clear)

    def _on_output_gradient(self, _: Tensor) -> None:
        if not _engine_backward and not self._end_is_queued:
            self._root = torch._C._current_autograd_node()
            self._queue_end()

    def _queue_end(self) -> None:
        if not self._end_is_queued:
            self._end_is_queued = True
            after_backward(self._end)

    def _begin(self, root: Any, factor: float, from_other_engine: bool) -> None:
        self._listener.begin_backward(root, from_other_engine)
        self._running, self._factor = True, factor

    def _end(self, completed: bool = True) -> None:
        self._end_is_queued, self._root = False, None
        if self._running:
            self._running = False
            self._listener.end_backward(completed)


def is_accumulating() -> bool:
    """In a parameter's hook: False under `torch.autograd.grad`, which runs the hook but leaves `param.grad` alone."""
    try:
        return bool(torch._C._will_engine_execute_node(torch._C._current_autograd_node()))
    except RuntimeError:
        return False
