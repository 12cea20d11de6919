"""Activation checkpointing: keep a function's inputs, and compute the rest again in backward.

torch's non-reentrant checkpoint does the recomputation. This module decides where the inputs are stored until then:
split across the model-parallel ranks, in host memory, or both.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.utils.checkpoint
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from .accelerator import get_accelerator
from .collectives import Collectives, collectives_for, tensor_parallel_group
from .config import ActivationConfig, ConfigSource, load_config
from .log import log_dist, warn
from .offload import FlatBuffer, MemoryBackend
from .sharding.shard import Split, start_gather

__all__ = [
    "checkpoint",
    "configure",
    "get_cuda_rng_tracker",
    "is_configured",
    "model_parallel_cuda_manual_seed",
    "non_reentrant_checkpoint",
    "reset",
]


MODEL_PARALLEL = "model-parallel-rng"


class RngTracker:
    """Named random states, so that dropout can differ between the ranks of a model-parallel group."""

    def __init__(self) -> None:
        self._states: dict[str, Tensor] = {}

    def reset(self) -> None:
        self._states = {}

    def get_states(self) -> dict[str, Tensor]:
        return dict(self._states)

    def set_states(self, states: dict[str, Tensor]) -> None:
        self._states = dict(states)

    def add(self, name: str, seed: int) -> None:
        if name in self._states:
            raise ValueError(f"The random stream {name!r} exists already. Choose another name, or call reset().")
        self._states[name] = get_accelerator().get_rng_state()
        with self.fork(name):
            get_accelerator().manual_seed(seed)

    @contextmanager
    def fork(self, name: str = MODEL_PARALLEL) -> Iterator[None]:
        """Draw from the named stream in place of the device's own."""
        if name not in self._states:
            raise ValueError(f"There is no random stream {name!r}. Call model_parallel_cuda_manual_seed or add first.")
        accelerator = get_accelerator()
        outer = accelerator.get_rng_state()
        accelerator.set_rng_state(self._states[name])
        try:
            yield
        finally:
            self._states[name] = accelerator.get_rng_state()
            accelerator.set_rng_state(outer)


@dataclass
class _Settings:
    config: ActivationConfig = field(default_factory=ActivationConfig)
    model_parallel: Collectives | None = None
    configured: bool = False
    used: bool = False


_settings = _Settings()
_tracker = RngTracker()


def configure(
    mpu_: Any = None,
    deepspeed_config: ConfigSource | None = None,
    partition_activations: bool | None = None,
    contiguous_checkpointing: bool | None = None,
    num_checkpoints: int | None = None,
    checkpoint_in_cpu: bool | None = None,
    synchronize: bool | None = None,
    profile: bool | None = None,
) -> None:
    """Set how `checkpoint` stores inputs, from a config's block and the arguments that override it."""
    global _settings
    block = load_config(deepspeed_config or {}, before_initialize=True).activation_checkpointing or ActivationConfig()
    overrides = {
        "partition_activations": partition_activations,
        "cpu_checkpointing": checkpoint_in_cpu,
        "synchronize_checkpoint_boundary": synchronize,
        "profile": profile,
    }
    config = block.model_copy(update={key: value for key, value in overrides.items() if value is not None})
    tp_group = collectives_for(tensor_parallel_group(mpu_))
    _settings = _Settings(config, tp_group, configured=True)
    if config.partition_activations and tp_group.size == 1:
        warn("partition_activations saves nothing without an mpu whose model-parallel group has several ranks.")
    if config.cpu_checkpointing and tp_group.device.type == "cpu":
        warn("cpu_checkpointing saves nothing here, since the model already computes in host memory.")
    if contiguous_checkpointing:
        warn(
            "contiguous_checkpointing and num_checkpoints are not implemented, cannot change results, and are ignored."
        )


def is_configured() -> bool:
    return _settings.configured


def reset() -> None:
    """Does nothing. DeepSpeed scripts call it to free buffers, but here inputs are freed with their graph."""


def checkpoint(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """`function(*args, **kwargs)`, keeping none of its intermediate tensors. Random state is replayed."""
    settings = _settings
    settings.used = True
    if not torch.is_grad_enabled():
        return function(*args, **kwargs)
    # Only tensors that are direct arguments pass through the storage hooks, so flatten the nested ones.
    leaves, structure = tree_flatten((args, kwargs), is_leaf=lambda item: not _holds_tensor(item))

    def run(*flat: Any) -> Any:
        own_args, own_kwargs = tree_unflatten(flat, structure)
        with _boundary(settings.config):
            return function(*own_args, **own_kwargs)

    with _input_storage(settings):
        return torch.utils.checkpoint.checkpoint(run, *leaves, use_reentrant=False, context_fn=_replay_streams)


non_reentrant_checkpoint = checkpoint


def get_cuda_rng_tracker() -> RngTracker:
    return _tracker


def model_parallel_cuda_manual_seed(seed: int) -> None:
    """Seed the device's stream alike on all model-parallel ranks, and the tracker's differently on each."""
    rank = _settings.model_parallel.rank if _settings.model_parallel else 0
    get_accelerator().manual_seed(seed)
    _tracker.reset()
    _tracker.add(MODEL_PARALLEL, seed + 2718 + rank)  # Megatron's offset, so that its runs reproduce


def warn_if_unused() -> None:
    if not _settings.used and (_settings.config.partition_activations or _settings.config.cpu_checkpointing):
        warn(
            "The activation_checkpointing block has saved nothing, since the model did not call "
            "runtime.checkpointing.checkpoint. The block wraps no layers by itself."
        )


class _Stored(NamedTuple):
    buffer: FlatBuffer
    shape: torch.Size
    device: torch.device


def _input_storage(settings: _Settings) -> AbstractContextManager[Any]:
    tp_group = settings.model_parallel
    if tp_group is None:
        return nullcontext()
    partition = settings.config.partition_activations and tp_group.size > 1
    to_host = settings.config.cpu_checkpointing and tp_group.device.type != "cpu"
    if not (partition or to_host):
        return nullcontext()
    backend = MemoryBackend(torch.device("cpu"), pinned=True) if to_host else MemoryBackend(tp_group.device)
    holders = tp_group if partition else collectives_for(None)

    def pack(tensor: Tensor) -> _Stored | Tensor:
        is_activation = tensor.is_floating_point() and not isinstance(tensor, torch.nn.Parameter)
        if not is_activation or tensor.numel() < holders.size or tensor.device != tp_group.device or tensor.is_sparse:
            return tensor
        split = Split(tensor.numel(), holders.size, holders.rank)
        buffer = backend.allocate(split.shard_numel, tensor.dtype)
        buffer.write(split.fragment_of(tensor))
        return _Stored(buffer, tensor.shape, tensor.device)

    def unpack(stored: _Stored | Tensor) -> Tensor:
        if isinstance(stored, Tensor):
            return stored
        (gathered,), wait = start_gather([stored.buffer], holders, tag=1 << 20)  # above the tags of weights
        wait()
        return gathered[: stored.shape.numel()].view(stored.shape)

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)


def _holds_tensor(item: Any) -> bool:
    """Whether `item` is a container with a tensor inside. Other objects are passed on without being rebuilt."""
    children = item.values() if type(item) is dict else item if isinstance(item, tuple | list) else ()
    return any(isinstance(child, Tensor) or _holds_tensor(child) for child in children)


class _Replay(AbstractContextManager[None]):
    """Restores the tracker's random states to those of the forward pass. Backward may enter it more than once."""

    def __init__(self) -> None:
        self._then = self._now = _tracker.get_states()

    def __enter__(self) -> None:
        self._now = _tracker.get_states()
        _tracker.set_states(self._then)

    def __exit__(self, *_: object) -> None:
        _tracker.set_states(self._now)


def _replay_streams() -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
    return nullcontext(), _Replay()


@contextmanager
def _boundary(config: ActivationConfig) -> Iterator[None]:
    synchronize = config.synchronize_checkpoint_boundary or config.profile
    if synchronize:
        get_accelerator().synchronize()
    start = time.perf_counter()
    try:
        yield
    finally:
        if synchronize:
            get_accelerator().synchronize()
        if config.profile:
            log_dist(f"Checkpointed function took {1000 * (time.perf_counter() - start):.1f} ms")
