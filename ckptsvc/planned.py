"""Output files as plain values. Formats plan them, and one writer turns them into bytes.

A planned file can produce any range of its bytes on its own. So threads or Dask workers can write it in parallel, and
the service can answer a Range request from it.
"""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

from zlib_ng.zlib_ng import crc32, crc32_combine

from .catalog import DType, SingleFile, Tensor
from .reading import BLOCK_BYTES, TensorReader
from .reading.coalescing import ElementRange, small_partition_count
from .reading.source_order import SourceBlock, SourceOrder
from .storage import File, mounts

_SAMPLED_OUTPUTS = 1000
_TINY_OUTPUT_BYTES = 4 << 10  # a block of such outputs needs fewer reads than they would need writes


class Entry(NamedTuple):
    """A tensor as an output file stores it."""

    name: str
    dtype: DType
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.size


class PlannedTensor(Protocol):
    """Fills `entry` with the elements of `source` from `start` on, cast to `dtype`."""

    @property
    def entry(self) -> Entry: ...

    @property
    def dtype(self) -> DType: ...

    @property
    def source(self) -> Tensor: ...

    @property
    def start(self) -> int: ...

    @property
    def numel(self) -> int: ...


class Output(NamedTuple):
    """The general `PlannedTensor`."""

    entry: Entry
    source: Tensor
    start: int = 0

    @property
    def dtype(self) -> DType:
        return self.entry.dtype

    @property
    def numel(self) -> int:
        return math.prod(self.entry.shape)

    @classmethod
    def whole(cls, name: str, source: Tensor, dtype: DType) -> Output:
        return cls(Entry(name, dtype, source.shape), source)


class CrcRecords(Protocol):
    """Parts of a file that hold the CRC-32 of its own data, as zip headers do. They are written after that data."""

    starts: Sequence[int]  # of the byte ranges that need a CRC, ascending
    stops: Sequence[int]
    file_size: int

    def render(self, crcs: Mapping[int, int]) -> Iterator[tuple[int, bytes]]:
        """Each record with its offset, ascending. `crcs` is by index of the range, and lacks the empty ranges."""

    def needed_for(self, start: int, stop: int) -> range:
        """The indices of the CRCs that `render_range` needs for these bytes of the file."""

    def render_range(self, start: int, stop: int, crcs: Mapping[int, int]) -> Iterator[tuple[int, bytes]]:
        """At least the records that overlap these bytes of the file."""


class Placement(NamedTuple):
    """Where in a planned file some consecutive elements of an output's source go."""

    output: PlannedTensor
    offset: int

    def blocks(self, position: int, stored: memoryview) -> Iterator[tuple[int, memoryview, int]]:
        """For the source's bytes from `position` on: offsets in the file, their bytes, and the overflows of a cast."""
        source, dtype = self.output.source.dtype, self.output.dtype
        if source is dtype:
            yield self.offset + position, stored, 0
            return
        from .reading.casts import cast

        for at in range(0, len(stored), BLOCK_BYTES):
            part = stored[at : at + BLOCK_BYTES]
            out = memoryview(bytearray(len(part) // source.size * dtype.size))
            yield self.offset + (position + at) // source.size * dtype.size, out, cast(part, source, out, dtype)


@dataclass(frozen=True)
class PlannedFile:
    """`head`, then each output at its offset. All other bytes are zero, until `crc_records` are written over them."""

    name: str
    head: bytes
    outputs: Sequence[PlannedTensor] = ()
    offsets: Sequence[int] = ()
    crc_records: CrcRecords | None = None

    @classmethod
    def copy(cls, name: str, file: File) -> PlannedFile:
        contents = Tensor((file.size,), DType.U8, SingleFile(file, 0))
        return cls(name, b"", (Output.whole(name, contents, DType.U8),), (0,))

    @property
    def is_copy(self) -> bool:
        return not self.head

    @property
    def size(self) -> int:
        if self.crc_records is not None:
            return self.crc_records.file_size
        return self.offsets[-1] + self.outputs[-1].entry.size if self.outputs else len(self.head)

    @cached_property
    def from_bucket(self) -> bool:
        firsts = (next(output.source.fragments(0, min(1, output.source.numel)), None) for output in self.outputs)
        return next((mounts.is_remote(first.file.path) for first in firsts if first), False)

    @cached_property
    def small_partitions_per_tensor(self) -> int:
        """Averaged over the bytes. It is near the world size where small tensors are split over all ranks."""
        step = 1 + len(self.outputs) // _SAMPLED_OUTPUTS
        sample = (self.outputs[index] for index in range(0, len(self.outputs), step))
        return step * sum(small_partition_count(o.source) * o.entry.size for o in sample) // max(1, self.size)

    def partial_crcs(self, offset: int, block: memoryview) -> Iterator[tuple[int, int]]:
        """(index, value) for each range of `crc_records` in this block. A range's CRC is the XOR of its values."""
        if (records := self.crc_records) is None:
            return
        end = offset + len(block)
        for index in range(bisect_right(records.stops, offset), bisect_left(records.starts, end)):
            first, last = max(offset, records.starts[index]), min(end, records.stops[index])
            yield index, crc32_combine(crc32(block[first - offset : last - offset]), 0, records.stops[index] - last)

    def fill(self, offset: int, out: memoryview, reader: TensorReader) -> Counter[str]:
        """Fill `out` with the bytes from `offset` on. Returns how many values of each tensor overflowed in a cast."""
        overflows: Counter[str] = Counter()
        head = memoryview(self.head)[offset : offset + len(out)]
        out[: len(head)] = head
        done = len(head)
        parts = list(self._parts(offset, offset + len(out)))
        held = reader.expect([elements for _, elements, _ in parts])
        for (output, (source, start, stop), position), stored in zip(parts, held, strict=True):
            dtype, first = output.dtype, position - offset
            last = first + (stop - start) * dtype.size
            if done < first:
                out[done:first] = bytes(first - done)
            done = last
            if first < 0 or last > len(out):  # an HTTP range may begin or end inside an element
                target = memoryview(bytearray(last - first))
                overflowed = reader.read_into(source, start, target, dtype)
                out[max(0, first) : last] = target[max(0, -first) : len(out) - first]
            elif stored is None or dtype is not source.dtype:
                overflowed = reader.read_into(source, start, out[first:last], dtype)
            else:
                out[first:last], overflowed = stored, 0
            if overflowed:
                overflows[output.entry.name] += overflowed
        out[done:] = bytes(len(out[done:]))
        return overflows

    def in_source_order(self, wanted: range, block_size: int) -> Iterator[SourceBlock[Placement] | range]:
        """Divides these bytes of the file into blocks of its source, and ranges that are left to `fill`."""
        order: SourceOrder[Placement] = SourceOrder(self.from_bucket)
        done = wanted.start

        def left_to_fill(stop: int) -> Iterator[range]:
            return (range(at, min(at + block_size, stop)) for at in range(done, stop, block_size))

        are_tiny = self.size - len(self.head) < len(self.outputs) * _TINY_OUTPUT_BYTES and not self.from_bucket
        for output, offset in () if are_tiny else self._outputs_in(done, wanted.stop):
            size = output.dtype.size
            first, last = (
                -(-max(0, wanted.start - offset) // size),
                min(output.numel, (wanted.stop - offset) // size),
            )
            place = Placement(output, offset + first * size)
            if first < last and order.add(place, output.source, output.start + first, output.start + last):
                yield from left_to_fill(place.offset)
                done = offset + last * size
            if order.is_full:
                yield from order.blocks()
                order = SourceOrder(self.from_bucket)
        yield from left_to_fill(wanted.stop)
        yield from order.blocks()

    def _outputs_in(self, start: int, stop: int) -> Iterator[tuple[PlannedTensor, int]]:
        """With their offsets. The first may end before this byte range."""
        indices = slice(max(0, bisect_right(self.offsets, start) - 1), bisect_left(self.offsets, stop))
        return zip(self.outputs[indices], self.offsets[indices], strict=True)

    def _parts(self, start: int, stop: int) -> Iterator[tuple[PlannedTensor, ElementRange, int]]:
        """For each tensor in this byte range: the source elements needed, and the file offset of the first."""
        for output, offset in self._outputs_in(start, stop):
            size, skipped, first, last = output.dtype.size, output.start, 0, output.numel
            if offset < start or offset + last * size > stop:
                first, last = max(0, start - offset) // size, min(last, -((offset - stop) // size))
            if first < last:
                yield output, (output.source, skipped + first, skipped + last), offset + first * size


class PlannedFiles(NamedTuple):
    """All files of one output, in the order in which they are published. A loader looks for the last one."""

    names: Sequence[str]
    files: Iterable[PlannedFile]  # may plan each file on demand, so that only one plan is in memory
    size: int  # may be an estimate
    last_with_tensors: str | None  # once this file exists, the output may load even without the later ones

    @classmethod
    def of(cls, files: Sequence[PlannedFile]) -> PlannedFiles:
        last = next((file.name for file in reversed(files) if file.outputs), None)
        return cls([file.name for file in files], files, sum(file.size for file in files), last)
