"""Tensors whose elements are computed from other tensors as they are read. `transforms/formulas.py` has the kinds."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from ..catalog import DType, Fragment, Tensor
from ..storage import File, urls

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from .operands import Operands

_PREPARED_BYTES = 32 << 20
_ALWAYS_KEPT = 4


class Computed:
    """The layout of an fp32 tensor that no file holds. Views take it as a source like any other.

    An element must not depend on which range it is asked for with, or on the machine: threads, Dask workers and Range
    requests each compute their own part of one file.
    """

    def __init__(self, shape: tuple[int, ...], inputs: Sequence[Tensor]) -> None:
        self.shape = shape
        self.aligned = [tensor for tensor in inputs if tensor.shape == shape]  # these are read range for range
        paths = [fragment.file.path for tensor in inputs for fragment in tensor.fragments(0, min(1, tensor.numel))]
        # Fragments name a file that does not exist, so that reading them fails. It tells whether a bucket is read.
        path = f"{max(paths, key=urls.is_url, default='')} (computed)"
        self._file = File(path, math.prod(shape) * DType.F32.size, 0, 0)

    def as_tensor(self) -> Tensor:
        return Tensor(self.shape, DType.F32, self)

    def compute(self, start: int, out: NDArray[Any], operands: Operands) -> None:
        """Fill `out` with the elements from `start` on."""
        raise NotImplementedError

    def fragments(self, start: int, stop: int, item_size: int) -> Iterator[Fragment]:
        yield Fragment(start, stop, self._file, start * item_size)

    def check(self, shape: tuple[int, ...], item_size: int) -> None:
        """The inputs were checked when they were built."""


class _Prepared:
    def __init__(self) -> None:
        self.array: NDArray[Any] | None = None
        self.lock = threading.Lock()


class PreparedArrays:
    """Small arrays that many blocks of a computed tensor need, such as LoRA's factors. Threads may share it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entries: dict[Hashable, _Prepared] = {}  # the most recently used comes last

    def get(self, key: Hashable, make: Callable[[], NDArray[Any]]) -> NDArray[Any]:
        with self._lock:
            entry = self._entries.pop(key, _Prepared())
            self._entries[key] = entry
        with entry.lock:
            if entry.array is None:
                entry.array = make()
                self._drop_oldest()
        return entry.array

    def _drop_oldest(self) -> None:
        with self._lock:
            room = _PREPARED_BYTES
            for age, (key, entry) in enumerate(reversed(list(self._entries.items()))):
                room -= max(
                    64 << 10, 0 if entry.array is None else entry.array.nbytes
                )  # which also limits their number
                if room < 0 and age >= _ALWAYS_KEPT:
                    del self._entries[key]
