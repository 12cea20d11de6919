"""Which part of a file a request asks for, by RFC 9110's rules for conditions and ranges."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple

_ONE_RANGE = re.compile(r"bytes=[ \t,]*([0-9]*)-([0-9]*)[ \t,]*", re.IGNORECASE | re.ASCII)  # allows empty entries
_TAG = re.compile(r'(?:W/)?"[^"]*"')
_MAX_DIGITS = 30


class Answer(NamedTuple):
    status: int
    start: int = 0
    stop: int = 0


def answer(headers: Mapping[str, str], etag: str, size: int) -> Answer:
    """For a GET. A Range that is malformed, has several parts or is for an empty file is ignored, as the RFC allows."""
    if "if-match" in headers and not _has_tag(headers["if-match"], etag):
        return Answer(412)
    if _has_tag(headers.get("if-none-match", ""), etag, f"W/{etag}"):
        return Answer(304)
    match = _ONE_RANGE.fullmatch(headers.get("range", ""))
    if not (match and any(match.groups()) and size) or headers.get("if-range", etag).strip() != etag:
        return Answer(200, 0, size)
    first, last = map(_position, match.groups())
    if first is None:
        start, stop = max(0, size - (last or 0)), size
    elif last is not None and last < first:
        return Answer(200, 0, size)
    else:
        start, stop = first, size if last is None else min(size, last + 1)
    return Answer(206, start, stop) if start < stop else Answer(416)


def _position(digits: str) -> int | None:
    """A very long number is truncated. It is still past the end of any file."""
    return int(digits.lstrip("0")[:_MAX_DIGITS] or "0") if digits else None


def _has_tag(header: str, *tags: str) -> bool:
    """Whether the header lists one of the tags. A tag may contain commas, so the header is not split at them."""
    return header.strip() == "*" or any(tag in tags for tag in _TAG.findall(header))
