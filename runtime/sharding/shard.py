"""One parameter as one rank holds it.

Note [Terms]
- *shard*: a parameter of n elements is flattened and cut into one piece of ceil(n / ranks) elements for each rank.
  Its weight, master weight, gradient and optimizer states are all cut the same way. In stage 0 nothing is cut.
  With *hybrid sharding*, the data-parallel ranks form equal groups, and each group holds all shards.
- *fragment*: a shard without the padding at its end.
- *full* tensor: all n elements, in the parameter's shape.
- *master*: the shard that the optimizer updates. In a 16-bit run it is an fp32 copy of the weight's shard.
- *replicated* parameter: every rank holds the full weight. That is all parameters below stage 3, and small ones in it.
- *partitioned* parameter: a rank holds only its shard of the weight. See `partitioned.py`.
"""

import weakref
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor

from ckptsvc.catalog import partition_numel

from ..accelerator import Wait
from ..collectives import Collectives, batches
from ..memory import scratch
from ..offload import FlatBuffer, MemoryBuffer
from .divergence import explaining_failure

_FIRST_GETTER_TAG = 1 << 24  # above the tags of forward and backward, so that gloo never mixes the two
_SHARDS: "weakref.WeakValueDictionary[int, Shard]" = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class Split:
    """Where a rank's shard lies in a flattened parameter: elements `start` to `stop`, then padding."""

    numel: int
    ranks: int
    rank: int
    replicas: int = 1
    """With hybrid sharding, the ranks that hold this same shard. It is padded so that each can save an equal part."""

    @classmethod
    def of(cls, tensor: Tensor, group: Collectives) -> "Split":
        return cls(tensor.numel(), group.size, group.rank, group.replicas)

    @cached_property
    def shard_numel(self) -> int:
        return partition_numel(self.numel, self.ranks * self.replicas) * self.replicas

    @property
    def start(self) -> int:
        return min(self.rank * self.shard_numel, self.numel)

    @property
    def stop(self) -> int:
        return min(self.start + self.shard_numel, self.numel)

    @property
    def fragment_numel(self) -> int:
        return self.stop - self.start

    def fragment_of(self, full: Tensor) -> Tensor:
        return full.detach().reshape(-1)[self.start : self.stop]


class Shard:
    """This rank's shard of one parameter's weight, master, gradient and optimizer states."""

    partitioned: ClassVar[bool]
    weight: FlatBuffer
    """The shard of the weight that the model computes with."""

    def __init__(self, param: Tensor, name: str, shard_group: Collectives) -> None:
        self.param = param
        self.name = name
        self.shape = param.shape
        self.split = Split.of(param, shard_group)
        self.shard_group = shard_group
        """The ranks that the parameter is cut across."""
        self.dp_group = shard_group
        """All data-parallel ranks."""
        self.owner: object | None = None
        """The `ShardedModel` of the parameter. None before `initialize` and after `engine.destroy`."""
        self.master: FlatBuffer | None = None
        """None for a frozen parameter. It is `weight` itself where no separate copy is needed."""
        self.grad: FlatBuffer | None = None
        self.has_grad = False
        self.state: dict[str, FlatBuffer] = {}
        """Optimizer states with a value for each element. Empty until the parameter's first update."""
        self.scalars: dict[str, Any] = {}
        """The optimizer's other states, such as `step`, which are the same on every rank."""
        self.data_accesses = 0
        """Counts uses of an unsharded parameter's `data`, as a write through it does not move the version counter."""
        _SHARDS[id(param)] = self

    def __repr__(self) -> str:
        return f"<Shard of {self.name} {tuple(self.shape)}, elements {self.split.start}:{self.split.stop}>"

    @property
    def version(self) -> int:
        """Grows when the parameter may have been changed in place."""
        with torch._C.DisableTorchFunctionSubclass():  # much faster than a placeholder's `__torch_function__`
            return self.param._version + self.data_accesses

    @property
    def unsharded(self) -> bool:
        """Whether this is a partitioned parameter that holds its full values at the moment."""
        return False

    def shaped(self, gathered: Tensor) -> Tensor:
        """A view of all ranks' shards in the parameter's shape."""
        return (gathered if gathered.numel() == self.split.numel else gathered[: self.split.numel]).view(self.shape)

    def assign(self, full: Tensor) -> None:
        """Set weight and master from a full tensor that is the same on every rank."""
        if not self.partitioned or self.unsharded:
            self.param.data.copy_(full.detach())
        self.assign_fragment(self.split.fragment_of(full))

    def assign_fragment(self, values: Tensor, start: int = 0) -> None:
        """Set part of this rank's weight and master. Other ranks see it after `ShardedModel.gather_replicas`."""
        self.weight.write(values, start)
        if self.unsharded:
            self.param.data.view(-1)[self.split.start + start :][: values.numel()].copy_(values)
        if self.master is not None and self.master is not self.weight:
            self.master.write(values, start)

    def copy_edits(self, full: Tensor) -> None:
        """Set weight and master from an edited full weight. Unchanged elements keep the master's higher precision."""
        if full.shape != self.shape:
            raise ValueError(
                f"{self.name} was resized from {tuple(self.shape)} to {tuple(full.shape)} while it was gathered. "
                "Resize parameters under zero.Init, before initialize."
            )
        edited = self.split.fragment_of(full)
        self.weight.write(edited)
        if self.master is not None and self.master is not self.weight:
            master = self.master.read(0, self.split.fragment_numel)
            edited = edited.to(master.device)
            self.master.write(torch.where(master.to(self.weight.dtype) == edited, master, edited))

    def sync_from_param(self, master: bool = True) -> None:
        """Copy a script's changes to a replicated parameter into `weight` and, if `master`, into the master."""

    def unregister(self) -> None:
        del _SHARDS[id(self.param)]


class ReplicatedShard(Shard):
    partitioned = False

    def __init__(self, param: Tensor, name: str, shard_group: Collectives, full: Tensor, dtype: torch.dtype) -> None:
        super().__init__(param, name, shard_group)
        size = self.split.shard_numel
        self.replica = torch.zeros(size * self.split.ranks, dtype=dtype, device=shard_group.device)
        """All ranks' shards of the weight. The parameter and `weight` are views of it."""
        self.weight = MemoryBuffer(self.replica.narrow(0, self.split.rank * size, size))
        param.data = self.shaped(self.replica).copy_(full.detach())

    def sync_from_param(self, master: bool = True) -> None:
        if not self.split.numel:
            return
        if self.param.data_ptr() != self.replica.data_ptr():
            found = (self.param.shape, self.param.dtype, self.param.device)
            if found != (self.shape, self.replica.dtype, self.replica.device):
                raise RuntimeError(
                    f"{self.name} changed its shape, dtype or device after initialize. Make such changes before it."
                )
            self.param.data = self.shaped(self.replica).copy_(self.param.detach())
        if master and self.master is not None and self.master is not self.weight:
            # The values are compared, because a write through `param.data` leaves no other trace.
            stored = self.master.read(0, self.split.fragment_numel).to(self.replica.device, self.weight.dtype)
            if not torch.equal(stored, self.split.fragment_of(self.param)):
                self.copy_edits(self.param)


def shard_of(param: Tensor) -> Shard | None:
    return _SHARDS.get(id(param))


def start_gather(shards: Sequence[FlatBuffer], group: Collectives, tag: int = 0) -> tuple[list[Tensor], Wait]:
    """Start an all-gather of each buffer into a new flat tensor on the compute device."""
    outputs = [scratch(shard.numel * group.size, shard.dtype, group.device) for shard in shards]

    def copy_in() -> None:
        for shard, output in zip(shards, outputs, strict=True):
            shard.copy_into(output.narrow(0, group.rank * shard.numel, shard.numel))

    return outputs, group.all_gather(outputs, tag, prepare=copy_in)


def gather_full(items: Sequence[tuple[Shard, FlatBuffer]], what: str = "weight") -> Iterator[Tensor]:
    """The full tensor of each buffer, gathered a bucket at a time. All shards must have the same `shard_group`."""
    if not items:
        return
    group = items[0][0].shard_group
    for batch in batches(items, lambda item: item[0].split.numel, group.bucket_limit):
        names = [shard.name for shard, _ in batch]
        call = " ".join([what, *names])
        with explaining_failure(f"gathering the {what} of", names):
            group.wait_for_all_ranks(call)
            tag = _FIRST_GETTER_TAG + zlib.crc32(call.encode()) % _FIRST_GETTER_TAG
            outputs, wait = start_gather([buffer for _, buffer in batch], group, tag)
            wait()
        yield from (shard.shaped(output) for (shard, _), output in zip(batch, outputs, strict=True))
