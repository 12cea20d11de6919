"""Tensors as raw memory, and keeping the host memory that they have left from staying with the process.

glibc keeps a freed tensor's pages when a small, lasting allocation lies behind them, and often
cannot fit the next aligned tensor into the gap. Sharding a model frees every parameter in just
that pattern, so the process would stay as large as if it held the model whole.
"""

import ctypes
import sys

import numpy as np
import torch

_ALIGNMENT = 64  # as torch's own tensors, so that kernels take the same path
_TRIM_AFTER = 8 << 20  # bytes
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def scratch(numel: int, dtype: torch.dtype, device: torch.device, pinned: bool = False) -> torch.Tensor:
    """An uninitialised, short-lived flat tensor, whose memory the next one of its size will reuse.

    CUDA's allocators cache by themselves. On the host it takes a plain malloc, which fits a gap exactly.
    """
    if device.type != "cpu" or pinned or not numel:
        return torch.empty(numel, dtype=dtype, device=device, pin_memory=pinned)
    size = numel * dtype.itemsize
    block = np.empty(size + _ALIGNMENT, np.uint8)
    return torch.frombuffer(block, dtype=dtype, count=numel, offset=-block.ctypes.data % _ALIGNMENT)


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """The elements as flat bytes, on their own device, and without a copy if they are contiguous."""
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8)  # a single element may have any stride


class HeapTrimmer:
    """For one-off work only: in a training loop, trimmed pages would have to be faulted in again on every step."""

    def __init__(self) -> None:
        self._freed = 0

    def note_freed(self, nbytes: int) -> None:
        self._freed += nbytes
        if self._freed >= _TRIM_AFTER and _malloc_trim is not None:
            self._freed = 0
            _malloc_trim(0)
