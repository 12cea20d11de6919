"""Type-checked access to an unpickled tree, which could hold anything."""

from __future__ import annotations

from typing import Any, TypeVar

from ...errors import DamagedCheckpoint
from ...storage import File, damaged
from .values import as_shape, is_count

T = TypeVar("T")
Shapes = dict[str, tuple[int, ...]]


def malformed(file: File, what: str) -> DamagedCheckpoint:
    return damaged(file, f"is not laid out as its trainer writes it: {what} is absent or malformed")


def expect(value: Any, kind: type[T], file: File, what: str) -> T:
    if type(value) is not kind:
        raise malformed(file, what)
    return value


def list_of(value: Any, kind: type[T], file: File, what: str) -> list[T]:
    return [expect(item, kind, file, what) for item in expect(value, list, file, what)]


def named(value: Any, kind: type[T], file: File, what: str) -> dict[str, T]:
    """A dict with string keys. An absent one counts as empty."""
    entries = {} if value is None else expect(value, dict, file, what)
    if set(map(type, entries)) - {str} or set(map(type, entries.values())) - {kind}:
        raise malformed(file, what)
    return dict(entries)


def shapes(value: Any, file: File, what: str) -> Shapes:
    given = named(value, tuple, file, what)
    distinct = {id(shape): shape for shape in given.values()}  # the unpickler gives equal shapes one tuple
    try:
        checked = {identity: as_shape(shape) for identity, shape in distinct.items()}
    except ValueError:
        raise malformed(file, what) from None
    return {name: checked[id(shape)] for name, shape in given.items()}


def count_or_none(value: Any) -> int | None:
    return value if is_count(value) else None


def lookup(tree: Any, *path: str) -> Any:
    """None where any part of the path is absent."""
    for key in path:
        tree = tree.get(key) if type(tree) is dict else None
    return tree
