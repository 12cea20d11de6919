"""One parameter as one rank holds it.

Note [Layout]: in every stage a parameter of n elements is flattened and cut into rows of
ceil(n / ranks) elements, and rank r owns row r. The row's real elements are the rank's *fragment*;
the rest is padding. Weight, master, gradient and optimizer states are all cut the same way. In
stage 0 each rank is a group of one and so owns everything.

A weight is either *replicated* (whole on every rank, with the row a view of it) or *partitioned*
(only the row exists, and the parameter is a stand-in; see `standin.py`).
"""

import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ckptsvc.catalog import partition_numel

from ..accelerator import Wait
from ..collectives import Collectives, batches
from ..heap import scratch
from ..offload import Cell, MemoryCell, Tier
from . import standin

if TYPE_CHECKING:
    from .model import ShardedModel

_SHARDS: "weakref.WeakValueDictionary[int, Shard]" = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class Split:
    """Where a rank's row lies in a flattened parameter: elements `start` to `stop`, then padding up to `width`."""

    numel: int
    ranks: int
    rank: int

    @property
    def width(self) -> int:
        return partition_numel(self.numel, self.ranks)

    @property
    def start(self) -> int:
        return min(self.rank * self.width, self.numel)

    @property
    def stop(self) -> int:
        return min(self.start + self.width, self.numel)

    @property
    def length(self) -> int:
        return self.stop - self.start

    def fragment_of(self, whole: Tensor) -> Tensor:
        return whole.detach().reshape(-1)[self.start : self.stop]


class Shard:
    weight: Cell
    """This rank's row of the weight that the model computes with."""

    def __init__(self, param: Tensor, peers: Collectives, name: str) -> None:
        """Follow this with `replicate` or `partition`."""
        self.param = param
        self.peers = peers
        self.name = name
        self.shape = param.shape
        self.split = Split(param.numel(), peers.size, peers.rank)
        self.owner: ShardedModel | None = None
        self.replica: Tensor | None = None
        """All rows of a replicated weight, of which the parameter is a view."""
        self.master: Cell | None = None
        """The row that the optimizer updates; None for a frozen parameter. It is `weight` where that would do."""
        self.grad: Cell | None = None
        self.has_grad = False
        self.state: dict[str, Cell] = {}
        """Optimizer states with a value for each element. Empty until the parameter's first update."""
        self.scalars: dict[str, Any] = {}
        """The optimizer's other states, such as `step`, which are the same on every rank."""
        self.unseen_changes = 0
        """How often the parameter may have changed without its version counter showing it."""
        self._absorbed = 0
        self._exposures = 0
        _SHARDS[id(param)] = self

    def __repr__(self) -> str:
        return f"<Shard of {self.name} {tuple(self.shape)}, elements {self.split.start}:{self.split.stop}>"

    @property
    def replicas(self) -> Collectives:
        """The data-parallel ranks, which in stage 0 are not the `peers`."""
        return self.owner.replicas if self.owner else self.peers

    @property
    def partitioned(self) -> bool:
        return self.replica is None

    @property
    def version(self) -> int:
        """Grows when the parameter is changed in place."""
        return self.param._version + self.unseen_changes

    @property
    def exposed(self) -> bool:
        return self._exposures > 0

    def replicate(self, whole: Tensor, dtype: torch.dtype) -> None:
        width = self.split.width
        self.replica = torch.zeros(width * self.split.ranks, dtype=dtype, device=self.peers.device)
        self.shaped(self.replica).copy_(whole.detach())
        self.weight = MemoryCell(self.replica.narrow(0, self.split.rank * width, width))
        standin.retire(self.param)
        self.param.data = self.shaped(self.replica)
        self._absorbed = self.version

    def partition(self, fragment: Tensor, dtype: torch.dtype, tier: Tier) -> None:
        self.weight = tier.allocate(self.split.width, dtype)
        self.weight.write(fragment)
        standin.install(self)

    def dissolve(self, whole: Tensor) -> None:
        """Make the parameter an ordinary one again."""
        standin.retire(self.param)
        self.param.data = whole
        del _SHARDS[id(self.param)]

    def shaped(self, rows: Tensor) -> Tensor:
        """A view of gathered rows in the parameter's shape."""
        return rows[: self.split.numel].view(self.shape)

    def expose(self, whole: Tensor) -> None:
        """Let a partitioned parameter be an ordinary tensor until the matching `conceal`."""
        self._exposures += 1
        if self._exposures == 1:
            standin.lift(self.param, whole)

    def conceal(self) -> None:
        self._exposures -= 1
        if self._exposures == 0:
            standin.lower(self.param)

    def assign(self, whole: Tensor) -> None:
        """Set weight and master from a full-shape tensor that is the same on every rank."""
        if not self.partitioned or self.exposed:
            self.param.data.copy_(whole.detach())
        self.assign_fragment(self.split.fragment_of(whole))

    def assign_fragment(self, values: Tensor, start: int = 0) -> None:
        """Set part of this rank's weight and master. Other ranks' replicas lag until `ShardedModel.publish`."""
        self.weight.write(values, start)
        if self.exposed:
            self.param.data.view(-1)[self.split.start + start :][: values.numel()].copy_(values)
        if self.master is not None and self.master is not self.weight:
            self.master.write(values, start)

    def absorb(self, whole: Tensor) -> None:
        """Take over an edited weight. Masters keep their extra precision wherever the edit changed nothing."""
        if whole.shape != self.shape:
            raise ValueError(
                f"{self.name} was resized from {tuple(self.shape)} to {tuple(whole.shape)} while it was gathered. "
                "Resize parameters under zero.Init, before initialize."
            )
        edited = self.split.fragment_of(whole)
        self.weight.write(edited)
        if self.master is not None and self.master is not self.weight:
            master = self.master.read(0, self.split.length)
            edited = edited.to(master.device)
            self.master.write(torch.where(master.to(self.weight.dtype) == edited, master, edited))

    def absorb_edits(self) -> None:
        """Notice that the script changed a replicated parameter, or else the next update would undo that."""
        if self.replica is None or not self.split.numel:
            return
        if self.param.data_ptr() != self.replica.data_ptr():
            found = (self.param.shape, self.param.dtype, self.param.device)
            if found != (self.shape, self.replica.dtype, self.replica.device):
                raise RuntimeError(
                    f"{self.name} changed its shape, dtype or device after initialize. Make such changes before it."
                )
            self.param.data = self.shaped(self.replica).copy_(self.param.detach())
        elif self.version == self._absorbed:
            return
        self._absorbed = self.version
        self.absorb(self.param)


def shard_of(param: Tensor) -> Shard | None:
    return _SHARDS.get(id(param))


def start_gather(cells: Sequence[Cell], peers: Collectives, tag: int = 0) -> tuple[list[Tensor], Wait]:
    """Begin to collect all ranks' rows of each cell into a new flat tensor on the compute device."""
    buffers = [scratch(cell.numel * peers.size, cell.dtype, peers.device) for cell in cells]

    def stage() -> None:
        for cell, buffer in zip(cells, buffers, strict=True):
            cell.copy_into(buffer.narrow(0, peers.rank * cell.numel, cell.numel))

    return buffers, peers.all_gather(buffers, tag, prepare=stage)


def gather_whole(items: Sequence[tuple[Shard, Cell]]) -> Iterator[Tensor]:
    """Each cell's full-shape tensor, in as few collectives as bounded buckets allow. The shards share their peers."""
    if not items:
        return
    peers = items[0][0].peers
    for batch in batches(items, lambda item: item[0].split.numel, peers.bucket_limit):
        buffers, wait = start_gather([cell for _, cell in batch], peers)
        wait()
        yield from (shard.shaped(buffer) for (shard, _), buffer in zip(batch, buffers, strict=True))
