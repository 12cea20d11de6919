"""Name templates and renaming rules.

A template is a tensor's name with `#` in place of each number, as in `model.layers.#.mlp.up_proj.weight`.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple

_NUMBER = re.compile(r"(?:(?<![^.])|(?<=\bexpert_))[0-9]{1,9}(?![^.])")  # some models name experts `expert_3`


@lru_cache(maxsize=4096)
def template_of(name: str) -> str:
    return _NUMBER.sub("#", name)


def numbers_of(name: str) -> tuple[int, ...]:
    return tuple(map(int, _NUMBER.findall(name)))


def filled(template: str, numbers: Iterable[int]) -> str:
    """If the numbers run out, the rest stays a template."""
    for number in numbers:
        template = template.replace("#", str(number), 1)
    return template


def joined(*parts: str) -> str:
    return ".".join(filter(None, parts))


def pattern_of(template: str) -> str:
    """A regular expression with a group for each `#`."""
    return re.escape(template).replace(r"\#", "([0-9]{1,9})")


class Rename(NamedTuple):
    """Replaces the start of a name. Both are templates of whole parts, and may also hold literal numbers."""

    old: str
    new: str
    offset: int = 0  # added to the last number


class Renames:
    """A name is renamed by the rule with the longest `old` that it starts with. Of two such rules, the later wins."""

    def __init__(self, rules: Sequence[Rename] = ()) -> None:
        self.rules = tuple(rules)

    @cached_property
    def _patterns(self) -> list[tuple[re.Pattern[str], Rename]]:
        ordered = sorted(self.rules, key=lambda rule: len(rule.old.split(".")) * bool(rule.old))[::-1]
        return [(re.compile(pattern_of(rule.old) + (r"(?:\.|$)" if rule.old else "")), rule) for rule in ordered]

    def __call__(self, name: str) -> str:
        return next(self.results(name))

    def results(self, name: str) -> Iterator[str]:
        """What each rule that matches makes of the name, the longest rule first, and then the name itself."""
        for pattern, rule in self._patterns:
            if match := pattern.match(name):
                numbers = [int(number) for number in match.groups()]
                if numbers:
                    numbers[-1] += rule.offset
                yield joined(filled(rule.new, numbers), name[match.end() :])
        yield name

    def inverse(self) -> Renames:
        return Renames([Rename(rule.new, rule.old, -rule.offset) for rule in self.rules])
