"""A file that exists only as a plan, and can produce any range of its bytes without the rest."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ..catalog import DType, SingleFile, Tensor
from ..formats.safetensors.conventions import state_key
from ..formats.safetensors.header import Entry, in_file_order, lay_out
from ..reading import TensorReader
from ..reading.coalescing import ElementRange, small_partition_count
from ..storage import File, urls


class Output(NamedTuple):
    """A tensor to write: the elements of `source` from `start` on, cast to the entry's dtype."""

    entry: Entry
    source: Tensor
    start: int = 0

    @property
    def dtype(self) -> DType:
        return self.entry.dtype

    @classmethod
    def whole(cls, name: str, source: Tensor, dtype: DType) -> Output:
        return cls(Entry(name, dtype, source.shape), source)


class ExportedTensor(NamedTuple):
    """Reads like the Output of a whole weight or state, in a quarter of the memory: there can be 150,000."""

    parameter: str
    state: str | None
    source: Tensor
    dtype: DType

    @property
    def entry(self) -> Entry:
        name = self.parameter if self.state is None else state_key(self.parameter, self.state)
        return Entry(name, self.dtype, self.source.shape)

    @property
    def start(self) -> int:
        return 0


AnyOutput = Output | ExportedTensor


@dataclass(frozen=True)
class PlannedFile:
    """`head`, then each output at its offset, and zeros between them."""

    name: str
    head: bytes
    outputs: Sequence[AnyOutput] = ()
    offsets: Sequence[int] = ()

    @classmethod
    def safetensors(cls, name: str, outputs: Sequence[AnyOutput], metadata: Mapping[str, str]) -> PlannedFile:
        ordered = in_file_order(outputs)
        head, offsets = lay_out((output.entry for output in ordered), metadata)
        return cls(name, head, ordered, offsets)

    @classmethod
    def copy(cls, name: str, file: File) -> PlannedFile:
        return cls(
            name, b"", (Output.whole(name, Tensor((file.size,), DType.U8, SingleFile(file, 0)), DType.U8),), (0,)
        )

    @property
    def size(self) -> int:
        return self.offsets[-1] + self.outputs[-1].entry.size if self.outputs else len(self.head)

    @cached_property
    def from_bucket(self) -> bool:
        firsts = (next(output.source.fragments(0, min(1, output.source.numel)), None) for output in self.outputs)
        return next((urls.is_url(first.file.path) for first in firsts if first), False)

    @cached_property
    def rows_per_tensor(self) -> int:
        """The short rows of a byte's tensor, on average: about the ranks, where small tensors are split over them."""
        cut = ((output, small_partition_count(output.source)) for output in self.outputs)
        return sum(rows * output.entry.size for output, rows in cut if rows) // max(1, self.size)

    def fill(self, offset: int, out: memoryview, reader: TensorReader) -> Counter[str]:
        """Produce the bytes from `offset` on. Returns, by tensor, how many finite values became infinite."""
        overflows: Counter[str] = Counter()
        head = memoryview(self.head)[offset : offset + len(out)]
        out[: len(head)] = head
        done = len(head)
        parts = list(self._parts(offset, offset + len(out)))
        reader.expect(span for _, span, _ in parts)
        for (name, dtype, _), (source, start, stop), position in parts:
            first = position - offset
            last = first + (stop - start) * dtype.size
            if done < first:
                out[done:first] = bytes(first - done)
            if first < 0 or last > len(out):  # an HTTP range may begin or end inside an element
                target = memoryview(bytearray(last - first))
                overflowed = reader.read_into(source, start, target, dtype)
                out[max(0, first) : last] = target[max(0, -first) : len(out) - first]
            else:
                overflowed = reader.read_into(source, start, out[first:last], dtype)
            if overflowed:
                overflows[name] += overflowed
            done = last
        out[done:] = bytes(len(out[done:]))
        return overflows

    def _parts(self, start: int, stop: int) -> Iterator[tuple[Entry, ElementRange, int]]:
        """The elements of each source that have a byte in this range, and the offset of the first of them."""
        for index in range(max(0, bisect_right(self.offsets, start) - 1), bisect_left(self.offsets, stop)):
            output, offset = self.outputs[index], self.offsets[index]
            entry, skipped = output.entry, output.start
            size = entry.dtype.size
            first, last = max(0, start - offset) // size, -(-min(entry.size, stop - offset) // size)
            if first < last:
                yield entry, (output.source, skipped + first, skipped + last), offset + first * size
