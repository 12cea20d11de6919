"""Python values as JSON, with their tensors stored separately. Other values are refused, and never pickled."""

from __future__ import annotations

import base64
import math
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable
from typing import Any

from ... import limits
from ...catalog import Json

LEAF_KINDS = ("$tensor", "$array", "$scalar")
_DICTS = (dict, OrderedDict, defaultdict, Counter)
_DEEPEST = limits.NESTING // 2


class Unsavable(ValueError):
    pass


def encode(value: Any, where: str, set_aside: Callable[[Any], Json | None], depth: int = 0) -> Json:
    """`set_aside` stores a value of any other type, and returns `{leaf kind: key}`, or None if it cannot."""
    kind = type(value)
    if depth > _DEEPEST:
        raise Unsavable(f"{where[:80]}… contains itself, or is nested more than {_DEEPEST} deep")

    def inner(item: Any, key: Any) -> Json:
        return encode(item, f"{where}[{key!r}]", set_aside, depth + 1)

    if value is None or kind in (bool, int, str):
        return value
    if kind is float:
        return value if math.isfinite(value) else {"$float": str(value)}
    if kind is bytes:
        return {"$bytes": base64.b64encode(value).decode()}
    if kind in (list, tuple):
        items = [inner(item, index) for index, item in enumerate(value)]
        return items if kind is list else {"$tuple": items}
    if kind in _DICTS:
        if all(type(key) is str and not key.startswith("$") for key in value):
            return {key: inner(item, key) for key, item in value.items()}
        keys = [encode(key, f"A key of {where}", lambda _: None, depth + 1) for key in value]
        return {
            "$dict": [[encoded, inner(item, key)] for encoded, (key, item) in zip(keys, value.items(), strict=True)]
        }
    if (leaf := set_aside(value)) is None:
        dtype = f" of {value.dtype}" if hasattr(value, "dtype") else ""
        raise Unsavable(f"{where} is a {kind.__module__}.{kind.__qualname__}{dtype}")
    return leaf


def decode(tree: Json, fetch: Callable[[str, str], Any]) -> Any:
    """`fetch` takes a leaf's kind and key. A malformed tree raises ValueError, TypeError or KeyError."""
    if type(tree) is list:
        return [decode(item, fetch) for item in tree]
    if type(tree) is not dict:
        return tree
    kind = next(iter(tree), "")
    if not kind.startswith("$"):
        return {key: decode(item, fetch) for key, item in tree.items()}
    if kind == "$tuple":
        return tuple(decode(tree[kind], fetch))
    if kind == "$dict":
        return dict(decode(tree[kind], fetch))
    if kind == "$bytes":
        return base64.b64decode(tree[kind], validate=True)
    if kind == "$float":
        return float(tree[kind])
    if kind not in LEAF_KINDS:
        raise ValueError(kind)
    return fetch(kind, tree[kind])
