"""`zero.GatheredParameters`: full parameters inside a `with` block."""

from collections.abc import Iterable
from types import TracebackType

import torch
from torch import Tensor, nn

from ckptsvc.wording import some

from ..log import logger
from ..sharding.divergence import explaining_failure
from ..sharding.model import ShardedModel, model_of
from ..sharding.partitioned import PartitionedShard
from ..sharding.shard import Shard, gather_full, shard_of


class GatheredParameters:
    """Makes partitioned parameters ordinary tensors. Every rank must enter and leave it together.

    With `modifier_rank` (a rank within the data-parallel group), that rank's changes reach every
    rank's weights and masters on leaving. Without it, changes to partitioned parameters are dropped.
    """

    def __init__(
        self,
        params: Tensor | Iterable[Tensor | None] | None,
        modifier_rank: int | None = None,
        fwd_module: nn.Module | None = None,
        enabled: bool = True,
    ) -> None:
        listed = [] if not enabled or params is None else [params] if isinstance(params, Tensor) else list(params)
        self._params = list({id(param): param for param in listed if param is not None}.values())
        self._modifier_rank = modifier_rank
        self._shards: list[Shard] = []
        self._models: list[ShardedModel] = []

    def __enter__(self) -> None:
        self._shards = [shard for shard in map(shard_of, self._params) if shard is not None]
        for shard in self._shards:
            ranks = shard.dp_group.size
            if self._modifier_rank is not None and not 0 <= self._modifier_rank < ranks:
                raise ValueError(f"modifier_rank is {self._modifier_rank}, but it should be from 0 to {ranks - 1}.")
        for owner in dict.fromkeys(map(model_of, self._shards)):
            own = [shard for shard in self._shards if shard.owner is owner and isinstance(shard, PartitionedShard)]
            if owner is not None and owner.hooks is not None:
                shards = [shard for shard in self._shards if shard.owner is owner]
                with explaining_failure("entering GatheredParameters for", (shard.name for shard in shards)):
                    owner.shard_group.wait_for_all_ranks(f"GatheredParameters {shards[0].name}")
                    owner.gather_replicas(shards)  # one rank alone may have set its shard of a replicated weight
                full_tensors = [full for shard in own for full in owner.hooks.fetcher.acquire([shard])]
                owner.open_gather_blocks += 1
                self._models.append(owner)
            else:
                full_tensors = list(gather_full([(shard, shard.weight) for shard in own]))
            for shard, full in zip(own, full_tensors, strict=True):
                shard.unshard(full)

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        keep = self._modifier_rank is not None and error is None
        dropped = []
        while self._models:
            self._models.pop().open_gather_blocks -= 1
        for shard in self._shards:
            if keep:
                shard.dp_group.broadcast(shard.param, self._modifier_rank or 0)
                shard.copy_edits(shard.param)
            if isinstance(shard, PartitionedShard):
                if not keep and _was_changed(shard):
                    dropped.append(shard.name)
                shard.reshard()
                if (owner := model_of(shard)) and owner.hooks is not None:
                    owner.hooks.fetcher.release(shard, edits_handled=True)
        if dropped and error is None:
            logger.warning(f"Changes to {some(dropped)} were dropped. Give GatheredParameters a modifier_rank.")


def _was_changed(shard: Shard) -> bool:
    now = shard.split.fragment_of(shard.param)
    before = shard.weight.read(0, shard.split.fragment_numel).to(now.device)
    return not torch.equal(now, before) and not torch.allclose(now, before, rtol=0, atol=0, equal_nan=True)
