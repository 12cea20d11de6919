"""Replacements for the few pickled calls that ckptsvc needs to understand: tensors, shapes, dicts and numbers."""

from __future__ import annotations

import math
import re
import struct
from functools import lru_cache
from typing import Any, NamedTuple

from ... import limits
from ...catalog import DType
from .inert import PERSISTENT_ID, Name, Opaque
from .unpickle import Builders

DTYPES_BY_NAME = {dtype.full_name: dtype for dtype in DType}
STORAGE_DTYPES = {
    "BoolStorage": DType.BOOL,
    "ByteStorage": DType.U8,
    "UntypedStorage": DType.U8,
    "CharStorage": DType.I8,
    "ShortStorage": DType.I16,
    "IntStorage": DType.I32,
    "LongStorage": DType.I64,
    "HalfStorage": DType.F16,
    "BFloat16Storage": DType.BF16,
    "FloatStorage": DType.F32,
    "DoubleStorage": DType.F64,
    "ComplexFloatStorage": DType.C64,
}
# The legacy container can be read only if every storage's size is known, even if its dtype cannot be exported.
_OTHER_STORAGE_SIZES = {"ComplexDoubleStorage": 16, "QInt32Storage": 4}
_NUMPY_SCALARS = {"f8": "<d", "f4": "<f", "f2": "<e", "i8": "<q", "i4": "<i", "b1": "<?"}
REBUILD_V2 = Name("torch._utils", "_rebuild_tensor_v2")
_REBUILD_V3 = Name("torch._utils", "_rebuild_tensor_v3")
_REBUILD_SUBCLASS = Name("torch._utils", "_rebuild_wrapper_subclass")
_CASTS_ON_THE_FLY = re.compile(
    r"WeightWith\w+Float8CastTensor|ScaledGroupedMMTensor|\w*TrainingWeightWrapper\w*Tensor"
    r"|(Int8MixedPrecision|BitNet)TrainingLinearWeight"
)
_LONGEST_KEY = 64
# Larger than the stated limits, so that a tensor past those is refused by name, and only when it is needed.
_READABLE_DIMENSIONS, _READABLE_COUNT = 64, 1 << 60


class Storage(NamedTuple):
    key: str
    dtype: DType | None
    size: int  # in bytes


class StoredTensor(NamedTuple):
    """A view of a storage, in elements. Equal views of one file hold the same values."""

    storage: Storage
    dtype: DType
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    label: str | None = None  # the attribute by which DeepSpeed finds a tensor's swap file


def is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < limits.ELEMENTS


def as_shape(value: Any) -> tuple[int, ...]:
    shape = as_counts(value)
    if len(shape) > limits.DIMENSIONS or math.prod(filter(None, shape)) > limits.ELEMENTS:
        raise ValueError
    return shape


def as_counts(value: Any) -> tuple[int, ...]:
    if type(value) not in (tuple, list) or len(value) > _READABLE_DIMENSIONS:
        raise ValueError
    for count in value:
        if type(count) is not int or not 0 <= count < _READABLE_COUNT:
            raise ValueError
    return _shared(tuple(value))


@lru_cache(maxsize=1024)
def _shared(counts: tuple[int, ...]) -> tuple[int, ...]:
    """A model has many tensors and few shapes."""
    return counts


def is_unreadable_tensor(value: Any) -> bool:
    """A tensor whose values are not a plain view of a storage: sparse, quantized, distributed or without data."""
    return type(value) is Opaque and type(value.maker) is Name and value.maker.name.startswith("_rebuild")


def builders(storages: dict[str, Storage], verbatim: bool = False) -> Builders:
    """The table for one pickle, which records in `storages` each storage that it names.

    With `verbatim` every call stays opaque, so that the tree can be pickled again without any loss.
    """

    def storage(kind: Any, class_: Any, key: Any, _device: Any, count: Any, view: Any = None) -> Storage:
        if kind != "storage" or type(class_) is not Name or type(key) is not str or not is_count(count) or view:
            raise ValueError
        dtype = STORAGE_DTYPES.get(class_.name)
        item_size = dtype.size if dtype else _OTHER_STORAGE_SIZES.get(class_.name, 1)
        named = Storage(key, dtype, count * item_size)
        if len(key) > _LONGEST_KEY or (first := storages.setdefault(key, named)).size != named.size:
            raise ValueError
        return first if first.dtype is dtype else named

    return {PERSISTENT_ID: storage, **({} if verbatim else _BUILDERS)}


def _tensor(storage: Any, offset: Any, shape: Any, strides: Any, dtype: DType | None, flags: Any) -> StoredTensor:
    # The flags mark a lazily conjugated or negated tensor, whose stored bytes are not its values.
    if type(storage) is not Storage or not is_count(offset) or dtype is None or flags:
        raise ValueError
    tensor = StoredTensor(storage, dtype, offset, as_counts(shape), as_counts(strides))
    if len(tensor.shape) != len(tensor.strides):
        raise ValueError
    return tensor


def _tensor_v2(storage: Any, offset: Any, shape: Any, strides: Any, *rest: Any) -> StoredTensor:
    return _tensor(storage, offset, shape, strides, getattr(storage, "dtype", None), any(rest[2:]))


def _tensor_v3(storage: Any, offset: Any, shape: Any, strides: Any, *rest: Any) -> StoredTensor:
    _requires_grad, _hooks, dtype, *flags = rest
    known = DTYPES_BY_NAME.get(dtype.name) if type(dtype) is Name else None
    return _tensor(storage, offset, shape, strides, known, any(flags))


def _tensor_with_attributes(rebuild: Any, class_: Any, arguments: Any, attributes: Any) -> StoredTensor:
    if type(rebuild) is Name and rebuild == _REBUILD_SUBCLASS:
        return _weight_inside(class_, arguments, attributes)
    if type(rebuild) is not Name or rebuild not in (REBUILD_V2, _REBUILD_V3) or type(arguments) is not tuple:
        raise ValueError
    arguments = arguments[:8]
    tensor = _tensor_v2(*arguments) if rebuild == REBUILD_V2 else _tensor_v3(*arguments)
    label = attributes.get("ds_id") if type(attributes) is dict else None
    return tensor._replace(label=label) if type(label) is str else tensor


def _weight_inside(class_: Any, arguments: Any, attributes: Any) -> StoredTensor:
    """torchao's wrappers for low-precision training cast on the fly, and hold the full-precision weight unchanged."""
    if (
        type(class_) is not Name
        or not class_.module.startswith("torchao.")
        or not _CASTS_ON_THE_FLY.fullmatch(class_.name)
    ):
        raise ValueError
    match arguments, attributes:
        case (_, Name(_, dtype), tuple() as shape, *_), {"_tensor": StoredTensor() as inner} | {
            "_data": StoredTensor() as inner
        }:
            if (dtype, shape) == (inner.dtype.full_name, inner.shape):
                return inner
    raise ValueError


def _parameter(tensor: Any, *_: Any) -> StoredTensor:
    if type(tensor) is not StoredTensor:
        raise ValueError
    return tensor


def _tensor_of_a_device(tensor: Any, dtype: Any, *_: Any) -> StoredTensor:
    """As XLA and other backends without storages save one."""
    if type(tensor) is not StoredTensor or type(dtype) is not Name or dtype.name != tensor.dtype.full_name:
        raise ValueError
    return tensor


def _empty_dict() -> dict[Any, Any]:
    """Not `dict` itself, which would hash whatever keys a pickle gave it."""
    return {}


def _bytes(text: Any, encoding: Any) -> bytes:
    # Only numpy scalars need this. A long string could be passed many times to exhaust memory.
    if type(text) is not str or encoding != "latin1" or len(text) > 16:
        raise ValueError
    return text.encode("latin-1")


def _numpy_scalar(dtype: Any, raw: Any) -> Any:
    """A scheduler that calls numpy leaves these in the learning rates."""
    code = dtype.arguments[0] if type(dtype) is Opaque and type(dtype.arguments) is tuple and dtype.arguments else None
    if type(code) is not str or code not in _NUMPY_SCALARS or len(raw) != struct.calcsize(_NUMPY_SCALARS[code]):
        raise ValueError
    return struct.unpack(_NUMPY_SCALARS[code], raw)[0]


_BUILDERS: Builders = {
    Name("collections", "OrderedDict"): _empty_dict,
    Name("collections", "defaultdict"): lambda _factory=None: {},
    Name("torch", "Size"): as_counts,
    Name("torch._utils", "_rebuild_tensor"): _tensor_v2,
    REBUILD_V2: _tensor_v2,
    _REBUILD_V3: _tensor_v3,
    Name("torch._tensor", "_rebuild_from_type"): _tensor_with_attributes,
    Name("torch._tensor", "_rebuild_from_type_v2"): _tensor_with_attributes,
    Name("torch._utils", "_rebuild_parameter"): _parameter,
    Name("torch._utils", "_rebuild_parameter_with_state"): _parameter,
    Name("torch._utils", "_rebuild_device_tensor_from_cpu_tensor"): _tensor_of_a_device,
    Name("_codecs", "encode"): _bytes,
    Name("numpy.core.multiarray", "scalar"): _numpy_scalar,
    Name("numpy._core.multiarray", "scalar"): _numpy_scalar,
}
