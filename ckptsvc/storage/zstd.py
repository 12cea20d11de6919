"""A zstd stream inside a file, read as if it were a file of the decompressed bytes.

A stream can only be read from its start. So decompressors are kept between reads, for any thread to continue.
"""

from __future__ import annotations

import threading
from collections.abc import Callable

import zstandard
from zlib_ng.zlib_ng import crc32

from .files import Decompressed, File, damaged

ReadRange = Callable[[File, int, int], bytes]
_BLOCK = 1 << 20
_FIRST_READ = 16 << 10
_MOST_IDLE = 32
_DESCRIPTOR = b"PK\x07\x08"

_lock = threading.Lock()
_idle: list[tuple[Decompressed, _Stream]] = []


class _Compressed:
    """What zstandard reads from. It must not refer to its `_Stream`: Python cannot free a cycle through that reader."""

    def __init__(self, file: File, start: int, length: int, read_range: ReadRange) -> None:
        self._file, self._start, self._next, self._stop = file, start, start, start + length
        self.read_range = read_range

    def read(self, size: int = _BLOCK, /) -> bytes:
        """The first read is short, because opening needs only the start."""
        size = min(size, self._stop - self._next, _FIRST_READ if self._next == self._start else size)
        self._next += size
        return self.read_range(self._file, self._next - size, size) if size else b""


class _Stream:
    def __init__(self, file: File, start: int, length: int, read_range: ReadRange) -> None:
        self._file, self._start = file, start
        self.position = self.crc = 0
        self.source = _Compressed(file, start, length, read_range)
        self._output = zstandard.ZstdDecompressor().stream_reader(self.source, read_size=_BLOCK, closefd=False)

    def take(self, size: int) -> bytes:
        """Fewer bytes only at the end of the stream."""
        try:
            data = self._output.read(size)
        except zstandard.ZstdError as error:
            raise self.corrupt(f"does not decompress ({error})") from None
        self.position += len(data)
        return data

    def take_exactly(self, size: int) -> bytes:
        if len(data := self.take(size)) < size:
            raise self.corrupt("ends early")
        return data

    def corrupt(self, problem: str) -> Exception:
        message = f"is corrupt: the compressed chunk at byte {self._start:,} {problem}"
        return damaged(self._file, message, "checksum_mismatch")


def decompress_start(file: File, start: int, length: int, most: int, read_range: ReadRange) -> bytes:
    stream, blocks = _Stream(file, start, length, read_range), []
    while stream.position < most and (block := stream.take(min(_BLOCK, most - stream.position))):
        blocks.append(block)
    return b"".join(blocks)


def read_into(file: Decompressed, offset: int, buffer: memoryview, read_range: ReadRange) -> None:
    """The read that reaches the end of the zip member has seen all of it, and checks its CRC."""
    with _lock:
        usable = [pair for pair in _idle if pair[0] == file and pair[1].position <= offset]
        if nearest := max(usable, key=lambda pair: pair[1].position, default=None):
            _idle.remove(nearest)
    stream = nearest[1] if nearest else _Stream(file.container, file.start, file.length, read_range)
    stream.source.read_range = read_range
    for stop in (file.member_start, offset, offset + len(buffer)):
        while (at := stream.position) < stop:
            data = stream.take_exactly(min(_BLOCK, stop - at))
            if at >= file.member_start:
                stream.crc = crc32(data, stream.crc)
            if at >= offset:
                buffer[at - offset : at - offset + len(data)] = data
    if stream.position < file.size:
        with _lock:
            _idle.append((file, stream))
            del _idle[:-_MOST_IDLE]
        return
    descriptor = stream.take_exactly(8)
    if not descriptor.startswith(_DESCRIPTOR) or int.from_bytes(descriptor[4:], "little") not in (0, stream.crc):
        raise stream.corrupt("fails its checksum")
