"""Stage 3: keeps autograd from holding gathered weights between forward and backward.

Where autograd would save a view of a weight, it saves a description of the view. Backward then makes the same view
of the weight, which has been gathered again.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from .fetcher import Fetcher
from .partitioned import PartitionedShard, is_placeholder, shard_of_placeholder


class _WeightView(NamedTuple):
    shard: PartitionedShard
    size: torch.Size
    stride: tuple[int, ...]
    offset: int


class _Activation(NamedTuple):
    tensor: Tensor
    version: int


class SavedWeights:
    def __init__(self, fetcher: Fetcher, gather: Callable[[PartitionedShard], Tensor]) -> None:
        self._fetcher = fetcher
        self._gather = gather

    def are_delegated(self) -> bool:
        """Inside `scope`: whether other hooks, such as an activation checkpoint's, get the saved tensors."""
        active = torch._C._autograd._top_saved_tensors_default_hooks(False)
        return active is not None and isinstance(active[0], _PackAlias)

    def scope(self) -> AbstractContextManager[Any]:
        """The context for any code that computes with gathered weights."""
        active = torch._C._autograd._top_saved_tensors_default_hooks(False)
        if active is None:
            return saved_tensors_hooks(self.pack, self.unpack)
        pack, unpack = active
        if isinstance(pack, _PackAlias) or getattr(pack, "__self__", None) is self:
            return nullcontext()
        # Only the innermost hooks run, and these (activation checkpointing, for one) must see every tensor.
        return saved_tensors_hooks(_PackAlias(pack), unpack)

    def pack(self, tensor: Tensor) -> Any:
        if is_placeholder(tensor):
            return tensor  # a custom Function can save a parameter that nothing has gathered
        shard = self._fetcher.shard_viewed_by(tensor)
        if shard is not None:
            return _WeightView(shard, tensor.shape, tensor.stride(), int(tensor.storage_offset()))
        return _Activation(tensor.detach(), tensor._version)

    def unpack(self, saved: Any) -> Tensor:
        if isinstance(saved, _Activation):
            if saved.tensor._version != saved.version:  # hooks switch off autograd's own check
                raise RuntimeError(
                    f"A tensor of shape {tuple(saved.tensor.shape)} that is needed for gradient computation has been "
                    "modified by an inplace operation. Use the out-of-place form of that operation."
                )
            return saved.tensor
        if isinstance(saved, _WeightView):
            return self._gather(saved.shard).as_strided(saved.size, saved.stride, saved.offset)
        return self._gather(shard_of_placeholder(saved))


class _PackAlias:
    """Gives another pack hook a detached view of a parameter, which keeps its values after a reshard."""

    def __init__(self, pack: Callable[[Tensor], Any]) -> None:
        self._pack = pack

    def __call__(self, tensor: Tensor) -> Any:
        return self._pack(tensor.detach() if isinstance(tensor, torch.nn.Parameter) else tensor)
