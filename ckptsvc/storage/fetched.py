"""Bytes that have been fetched from a bucket, and are held in memory."""

from __future__ import annotations

import threading
from bisect import bisect_left, bisect_right, insort
from collections import deque
from collections.abc import Iterable
from operator import itemgetter
from typing import NamedTuple

from .files import File

_HEADER_BYTES = 32 << 20
_start = itemgetter(0)


class Span(NamedTuple):
    file: File
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start


class Fetched:
    """Past `most_bytes`, the oldest are dropped. Threads may share it."""

    def __init__(self, most_bytes: int = _HEADER_BYTES) -> None:
        self._room = most_bytes
        self._lock = threading.Lock()
        self._buffers: dict[File, list[tuple[int, memoryview]]] = {}  # sorted by their start
        self._oldest_first: deque[Span] = deque()

    def add(self, fetched: Iterable[tuple[Span, memoryview]]) -> None:
        with self._lock:
            for span, data in fetched:
                insort(self._buffers.setdefault(span.file, []), (span.start, data), key=_start)
                self._oldest_first.append(span)
                self._room -= len(data)
            while self._room < 0:
                file, start, _ = self._oldest_first.popleft()
                buffers = self._buffers[file]
                self._room += len(buffers.pop(bisect_left(buffers, start, key=_start))[1])
                if not buffers:
                    del self._buffers[file]

    def get(self, span: Span) -> memoryview | None:
        with self._lock:
            buffers = self._buffers.get(span.file, [])
            if at := bisect_right(buffers, span.start, key=_start):
                start, buffer = buffers[at - 1]
                if span.stop <= start + len(buffer):
                    return buffer[span.start - start : span.stop - start]
        return None
