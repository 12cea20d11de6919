"""What a computed tensor works with: its inputs as numpy arrays, and buffers that are reused from block to block."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..catalog import DType, Tensor

Array = NDArray[Any]
Prepared = Callable[[Hashable, Callable[[], Array]], Array]  # `PreparedArrays.get`
_LARGEST_RANGE = 2 << 20  # elements


class Operands:
    """For one thread at a time. `read_into` is that of a TensorReader of its own, as inputs may be computed too."""

    def __init__(self, read_into: Callable[[Tensor, int, memoryview, DType], int], prepared: Prepared) -> None:
        self._read_into = read_into
        self.prepared = prepared
        self._buffers: dict[tuple[str, DType], Array] = {}

    def run(self, compute: Callable[[int, Array, Operands], None], start: int, out: memoryview) -> None:
        values = np.frombuffer(out, np.float32)
        with np.errstate(all="ignore"):  # NaN and infinity pass through, as in a plain conversion
            for first in range(0, len(values), _LARGEST_RANGE):
                compute(start + first, values[first : first + _LARGEST_RANGE], self)

    def read(self, tensor: Tensor, start: int, out: Array, dtype: DType = DType.F32) -> Array:
        """Fill the flat array `out` with elements from `start` on, and return it."""
        self._read_into(tensor, start, out.view(np.uint8).data, dtype)
        return out

    def buffer(self, name: str, count: int, dtype: DType) -> Array:
        """Uninitialised, and valid until the next call with this name."""
        if len(self._buffers.get((name, dtype), ())) < count:
            self._buffers[name, dtype] = np.empty(count, dtype.full_name)
        return self._buffers[name, dtype][:count]
