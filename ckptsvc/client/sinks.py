"""Where a download goes. A sink keeps the ETag of its bytes, so that an interrupted download can resume."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any, Protocol

from ..catalog import DType

if TYPE_CHECKING:
    from numpy.typing import NDArray


class Sink(Protocol):
    etag: str
    size: int

    def restart(self, size: int, etag: str) -> None:
        """Keep the first `size` bytes."""

    def write(self, block: bytes) -> None: ...


class MemorySink:
    def __init__(self) -> None:
        self.etag, self.size = "", 0
        self._data = bytearray()

    def restart(self, size: int, etag: str) -> None:
        del self._data[size:]
        self.etag, self.size = etag, size

    def write(self, block: bytes) -> None:
        self._data += block
        self.size += len(block)

    def as_safetensors(self) -> tuple[dict[str, NDArray[Any]], dict[str, str]]:
        """The tensors, as numpy arrays, and the metadata."""
        import ml_dtypes
        import numpy as np

        data = memoryview(self._data)
        start = 8 + int.from_bytes(data[:8], "little")
        header = json.loads(bytes(data[8:start]))
        metadata = header.pop("__metadata__", {})
        arrays = {}
        for name, entry in header.items():
            first, last = entry["data_offsets"]
            dtype = DType[entry["dtype"]]
            numpy_dtype = getattr(ml_dtypes, dtype.full_name, dtype.full_name)
            flat = np.frombuffer(data[start + first : start + last], numpy_dtype)
            flat = flat.astype(dtype.widened.full_name, copy=False)  # the server does not widen quantized tensors
            arrays[name] = flat.reshape(entry["shape"])
        return arrays, metadata
