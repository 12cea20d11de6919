"""Tensors for `plan_torch_file`. They hold no data: a storage lists ranges of source tensors, with zeros between."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from ...catalog import DType, Tensor, row_major_strides
from .inert import Name
from .pickling import Call, ordered_dict
from .values import STORAGE_DTYPES

_CLASSES = {dtype: Name("torch", name) for name, dtype in STORAGE_DTYPES.items() if name != "UntypedStorage"}
_UNTYPED = Name("torch.storage", "UntypedStorage")
_REBUILD_V2, _REBUILD_V3 = (Name("torch._utils", f"_rebuild_tensor_{version}") for version in ("v2", "v3"))
_SIZE = Name("torch", "Size")
_NO_HOOKS = ordered_dict({})


class Runs(NamedTuple):
    """Elements `starts[i]` to `stops[i]` of `sources[i]` are written at `positions[i]` in a storage. None is empty."""

    positions: Sequence[int] = ()
    sources: Sequence[Tensor] = ()
    starts: Sequence[int] = ()
    stops: Sequence[int] = ()

    @classmethod
    def one(cls, source: Tensor, start: int, stop: int) -> Runs:
        return cls((0,), (source,), (start,), (stop,)) if start < stop else NO_RUNS


NO_RUNS = Runs()


@dataclass(eq=False, slots=True)
class NewStorage:
    dtype: DType
    length: int
    runs: Runs = NO_RUNS
    literal: bytes | None = None  # its bytes, used instead of `runs`
    name: str | None = None  # what a report of overflows calls it, instead of its file's name

    def persistent_id(self, key: str) -> tuple[Any, ...]:
        if self.dtype in _CLASSES:
            return ("storage", _CLASSES[self.dtype], key, "cpu", self.length)
        return ("storage", _UNTYPED, key, "cpu", self.length * self.dtype.size)

    def tensor(self, shape: tuple[int, ...] | None = None) -> NewTensor:
        """A tensor over the entire storage, flat unless a shape is given."""
        return NewTensor(self, (self.length,) if shape is None else shape)


@dataclass(slots=True)
class NewTensor(Call):
    storage: NewStorage
    shape: tuple[int, ...]

    def reduce(self) -> tuple[Name, tuple[Any, ...]]:
        arguments, dtype = (self.storage, 0, self.shape, _strides(self.shape), False, _NO_HOOKS), self.storage.dtype
        if dtype in _CLASSES:
            return _REBUILD_V2, arguments
        return _REBUILD_V3, (*arguments, Name("torch", dtype.full_name))


@dataclass(slots=True)
class Size(Call):
    shape: tuple[int, ...]

    def reduce(self) -> tuple[Name, tuple[Any, ...]]:
        return _SIZE, (self.shape,)


@lru_cache(maxsize=1024)
def _strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return row_major_strides([max(size, 1) for size in shape])


def storage_of(source: Tensor, dtype: DType | None = None) -> NewStorage:
    return NewStorage(dtype or source.dtype, source.numel, Runs.one(source, 0, source.numel))


def copy_of(source: Tensor, dtype: DType | None = None) -> NewTensor:
    return storage_of(source, dtype).tensor(source.shape)


def scalar(value: float) -> NewTensor:
    return NewStorage(DType.F32, 1, literal=struct.pack("<f", value)).tensor(())
