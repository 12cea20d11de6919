"""Conversions between torch's dtypes and values and those of the checkpoint format."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ckptsvc.catalog import DType

from ..errors import CheckpointError

_STORED = {getattr(torch, dtype.full_name): dtype for dtype in DType if hasattr(torch, dtype.full_name)}


def stored_dtype(dtype: torch.dtype, name: str) -> DType:
    if dtype not in _STORED:
        raise CheckpointError(f"{name} is of {dtype}, which safetensors cannot hold. Convert it to another dtype.")
    return _STORED[dtype]


def is_storable(tensor: Tensor) -> bool:
    dense = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_meta)
    return dense and tensor.dtype in _STORED and type(tensor) in (Tensor, torch.nn.Parameter)


def plain(value: Any) -> Any:
    """A hyperparameter or scalar optimizer state as a JSON value."""
    if isinstance(value, Tensor | np.generic) and math.prod(value.shape) == 1:
        return plain(value.item())
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    return value if value is None or type(value) in (bool, int, str) else f"<{type(value).__name__}>"
