"""Matching `rank_pattern` and `alpha_pattern` in bounded time. On a server, they come from someone else's file."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Iterable

import regex

from ... import limits

_COUNT = re.compile(r"\{(?:([0-9]{0,4})(?:,[0-9]*)?\})?")


class LayerPatterns:
    """All calls share one allowance of CPU time. Past it they raise TimeoutError, and ValueError for a bad pattern."""

    def __init__(self) -> None:
        self._compiled: dict[str, regex.Pattern[str]] = {}
        self._seconds_left: float = limits.PATTERN_SECONDS

    def first_match(self, patterns: Iterable[str], name: str) -> str | None:
        """As in PEFT, a pattern matches the whole name or what follows one of its dots."""
        deadline = time.thread_time() + self._seconds_left
        try:
            for pattern in patterns:
                if (left := deadline - time.thread_time()) <= 0:
                    raise TimeoutError
                if pattern not in self._compiled:
                    self._compiled[pattern] = _compile(pattern)
                if self._compiled[pattern].fullmatch(name, timeout=left):
                    return pattern
            return None
        finally:
            self._seconds_left = deadline - time.thread_time()


def _compile(pattern: str) -> regex.Pattern[str]:
    # Compiling has no timeout, and it writes out what `{n}` repeats.
    counts = (limits.NAME_LENGTH if found[0] == "{" else int(found[1] or 1) or 1 for found in _COUNT.finditer(pattern))
    if len(pattern) > limits.NAME_LENGTH or len(pattern) * math.prod(counts) > limits.NAME_LENGTH:
        raise TimeoutError
    whole = rf"(.*\.)?({pattern})"
    try:
        re.compile(whole)  # PEFT uses `re`, which has no timeout, and lacks some of the syntax of `regex`
        return regex.compile(whole, cache_pattern=False)
    except (re.error, regex.error, RecursionError, OverflowError) as error:
        raise ValueError(pattern) from error
