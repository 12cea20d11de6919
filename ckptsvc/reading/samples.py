"""Comparing tensors by a few of their elements, to tell which is a copy of which."""

from collections.abc import Sequence

from ..catalog import DType, Tensor
from .elements import TensorReader

_SAMPLE_LENGTH = 512


def samples_equal(tensors: Sequence[Tensor], reader: TensorReader, dtype: DType | None = None) -> bool:
    """Whether the tensors have one shape and equal samples, as stored or when cast to `dtype`."""
    first = tensors[0]
    if any(other.shape != first.shape or (dtype is None and other.dtype is not first.dtype) for other in tensors):
        return False
    return len({sample(tensor, reader, dtype or tensor.dtype) for tensor in tensors}) == 1


def sample(tensor: Tensor, reader: TensorReader, dtype: DType) -> bytes:
    """Elements from both ends and from the middle."""
    last = max(0, tensor.numel - _SAMPLE_LENGTH)
    starts = sorted({0, last // 2, last}) if tensor.numel else ()
    return b"".join(reader.read(tensor, start, min(tensor.numel, start + _SAMPLE_LENGTH), dtype) for start in starts)
