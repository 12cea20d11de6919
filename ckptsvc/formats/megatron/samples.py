"""Comparing a master weight with the stored weight, which is done for every parameter on every rank."""

from __future__ import annotations

from ...catalog import DType, Tensor
from ...catalog.boxes import coordinates
from ...catalog.view_layouts import Subrange, View
from ...reading import TensorReader
from ...storage import File

_TRAINING_DTYPES = (DType.BF16, DType.F16, DType.F32)
_SAMPLE_LENGTH = 512
_MOST_RUNS = 8


def can_round(master: DType, weight: DType) -> bool:
    return master is DType.F32 and weight in _TRAINING_DTYPES


def rounds_to(master: Tensor, weight: Tensor, reader: TensorReader) -> bool:
    """Judged by elements from both ends and from the middle."""
    if master.shape != weight.shape or not (can_round(master.dtype, weight.dtype) or master.dtype is weight.dtype):
        return False
    count, dtype = min(_SAMPLE_LENGTH, weight.numel), weight.dtype
    last = weight.numel - count
    return all(
        read_sample(master, start, count, dtype, reader) == read_sample(weight, start, count, dtype, reader)
        for start in (sorted({0, last // 2, last}) if count else ())
    )


def read_sample(tensor: Tensor, start: int, count: int, dtype: DType, reader: TensorReader) -> bytes:
    """What `reader.read` gives. That plans for large reads, which costs several times as much as a few elements do."""
    stored, position, stop = b"", start, start + count
    for _ in range(_MOST_RUNS):
        file, offset, length = _run_at(tensor, position, stop - position)
        stored += reader.reader.read(file, offset, length * tensor.dtype.size)
        if (position := position + length) == stop:
            break
    else:
        return bytes(reader.read(tensor, start, stop, dtype))
    if dtype is tensor.dtype:
        return stored
    from ...reading.casts import cast

    rounded = bytearray(count * dtype.size)
    cast(memoryview(bytearray(stored)), tensor.dtype, memoryview(rounded), dtype)
    return bytes(rounded)


def _run_at(tensor: Tensor, position: int, count: int) -> tuple[File, int, int]:
    """The file and offset of an element, and how many of the `count` from there on are known to follow in order."""
    while isinstance(layout := tensor.layout, View):
        if type(layout) is Subrange:
            tensor, position = layout.source, layout.start + position
            continue
        frame, box, tensor, start, strides = layout.region_at(position)
        within = [at - corner for at, corner in zip(coordinates(position, frame), box.corner, strict=True)]
        count = min(count, box.shape[-1] - within[-1]) if strides and strides[-1] == 1 else 1
        position = start + sum(map(int.__mul__, within, strides))
    first, last, file, offset, stored_strides, _ = next(tensor.fragments(position, position + count))
    return (file, offset, last - first) if stored_strides is None else (*tensor.locate(position), 1)
