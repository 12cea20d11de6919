"""Stage 3: decides which partitioned weights are gathered, and prefetches the next ones.

A *pass* is one forward or one backward. Its *trace* is the order in which it used weights. The trace of the last pass
of the same kind guides prefetching and reuse, so a pass in another order is slower, but still correct. Decisions depend
only on the order of uses, so ranks that use weights in the same order issue the same collectives.

A gathered buffer is freed by dropping the reference to it, so views of it stay valid.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from ..accelerator import Wait
from ..collectives import Collectives
from ..config import ZeroConfig
from .divergence import SAME_MODULES, GatherLog, explaining_failure
from .partitioned import PartitionedShard
from .shard import start_gather


class _Trace:
    def __init__(self, uses: list[PartitionedShard]) -> None:
        self.uses = uses
        self._elements_before = [0, *accumulate(shard.split.numel for shard in uses)]
        self._positions: dict[PartitionedShard, list[int]] = defaultdict(list)
        for position, shard in enumerate(uses):
            self._positions[shard].append(position)

    def next_use(self, shard: PartitionedShard, start: int) -> int | None:
        positions = self._positions.get(shard, [])
        index = bisect_left(positions, start)
        return positions[index] if index < len(positions) else None

    def distance(self, start: int, stop: int) -> int:
        """The elements used from one position up to another."""
        return self._elements_before[stop] - self._elements_before[start]


@dataclass
class _Gathered:
    flat: Tensor
    wait: Wait | None
    holds: int = 0
    version: int = 0


class Fetcher:
    def __init__(
        self,
        shards: Sequence[PartitionedShard],
        shard_group: Collectives,
        zero: ZeroConfig,
        prefetch: int,
        log: GatherLog,
    ) -> None:
        self.device = shard_group.device
        self._shard_group = shard_group
        self._zero = zero
        self._prefetch = prefetch
        self._tags = {shard: tag for tag, shard in enumerate(shards, 1)}
        self._gathered: dict[PartitionedShard, _Gathered] = {}
        self._by_address: dict[int, PartitionedShard] = {}
        self._live = 0
        self._log = log
        self._traces: dict[Hashable, _Trace] = {}
        self._kind: Hashable = None
        self._trace = _Trace([])
        self._uses: list[PartitionedShard] = []
        self._cursor = 0  # the first position in the trace that this pass has not reached
        self._prefetched = 0  # the first that it has not asked for

    def begin_pass(self, kind: Hashable) -> None:
        self._kind = kind
        self._trace = self._traces.get(kind, self._trace)

    def end_pass(self) -> None:
        if self._uses != self._trace.uses:
            self._traces[self._kind] = _Trace(self._uses)
        self._kind, self._trace, self._uses = None, _Trace([]), []
        self._cursor = self._prefetched = 0
        for shard in [shard for shard, gathered in self._gathered.items() if not gathered.holds]:
            self._drop(shard)

    def acquire(self, shards: Sequence[PartitionedShard]) -> list[Tensor]:
        """The full weights, which stay gathered until `release`. Collective."""
        self._request(shards)
        for shard in shards:
            self._gathered[shard].holds += 1
        if self._kind is not None:
            self._advance(shards)
        return [shard.shaped(self._wait_for(shard).flat) for shard in shards]

    def release(self, shard: PartitionedShard, edits_handled: bool = False) -> None:
        """Undo one `acquire`. `edits_handled` stops changes to the gathered weight from being kept."""
        gathered = self._gathered[shard]
        if edits_handled:
            gathered.version = gathered.flat._version + shard.version
        gathered.holds -= 1
        if not gathered.holds and not self._is_reused_soon(shard):
            self._drop(shard)

    def shard_viewed_by(self, tensor: Tensor) -> PartitionedShard | None:
        """The shard whose gathered weight `tensor` views, if there is one."""
        if tensor.layout != torch.strided or not torch._C._has_storage(tensor):
            return None
        shard = self._by_address.get(tensor.untyped_storage()._cdata)
        return shard if shard is not None and tensor.dtype == shard.weight.dtype else None

    def _advance(self, shards: Sequence[PartitionedShard]) -> None:
        trace = self._trace
        for shard in shards:
            self._uses.append(shard)
            position = trace.next_use(shard, self._cursor)
            if position is not None:
                self._skip_to(position)
        # Prefetch again only when half of the prefetched weights are used, for fewer and larger collectives.
        start = stop = max(self._prefetched, self._cursor)
        if 2 * trace.distance(self._cursor, start) > self._prefetch:
            return
        while (
            stop < len(trace.uses)
            and trace.distance(self._cursor, stop) < self._prefetch
            and self._live + trace.distance(start, stop + 1) <= self._zero.stage3_max_live_parameters
        ):
            stop += 1
        self._prefetched = stop
        self._request(trace.uses[start:stop])

    def _skip_to(self, position: int) -> None:
        skipped = self._trace.uses[self._cursor : position]
        self._cursor = position + 1
        for shard in skipped:
            if shard in self._gathered and not self._gathered[shard].holds and not self._is_reused_soon(shard):
                self._drop(shard)

    def _is_reused_soon(self, shard: PartitionedShard) -> bool:
        position = self._trace.next_use(shard, self._cursor)
        if position is None or self._live > self._zero.stage3_max_live_parameters:
            return False
        return self._trace.distance(self._cursor, position) <= self._zero.stage3_max_reuse_distance

    def _request(self, shards: Sequence[PartitionedShard]) -> None:
        missing = [shard for shard in dict.fromkeys(shards) if shard not in self._gathered]
        if not missing:
            return
        with torch.inference_mode(False), explaining_failure("gathering", (s.name for s in missing), SAME_MODULES):
            buffers, wait = start_gather([shard.weight for shard in missing], self._shard_group, self._tags[missing[0]])
        for shard, flat in zip(missing, buffers, strict=True):
            self._gathered[shard] = _Gathered(flat, wait)
            self._by_address[flat.untyped_storage()._cdata] = shard
            self._live += shard.split.numel
            self._log.add(shard.name, self._tags[shard])

    def _wait_for(self, shard: PartitionedShard) -> _Gathered:
        gathered = self._gathered[shard]
        if gathered.wait is not None:
            with explaining_failure("gathering", [shard.name], SAME_MODULES):
                gathered.wait()
            gathered.wait = None
            gathered.version = gathered.flat._version + shard.version
        return gathered

    def _drop(self, shard: PartitionedShard) -> None:
        gathered = self._wait_for(shard)
        if gathered.version != gathered.flat._version + shard.version:  # the model changed it in place
            shard.copy_edits(shard.shaped(gathered.flat))
        del self._gathered[shard], self._by_address[gathered.flat.untyped_storage()._cdata]
        self._live -= shard.split.numel
