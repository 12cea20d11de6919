"""Casts between float types that round as torch does: to nearest even, through fp32.

bf16 is cast with integer operations, because importing ml_dtypes takes longer than casting half a billion elements.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..catalog import DType

Array = NDArray[Any]

# The smallest magnitudes that round to infinity.
_OVERFLOWS_FROM = {DType.F16: 65520.0, DType.BF16: float.fromhex("0x1.ffp127")}
_BF16_NAN = 0x7FC0


def cast(source: memoryview, source_dtype: DType, out: memoryview, dtype: DType) -> int:
    """Returns how many finite values became infinite."""
    with np.errstate(all="ignore"):
        if dtype is DType.F32:
            return _to_fp32(source, source_dtype, np.frombuffer(out, np.float32))
        overflows = 0
        if source_dtype is DType.F32:
            values = np.frombuffer(source, np.float32)
        else:
            values = np.empty(len(source) // source_dtype.size, np.float32)
            overflows = _to_fp32(source, source_dtype, values)
        bound = _OVERFLOWS_FROM[dtype]
        ordinary = bool(-bound < values.min() and values.max() < bound)  # false for a NaN too
        if dtype is DType.F16:
            np.copyto(np.frombuffer(out, np.float16), values, casting="same_kind")
        else:
            bits = np.frombuffer(out, np.uint16)
            _round_to_bf16(values, bits)
            if not ordinary:
                bits[np.isnan(values)] = _BF16_NAN
        if not ordinary:
            overflows += int(np.count_nonzero(np.isfinite(values) & (np.abs(values) >= bound)))
        return overflows


def _to_fp32(source: memoryview, dtype: DType, out: Array) -> int:
    if dtype is DType.BF16:
        np.left_shift(np.frombuffer(source, np.uint16), 16, out=out.view(np.uint32), dtype=np.uint32)
        return 0
    if dtype.size == 1:
        import ml_dtypes

        out[...] = np.frombuffer(source, getattr(ml_dtypes, dtype.full_name))
        return 0
    values = np.frombuffer(source, dtype.full_name)
    out[...] = values
    return int(np.count_nonzero(np.isinf(out) & np.isfinite(values))) if dtype is DType.F64 else 0


def _round_to_bf16(values: Array, out: Array) -> None:
    bits = values.view(np.uint32)
    rounded = bits >> 16
    rounded &= 1
    rounded += 0x7FFF
    rounded += bits
    rounded >>= 16
    np.copyto(out, rounded, casting="unsafe")
