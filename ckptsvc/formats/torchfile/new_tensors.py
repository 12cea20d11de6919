"""Tensors for `plan_torch_file`. They hold no data: a storage lists ranges of source tensors, with zeros between."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import dataclass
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


class Run(NamedTuple):
    """Elements `start` to `stop` of `source`, which are written at `position` in the storage."""

    position: int
    source: Tensor
    start: int
    stop: int


@dataclass(eq=False, slots=True)
class NewStorage:
    dtype: DType
    length: int
    runs: Sequence[Run] = ()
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
        strides = row_major_strides([max(size, 1) for size in self.shape])
        arguments, dtype = (self.storage, 0, self.shape, strides, False, _NO_HOOKS), self.storage.dtype
        if dtype in _CLASSES:
            return _REBUILD_V2, arguments
        return _REBUILD_V3, (*arguments, Name("torch", dtype.full_name))


@dataclass(slots=True)
class Size(Call):
    shape: tuple[int, ...]

    def reduce(self) -> tuple[Name, tuple[Any, ...]]:
        return _SIZE, (self.shape,)


def storage_of(source: Tensor, dtype: DType | None = None) -> NewStorage:
    return NewStorage(dtype or source.dtype, source.numel, [Run(0, source, 0, source.numel)])


def copy_of(source: Tensor, dtype: DType | None = None) -> NewTensor:
    return storage_of(source, dtype).tensor(source.shape)


def scalar(value: float) -> NewTensor:
    return NewStorage(DType.F32, 1, literal=struct.pack("<f", value)).tensor(())
