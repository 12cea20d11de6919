"""The few collectives that ZeRO needs, with an implementation for each kind of back end.

A tensor of n elements is split into `size` rows of ceil(n / size) elements, and rank r owns row r.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from .accelerator import SideStream, Wait, compute_device, no_wait
from .errors import ConfigError
from .memory import as_bytes, scratch

T = TypeVar("T")

# torch 2.13 renamed these two and deprecated the old names.
_ALL_GATHER = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
_REDUCE_SCATTER = "reduce_scatter_single" if hasattr(dist, "reduce_scatter_single") else "reduce_scatter_tensor"


class Reduction(NamedTuple):
    """The mean over ranks of the flat tensor `source`, of which this rank's row goes to `target`."""

    source: Tensor
    target: Tensor
    accumulate: bool


def batches(items: Iterable[T], size_of: Callable[[T], int], limit: int) -> list[list[T]]:
    """Consecutive runs whose sizes add up to at most `limit`. A larger item is a run of its own."""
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
    """Collectives on one group. Tensors are packed into one call of the back end's own, which suits NCCL."""

    bucket_limit = 50_000_000
    """Elements in a bucket beyond which a larger one costs memory and overlap, and gains no speed."""

    def __init__(self, group: Any, device: torch.device) -> None:
        """`group` is a process group, or None for this rank alone."""
        self.process_group = group
        self.device = device
        self.rank: int = 0 if group is None else dist.get_rank(group)
        self.size: int = 1 if group is None else dist.get_world_size(group)
        self._stream = SideStream(device)

    def all_gather(self, buffers: Sequence[Tensor], tag: int = 0, prepare: Callable[[], None] | None = None) -> Wait:
        """Fill in the other ranks' rows of flat buffers whose own row is in place, or is put there by `prepare`."""
        prepared = no_wait if prepare is None else self._stream.run(prepare)
        if self.size == 1:
            return _wait_all([prepared])
        rows = [buffer.view(self.size, -1) for buffer in buffers if buffer.numel()]
        return _wait_all([prepared, *(self._gather(alike, tag) for alike in _by_dtype(rows, lambda row: row.dtype))])

    def packed_size(self, buffer: Tensor) -> int:
        """The elements of working memory that gathering `buffer` takes."""
        return buffer.numel()

    def reduce_scatter(self, reductions: Sequence[Reduction]) -> Wait:
        filled = [reduction for reduction in reductions if reduction.source.numel()]
        if self.size == 1:
            for reduction in filled:
                _write_sum(reduction, [reduction.source], 1.0)
            return no_wait
        return _wait_all([self._reduce(alike) for alike in _by_dtype(filled, lambda item: item.source.dtype)])

    def all_reduce(self, tensors: Sequence[Tensor]) -> Wait:
        """Replace flat tensors by their mean over ranks."""
        if self.size == 1:
            return no_wait
        return _wait_all([self._average(alike) for alike in _by_dtype(tensors, lambda tensor: tensor.dtype)])

    def broadcast(self, tensor: Tensor, source: int = 0) -> None:
        if self.size > 1 and tensor.numel():
            staged = tensor.detach().to(self.device).contiguous()
            dist.broadcast(as_bytes(staged), group=self.process_group, group_src=source)
            if staged.data_ptr() != tensor.data_ptr():
                tensor.detach().copy_(staged)

    def sum(self, values: Sequence[float]) -> list[float]:
        """Add up a short list of numbers, by which the ranks come to the same decision."""
        if self.size == 1 or not values:
            return list(values)
        totals = torch.tensor(values, dtype=torch.float64, device=self.device)
        dist.all_reduce(totals, group=self.process_group)
        return totals.tolist()

    def _gather(self, rows: list[Tensor], tag: int) -> Wait:
        def gather() -> None:
            packed = rows[0] if len(rows) == 1 else self._pack_own_rows(rows)
            getattr(dist, _ALL_GATHER)(as_bytes(packed), as_bytes(packed[self.rank]), group=self.process_group)
            if len(rows) > 1:
                _unpack(packed, rows)

        return self._stream.run(gather)

    def _reduce(self, reductions: list[Reduction]) -> Wait:
        def reduce() -> None:
            packed = self._pack_sources(reductions).div_(self.size)  # before the sum, which could overflow fp16
            mine = torch.empty_like(packed[0])
            getattr(dist, _REDUCE_SCATTER)(mine, packed.view(-1), group=self.process_group)
            for reduction, part in zip(reductions, _split_like_targets(mine, reductions), strict=True):
                _write_sum(reduction, [part], 1.0)

        return self._stream.run(reduce)

    def _average(self, tensors: list[Tensor]) -> Wait:
        def average() -> None:
            packed = torch.cat(tensors).div_(self.size)
            dist.all_reduce(packed, group=self.process_group)
            _unpack(packed, tensors)

        return self._stream.run(average)

    def _pack_own_rows(self, rows: list[Tensor]) -> Tensor:
        packed = rows[0].new_empty(self.size, sum(row.shape[1] for row in rows))
        torch.cat([row[self.rank] for row in rows], out=packed[self.rank])
        return packed

    def _pack_sources(self, reductions: list[Reduction]) -> Tensor:
        rows = []
        for source, target, _ in reductions:
            padding = target.numel() * self.size - source.numel()
            rows.append((torch.nn.functional.pad(source, (0, padding)) if padding else source).view(self.size, -1))
        return torch.cat(rows, dim=1)


class PeerToPeerCollectives(Collectives):
    """For gloo, whose own gather and reduce-scatter copy too much: large rows travel straight from where they lie."""

    bucket_limit = 4_000_000
    _PACK_BELOW = 32_768  # elements in a row; below this a message costs more than a copy
    _REDUCE_TAG = 1 << 24  # clear of the small tags that scripts use; gathers count upwards from it

    def packed_size(self, buffer: Tensor) -> int:
        return buffer.numel() if buffer.numel() < self._PACK_BELOW * self.size else 0

    def _gather(self, rows: list[Tensor], tag: int) -> Wait:
        small = [row for row in rows if row.shape[1] < self._PACK_BELOW]
        messages = [row for row in rows if row.shape[1] >= self._PACK_BELOW]
        if small:
            messages.append(self._pack_own_rows(small))
        exchanges = [(peer, message[self.rank], message[peer]) for message in messages for peer in self._others()]
        transfers = self._exchange(exchanges, self._REDUCE_TAG + 1 + tag)

        def wait() -> None:
            for transfer in transfers:
                transfer.wait()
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
        exchanges = []
        contributions = []
        for source, width, receive_target in messages:
            rows = [source[rank * width : (rank + 1) * width] for rank in range(self.size)]
            length = rows[self.rank].numel()
            parts = [] if receive_target is None else [receive_target[:length]]
            parts += [scratch(length, source.dtype, source.device) for _ in range(self.size - 1 - len(parts))]
            exchanges += [(peer, rows[peer], part) for peer, part in zip(self._others(), parts, strict=True)]
            contributions.append([*parts, rows[self.rank]])
        transfers = self._exchange(exchanges, self._REDUCE_TAG)

        def wait() -> None:
            for transfer in transfers:
                transfer.wait()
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

    def _exchange(self, exchanges: list[tuple[int, Tensor, Tensor]], tag: int) -> list[Any]:
        """Start each (peer, outgoing, incoming).

        Sends go first. One may write to the socket at once, holding a lock on which gloo's own thread spins if data
        arrives meanwhile, and none arrives before its receive is posted.
        """
        sends = [
            dist.isend(outgoing, group=self.process_group, group_dst=peer, tag=tag)
            for peer, outgoing, _ in exchanges
            if outgoing.numel()
        ]
        receives = [
            dist.irecv(incoming, group=self.process_group, group_src=peer, tag=tag)
            for peer, _, incoming in exchanges
            if incoming.numel()
        ]
        return receives + sends


def collectives_for(group: Any) -> Collectives:
    """The implementation that suits this process's device. `group` is None for this rank alone."""
    device = compute_device()
    return (PeerToPeerCollectives if device.type == "cpu" else Collectives)(group, device)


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
    """Put `scale` times the sum of `parts` into the target. Parts that are short of it end in padding."""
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
