"""Matching names against the globs that users type."""

from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase


def matches(name: str, pattern: str, *known: Collection[str]) -> bool:
    """Whether `pattern` matches the whole of `name`. `*` matches dots too.

    A pattern that is itself one of the `known` names matches only that name, so `a[0]` does not also match `a0`.
    """
    return name == pattern or (fnmatchcase(name, pattern) and not any(pattern in names for names in known))


def matching(patterns: Iterable[str], *known: Collection[str]) -> set[str]:
    """The known names that match any of the patterns."""
    return {name for pattern in patterns for names in known for name in names if matches(name, pattern, *known)}
