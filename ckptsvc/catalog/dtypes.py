"""Element types, with their names in safetensors, torch and numpy."""

from enum import Enum
from functools import cached_property


class DType(Enum):
    """Members are named as in safetensors headers. `full_name` is torch's name, and numpy's or ml_dtypes'."""

    BOOL = ("bool", 1)
    U8 = ("uint8", 1)
    I8 = ("int8", 1)
    U16 = ("uint16", 2)
    I16 = ("int16", 2)
    U32 = ("uint32", 4)
    I32 = ("int32", 4)
    U64 = ("uint64", 8)
    I64 = ("int64", 8)
    F8_E4M3 = ("float8_e4m3fn", 1)
    F8_E4M3FNUZ = ("float8_e4m3fnuz", 1)
    F8_E5M2 = ("float8_e5m2", 1)
    F8_E5M2FNUZ = ("float8_e5m2fnuz", 1)
    F8_E8M0 = ("float8_e8m0fnu", 1)
    F16 = ("float16", 2)
    BF16 = ("bfloat16", 2)
    F32 = ("float32", 4)
    F64 = ("float64", 8)
    C64 = ("complex64", 8)

    __hash__ = object.__hash__  # Enum's own is a Python function, which is slow for a key that every tensor has

    def __init__(self, full_name: str, size: int) -> None:
        self.full_name = full_name
        self.size = size
        self.is_float = "float" in full_name

    @cached_property
    def widened(self) -> "DType":
        """fp32 for any narrower float, and otherwise the type itself. The cast is exact."""
        return DType.F32 if self.is_float and self.size < 4 else self
