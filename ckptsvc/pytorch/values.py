"""A catalog's dtypes, tensors and JSON values as torch's."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch

from ..catalog import DType, Tensor
from ..reading import TensorReader

# These choose the optimizer's kernel or list its parameters, so they belong to the resuming run.
_NOT_RESTORED = ("fused", "foreach", "capturable", "differentiable", "params", "param_names")


def torch_dtype(dtype: DType) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtype.full_name)
    return found


def writable_bytes(tensor: torch.Tensor) -> memoryview:
    """Of a contiguous tensor on the CPU."""
    return tensor.view(-1).view(torch.uint8).numpy().data if tensor.numel() else memoryview(bytearray())


def read_whole(source: Tensor, reader: TensorReader, dtype: DType | None = None) -> torch.Tensor:
    values = torch.empty(source.shape, dtype=torch_dtype(dtype or source.dtype), device="cpu")
    reader.read_into(source, 0, writable_bytes(values), dtype or source.dtype)
    return values


def restored_hyperparameters(saved: Mapping[str, Any], live: dict[str, Any]) -> dict[str, Any]:
    """The saved hyperparameters to restore, converted to the types that the live group uses."""
    return {key: like(value, live.get(key)) for key, value in saved.items() if key not in _NOT_RESTORED}


def like(saved: Any, live: Any) -> Any:
    """`saved`, converted to the types of `live`. Where a value could not be saved, the live one is kept."""
    if isinstance(saved, str) and not isinstance(live, str):
        if saved in ("inf", "-inf", "nan"):
            return like(float(saved), live)
        return saved if live is None and not saved.startswith("<") else live
    if isinstance(live, torch.Tensor) and isinstance(saved, int | float):
        return torch.full_like(live, saved)
    if isinstance(live, list | tuple) and isinstance(saved, list | tuple) and len(saved) == len(live):
        items = [like(*pair) for pair in zip(saved, live, strict=True)]
        return tuple(items) if isinstance(live, tuple) else items
    if isinstance(live, dict) and isinstance(saved, dict):
        entries = {key: like(item, live[key]) if key in live else item for key, item in saved.items()}
        return Counter(entries) if isinstance(live, Counter) else entries
    return saved
