"""The collectives that ZeRO needs, in one implementation for NCCL and one for gloo.

A tensor of n elements is cut into `size` shards of ceil(n / size) elements, and rank r owns shard r.
"""

import weakref
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.constants import default_pg_timeout

from .accelerator import SideStream, Wait, compute_device, no_wait
from .errors import ConfigError
from .memory import as_bytes, scratch
from .transports import Exchange, Received, SharedMemory, over_sockets

T = TypeVar("T")

# torch 2.13 renamed these two and deprecated the old names.
_ALL_GATHER = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
_REDUCE_SCATTER = "reduce_scatter_single" if hasattr(dist, "reduce_scatter_single") else "reduce_scatter_tensor"
_SUBGROUPS: "weakref.WeakKeyDictionary[Any, dict[int, list[Any]]]" = weakref.WeakKeyDictionary()
_SHARED_MEMORY: "weakref.WeakKeyDictionary[Any, SharedMemory | None]" = weakref.WeakKeyDictionary()


class Reduction(NamedTuple):
    """A request to average the flat tensor `source` over ranks, and write or add this rank's shard to `target`."""

    source: Tensor
    target: Tensor
    accumulate: bool


def batches(items: Iterable[T], size_of: Callable[[T], int], limit: int) -> list[list[T]]:
    """Group consecutive items so that sizes add up to at most `limit`. A larger item gets a batch of its own."""
    runs: list[list[T]] = []
    total = 0
    for item in items:
        if not runs or total + size_of(item) > limit:
            runs.append([])
            total = 0
        runs[-1].append(item)
        total += size_of(item)
    return runs


class Collectives:
    """Collectives on one process group. Many tensors are packed into each call of the backend, which suits NCCL."""

    bucket_limit = 50_000_000
    """The most elements in a bucket. A larger one needs more memory, overlaps less, and is no faster."""

    replicas = 1
    """With hybrid sharding, the number of groups that hold the same shards as this one."""

    def __init__(self, group: Any, device: torch.device) -> None:
        """`group` is a process group, or None for this rank alone."""
        self.process_group = group
        self.device = device
        self.rank: int = 0 if group is None else dist.get_rank(group)
        self.size: int = 1 if group is None else dist.get_world_size(group)
        self._gather_stream = SideStream(device)
        self._reduce_stream = SideStream(device)

    @property
    def timeout(self) -> timedelta:
        options = getattr(self.process_group._get_backend(self.device), "options", None)  # MPI has none
        return getattr(options, "_timeout", default_pg_timeout)

    def connect(self) -> None:
        """Set up the fastest transport, before training. Collective."""

    def is_same(self, other: "Collectives") -> bool:
        return self.process_group is other.process_group and self.replicas == other.replicas

    def all_gather(self, buffers: Sequence[Tensor], tag: int = 0, prepare: Callable[[], None] | None = None) -> Wait:
        """Fill in the other ranks' shards of flat buffers. `prepare` runs first, and may copy in this rank's shard."""
        prepared = no_wait if prepare is None else self._gather_stream.run(prepare)
        if self.size == 1:
            return _wait_all([prepared])
        shards = [buffer.view(self.size, -1) for buffer in buffers if buffer.numel()]
        return _wait_all(
            [prepared, *(self._gather(same, tag) for same in _by_dtype(shards, lambda shard: shard.dtype))]
        )

    def packed_size(self, buffer: Tensor) -> int:
        """The elements of working memory that gathering `buffer` takes."""
        return buffer.numel()

    def reduce_scatter(self, reductions: Sequence[Reduction]) -> Wait:
        filled = [reduction for reduction in reductions if reduction.source.numel()]
        if self.size == 1:
            for reduction in filled:
                _write_sum(reduction, [reduction.source], 1.0)
            return no_wait
        return _wait_all([self._reduce(same) for same in _by_dtype(filled, lambda item: item.source.dtype)])

    def all_reduce(self, tensors: Sequence[Tensor]) -> Wait:
        """Replace flat tensors by their mean over ranks."""
        if self.size == 1:
            return no_wait
        return _wait_all([self._average(same) for same in _by_dtype(tensors, lambda tensor: tensor.dtype)])

    def broadcast(self, tensor: Tensor, source: int = 0) -> None:
        if self.size > 1 and tensor.numel():
            staged = tensor.detach().to(self.device).contiguous()
            dist.broadcast(as_bytes(staged), group=self.process_group, group_src=source)
            if staged.data_ptr() != tensor.data_ptr():
                tensor.detach().copy_(staged)

    def sum(self, values: Sequence[float | Tensor]) -> list[float]:
        """Sum a short list of numbers over ranks. The host waits for the result, and so for all work on the device."""
        if not values or (self.size == 1 and not any(isinstance(value, Tensor) for value in values)):
            return [float(value) for value in values]
        numbers = [0 if isinstance(value, Tensor) else value for value in values]
        totals = torch.tensor(numbers, dtype=torch.float64, device="cpu").to(self.device, non_blocking=True)
        for index, value in enumerate(values):
            if isinstance(value, Tensor):
                totals[index] = value
        if self.size > 1:
            dist.all_reduce(totals, group=self.process_group)
        return totals.tolist()

    def wait_for_all_ranks(self, call: str) -> None:
        """Wait until every rank has made the same `call`, and raise after the store's timeout.

        NCCL would pair a collective that only one rank makes with whichever the others make next.
        """
        if self.size == 1:
            return
        c10d: Any = dist.distributed_c10d
        store, key = c10d._get_process_group_store(self.process_group), f"calls/{zlib.crc32(call.encode())}"
        repetition, arrived = divmod(store.add(key, 1) - 1, self.size)
        if arrived == self.size - 1:
            store.set(f"{key}/{repetition}", "")
            if repetition:
                store.delete_key(f"{key}/{repetition - 1}")
        store.wait([f"{key}/{repetition}"])

    def _gather(self, shards: list[Tensor], tag: int) -> Wait:
        def gather() -> None:
            packed = shards[0] if len(shards) == 1 else self._pack_own_shards(shards)
            getattr(dist, _ALL_GATHER)(as_bytes(packed), as_bytes(packed[self.rank]), group=self.process_group)
            if len(shards) > 1:
                _unpack(packed, shards)

        return self._gather_stream.run(gather)

    def _reduce(self, reductions: list[Reduction]) -> Wait:
        def reduce() -> None:
            packed = self._pack_sources(reductions).div_(self.size)  # before the sum, which could overflow fp16
            mine = torch.empty_like(packed[0])
            getattr(dist, _REDUCE_SCATTER)(mine, packed.view(-1), group=self.process_group)
            for reduction, part in zip(reductions, _split_like_targets(mine, reductions), strict=True):
                _write_sum(reduction, [part], 1.0)

        return self._reduce_stream.run(reduce)

    def _average(self, tensors: list[Tensor]) -> Wait:
        def average() -> None:
            packed = torch.cat(tensors).div_(self.size)
            dist.all_reduce(packed, group=self.process_group)
            _unpack(packed, tensors)

        return self._reduce_stream.run(average)

    def _pack_own_shards(self, shards: list[Tensor]) -> Tensor:
        packed = shards[0].new_empty(self.size, sum(shard.shape[1] for shard in shards))
        torch.cat([shard[self.rank] for shard in shards], out=packed[self.rank])
        return packed

    def _pack_sources(self, reductions: list[Reduction]) -> Tensor:
        shards = []
        for source, target, _ in reductions:
            padding = target.numel() * self.size - source.numel()
            shards.append((torch.nn.functional.pad(source, (0, padding)) if padding else source).view(self.size, -1))
        return torch.cat(shards, dim=1)


class PeerToPeerCollectives(Collectives):
    """For gloo, whose all-gather and reduce-scatter make extra copies. Large shards are sent directly instead."""

    bucket_limit = 4_000_000
    _PACK_BELOW = 32_768  # elements in a shard; smaller ones are packed, as a copy costs less than a message
    _REDUCE_TAG = 1 << 24  # above the tags that scripts use; gathers count upwards from it
    _shared_memory: SharedMemory | None = None

    def connect(self) -> None:
        if self.size > 1:
            if self.process_group not in _SHARED_MEMORY:
                _SHARED_MEMORY[self.process_group] = SharedMemory.connect(self.process_group, self.timeout)
            self._shared_memory = _SHARED_MEMORY[self.process_group]

    def packed_size(self, buffer: Tensor) -> int:
        return buffer.numel() if self._shared_memory or buffer.numel() < self._PACK_BELOW * self.size else 0

    def wait_for_all_ranks(self, call: str) -> None:
        """Not needed: each message has a tag, so it is never taken for another."""

    def _gather(self, shards: list[Tensor], tag: int) -> Wait:
        small = [shard for shard in shards if shard.shape[1] < self._PACK_BELOW]
        messages = [shard for shard in shards if shard.shape[1] >= self._PACK_BELOW]
        if small:
            messages.append(self._pack_own_shards(small))
        others, rows_of_messages = self._others(), (message.unbind() for message in messages)
        exchanges = [Exchange(peer, rows[self.rank], rows[peer]) for rows in rows_of_messages for peer in others]
        transfer = self._start(exchanges, [shard.shape[1] for shard in shards], self._REDUCE_TAG + 1 + tag)

        def wait() -> None:
            with transfer as received:
                if received[0] is not exchanges[0].incoming:
                    torch._foreach_copy_([exchange.incoming for exchange in exchanges], received)
            if small:
                _unpack(messages[-1], small)

        return wait

    def _reduce(self, reductions: list[Reduction]) -> Wait:
        small = [item for item in reductions if item.target.numel() < self._PACK_BELOW]
        large = [item for item in reductions if item.target.numel() >= self._PACK_BELOW]
        messages = [(item.source, item.target.numel(), _receive_target(item)) for item in large]
        if small:
            packed = self._pack_sources(small)
            messages.append((packed.view(-1), packed.shape[1], None))
        others, exchanges, own_parts = self._others(), [], []
        for source, width, receive_target in messages:
            shards = [source[rank * width : (rank + 1) * width] for rank in range(self.size)]
            length = shards[self.rank].numel()
            parts = [] if receive_target is None else [receive_target[:length]]
            parts += [scratch(length, source.dtype, source.device) for _ in range(len(others) - len(parts))]
            exchanges += [Exchange(peer, shards[peer], part) for peer, part in zip(others, parts, strict=True)]
            own_parts.append(shards[self.rank])
        transfer = self._start(exchanges, [item.target.numel() for item in reductions], self._REDUCE_TAG)

        def wait() -> None:
            with transfer as received:
                contributions = [[*received[n * len(others) :][: len(others)], own] for n, own in enumerate(own_parts)]
                if small:
                    pieces = [_split_like_targets(part, small) for part in contributions.pop()]
                    contributions.extend(list(parts) for parts in zip(*pieces, strict=True))
                for reduction, parts in zip(large + small, contributions, strict=True):
                    _write_sum(reduction, parts, 1 / self.size)

        return wait

    def _average(self, tensors: list[Tensor]) -> Wait:
        packed = (tensors[0] if len(tensors) == 1 else torch.cat(tensors)).div_(self.size)
        transfer = dist.all_reduce(packed, group=self.process_group, async_op=True)

        def wait() -> None:
            transfer.wait()
            if len(tensors) > 1:
                _unpack(packed, tensors)

        return wait

    def _others(self) -> list[int]:
        return [(self.rank + distance) % self.size for distance in range(1, self.size)]

    def _start(self, exchanges: list[Exchange], shard_sizes: list[int], tag: int) -> Received:
        """The transport depends on the padded sizes, which are the same on every rank."""
        fits = sum(shard_sizes) * exchanges[0].outgoing.element_size() <= SharedMemory.LIMIT
        if self._shared_memory and fits and max(shard_sizes) >= self._PACK_BELOW:  # so no message is empty
            return self._shared_memory.start(exchanges, tag)
        return over_sockets(self.process_group, exchanges, tag)


def collectives_for(group: Any) -> Collectives:
    """The implementation for this process's device. `group` is None for this rank alone."""
    device = compute_device()
    return (PeerToPeerCollectives if device.type == "cpu" else Collectives)(group, device)


def split_group(dp_group: Collectives, size: int) -> tuple[Collectives, Collectives]:
    """For hybrid sharding: this rank's group of `size` consecutive ranks, and the ranks at its place in each group."""
    if size == dp_group.size:
        return dp_group, collectives_for(None)
    known = _SUBGROUPS.setdefault(dp_group.process_group, {})
    if size not in known:
        ranks = dist.get_process_group_ranks(dp_group.process_group)
        group, place = divmod(dp_group.rank, size)
        known[size] = [
            dist.new_group(members, dp_group.timeout, use_local_synchronization=True)
            for members in (ranks[group * size : (group + 1) * size], ranks[place::size])
        ]
    shard_group, replica_group = map(collectives_for, known[size])
    shard_group.replicas = replica_group.size
    return shard_group, replica_group


def data_parallel_group(mpu: Any) -> Any:
    if mpu is None:
        return dist.group.WORLD
    if not hasattr(mpu, "get_data_parallel_group"):
        raise ConfigError("mpu has no get_data_parallel_group(). Add it, or leave mpu out.")
    return mpu.get_data_parallel_group() or dist.group.WORLD


def model_parallel_group(mpu: Any) -> Any:
    """The ranks that hold different parts of one model, or None."""
    for getter in ("get_model_parallel_group", "get_tensor_model_parallel_group", "get_slice_parallel_group"):
        if hasattr(mpu, getter):
            return getattr(mpu, getter)()
    return None


def tensor_parallel_group(mpu: Any) -> Any:
    """The model-parallel ranks that see the same activations, or None."""
    if hasattr(mpu, "get_tensor_model_parallel_group"):
        return mpu.get_tensor_model_parallel_group()
    return model_parallel_group(mpu)


def _write_sum(reduction: Reduction, parts: list[Tensor], scale: float) -> None:
    """Write or add `scale` times the sum of `parts` to the target. Parts may lack the target's padding."""
    length = parts[0].numel()
    target = reduction.target[:length]
    if not reduction.accumulate and length < reduction.target.numel():
        reduction.target[length:].zero_()
    if len(parts) > 1 and (target.element_size() < 4 or target.dtype != parts[0].dtype):
        total = parts[0].to(torch.promote_types(target.dtype, torch.float32), copy=True)  # so as to round only once
        for part in parts[1:]:
            total.add_(part)
        parts = [total]
    if len(parts) == 2 and not reduction.accumulate and scale == 0.5:
        torch.lerp(parts[0], parts[1], 0.5, out=target)  # one pass over memory instead of two
        return
    if reduction.accumulate:
        target.add_(parts[0], alpha=scale)
    else:
        torch.mul(parts[0], scale, out=target)
    for part in parts[1:]:
        target.add_(part, alpha=scale)


def _receive_target(reduction: Reduction) -> Tensor | None:
    """The target, if the first part of the sum can be received straight into it."""
    fits = not reduction.accumulate and reduction.target.dtype == reduction.source.dtype
    return reduction.target if fits else None


def _split_like_targets(packed: Tensor, reductions: list[Reduction]) -> tuple[Tensor, ...]:
    return packed.split_with_sizes([reduction.target.numel() for reduction in reductions])


def _unpack(packed: Tensor, tensors: list[Tensor]) -> None:
    torch._foreach_copy_(tensors, packed.split_with_sizes([tensor.shape[-1] for tensor in tensors], dim=-1))


def _by_dtype(items: Iterable[T], dtype_of: Callable[[T], torch.dtype]) -> Iterable[list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[dtype_of(item)].append(item)
    return groups.values()


def _wait_all(waits: list[Wait]) -> Wait:
    def wait() -> None:
        while waits:  # emptied, so that waiting twice is harmless and buffers go at once
            waits.pop(0)()

    return wait
