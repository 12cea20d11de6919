"""Reading tensors in the order of their files, for a caller that takes the elements in any order.

A ZeRO 3 tensor has a partition on every rank, so reading it in its own order takes a small read from each. But on each
rank the next tensor's partition follows it. In the files' order, one large read serves many tensors.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

from ..catalog import Concatenated, EvenSplit, Partitions, SingleFile, Tensor
from ..catalog.view_layouts import Composite, Subrange, is_reordered
from ..storage import File
from ..storage.files import Decompressed

Key = TypeVar("Key")
ByteRange = tuple[File, int, int]  # the offset and the size
Count = Callable[[File, int, memoryview], None]  # adds bytes that were read to the checksums

REMOTE_THREADS = 8  # they wait for the network, so the number of cores does not matter
_LOCAL_READ_BYTES, _REMOTE_READ_BYTES = 1 << 20, 4 << 20  # a read has up to twice as many
_LARGEST_JOINED_BLOCK = 8 << 20
_JOINED_BYTES = 128 << 10  # smaller partitions of neighbouring ranks are joined, which saves writes
_LARGEST_GAP = 8 << 10
_MANY_RANKS = 8
_MOST_TENSORS_IN_A_READ = 256
_MOST_REMOTE_READS_IN_A_BLOCK = 64
# Of what is sorted at a time. A partition is only counted, but a fragment is held in memory.
_MOST_PARTITIONS, _FRAGMENT_COST = 1 << 18, 8


class _Slice(NamedTuple):
    """Bytes `begin` to `end` of each partition of a tensor. All fields but the last are in bytes."""

    left: int  # where `begin` lies in each rank's buffer
    begin: int
    end: int
    length: int  # of a partition
    start: int  # the wanted part of the full tensor
    stop: int
    number: int  # of its key

    @property
    def right(self) -> int:
        return self.left + self.end - self.begin

    def on(self, rank: int) -> tuple[int, int]:
        """The wanted bytes of the full tensor that it has on this rank. There are none unless the first is lower."""
        return max(self.start, rank * self.length + self.begin), min(self.stop, rank * self.length + self.end)

    def in_buffer(self, rank: int, position: int) -> int:
        return self.left + position - rank * self.length - self.begin


class _Fragment(NamedTuple):
    file: File
    offset: int
    size: int
    position: int  # in bytes, from the start of the wanted range
    number: int  # of its key


class SourceBlock(Generic[Key]):
    """A few large reads, and the parts of tensors that they hold."""

    def ranges(self) -> list[ByteRange]:
        raise NotImplementedError

    def pieces(self, data: Sequence[memoryview], count: Count) -> Iterator[tuple[Key, int, memoryview]]:
        """Given the bytes of `ranges`: each piece's key, its byte position in the added range, and its data."""
        raise NotImplementedError


class SourceOrder(Generic[Key]):
    """Collects ranges of tensors, and turns them into blocks that hold each element of each range once."""

    def __init__(self, is_remote: bool) -> None:
        self._is_remote = is_remote
        self._read_bytes = _REMOTE_READ_BYTES if is_remote else _LOCAL_READ_BYTES
        self._keys: list[Key] = []
        self._slices: dict[Partitions, list[_Slice]] = {}
        self._fragments: list[_Fragment] = []
        self._cost = 0

    @property
    def is_full(self) -> bool:
        return self._cost >= _MOST_PARTITIONS

    def add(self, key: Key, tensor: Tensor, start: int, stop: int) -> bool:
        """False if the range is better read in its own order, as that of a transposed or computed tensor is."""
        layout = tensor.layout
        if type(layout) is Subrange:
            return self.add(key, layout.source, layout.start + start, layout.start + stop)
        if start == stop:
            return False
        if type(layout) is EvenSplit and _is_on_many_ranks(layout, stop - start, tensor.numel):
            added = self._add_partitions(layout, tensor.dtype.size, start, stop)
        else:
            added = self._is_remote and self._add_fragments(tensor, start, stop)
        if added:
            self._keys.append(key)
        return added

    def blocks(self) -> Iterator[SourceBlock[Key]]:
        for band in self._bands():
            slices = [piece for _, window in band for piece in window]
            first = min(piece.start // piece.length for piece in slices)
            ranks = range(first, max((piece.stop - 1) // piece.length for piece in slices) + 1)
            step = self._ranks_in_a_block(sum(_width(window) for _, window in band), len(slices))
            for at in range(0, len(ranks), step):
                blocks = [_PartitionBlock(self._keys, *window, ranks[at : at + step]) for window in band]
                yield blocks[0] if len(blocks) == 1 else _MergedBlock(blocks)
        reads: list[list[_Fragment]] = []
        size = 0
        for read in _adjacent(self._fragments, self._read_bytes):
            reads.append(read)
            size += read[-1].offset + read[-1].size - read[0].offset
            if size >= self._read_bytes or len(reads) == _MOST_REMOTE_READS_IN_A_BLOCK:
                yield _FragmentBlock(self._keys, reads)
                reads, size = [], 0
        if reads:
            yield _FragmentBlock(self._keys, reads)

    def _bands(self) -> Iterator[list[tuple[Partitions, list[_Slice]]]]:
        """Windows to read together. A rank's buffers follow each other, so one read may cover several."""
        band: list[tuple[Partitions, list[_Slice]]] = []
        start = end = 0
        for partitions in sorted(self._slices, key=lambda found: (found.files[0].path, found.offsets[0])):
            for window in _windows(self._slices[partitions], self._read_bytes):
                left, width = partitions.offsets[0] + window[0].left, _width(window)
                is_open = band and len(band[-1][1]) < _MOST_TENSORS_IN_A_READ
                follows = is_open and band[-1][0].files[0] == partitions.files[0] and 0 <= left - end <= _LARGEST_GAP
                if not (follows and left + width - start <= 2 * self._read_bytes):
                    if band:
                        yield band
                    band, start = [], left
                band.append((partitions, window))
                end = left + width
        if band:
            yield band

    def _add_partitions(self, layout: EvenSplit, size: int, start: int, stop: int) -> bool:
        count, length = (stop - 1) // layout.length - start // layout.length + 1, layout.length * size
        if not self._is_remote and length >= self._read_bytes:
            return False
        slices = self._slices.setdefault(layout.partitions, [])
        for begin, end in self._cut(layout.length, size):
            slices.append(
                _Slice(layout.position * size + begin, begin, end, length, start * size, stop * size, len(self._keys))
            )
        self._cost += max(count, _FRAGMENT_COST)
        return True

    def _add_fragments(self, tensor: Tensor, start: int, stop: int) -> bool:
        if not _is_stored_in_runs(tensor, start, stop):
            return False
        size, found, done = tensor.dtype.size, [], start
        for first, last, file, offset, strides, box in tensor.fragments(start, stop):
            if strides is not None or box is not None or first != done or type(file) is Decompressed:
                return False
            for begin, end in self._cut(last - first, size):
                position = (first - start) * size + begin
                found.append(_Fragment(file, offset + begin, end - begin, position, len(self._keys)))
            done = last
        self._fragments += found
        self._cost += len(found) * _FRAGMENT_COST
        return True

    def _cut(self, numel: int, size: int) -> Iterator[tuple[int, int]]:
        """The byte ranges of equal parts, each at least as long as a read unless it is the only one."""
        parts = max(1, numel * size // self._read_bytes)
        return ((numel * part // parts * size, numel * (part + 1) // parts * size) for part in range(parts))

    def _ranks_in_a_block(self, width: int, tensors: int) -> int:
        wanted = min(_JOINED_BYTES * tensors, _LARGEST_JOINED_BLOCK) // width
        if self._is_remote:  # the requests of a block are sent together
            wanted = min(max(wanted, self._read_bytes // width), _MOST_REMOTE_READS_IN_A_BLOCK)
        return max(1, wanted)


def _is_on_many_ranks(layout: EvenSplit, wanted: int, numel: int) -> bool:
    """A window holds whole partitions, so it would read too much for a range that has only parts of a few."""
    return len(layout.partitions.files) >= _MANY_RANKS and wanted >= min(numel, _MANY_RANKS * layout.length)


def _is_stored_in_runs(tensor: Tensor, start: int, stop: int) -> bool:
    """Whether its fragments can be read as they are. Those of a computed tensor name no real file."""
    layout = tensor.layout
    if is_reordered(tensor):
        return False
    if isinstance(layout, Composite):
        return all(_is_stored_in_runs(source, first, last) for _, source, first, last in layout.parts(start, stop))
    if type(layout) is Subrange:
        return _is_stored_in_runs(layout.source, layout.start + start, layout.start + stop)
    return type(layout) in (SingleFile, Concatenated, EvenSplit)


def _windows(slices: list[_Slice], read_bytes: int) -> Iterator[list[_Slice]]:
    """Lists of neighbours. A second use of the same bytes, as by a tied weight, comes after all first uses."""
    slices = sorted(slices)
    while slices:
        window, repeated = [slices[0]], []
        for piece in slices[1:]:
            end = window[-1].right
            if piece.left < end:
                repeated.append(piece)
            elif _is_complete(end - window[0].left, piece.left - end, piece.end - piece.begin, len(window), read_bytes):
                yield window
                window = [piece]
            else:
                window.append(piece)
        yield window
        slices = repeated


def _width(window: list[_Slice]) -> int:
    return window[-1].right - window[0].left


def _adjacent(fragments: list[_Fragment], read_bytes: int) -> Iterator[list[_Fragment]]:
    read: list[_Fragment] = []
    for fragment in sorted(fragments, key=lambda fragment: (fragment.file.path, fragment.offset)):
        if read:
            end = read[-1].offset + read[-1].size
            width, gap = end - read[0].offset, fragment.offset - end
            if fragment.file != read[0].file or gap < 0 or _is_complete(width, gap, fragment.size, 0, read_bytes):
                yield read
                read = []
        read.append(fragment)
    if read:
        yield read


def _is_complete(width: int, gap: int, following: int, tensors: int, read_bytes: int) -> bool:
    too_long = width >= read_bytes or width + following > 2 * read_bytes
    return too_long or gap > _LARGEST_GAP or tensors == _MOST_TENSORS_IN_A_READ


class _PartitionBlock(SourceBlock[Key]):
    """One window of the buffers of some neighbouring ranks."""

    def __init__(self, keys: list[Key], partitions: Partitions, window: list[_Slice], ranks: range) -> None:
        self._keys, self._partitions, self._window, self._ranks = keys, partitions, window, ranks
        # From the first wanted byte to the last and no further: a rank's padding may be absent from its file.
        self._edges: dict[int, tuple[int, int]] = {}
        for rank in ranks:
            if first := next((piece for piece in window if range(*piece.on(rank))), None):
                last = next(piece for piece in reversed(window) if range(*piece.on(rank)))
                self._edges[rank] = first.in_buffer(rank, first.on(rank)[0]), last.in_buffer(rank, last.on(rank)[1])

    def ranges(self) -> list[ByteRange]:
        files, offsets = self._partitions.files, self._partitions.offsets
        return [(files[rank], offsets[rank] + left, right - left) for rank, (left, right) in self._edges.items()]

    def pieces(self, data: Sequence[memoryview], count: Count) -> Iterator[tuple[Key, int, memoryview]]:
        for (file, offset, _), read in zip(self.ranges(), data, strict=True):
            count(file, offset, read)
        reads = {rank: (read, left) for (rank, (left, _)), read in zip(self._edges.items(), data, strict=True)}
        held = [reads.get(rank, (memoryview(b""), 0)) for rank in self._ranks]
        lowest = self._ranks.start

        def clipped(piece: _Slice, rank: int) -> memoryview:
            (start, stop), (read, origin) = piece.on(rank), held[rank - lowest]
            at = piece.in_buffer(rank, start) - origin
            return read[at : at + stop - start]

        for piece in self._window:
            left, begin, end, length, start, stop, number = piece
            first, last = max(lowest, start // length), min(self._ranks.stop - 1, (stop - 1) // length)
            if end - begin == length and first < last:
                right = left + length
                inner = [read[left - at : right - at] for read, at in held[first + 1 - lowest : last - lowest]]
                joined = b"".join((clipped(piece, first), *inner, clipped(piece, last)))
                yield self._keys[number], max(0, first * length - start), memoryview(joined)
                continue
            for rank in range(first, last + 1):
                if wanted := range(*piece.on(rank)):
                    yield self._keys[number], wanted.start - start, clipped(piece, rank)


class _MergedBlock(SourceBlock[Key]):
    """Blocks whose reads nearly touch."""

    def __init__(self, blocks: Sequence[SourceBlock[Key]]) -> None:
        self._blocks = blocks
        self._ranges: list[ByteRange] = []
        self._holders: dict[ByteRange, int] = {}  # the index in `_ranges` for each range of the blocks
        for file, offset, size in sorted(
            (r for block in blocks for r in block.ranges()), key=lambda r: (r[0].path, r[1])
        ):
            last_file, start, length = self._ranges[-1] if self._ranges else (None, 0, 0)
            if file == last_file and offset - start - length <= _LARGEST_GAP:
                self._ranges[-1] = file, start, max(length, offset + size - start)
            else:
                self._ranges.append((file, offset, size))
            self._holders[file, offset, size] = len(self._ranges) - 1

    def ranges(self) -> list[ByteRange]:
        return self._ranges

    def pieces(self, data: Sequence[memoryview], count: Count) -> Iterator[tuple[Key, int, memoryview]]:
        def part(file: File, offset: int, size: int) -> memoryview:
            holder = self._holders[file, offset, size]
            return data[holder][offset - self._ranges[holder][1] :][:size]

        for block in self._blocks:
            yield from block.pieces([part(*wanted) for wanted in block.ranges()], count)


class _FragmentBlock(SourceBlock[Key]):
    def __init__(self, keys: list[Key], reads: list[list[_Fragment]]) -> None:
        self._keys, self._reads = keys, reads

    def ranges(self) -> list[ByteRange]:
        return [
            (read[0].file, read[0].offset, read[-1].offset + read[-1].size - read[0].offset) for read in self._reads
        ]

    def pieces(self, data: Sequence[memoryview], count: Count) -> Iterator[tuple[Key, int, memoryview]]:
        for fragments, read in zip(self._reads, data, strict=True):
            for file, offset, size, position, number in fragments:
                piece = read[offset - fragments[0].offset :][:size]
                count(file, offset, piece)
                yield self._keys[number], position, piece
