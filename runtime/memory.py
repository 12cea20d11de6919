"""Host memory: raw views of tensors, and allocation that keeps the process small.

glibc cannot return a freed tensor's pages to the system while a small, long-lived allocation follows them, and the next
aligned tensor often does not fit into the gap. Sharding frees every parameter in that pattern, so without this module
the process would stay as large as with the full model.
"""

import ctypes
import mmap
import os
import sys
import weakref
from typing import Any

import numpy as np
import torch

_ALIGNMENT = 64  # that of torch's own tensors, so that the same kernels are used
_TRIM_AFTER = 8 << 20  # bytes
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def scratch(numel: int, dtype: torch.dtype, device: torch.device, pinned: bool = False) -> torch.Tensor:
    """An uninitialised flat tensor for temporary use.

    On the host it uses plain malloc, which can reuse a freed block of the same size. torch's aligned allocation cannot.
    """
    if device.type != "cpu" or pinned or not numel:
        return torch.empty(numel, dtype=dtype, device=device, pin_memory=pinned)
    size = numel * dtype.itemsize
    block = np.empty(size + _ALIGNMENT, np.uint8)
    return torch.frombuffer(block, dtype=dtype, count=numel, offset=-block.ctypes.data % _ALIGNMENT)


def pinned_zeros(numel: int, dtype: torch.dtype) -> torch.Tensor:
    """A long-lived flat tensor in pinned memory, which is unpinned and freed with its last view.

    torch's `pin_memory=True` rounds the size up to a power of two, and keeps the memory pinned after it is freed.
    """
    size = numel * dtype.itemsize
    if not size:
        return torch.zeros(0, dtype=dtype, device="cpu")
    block = np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), np.uint8)  # whole pages, as CUDA pins no page twice
    cuda: Any = torch.cuda
    if status := int(cuda.cudart().cudaHostRegister(block.ctypes.data, size, 0)):
        raise MemoryError(
            f"CUDA could not pin {size:,} bytes of host memory (error {status}). Free some, set pin_memory to false "
            "for offload, or save without async_save."
        )
    weakref.finalize(block, _unpin, block.ctypes.data, os.getpid()).atexit = False
    return torch.frombuffer(block, dtype=dtype)


def _unpin(address: int, creator: int) -> None:
    if os.getpid() == creator:  # a forked data loader must not use CUDA
        cuda: Any = torch.cuda
        cuda.synchronize()  # a copy may still be using the memory
        cuda.cudart().cudaHostUnregister(address)


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """The elements as flat bytes, on their own device, and without a copy if they are contiguous."""
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8)  # a single element may have any stride


class HeapTrimmer:
    """Returns freed memory to the system. Not for the training loop, which would fault the pages in on every step."""

    def __init__(self) -> None:
        self._freed = 0

    def note_freed(self, nbytes: int) -> None:
        self._freed += nbytes
        if self._freed >= _TRIM_AFTER and _malloc_trim is not None:
            self._freed = 0
            _malloc_trim(0)
