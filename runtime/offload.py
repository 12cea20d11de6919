"""Storage for flat tensors: on the compute device, in host memory, or in a file.

An `OffloadBackend` is one of these places, and a `FlatBuffer` is one tensor in it. The rest of the runtime reads and
writes buffers without knowing their backend, so offload does not change results.
"""

import os
import tempfile
import threading
import weakref
from abc import ABC, abstractmethod
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .config import OffloadConfig
from .errors import ConfigError
from .memory import as_bytes, pinned_zeros, scratch


class FlatBuffer(ABC):
    numel: int
    dtype: torch.dtype
    _copied: threading.Event | None = None
    _uploaded: Any = None  # a CUDA event

    def block_writes_until(self, copied: threading.Event) -> None:
        """Make writes wait until `copied` is set. An asynchronous save sets it when it has copied the values."""
        self._copied = copied

    def copy_into(self, target: Tensor) -> None:
        """Copy the values into `target`. A copy from pinned memory to a GPU is asynchronous, so later writes wait."""
        values = self.read()
        target.copy_(values, non_blocking=True)
        if target.is_cuda and not values.is_cuda:
            self._uploaded = torch.cuda.current_stream(target.device).record_event()

    def wait_for_copy(self) -> None:
        """Wait for pending copies. `write` does so itself; call this before changing the result of `read` in place."""
        if self._copied is not None:
            self._copied.wait()
            self._copied = None
        if self._uploaded is not None:
            self._uploaded.synchronize()
            self._uploaded = None

    def write_async(self, values: Tensor) -> None:
        """Like `write`, but the host need not wait for a copy from a GPU. `values` must not change afterwards."""
        self.write(values)

    @abstractmethod
    def read(self, start: int = 0, stop: int | None = None) -> Tensor:
        """The elements in a range, as a view or a copy. After changing the result, pass it to `write`."""

    @abstractmethod
    def write(self, values: Tensor, start: int = 0) -> None:
        """Store flat `values` of any dtype and device from `start` on."""


class MemoryBuffer(FlatBuffer):
    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.numel = tensor.numel()
        self.dtype = tensor.dtype

    def read(self, start: int = 0, stop: int | None = None) -> Tensor:
        return self.tensor if start == 0 and stop in (None, self.numel) else self.tensor[start:stop]

    def write(self, values: Tensor, start: int = 0) -> None:
        self.wait_for_copy()
        if values.data_ptr() != self.tensor.data_ptr() + start * self.dtype.itemsize:  # or it was changed in place
            self.read(start, start + values.numel()).copy_(values.detach())


class OffloadBackend(ABC):
    device: torch.device
    """The device of the tensors that its buffers return."""

    @abstractmethod
    def allocate(self, numel: int, dtype: torch.dtype) -> FlatBuffer:
        """A new buffer of zeros."""

    def store(self, values: Tensor, dtype: torch.dtype | None = None) -> FlatBuffer:
        """A new buffer that holds a copy of flat `values`."""
        buffer = self.allocate(values.numel(), dtype or values.dtype)
        buffer.write(values)
        return buffer


class MemoryBackend(OffloadBackend):
    def __init__(self, device: torch.device, pinned: bool = False) -> None:
        self.device = device
        self._pinned = pinned

    def allocate(self, numel: int, dtype: torch.dtype) -> FlatBuffer:
        return MemoryBuffer(torch.zeros(numel, dtype=dtype, device=self.device, pin_memory=self._pinned))


class PinnedBackend(OffloadBackend):
    """Pinned host memory for long-lived buffers. It pins exactly their size."""

    device = torch.device("cpu")

    def allocate(self, numel: int, dtype: torch.dtype) -> FlatBuffer:
        return _PinnedBuffer(pinned_zeros(numel, dtype))


class _PinnedBuffer(MemoryBuffer):
    """Copies from a GPU run on a stream of their own. Only the host's next read or write waits for them."""

    _downloaded: Any = None  # a CUDA event

    def write_async(self, values: Tensor) -> None:
        if not values.is_cuda or self._copied is not None:
            return self.write(values)
        cuda: Any = torch.cuda
        stream = _offload_stream(values.device)
        stream.wait_stream(cuda.current_stream(values.device))
        with cuda.stream(stream):
            self.tensor.copy_(values, non_blocking=True)
        values.record_stream(stream)
        self._downloaded = stream.record_event()

    def copy_into(self, target: Tensor) -> None:
        if self._downloaded is None or not target.is_cuda:
            return super().copy_into(target)
        stream: Any = torch.cuda.current_stream(target.device)
        stream.wait_event(self._downloaded)
        target.copy_(self.tensor, non_blocking=True)
        self._uploaded = stream.record_event()

    def read(self, start: int = 0, stop: int | None = None) -> Tensor:
        if self._downloaded is not None:
            self._downloaded.synchronize()
            self._downloaded = None
        return super().read(start, stop)


@cache
def _offload_stream(device: torch.device) -> Any:
    cuda: Any = torch.cuda
    return cuda.Stream(device)


class FileBackend(OffloadBackend):
    """One scratch file, deleted with this object. It is not memory-mapped, so it uses no resident memory."""

    _ALIGNMENT = 4096

    def __init__(self, folder: Path, pinned: bool = False) -> None:
        self.device = torch.device("cpu")
        self._pinned = pinned
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._descriptor, self._path = tempfile.mkstemp(".swap", f"zero-{os.getpid()}-", folder.resolve())
        except OSError as error:
            raise ConfigError(
                f"nvme_path '{folder}' cannot be used ({error.strerror}). Point it to a folder that you can write to."
            ) from error
        self._end = 0
        self._free: dict[int, list[int]] = {}
        weakref.finalize(self, _remove, self._descriptor, self._path, os.getpid())

    def allocate(self, numel: int, dtype: torch.dtype) -> FlatBuffer:
        size = -(-numel * dtype.itemsize // self._ALIGNMENT) * self._ALIGNMENT
        free = self._free.setdefault(size, [])
        if free:
            offset = free.pop()
            zeros = torch.zeros(min(size, 1 << 22), dtype=torch.uint8, device=self.device)
            for start in range(0, size, 1 << 22):
                self.write(offset + start, zeros[: size - start])
        else:
            offset = self._grow(size)
        buffer = _FileBuffer(self, offset, numel, dtype)
        weakref.finalize(buffer, free.append, offset)
        return buffer

    def read(self, offset: int, numel: int, dtype: torch.dtype) -> Tensor:
        values = scratch(numel * dtype.itemsize, torch.uint8, self.device, self._pinned)
        view = values.numpy().data
        done = 0
        while done < len(view):
            count = os.preadv(self._descriptor, [view[done:]], offset + done)
            if count == 0:
                raise OSError(f"The offload file {self._path} was truncated while in use. Resume from a checkpoint.")
            done += count
        return values.view(dtype) if numel else values.new_empty(0, dtype=dtype)

    def write(self, offset: int, values: Tensor) -> None:
        view = as_bytes(values).numpy().data
        done = 0
        try:
            while done < len(view):
                done += os.pwrite(self._descriptor, view[done:], offset + done)
        except OSError as error:
            raise self._explain(error) from error

    def _grow(self, size: int) -> int:
        offset = self._end
        try:
            if size and hasattr(os, "posix_fallocate"):  # fail now if the disk is full, not during an update
                os.posix_fallocate(self._descriptor, offset, size)
            else:
                os.ftruncate(self._descriptor, offset + size)
        except OSError as error:
            raise self._explain(error) from error
        self._end += size
        return offset

    def _explain(self, error: OSError) -> OSError:
        return OSError(
            error.errno, f"Cannot write the offload file {self._path}: {error.strerror}. Free space or change nvme_path"
        )


class _FileBuffer(FlatBuffer):
    def __init__(self, backend: FileBackend, offset: int, numel: int, dtype: torch.dtype) -> None:
        self._backend = backend
        self._offset = offset
        self.numel = numel
        self.dtype = dtype

    def read(self, start: int = 0, stop: int | None = None) -> Tensor:
        count = len(range(self.numel)[start:stop])
        return self._backend.read(self._offset + start * self.dtype.itemsize, count, self.dtype)

    def write(self, values: Tensor, start: int = 0) -> None:
        self.wait_for_copy()
        if start + values.numel() > self.numel:
            raise ValueError(f"{values.numel()} elements from {start} on do not fit into a buffer of {self.numel}")
        if values.numel():
            self._backend.write(self._offset + start * self.dtype.itemsize, values.detach().to("cpu", self.dtype))


def open_backend(offload: OffloadConfig | None, device: torch.device) -> OffloadBackend:
    """The backend for one of `ZeroConfig.optimizer_offload` and `ZeroConfig.param_offload`."""
    if offload is None:
        return MemoryBackend(device)
    pinned = offload.pin_memory and device.type == "cuda"
    if offload.device == "nvme" and offload.nvme_path is not None:
        return FileBackend(offload.nvme_path.expanduser(), pinned)
    return PinnedBackend() if pinned else MemoryBackend(torch.device("cpu"))


def _remove(descriptor: int, path: str, creator: int) -> None:
    if os.getpid() == creator:  # and not in a forked data loader
        os.close(descriptor)
        Path(path).unlink(missing_ok=True)
