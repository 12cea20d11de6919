"""Stage 3: autograd nodes that make every rank's backward do the same gathers and reductions, in the same order.

Ranks that call the same modules can still build different graphs. One may slice a weight more often than another,
skip an expert, or leave an output out of its loss. So backward is not driven by the real graph, but by a chain of
*markers*: nodes without data that forward adds when a module starts and ends. Autograd runs nodes in the reverse order
of their creation, so a module's real nodes run between its two markers.

The start marker also has an edge to each of the module's parameters. Their gradient hooks therefore run right after
it on every rank, with None on a rank that did not use the parameter.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor


class MarkerChain:
    """The markers of one forward pass."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.head: Tensor | None = None
        """An empty tensor. A backward from it runs all markers."""

    def add(self, action: Callable[[], None], params: Sequence[Tensor] = (), recompute: bool = False) -> bool:
        """Have backward call `action` at this point. Returns False if no graph is being recorded.

        With `recompute`, the marker makes an enclosing activation checkpoint run its forward again, also on a rank
        whose loss does not depend on it.
        """
        if not torch.is_grad_enabled() or torch._C._are_functorch_transforms_active():
            return False
        if self.head is None:
            self.head = torch.empty(0, dtype=torch.float32, device=self._device, requires_grad=True)
        marker: Any = _Marker
        self.head = marker.apply(action, recompute, self.head, *params)
        return True

    def attach_to(self, output: Any) -> Any:
        """A module's output, changed so that a backward from it also runs the markers."""
        if self.head is None or not torch.is_grad_enabled():
            return output
        if isinstance(output, Tensor):
            return self.attach_to([output])[0]
        items = dict(
            output if isinstance(output, dict) else enumerate(output) if isinstance(output, tuple | list) else ()
        )
        tensors = {key: item for key, item in items.items() if _can_alias(item)}
        # An alias of the logits beside a loss would not be in the loss's graph, so `logits.retain_grad()` would fail.
        inner = _ancestors_among([tensor.grad_fn for tensor in tensors.values()])
        attach: Any = _Attach
        aliases = {
            key: attach.apply(tensor, self.head) for key, tensor in tensors.items() if tensor.grad_fn not in inner
        }
        if isinstance(output, dict | list):
            for key, alias in aliases.items():
                output[key] = alias
        elif aliases:
            return getattr(output, "_make", type(output))((items | aliases).values())
        return output


class _Marker(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, action: Callable[[], None], recompute: bool, previous: Tensor, *params: Tensor) -> Tensor:
        ctx.action, ctx.recompute = action, recompute
        if recompute:
            ctx.save_for_backward(previous)
        return previous.new_empty(0)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.recompute:
            ctx.recompute = False  # the saved tensor is freed, but a later backward may run the chain again
            _ = ctx.saved_tensors
        ctx.action()
        return None, None, grads[0], *(None for _ in ctx.needs_input_grad[3:])


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, head: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.head_grad = torch.empty_like(head)
        return output.detach()  # not a view, so it may be changed in place

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor]:
        return grads[0], ctx.head_grad


def _can_alias(item: Any) -> bool:
    return type(item) is Tensor and item.grad_fn is not None and item.layout is torch.strided and not item.is_nested


def _ancestors_among(nodes: Iterable[Any]) -> set[Any]:
    """Those of `nodes` that another of them was computed from."""
    wanted = set(nodes)
    if len(wanted) < 2:
        return set()
    oldest = min(node._sequence_nr() for node in wanted)
    seen: set[Any] = set()
    pending = list(wanted)
    while pending:
        for parent, _ in pending.pop().next_functions:
            if parent is not None and parent not in seen and parent._sequence_nr() >= oldest:
                seen.add(parent)
                pending.append(parent)
    return seen & wanted
