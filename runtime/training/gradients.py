"""Averages gradients across ranks, in buckets, while backward runs.

Every rank reduces the same buckets in the same order, whatever order its own gradients arrive in. Buckets that are not
complete when backward ends are reduced then, with zeros for missing gradients. A gradient that arrives again after its
bucket was reduced goes into a second round. The ranks then agree on which parameters had a gradient, and reorder the
buckets by arrival.
"""

from collections import deque
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from ..accelerator import Wait
from ..collectives import Reduction, batches
from ..config import Config
from ..errors import PhaseError
from ..memory import scratch
from ..offload import MemoryBuffer, OffloadBackend
from ..sharding.model import ShardedModel
from ..sharding.shard import Shard

_RUNNING: set["GradientReducer"] = set()


class GradientReducer:
    def __init__(self, model: ShardedModel, config: Config, backend: OffloadBackend) -> None:
        self._dp_group = model.dp_group
        self._stage = model.zero.stage
        self._bucket_size = model.limits.reduce
        self._max_in_flight = 1 if model.zero.overlap_comm else 0
        self._backend = backend
        self._accumulation_dtype = config.data_types.grad_accum_dtype
        self._wire_dtype = config.communication_data_type
        self._register_gradient_hook = model.register_gradient_hook
        self._order: list[Shard] = []
        self._local: dict[Shard, Tensor] = {}  # sums over micro-batches that need another dtype than `param.grad`
        self._filled: set[Shard] = set()  # `shard.grad` holds a sum to add to
        self._in_flight: deque[Wait] = deque()
        # The backward that is running:
        self._eager = False
        self._buckets: deque[list[Shard]] = deque()
        self._arrivals: dict[Shard, int] = {}
        self._contributed: set[Shard] = set()

    def watch(self, shard: Shard) -> None:
        """Start collecting a parameter's gradients. They are expected in the reverse order of these calls."""
        self._order.insert(0, shard)
        self._register_gradient_hook(shard, partial(self._on_gradient, shard))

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
        """Prepare for a backward. If `eager`, buckets are reduced while it runs; otherwise not before `average`."""
        _RUNNING.add(self)
        self._eager = eager
        self._arrivals = {}
        self._buckets = self._plan([shard for shard in self._order if shard.param.requires_grad])
        if self._stage == 0:  # The mean so far counts as this rank's own sum: averaging it again leaves it as it is.
            for shard in self._order:
                if shard.has_grad and shard.grad is not None and shard.param.grad is None:
                    self._local[shard] = shard.grad.read()
                shard.grad, shard.has_grad = None, False

    def end(self) -> None:
        _RUNNING.discard(self)

    def average(self) -> None:
        """Send whatever has not been sent, and wait for all of it. Collective."""
        while self._buckets:
            self._send(self._buckets.popleft())
        late = self._agree_on_gradients()
        for bucket in batches(late, _numel, self._bucket_size):
            self._drain(0)  # the first round may still be adding to the same shards
            self._send(bucket)
        self._drain(0)
        self._contributed.clear()
        if self._stage == 0:
            for shard in self._order:
                if not shard.has_grad:
                    shard.grad = None
                self._set_param_grad(shard)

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
        self._contributed.clear()
        for shard in self._order:
            shard.param.grad = None
            shard.has_grad = False
            if free or self._stage == 0:
                shard.grad = None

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

    def _on_gradient(self, shard: Shard, param: Tensor) -> None:
        if self not in _RUNNING:
            if _RUNNING:  # another engine's backward, as in a GAN: it stays in `param.grad`, as in plain PyTorch
                return
            param.grad = None
            raise PhaseError("Call engine.backward(loss) instead of loss.backward(), which would skip the averaging.")
        self._arrivals.setdefault(shard, len(self._arrivals))
        if not self._eager:
            if self._dtype(shard) != param.dtype and (total := self._take(shard)) is not None:
                self._local[shard] = total.to(self._dtype(shard))
            return
        while self._buckets and self._is_ready(self._buckets[0]):
            self._send(self._buckets.popleft())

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
                self._contributed.add(shard)
            sources.append(grad.to(self._wire_dtype or self._dtype(shard)))
        start = self._all_reduce if self._stage == 0 else self._reduce_scatter
        self._in_flight.append(start(bucket, sources))
        self._drain(self._max_in_flight)

    def _all_reduce(self, bucket: list[Shard], sources: list[Tensor]) -> Wait:
        transfer = self._dp_group.all_reduce(sources)

        def wait() -> None:
            transfer()
            for shard, mean in zip(bucket, sources, strict=True):
                total = mean.to(self._dtype(shard))
                shard.grad = MemoryBuffer(total if shard.grad is None else total.add_(shard.grad.read()))

        return wait

    def _reduce_scatter(self, bucket: list[Shard], sources: list[Tensor]) -> Wait:
        reductions, offloaded = [], []
        for shard, source in zip(bucket, sources, strict=True):
            if shard.grad is None:
                shard.grad = self._backend.allocate(shard.split.shard_numel, self._dtype(shard))
            buffer, accumulate = shard.grad, shard in self._filled
            self._filled.add(shard)
            if isinstance(buffer, MemoryBuffer) and buffer.tensor.device == source.device:
                target = buffer.tensor
            else:
                target = (
                    buffer.read().to(source.device)
                    if accumulate
                    else scratch(buffer.numel, buffer.dtype, source.device)
                )
                offloaded.append((buffer, target))
            reductions.append(Reduction(source, target, accumulate))
        transfer = self._dp_group.reduce_scatter(reductions)

        def wait() -> None:
            transfer()
            for buffer, target in offloaded:
                buffer.write(target)

        return wait

    def _drain(self, leave: int) -> None:
        while len(self._in_flight) > leave:
            self._in_flight.popleft()()

    def _agree_on_gradients(self) -> list[Shard]:
        """Agree on which parameters have gradients, and on the next order. Returns those that need a second round."""
        shards, count = self._order, len(self._order)
        totals = self._dp_group.sum(
            [shard in self._contributed for shard in shards]
            + [shard.param.grad is not None or shard in self._local for shard in shards]
            + [self._arrivals.get(shard, count) for shard in shards]
        )
        for shard, sent, unsent in zip(shards, totals, totals[count:], strict=False):
            shard.has_grad = shard.has_grad or bool(sent or unsent)
        lateness = dict(zip(shards, totals[2 * count :], strict=True))
        self._order = sorted(shards, key=lateness.__getitem__)
        return [shard for shard, unsent in zip(shards, totals[count:], strict=False) if unsent]

    def _dtype(self, shard: Shard) -> torch.dtype:
        return self._accumulation_dtype or shard.weight.dtype


def _numel(shard: Shard) -> int:
    return shard.split.numel
