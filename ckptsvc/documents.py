"""Reading JSON that other programs wrote, within limits, and writing it."""

from __future__ import annotations

import io
import json
import math
import sys
from collections.abc import Callable
from dataclasses import fields
from typing import Any

from . import limits
from .errors import CkptsvcError
from .storage import File, damaged

_MOST_PLAIN_VALUES = 100_000
_DEEPEST_PLAIN_VALUE = 16
_CHARACTERS_IN_A_VALUE = 16


def parse_object(
    text: bytes | str, file: File, what: str = "", pack: Callable[[Any], Any] = lambda value: value
) -> dict[str, Any]:
    """Parse a JSON object. A key with two different values is refused.

    NaN is accepted, because trainers write it, so pass values through `plain` before returning them to a user. `pack`
    may replace each object by something smaller.
    """
    subject = f"has {what} that is" if what else "is"
    try:
        if has_too_many_values(text):
            raise limits.exceeded(file, "values", limits.VALUES)
        value = json.loads(text, object_pairs_hook=lambda pairs: pack(_without_repeats(pairs)))
    except RecursionError:
        raise limits.exceeded(file, "levels of nesting", limits.NESTING) from None
    except ValueError as error:
        raise damaged(file, f"{subject} not valid JSON ({error})") from None
    if not isinstance(value, dict):
        raise damaged(file, f"{subject} not a JSON object")
    return value


def has_too_many_values(document: bytes | str) -> bool:
    """Counted before parsing, because parsing takes up to 25 times the text's size in memory."""

    def count(text: str) -> int:
        return sum(map(text.count, ",[{"))

    if len(document) <= limits.VALUES:
        return False
    text = document if isinstance(document, str) else document.decode("latin-1")  # only ASCII characters are counted
    if count(text) <= limits.VALUES:
        return False
    pieces = text.replace("\\\\", "").replace('\\"', "").split('"', 4 * limits.VALUES)
    return len(pieces) > 4 * limits.VALUES or count("".join(pieces[::2])) > limits.VALUES


def plain(value: Any, other: Callable[[Any], Any] = str, most: int = _MOST_PLAIN_VALUES) -> Any:
    """A copy that strict JSON can hold, cut off past `most` values. `other` converts what has any other type."""

    def convert(value: Any, depth: int) -> Any:
        nonlocal most
        kind = type(value)
        most -= 1 + (len(value) // _CHARACTERS_IN_A_VALUE if kind is str else 0)
        if most < 0 or depth > _DEEPEST_PLAIN_VALUE or (kind is int and abs(value) > sys.float_info.max):
            return "<too large>"
        if kind in (list, tuple):
            return [convert(item, depth + 1) for item in value if most >= 0]
        if kind is dict:
            return {str(convert(k, depth + 1)): convert(v, depth + 1) for k, v in value.items() if most >= 0}
        if kind is str:
            return value.encode(errors="replace").decode()
        if kind is float and not math.isfinite(value):
            return str(value)
        return value if value is None or kind in (bool, int, float) else convert(other(value), depth)

    try:
        return convert(value, 0)
    finally:
        other = str  # `convert` is a reference cycle, and would keep `other` and its file alive


def render(value: Any) -> bytes:
    text = io.BytesIO()  # json.dumps would first make a list of every token
    text.writelines(map(str.encode, json.JSONEncoder(indent=2).iterencode(value)))
    text.write(b"\n")
    return text.getvalue()


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        for key, value in pairs:
            if result[key] is not value and result[key] != value:
                raise ValueError(f"the key {key!r} has two values")
    return result


def fields_of(value: Any) -> dict[str, Any]:
    """A `default` for json.dumps. Unlike `asdict` it copies nothing, which matters with 100,000 rows."""
    return {each.name: getattr(value, each.name) for each in fields(value)}


def error_fields(error: CkptsvcError) -> dict[str, Any]:
    """What programs may use of an error, as `--json`, problem+json and job records give it."""
    file = error.file and error.file.encode(errors="replace").decode()  # a path may not be valid Unicode
    return {"code": error.code, "file": file, "rank": error.rank, "option": error.option}
