"""Reading from buckets, where a request costs as much time as a megabyte: fewer requests, and several at once."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import dropwhile, groupby, pairwise
from typing import TypeVar

from . import urls
from .disk import DiskReader
from .fetched import Fetched, Span
from .files import File

T = TypeVar("T")
R = TypeVar("R")

_PAGE = 8 << 10  # headers and single values are read by the page, which often holds the next one too
_LARGEST_WHOLE_FILE = 256 << 10  # a request for all of it takes no longer than one for a page
_LARGEST_GAP = 4 << 10
_REQUEST_BYTES = 2 << 20  # a request has up to twice as many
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


class BucketReader:
    """`headers` caches the bytes that are fetched ahead of a read: pages, predicted ranges and small files."""

    def __init__(self, headers: Fetched | None = None) -> None:
        self._prefetched = Fetched()
        self._headers = headers or Fetched()
        self._guesser = _Guesser()
        self._small_files: dict[File, None] = {}  # expected in this order, and not yet fetched

    def expect(self, files: Sequence[File]) -> None:
        """A hint that these are opened next, in this order."""
        small = (file for file in files if 0 < file.size <= _LARGEST_WHOLE_FILE)
        self._small_files = dict.fromkeys(file for file in small if self._headers.get(_whole(file)) is None)
        self._guesser.expect([file for file in files if file.size > _LARGEST_WHOLE_FILE])

    def prefetch(self, ranges: Sequence[tuple[File, int, int]]) -> None:
        """Replaces what was prefetched before, unless that has it all."""
        wanted, room = [], _MOST_PREFETCHED
        for file, offset, size in ranges:
            if 0 < size <= room and self._headers.get(span := Span(file, offset, offset + size)) is None:
                wanted.append(span)
                room -= size + _LARGEST_GAP
        if any(self._prefetched.get(span) is None for span in wanted):
            self._prefetched = Fetched(_MOST_PREFETCHED)  # first, so that the two are never held together
            self._prefetched.add(_fetch_together(wanted))

    def read_into(self, file: File, offset: int, buffer: memoryview) -> None:
        if not buffer:
            return
        span = Span(file, offset, offset + len(buffer))
        if (held := self._prefetched.get(span)) is not None:
            buffer[:] = held
        elif file.size <= _LARGEST_WHOLE_FILE:
            buffer[:] = self._small_file(file)[span.start : span.stop]
        elif (held := self._guess(span)) is not None:
            buffer[:] = held
        elif span.size > _PAGE:
            _fetch_all([(span, buffer)])
        else:
            pages = b"".join(self._page(file, number) for number in _pages_of(span))
            buffer[:] = pages[offset % _PAGE :][: span.size]

    def _guess(self, span: Span) -> memoryview | None:
        if self._guesser.note(span) and self._headers.get(span) is None:
            self._headers.add(_fetch_together(self._guesser.likely(span)))
        return self._headers.get(span)

    def _page(self, file: File, number: int) -> memoryview:
        span = Span(file, number * _PAGE, min((number + 1) * _PAGE, file.size))
        if (page := self._headers.get(span)) is None:
            page = _fetch(*span)
            self._headers.add([(span, page)])
        return page

    def _small_file(self, file: File) -> memoryview:
        """It is fetched whole, together with those that are expected after it."""
        if (held := self._headers.get(_whole(file))) is not None:
            return held
        wanted: list[File] = []
        room = _MOST_GUESSED
        for other in dropwhile(file.__ne__, self._small_files):
            if (room := room - other.size) < 0 or len(wanted) == _MOST_FILES_GUESSED:
                break
            wanted.append(other)
        for other in wanted:
            del self._small_files[other]
        spans = list(map(_whole, wanted or [file]))
        fetched = fetch_each(spans)  # a span that starts at 0 is also (file, offset, size)
        self._headers.add(zip(spans, fetched, strict=True))
        return fetched[0]


def _whole(file: File) -> Span:
    return Span(file, 0, file.size)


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


def _fetch_together(spans: Iterable[Span]) -> list[tuple[Span, memoryview]]:
    targets = [(span, memoryview(bytearray(span.size))) for span in _coalesce(spans)]
    _fetch_all(targets)
    return targets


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
    def fetch(parts: list[tuple[Span, memoryview]]) -> None:
        with closing(DiskReader(1)) as mounted:
            for span, buffer in parts:
                if urls.is_url(span.file.path):
                    buffer[:] = _fetch(*span)
                else:
                    mounted.read_into(span.file, span.start, buffer)

    def tasks() -> Iterator[list[tuple[Span, memoryview]]]:
        for file, own in groupby(targets, lambda target: target[0].file):
            if not urls.is_url(file.path):  # on a mount, each opening costs a request of its own
                yield list(own)
                continue
            for span, buffer in own:
                count = max(1, span.size // _REQUEST_BYTES)
                for start, stop in pairwise(span.size * part // count for part in range(count + 1)):
                    yield [(Span(file, span.start + start, span.start + stop), buffer[start:stop])]

    small = all(span.size <= _LARGEST_SMALL_REQUEST for span, _ in targets)
    list((_small_requests if small else _large_requests).map(fetch, tasks()))
