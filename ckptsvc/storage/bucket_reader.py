"""Reading from buckets, where a request costs as much time as a megabyte: fewer requests, and several at once."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import dropwhile
from typing import NamedTuple, TypeVar

from . import urls
from .disk import DiskReader
from .files import File

T = TypeVar("T")
R = TypeVar("R")

_PAGE = 8 << 10  # headers and single values are read by the page, which often holds the next one too
_PAGES_KEPT = 256
_LARGEST_WHOLE_FILE = 256 << 10  # a request for all of it takes no longer than one for a page
_WHOLE_FILE_BYTES_KEPT = 16 << 20
_LARGEST_GAP = 4 << 10
_LARGEST_REQUEST = 2 << 20
_LARGEST_SMALL_REQUEST = 128 << 10
_MOST_PREFETCHED = 32 << 20
_MOST_GUESSED = 16 << 20
_MOST_GUESSED_WITHOUT_A_HINT = 256 << 10
_MOST_FILES_GUESSED = 128
_LARGEST_SHIFT = 64 << 10  # between the sizes of two files that count as alike
_TRAILS_KEPT = 8
_large_requests = ThreadPoolExecutor(16, "ckptsvc-bucket")
_small_requests = ThreadPoolExecutor(64, "ckptsvc-bucket")


def at_once(request: Callable[[T], R], arguments: Iterable[T]) -> list[R]:
    """Many small requests. Raises the fault of the first that failed, in the order given."""
    return list(_small_requests.map(request, arguments))


def fetch_each(ranges: Sequence[tuple[File, int, int]]) -> list[memoryview]:
    """One request for each (file, offset, size)."""

    def fetch(wanted: tuple[File, int, int]) -> memoryview:
        file, offset, size = wanted
        return _fetch(file, offset, offset + size)

    return [fetch(ranges[0])] if len(ranges) == 1 else at_once(fetch, ranges)


def _fetch(file: File, start: int, stop: int) -> memoryview:
    if urls.is_url(file.path):
        from .bucket import bucket_of

        return bucket_of(file.path).fetch(file, start, stop)
    data = memoryview(bytearray(stop - start))
    with closing(DiskReader(1)) as reader:  # a mounted bucket has one request under way for each descriptor
        reader.read_into(file, start, data)
    return data


class Span(NamedTuple):
    file: File
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start


class BucketReader:
    def __init__(self) -> None:
        self._prefetched = _Fetched([])
        self._guessed = _Fetched([])
        self._guesser = _Guesser()
        self._pages: dict[tuple[File, int], memoryview] = {}
        self._small_files = _SmallFiles()

    def expect(self, files: Sequence[File]) -> None:
        """A hint that these are opened next, in this order."""
        self._small_files.expect([file for file in files if 0 < file.size <= _LARGEST_WHOLE_FILE])
        self._guesser.expect([file for file in files if file.size > _LARGEST_WHOLE_FILE])

    def prefetch(self, ranges: Sequence[tuple[File, int, int]]) -> None:
        """Replaces what was prefetched before, unless that has it all."""
        wanted, room = [], _MOST_PREFETCHED
        for file, offset, size in ranges:
            if 0 < size <= room:
                wanted.append(Span(file, offset, offset + size))
                room -= size + _LARGEST_GAP
        if any(self._prefetched.get(span) is None for span in wanted):
            self._prefetched = _Fetched([])  # first, so that the two are never held together
            self._prefetched = _Fetched(wanted)

    def read_into(self, file: File, offset: int, buffer: memoryview) -> None:
        if not buffer:
            return
        span = Span(file, offset, offset + len(buffer))
        if (held := self._prefetched.get(span)) is not None:
            buffer[:] = held
        elif file.size <= _LARGEST_WHOLE_FILE:
            buffer[:] = self._small_files.get(file)[span.start : span.stop]
        elif (held := self._guess(span)) is not None:
            buffer[:] = held
        elif span.size > _PAGE:
            _fetch_all([(span, buffer)])
        else:
            pages = b"".join(self._page(file, number) for number in _pages_of(span))
            buffer[:] = pages[offset % _PAGE :][: span.size]

    def _guess(self, span: Span) -> memoryview | None:
        if self._guesser.note(span) and self._guessed.get(span) is None and (likely := self._guesser.likely(span)):
            self._guessed = _Fetched([])
            self._guessed = _Fetched(likely)
        return self._guessed.get(span)

    def _page(self, file: File, number: int) -> memoryview:
        if (file, number) not in self._pages:
            if len(self._pages) >= _PAGES_KEPT:
                del self._pages[next(iter(self._pages))]
            start = number * _PAGE
            self._pages[file, number] = _fetch(file, start, min(start + _PAGE, file.size))
        return self._pages[file, number]


class _SmallFiles:
    """Each is fetched whole, together with those that are expected after it."""

    def __init__(self) -> None:
        self._held: dict[File, memoryview] = {}
        self._expected: dict[File, None] = {}  # in order, and only until it has been fetched

    def expect(self, files: Sequence[File]) -> None:
        self._expected = dict.fromkeys(file for file in files if file not in self._held)

    def get(self, file: File) -> memoryview:
        if file not in self._held:
            wanted: list[File] = []
            room = _WHOLE_FILE_BYTES_KEPT // 2
            for other in dropwhile(file.__ne__, self._expected):
                if (room := room - other.size) < 0 or len(wanted) == _MOST_FILES_GUESSED:
                    break
                wanted.append(other)
            for other in wanted:
                del self._expected[other]
            wanted = wanted or [file]
            self._held.update(zip(wanted, fetch_each([(other, 0, other.size) for other in wanted]), strict=True))
            size = sum(other.size for other in self._held)
            while size > _WHOLE_FILE_BYTES_KEPT or len(self._held) > _PAGES_KEPT:
                size -= len(self._held.pop(next(iter(self._held))))
        return self._held[file]


class _Guesser:
    """Ranks write alike, so a shard's headers lie where those of the last shard of about its size lay.

    A trail is the pages that were read of one file, before the reads went on to another.
    """

    def __init__(self) -> None:
        self._trails: list[tuple[File, set[int]]] = []
        self._expected: Sequence[File] = ()
        self._positions: dict[File, int] = {}
        self._tried: set[File] = set()  # one guess for each, or reads that go to and fro would fetch without end

    def expect(self, files: Sequence[File]) -> None:
        self._expected, self._positions = files, {file: at for at, file in enumerate(files)}
        self._tried -= self._positions.keys()

    def note(self, span: Span) -> bool:
        """Whether this read begins a trail in a file that there has been no guess for."""
        if span.size > (_MOST_GUESSED if span.file in self._positions else _PAGE):
            return False
        begins = not self._trails or self._trails[-1][0] != span.file
        if begins:
            self._trails = [*self._trails[-_TRAILS_KEPT:], (span.file, set())]
        self._trails[-1][1].update(_pages_of(span))
        return begins and span.file not in self._tried

    def likely(self, first: Span) -> list[Span]:
        """What will be read of this file and of those expected after it, if `first` fits an earlier trail."""
        at = self._positions.get(first.file)
        files = [first.file] if at is None else self._expected[at : at + _MOST_FILES_GUESSED]
        room = _MOST_GUESSED_WITHOUT_A_HINT if at is None else _MOST_GUESSED
        for twin, pages in reversed(self._trails[:-1]):
            own = _moved(twin, pages, first.file) if twin != first.file else []
            if any(span.start <= first.start and first.stop <= span.stop for span in own):
                likely: list[Span] = []
                for file in (file for file in files if file not in self._tried):
                    spans = _moved(twin, pages, file)
                    if (room := room - sum(span.size for span in spans)) < 0:
                        break
                    likely += spans
                self._tried.update(span.file for span in likely)
                return likely
        return []


def _moved(twin: File, pages: set[int], file: File) -> list[Span]:
    """A longer or shorter pickle moves all that follows it, by about the difference of the files' sizes."""
    shift = file.size - twin.size
    if abs(shift) > _LARGEST_SHIFT:
        return []
    spans = (
        Span(file, max(0, page * _PAGE + min(0, shift)), min(file.size, (page + 1) * _PAGE + max(0, shift)))
        for page in pages
    )
    return _coalesce(span for span in spans if span.size > 0)


def _pages_of(span: Span) -> range:
    return range(span.start // _PAGE, (span.stop - 1) // _PAGE + 1)


class _Fetched:
    """The bytes of some spans, which are fetched together."""

    def __init__(self, spans: Iterable[Span]) -> None:
        targets = [(span, memoryview(bytearray(span.size))) for span in _coalesce(spans)]
        _fetch_all(targets)
        self._buffers: dict[File, list[tuple[int, memoryview]]] = {}
        for span, buffer in targets:
            self._buffers.setdefault(span.file, []).append((span.start, buffer))

    def get(self, span: Span) -> memoryview | None:
        buffers = self._buffers.get(span.file, [])
        if at := bisect_right(buffers, span.start, key=lambda held: held[0]):
            start, buffer = buffers[at - 1]
            if span.stop <= start + len(buffer):
                return buffer[span.start - start : span.stop - start]
        return None


def _coalesce(spans: Iterable[Span]) -> list[Span]:
    """Those that overlap or nearly touch become one."""
    joined: list[Span] = []
    for span in sorted(spans, key=lambda span: (span.file.path, span.start)):
        if joined and joined[-1].file == span.file and span.start - joined[-1].stop <= _LARGEST_GAP:
            joined[-1] = joined[-1]._replace(stop=max(span.stop, joined[-1].stop))
        else:
            joined.append(span)
    return joined


def _fetch_all(targets: Sequence[tuple[Span, memoryview]]) -> None:
    def parts() -> Iterator[tuple[File, int, memoryview]]:
        for span, buffer in targets:
            for at in range(0, span.size, _LARGEST_REQUEST):
                yield span.file, span.start + at, buffer[at : at + _LARGEST_REQUEST]

    def fetch(part: tuple[File, int, memoryview]) -> None:
        file, offset, buffer = part
        buffer[:] = _fetch(file, offset, offset + len(buffer))

    small = all(span.size <= _LARGEST_SMALL_REQUEST for span, _ in targets)
    list((_small_requests if small else _large_requests).map(fetch, parts()))
