"""Reads a checkpoint's tensors into torch tensors, and verifies their checksums."""

from collections.abc import Callable
from typing import Any

import torch

from ckptsvc.catalog import Tensor
from ckptsvc.pytorch.values import torch_dtype
from ckptsvc.reading import ChecksumVerifier, TensorReader
from ckptsvc.storage import Reader

from ..memory import as_bytes
from ..offload import FlatBuffer, MemoryBuffer
from ..sharding.shard import Split

_CHUNK = 1 << 18  # elements; small enough to stay in the CPU's cache for the checksum and the cast


class TorchReader:
    def __init__(self, reader: Reader, verifier: ChecksumVerifier) -> None:
        self._tensors = TensorReader(reader, verifier)

    def full(self, tensor: Tensor) -> torch.Tensor:
        values = torch.empty(tensor.shape, dtype=torch_dtype(tensor.dtype), device="cpu")
        self._fill(tensor, 0, values)
        return values

    def tree(self, value: Any) -> Any:
        """The same tree with torch's tensors in place of the catalog's."""
        if isinstance(value, Tensor):
            return self.full(value)
        if type(value) is dict:
            return {key: self.tree(item) for key, item in value.items()}
        return type(value)(map(self.tree, value)) if type(value) in (list, tuple) else value

    def read_fragment(
        self, tensor: Tensor, split: Split, buffer: FlatBuffer, write: Callable[[torch.Tensor, int], None]
    ) -> None:
        """Pass this rank's fragment to `write` in chunks. It is read directly into `buffer` if that is host memory."""
        dtype = torch_dtype(tensor.dtype)
        in_place = isinstance(buffer, MemoryBuffer) and buffer.tensor.device.type == "cpu" and buffer.dtype == dtype
        buffer.wait_for_copy()
        spare = torch.empty(0 if in_place else min(_CHUNK, split.fragment_numel), dtype=dtype, device="cpu")
        for start in range(0, split.fragment_numel, _CHUNK):
            stop = min(start + _CHUNK, split.fragment_numel)
            values = buffer.read(start, stop) if in_place else spare[: stop - start]
            self._fill(tensor, split.start + start, values)
            write(values, start)

    def _fill(self, tensor: Tensor, start: int, values: torch.Tensor) -> None:
        self._tensors.read_into(tensor, start, as_bytes(values).numpy().data, tensor.dtype)
