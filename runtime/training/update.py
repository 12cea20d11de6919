"""Runs the user's optimizer on this rank's shards, a chunk of bounded size at a time.

In the optimizer's groups, each parameter is replaced by a *proxy* parameter, which is empty between updates. During an
update, a proxy holds a piece of its shard's master, gradient and states, wherever those are stored.
"""

import copy
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..collectives import batches
from ..errors import PhaseError
from ..memory import HeapTrimmer
from ..offload import FlatBuffer, OffloadBackend
from ..ops.adam import DeepSpeedCPUAdam, FusedAdam
from ..sharding.model import ShardedModel
from ..sharding.shard import Shard, shard_of
from .elementwise import Granularity

_ADAMS = (torch.optim.Adam, torch.optim.AdamW, FusedAdam, DeepSpeedCPUAdam)


class _Proxy(NamedTuple):
    param: Tensor
    empty: Tensor
    step_on_device: bool  # fused kernels need `step` on the weights' device, and a load puts it on the host


class _Piece(NamedTuple):
    shard: Shard
    start: int
    stop: int


class Updater:
    def __init__(
        self, model: ShardedModel, optimizer: Optimizer, granularity: Granularity, backend: OffloadBackend
    ) -> None:
        self.optimizer = optimizer
        self.groups: list[list[Shard]] = []
        """The shards behind each of the optimizer's parameter groups, frozen ones included."""
        self._model = model
        self._granularity = granularity
        self._backend = backend
        self._proxies: dict[Shard, _Proxy] = {}
        self._heap = HeapTrimmer()
        self._stepping = False
        self._known_states: list[str] = []
        for group in optimizer.param_groups:
            self._replace_params(group)
        optimizer.register_step_pre_hook(self._refuse_outside_step)
        optimizer.register_state_dict_pre_hook(self._refuse_state_dict)
        optimizer.register_load_state_dict_pre_hook(self._refuse_state_dict)

    def create_master(self, shard: Shard) -> None:
        if shard.master is not None:  # a checkpoint gave it one while it was frozen
            return
        weight = shard.weight
        dtype = torch.promote_types(weight.dtype, torch.float32)
        offloaded = self._model.zero.optimizer_offload is not None or self._model.zero.param_offload is not None
        shard.master = weight if dtype == weight.dtype and not offloaded else self._backend.store(weight.read(), dtype)

    def state_buffer(self, shard: Shard, key: str, dtype: torch.dtype = torch.float32) -> FlatBuffer:
        """The buffer of an optimizer state, made of zeros if it does not exist yet."""
        if key not in shard.state:
            shard.state[key] = self._backend.allocate(shard.split.shard_numel, dtype)
            self._heap.note_freed(shard.split.shard_numel * dtype.itemsize)  # the optimizer's own first copy
        return shard.state[key]

    def update(self, shards: Sequence[Shard], grad_factor: float) -> None:
        """Step on the gradients times `grad_factor`, and all-gather the replicated weights. Collective."""
        grad_factor = self._scale_in_kernel(grad_factor)
        for chunk in self._chunks(shards):
            self._step(chunk, grad_factor)
        self._model.gather_replicas(shards)

    def _replace_params(self, group: dict[str, Any]) -> None:
        if type(self.optimizer) in _ADAMS and group["fused"] is None and not (group["foreach"] or group["capturable"]):
            group["fused"] = True
        step_on_device = bool(group.get("fused") or group.get("capturable"))
        shards = [shard for shard in map(shard_of, group["params"]) if shard is not None]
        self.groups.append(shards)
        for shard in shards:
            dtype = torch.promote_types(shard.weight.dtype, torch.float32)
            empty = torch.empty(0, dtype=dtype, device=self._backend.device)
            self._proxies[shard] = _Proxy(torch.nn.Parameter(empty), empty, step_on_device)
            for key, value in self.optimizer.state.pop(shard.param, {}).items():  # Adagrad starts with state
                if isinstance(value, Tensor) and value.shape == shard.shape and key != "step":
                    self.state_buffer(shard, key, dtype).write(shard.split.fragment_of(value))
                else:
                    shard.scalars[key] = value
        group["params"] = [self._proxies[shard].param for shard in shards]

    def _chunks(self, shards: Sequence[Shard]) -> list[list[_Piece]]:
        if self._granularity is not Granularity.CHUNKS:
            return [[_Piece(shard, 0, shard.split.shard_numel) for shard in shards]]
        limit = self._model.limits.update
        return batches(_pieces(shards, limit), lambda piece: piece.stop - piece.start, limit)

    def _step(self, chunk: list[_Piece], grad_factor: float) -> None:
        try:
            for piece in chunk:
                self._load(piece, grad_factor)
            self._stepping = True
            self.optimizer.step()
            for piece in chunk:
                self._store(piece)
        finally:
            self._stepping = False
            for piece in chunk:
                proxy, empty, _ = self._proxies[piece.shard]
                proxy.grad = None
                proxy.data = empty
                self.optimizer.state.pop(proxy, None)

    def _load(self, piece: _Piece, grad_factor: float) -> None:
        shard, start, stop = piece
        assert shard.master is not None
        assert shard.grad is not None
        in_shape = self._granularity is Granularity.FULL and len(shard.shape) > 1

        def read(buffer: FlatBuffer) -> Tensor:
            buffer.wait_for_copy()
            return buffer.read(start, stop).view(shard.shape) if in_shape else buffer.read(start, stop)

        proxy, _, step_on_device = self._proxies[shard]
        proxy.data = master = read(shard.master)
        if not shard.partitioned and shard.master is not shard.weight:
            _keep_edits(master, read(shard.weight))
        grad = read(shard.grad).to(proxy.dtype)
        proxy.grad = grad if grad_factor == 1 else grad.mul_(grad_factor)
        # Each piece must start from the same `step`, so only the last may change the original.
        state = dict(shard.scalars) if stop == shard.split.shard_numel else copy.deepcopy(shard.scalars)
        if step_on_device and isinstance(state.get("step"), Tensor):
            state["step"] = state["step"].to(proxy.device, torch.float32)
        state.update({key: read(shard.state[key]) for key in self._initialized(shard, start)})
        if state:
            self.optimizer.state[proxy] = state

    def _store(self, piece: _Piece) -> None:
        shard, start, stop = piece
        assert shard.master is not None
        proxy = self._proxies[shard].param
        values = proxy.detach().flatten()
        shard.master.write(values, start)
        if shard.master is not shard.weight:
            shard.weight.write(values, start)
        scalars = {}
        for key, value in self.optimizer.state.get(proxy, {}).items():
            if isinstance(value, Tensor) and value.shape == proxy.shape:
                self.state_buffer(shard, key, value.dtype).write(value.flatten(), start)
            else:
                scalars[key] = value
        if stop == shard.split.shard_numel:
            shard.scalars = scalars

    def _initialized(self, shard: Shard, start: int) -> list[str]:
        """The states from before this update. Those that its first piece made must not go to later pieces."""
        if start == 0:
            self._known_states = list(shard.state)
        return self._known_states

    def _scale_in_kernel(self, grad_factor: float) -> float:
        """Fused Adam can scale gradients on the way, which saves a pass over them. Returns the factor that is left."""
        if type(self.optimizer) not in _ADAMS or not all(group["fused"] for group in self.optimizer.param_groups):
            return grad_factor
        divisor = torch.full((), 1 / grad_factor, dtype=torch.float32, device=self._backend.device)
        vars(self.optimizer)["grad_scale"] = None if grad_factor == 1 else divisor
        return 1

    def _refuse_outside_step(self, *_: Any) -> None:
        if not self._stepping:
            raise PhaseError(
                "This optimizer has no gradients. Call engine.step(), or step the optimizer from initialize."
            )

    def _refuse_state_dict(self, *_: Any) -> None:
        raise PhaseError("This optimizer's state is now sharded. Use the optimizer that initialize returned.")


def _pieces(shards: Iterable[Shard], limit: int) -> Iterator[_Piece]:
    for shard in shards:
        size = shard.split.shard_numel
        for start in range(0, max(size, 1), limit):
            yield _Piece(shard, start, min(start + limit, size))


@contextmanager
def host_update_threads() -> Iterator[None]:
    """Use this rank's share of the CPU cores. torchrun leaves each rank one thread unless OMP_NUM_THREADS is set."""
    before = torch.get_num_threads()
    if before == 1 and "TORCHELASTIC_RUN_ID" in os.environ:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        torch.set_num_threads(max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1))))
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _keep_edits(master: Tensor, weight: Tensor) -> None:
    """Where the script has changed a weight, as through `param.data`, update the new value and not the old master."""
    weight = weight.to(master.device)
    rounded = master.to(weight.dtype)
    if master.is_cuda or not torch.equal(rounded, weight):  # on a GPU, `equal` would make the host wait
        torch.where(rounded == weight, master, weight, out=master)


def sum_of_squares(shards: Iterable[Shard], limit: int) -> Tensor | float:
    """Of the shards' gradients, which are read at most `limit` elements at a time."""
    parts = []
    for shard, start, stop in _pieces(shards, limit):
        assert shard.grad is not None
        grad = shard.grad.read(start, stop)
        grad = grad.float() if grad.element_size() < 4 else grad
        parts.append(torch.dot(grad, grad))
    return torch.stack(parts).double().sum() if parts else 0.0
