"""Starting torch.distributed. As with `deepspeed.comm`, any other name here is torch.distributed's own."""

import os
import socket
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from .accelerator import compute_device, get_accelerator
from .errors import ConfigError
from .log import warn

__all__ = ["get_local_rank", "init_distributed"]


def init_distributed(
    dist_backend: str | None = None,
    auto_mpi_discovery: bool = True,
    distributed_port: int = 29500,
    verbose: bool = True,
    timeout: timedelta | None = None,
    init_method: str | None = None,
    dist_init_required: bool | None = None,
    rank: int = -1,
    world_size: int = -1,
) -> None:
    """Join the group that torchrun describes, or form a group of one. An existing group is kept."""
    accelerator = get_accelerator()
    if "LOCAL_RANK" in os.environ:
        accelerator.set_device(get_local_rank() % accelerator.device_count())
    if dist.is_initialized():
        return
    if dist_init_required is False:
        raise ConfigError("dist_init_required is False, but there is no process group. Create one, or leave it out.")
    timeout = timeout or _timeout_from_environment()
    backend = dist_backend or accelerator.communication_backend_name()
    # Without device_id, NCCL guesses a barrier's device from the global rank, and hangs if it guesses wrong.
    device = compute_device() if "nccl" in backend else None
    if device is not None and int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > accelerator.device_count():
        warn(
            f"This machine runs {os.environ['LOCAL_WORLD_SIZE']} ranks and shows {accelerator.device_count()} GPU(s), "
            "but NCCL needs one for each. If it fails, start fewer ranks or set DS_ACCELERATOR=cpu."
        )
    if init_method or world_size > 1 or "WORLD_SIZE" in os.environ:
        os.environ.setdefault("MASTER_PORT", str(distributed_port))
        dist.init_process_group(backend, init_method, timeout, world_size=world_size, rank=rank, device_id=device)
        return
    for variable in ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"):
        if int(os.environ.get(variable, 1)) > 1:
            raise ConfigError(
                f"{variable} shows several processes but WORLD_SIZE is not set, so each would train alone. "
                "Launch with torchrun, or set RANK, LOCAL_RANK, WORLD_SIZE and MASTER_ADDR."
            )
    if any(name == "lo" for _, name in socket.if_nameindex()):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")  # gloo opens a port even for one rank
    store = dist.HashStore()  # type: ignore[attr-defined]
    dist.init_process_group(backend, store=store, rank=0, world_size=1, timeout=timeout, device_id=device)


def _timeout_from_environment() -> timedelta | None:
    if not (minutes := os.environ.get("DEEPSPEED_TIMEOUT", "").strip()):
        return None
    with suppress(ValueError, OverflowError):
        if float(minutes) > 0:
            return timedelta(minutes=float(minutes))
    raise ConfigError(f"DEEPSPEED_TIMEOUT is {minutes!r}, but it should be a positive number of minutes.")


def get_local_rank() -> int:
    """LOCAL_RANK or, without a launcher, the index of the current GPU."""
    return int(os.environ.get("LOCAL_RANK") or compute_device().index or 0)


def __getattr__(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    return getattr(dist, name)
