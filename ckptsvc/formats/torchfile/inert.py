"""Plain values that replace a pickle's classes and objects, and limits that make the tree safe to traverse."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ... import limits
from ...storage import File


class Name(NamedTuple):
    module: str
    name: str


@dataclass(slots=True, eq=False, repr=False)
class Opaque:
    """An object that unpickling would have made by calling `maker`, recorded with its arguments and state.

    Its contents are not bounded and may be cyclic, so check each type while descending.
    """

    maker: Any
    arguments: Any = ()
    state: Any = None
    contents: Sequence[Any] = ()
    keyed: bool = False  # whether `contents` are keys and values in turn, rather than items
    bare: bool = False  # whether it would have been made by `__new__` alone


PERSISTENT_ID = Name("", "persistent id")
STAND_IN = Name("", "stand-in")  # replaces a key that is unsafe to hash, or a reference that closes a cycle

_CONTAINERS = frozenset((dict, list, tuple))
_PLAIN_KEYS = frozenset((bool, float, type(None), Name, Opaque))
_LONGEST_TEXT_KEY = 1 << 16
_LONGEST_TUPLE_KEY = 16
_CHARACTERS_IN_A_VALUE = 64
_WORTH_REMEMBERING = 8


def safe_keys(keys: list[Any]) -> Iterable[Any]:
    """Each key itself where hashing and comparing it is cheap, and otherwise a stand-in."""
    are_names = set(map(type, keys)) == {str} and max(map(len, keys)) <= _LONGEST_TEXT_KEY
    return keys if are_names else map(_safe_key, keys)


def _safe_key(key: Any) -> Any:
    if _is_plain_key(key) or (type(key) is tuple and len(key) <= _LONGEST_TUPLE_KEY and all(map(_is_plain_key, key))):
        return key
    return Opaque(STAND_IN, (key,))


def _is_plain_key(key: Any) -> bool:
    if type(key) is str or type(key) is bytes:
        return len(key) <= _LONGEST_TEXT_KEY
    # Longer integers can be crafted to collide.
    return type(key) in _PLAIN_KEYS or (type(key) is int and key.bit_length() <= 60)


def make_walkable(root: Any, file: File) -> None:
    """Cut cycles of dicts, lists and tuples, and refuse a tree that is too deep or too large when expanded.

    A small pickle can refer to one list a million times, and a reader would traverse it each time.
    """
    ancestors: set[int] = set()
    known: dict[int, tuple[int, int]] = {}
    visits = 0

    def measure(container: Any) -> tuple[int, int] | None:
        """Its number of values and its depth. None for an ancestor, or for a tuple that contains one."""
        nonlocal visits
        if (identity := id(container)) in known or identity in ancestors:
            return known.get(identity)
        visits += len(container)
        if visits > limits.VALUES:
            raise limits.exceeded(file, "values", limits.VALUES)
        if len(ancestors) >= limits.NESTING:
            raise limits.exceeded(file, "levels of nesting", limits.NESTING)
        ancestors.add(identity)
        values, levels = len(container), 0
        for key, item in container.items() if type(container) is dict else enumerate(container):
            if type(key) is str:
                values += len(key) // _CHARACTERS_IN_A_VALUE
            if type(item) is str:
                values += len(item) // _CHARACTERS_IN_A_VALUE
            elif type(item) not in _CONTAINERS:
                continue
            elif below := measure(item):
                values, levels = values + below[0], max(levels, below[1])
            elif type(container) is tuple:
                ancestors.remove(identity)
                return None
            else:
                container[key] = Opaque(STAND_IN, (item,))
        ancestors.remove(identity)
        if values > limits.VALUES:
            raise limits.exceeded(file, "values", limits.VALUES)
        if levels >= limits.NESTING:
            raise limits.exceeded(file, "levels of nesting", limits.NESTING)
        if values >= _WORTH_REMEMBERING:
            known[identity] = (values, levels + 1)
        return values, levels + 1

    if type(root) in _CONTAINERS:
        measure(root)
