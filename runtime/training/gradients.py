"""Averages gradients across ranks, in buckets, while backward runs.

Every rank reduces the same buckets in the same order, whatever order its own gradients arrive in. Buckets that are not
complete when backward ends are reduced then, with zeros for missing gradients.

A rank cannot know by itself which parameters had a gradient on some other rank, or which had a *late* one: one that
arrived again after its bucket was reduced, as under reentrant checkpoints. The ranks find out by summing their
`report`s. They then reduce late gradients in a second round, and reorder the buckets by arrival.
"""

from collections import deque
from collections.abc import Sequence

import torch
from torch import Tensor

from ..accelerator import Wait
from ..collectives import Reduction, batches
from ..config import Config
from ..memory import scratch
from ..offload import FlatBuffer, MemoryBuffer, OffloadBackend
from ..sharding.divergence import explaining_failure
from ..sharding.model import ShardedModel
from ..sharding.shard import Shard


class GradientReducer:
    def __init__(self, model: ShardedModel, config: Config, backend: OffloadBackend) -> None:
        self._dp_group = model.dp_group
        self._shard_group = model.shard_group
        self._replica_group = model.replica_group
        self._stage = model.zero.stage
        self._bucket_size = model.limits.reduce
        self._max_in_flight = 1 if model.zero.overlap_comm else 0
        self._backend = backend
        self._accumulation_dtype = config.data_types.grad_accum_dtype
        self._wire_dtype = config.communication_data_type
        self._order: list[Shard] = []
        self._local: dict[Shard, Tensor] = {}  # unreduced sums that are kept outside `param.grad`
        self._filled: set[Shard] = set()  # `shard.grad` holds a sum to add to
        self._late: list[Shard] = []  # in stage 3: had a late gradient before, and always get a second round
        self._in_flight: deque[tuple[list[Shard], Wait]] = deque()
        # The backward that is running:
        self._eager = False
        self._buckets: deque[list[Shard]] = deque()
        self._arrivals: dict[Shard, int] = {}

    def watch(self, shard: Shard) -> None:
        """Start collecting a parameter's gradients. They are expected in the reverse order of these calls."""
        self._order.insert(0, shard)

    def expect_last(self, shards: set[Shard]) -> None:
        """Keep gradients that may never come from holding up the buckets behind them."""
        self._order.sort(key=lambda shard: shard in shards)

    @property
    def order(self) -> list[str]:
        """The order in which gradients are expected. It decides the buckets, and so the rounding of ring reductions."""
        return [shard.name for shard in self._order]

    def set_order(self, names: list[str]) -> None:
        places = {name: place for place, name in enumerate(names)}
        self._order.sort(key=lambda shard: places.get(shard.name, len(places)))

    def begin(self, eager: bool) -> None:
        """Prepare for a backward. If `eager`, buckets are reduced while it runs; otherwise not before `flush`."""
        self._eager = eager
        self._arrivals = {}
        self._buckets = self._plan([shard for shard in self._order if shard.param.requires_grad])
        if self._stage == 0:  # The mean so far counts as this rank's own sum: averaging it again leaves it as it is.
            for shard in self._order:
                if shard.has_grad and shard.grad is not None and shard.param.grad is None:
                    self._local[shard] = shard.grad.read()
                shard.grad, shard.has_grad = None, False

    def on_gradient(self, shard: Shard) -> None:
        """Call when a parameter's gradient is complete, also if this rank has none for it."""
        self._arrivals.setdefault(shard, len(self._arrivals))
        if not self._eager:
            if self._dtype(shard) != shard.weight.dtype:
                self._keep_locally(shard)
            return
        while self._buckets and self._is_ready(self._buckets[0]):
            self._send(self._buckets.popleft())

    def flush(self) -> None:
        """Reduce the buckets that are left. Collective."""
        while self._buckets:
            self._send(self._buckets.popleft())
        self._second_round(self._late)
        for shard in self._order:
            self._keep_locally(shard)  # where `module.zero_grad()` cannot discard it

    def report(self) -> list[float]:
        """After `flush`: for each parameter, whether it had a gradient, whether a late one, and when it arrived."""
        shards = self._order
        return [
            *(shard.has_grad for shard in shards),
            *(shard in self._local for shard in shards),
            *(self._arrivals.get(shard, len(shards)) for shard in shards),
        ]

    def agree(self, totals: list[float], reorder: bool) -> bool:
        """Act on the sum of all ranks' reports. Returns whether late gradients were reduced. Collective."""
        shards, count = self._order, len(self._order)
        late = [shard for shard, unsent in zip(shards, totals[count:], strict=False) if unsent]
        for shard, sent, unsent in zip(shards, totals, totals[count:], strict=False):
            shard.has_grad = bool(sent or unsent)
        if reorder:
            arrival = dict(zip(shards, totals[2 * count :], strict=True))
            self._order = sorted(shards, key=arrival.__getitem__)
        self._second_round(late)
        if self._stage == 3:
            self._late = list(dict.fromkeys(self._late + late))
        if self._stage == 0:
            for shard in self._order:
                if not shard.has_grad:
                    shard.grad = None
                self._set_param_grad(shard)
        return bool(late)

    def average_replicas(self) -> None:
        """With hybrid sharding, average each gradient shard over the groups. Doing so again changes nothing."""
        if self._replica_group.size == 1:
            return
        for bucket in batches(self.reduced, lambda shard: shard.split.shard_numel, self._bucket_size):
            buffers = [shard.grad for shard in bucket if shard.grad is not None]
            tensors = [self._on_device(buffer, load=True) for buffer in buffers]
            self._start(bucket, self._replica_group.all_reduce(tensors), list(zip(buffers, tensors, strict=True)))
        self._drain(0)

    @property
    def reduced(self) -> list[Shard]:
        """The parameters whose `grad` is valid. It is zeros for those that no rank used."""
        return [shard for shard in self._order if shard.has_grad or shard in self._filled]

    def overwrite(self, shard: Shard, fragment: Tensor) -> None:
        """Replace this rank's fragment of an averaged gradient."""
        if shard.grad is None:
            shard.grad = self._backend.allocate(shard.split.shard_numel, self._dtype(shard))
        shard.grad.write(fragment)
        shard.has_grad = True
        self._filled.add(shard)
        if self._stage == 0:
            self._set_param_grad(shard)

    def sync_from_param_grads(self) -> None:
        """In stage 0 the gradients are the parameters' own, and a script may have replaced or removed them."""
        if self._stage > 0:
            return
        for shard in self._order:
            grad = shard.param.grad
            if grad is not None:
                shard.param.grad = grad = grad.contiguous()
                shard.grad, shard.has_grad = MemoryBuffer(grad.detach().view(-1)), True
            elif shard.grad is not None and shard.grad.dtype == shard.param.dtype:
                shard.grad, shard.has_grad = None, False

    def clear(self, free: bool) -> None:
        """Forget all gradients. Unless `free`, their shards stay allocated for the next step."""
        self._drain(0)
        self._local.clear()
        self._filled.clear()
        for shard in self._order:
            shard.param.grad = None
            shard.has_grad = False
            if free or self._stage == 0:
                shard.grad = None

    def clear_param_grads(self) -> None:
        """Forget only the gradients that another engine's backward left in `param.grad`."""
        for shard in self._order:
            shard.param.grad = None

    def _set_param_grad(self, shard: Shard) -> None:
        if shard.grad is not None and shard.grad.dtype == shard.param.dtype:
            shard.param.grad = shard.grad.read().view(shard.shape)

    def _plan(self, shards: Sequence[Shard]) -> deque[list[Shard]]:
        if self._stage < 3:
            return deque(batches(shards, _numel, self._bucket_size))
        # Ranks may differ in which replicated parameters they use. If that could hold up a bucket on some of them,
        # it would also change how reductions interleave with gathers, so those parameters go last.
        kinds = ([shard for shard in shards if shard.partitioned == wanted] for wanted in (True, False))
        return deque(bucket for kind in kinds for bucket in batches(kind, _numel, self._bucket_size))

    def _second_round(self, shards: list[Shard]) -> None:
        for bucket in batches(shards, _numel, self._bucket_size):
            self._drain(0)  # the first round may still be adding to the same shards
            self._send(bucket)
        self._drain(0)

    def _keep_locally(self, shard: Shard) -> None:
        if (total := self._take(shard)) is not None:
            self._local[shard] = total.to(self._dtype(shard))

    def _is_ready(self, bucket: list[Shard]) -> bool:
        held_back = self._stage == 3 and not bucket[0].partitioned
        return not held_back and all(shard in self._arrivals for shard in reversed(bucket))

    def _take(self, shard: Shard) -> Tensor | None:
        """Remove and return this rank's flat gradient."""
        grad, shard.param.grad = shard.param.grad, None
        earlier = self._local.pop(shard, None)
        if grad is None:
            return earlier
        flat = grad.detach().to_dense().contiguous().view(-1)
        return flat if earlier is None else earlier.add_(flat)

    def _send(self, bucket: list[Shard]) -> None:
        sources = []
        for shard in bucket:
            grad = self._take(shard)
            if grad is None:
                grad = torch.zeros(shard.split.numel, dtype=shard.weight.dtype, device=self._dp_group.device)
            else:
                shard.has_grad = True
            sources.append(grad.to(self._wire_dtype or self._dtype(shard)))
        with explaining_failure("averaging the gradients of", (shard.name for shard in bucket)):
            if self._stage == 0:
                self._start(bucket, self._all_reduce(bucket, sources), [])
            else:
                self._reduce_scatter(bucket, sources)

    def _all_reduce(self, bucket: list[Shard], sources: list[Tensor]) -> Wait:
        transfer = self._dp_group.all_reduce(sources)

        def wait() -> None:
            transfer()
            for shard, mean in zip(bucket, sources, strict=True):
                total = mean.to(self._dtype(shard))
                shard.grad = MemoryBuffer(total if shard.grad is None else total.add_(shard.grad.read()))

        return wait

    def _reduce_scatter(self, bucket: list[Shard], sources: list[Tensor]) -> None:
        reductions, results = [], []
        for shard, source in zip(bucket, sources, strict=True):
            if shard.grad is None:
                shard.grad = self._backend.allocate(shard.split.shard_numel, self._dtype(shard))
            accumulate = shard in self._filled
            self._filled.add(shard)
            target = self._on_device(shard.grad, load=accumulate)
            reductions.append(Reduction(source, target, accumulate))
            results.append((shard.grad, target))
        self._start(bucket, self._shard_group.reduce_scatter(reductions), results)

    def _on_device(self, buffer: FlatBuffer, load: bool) -> Tensor:
        """The buffer's own tensor or, if it is offloaded, a temporary one, which has its values if `load`."""
        if isinstance(buffer, MemoryBuffer) and buffer.tensor.device == self._dp_group.device:
            return buffer.tensor
        tensor = scratch(buffer.numel, buffer.dtype, self._dp_group.device)
        if load:
            buffer.copy_into(tensor)
        return tensor

    def _start(self, bucket: list[Shard], transfer: Wait, results: list[tuple[FlatBuffer, Tensor]]) -> None:
        def wait() -> None:
            transfer()
            for buffer, tensor in results:
                buffer.write_async(tensor)

        self._in_flight.append((bucket, wait))
        self._drain(self._max_in_flight)

    def _drain(self, leave: int) -> None:
        while len(self._in_flight) > leave:
            bucket, wait = self._in_flight.popleft()
            with explaining_failure("averaging the gradients of", (shard.name for shard in bucket)):
                wait()

    def _dtype(self, shard: Shard) -> torch.dtype:
        return self._accumulation_dtype or shard.weight.dtype


def _numel(shard: Shard) -> int:
    return shard.split.numel
