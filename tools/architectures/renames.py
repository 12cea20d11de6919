"""Find a few prefix rules that turn every observed live name into its saved name."""

import itertools
import re
from collections import Counter

from ckptsvc.transforms.architectures.names import Rename, Renames, numbers_of, template_of

_MOST_LITERAL_RULES = 2


def shortest_rules(saved_names):
    """The rules, and the names that they do not explain.

    A rule with a literal number may fit the observed layers by chance, so as few numbers as possible are literal.
    """
    for is_allowed in (_has_no_literal, _has_no_literal_layer, lambda old: True):
        rules, unexplained = _rules(saved_names, is_allowed)
        if not unexplained:
            break
    return rules, unexplained


def _has_no_literal(old):
    return not numbers_of(old)


def _has_no_literal_layer(old):
    return not numbers_of(old.partition("#")[0])


def _rules(saved_names, is_allowed):
    rules = []
    current = {name: name for name in saved_names}
    for length in range(max((name.count(".") for name in saved_names), default=0) + 2):
        while wrong := [name for name, saved in saved_names.items() if current[name] != saved]:
            candidates = dict.fromkeys(
                rule for name in wrong for rule in _candidates(name, saved_names[name], length) if is_allowed(rule.old)
            )
            results = ((rule, _changes(rule, current)) for rule in candidates if rule.old not in {r.old for r in rules})
            scored = [(_score(rule, changes, current, saved_names), rule, changes) for rule, changes in results]
            score, rule, changes = max(scored, key=lambda entry: entry[0], default=((0,), None, None))
            if score[0] <= 0:
                break
            rules.append(rule)
            current |= changes
    renames = Renames(rules)
    unexplained = [name for name, saved in saved_names.items() if renames(name) != saved]
    by_template = Counter((template_of(rule.old), re.sub("[0-9]+", "#", rule.new)) for rule in rules)
    unexplained += (old for (old, _), count in by_template.items() if count > _MOST_LITERAL_RULES)
    return [list(rule if rule.offset else rule[:2]) for rule in rules], unexplained


def _changes(rule, current):
    """The new name of each name that the rule matches."""
    only = Renames([rule])
    results = ((name, list(only.results(name))) for name in current)
    return {name: found[0] for name, found in results if len(found) > 1}


def _score(rule, changes, current, saved_names):
    """A rule must mend more names than it breaks. Of equal rules, the most general is the best."""
    mended = sum(saved_names[name] == new != current[name] for name, new in changes.items())
    broken = sum(saved_names[name] == current[name] != new for name, new in changes.items())
    return mended - 3 * broken, not rule.offset, rule.old.count("#")


def _candidates(live, saved, length):
    """The rules of `length` parts that give this saved name. Any number may be kept literal, or carried over."""
    parts = live.split(".")
    rest = ".".join(parts[length:])
    if length > len(parts) or (rest and not f".{saved}".endswith(f".{rest}")):
        return
    old, new = ".".join(parts[:length]), saved.removesuffix(rest).rstrip(".")
    old_numbers = list(re.finditer(r"(?<![^.])[0-9]+(?![^.])", old))
    new_numbers = list(re.finditer(r"[0-9]+", new))
    for count in range(min(len(old_numbers), len(new_numbers)), -1, -1):
        for pair in itertools.product(*(itertools.combinations(found, count) for found in (old_numbers, new_numbers))):
            offsets = [int(after[0]) - int(before[0]) for before, after in zip(*pair, strict=True)]
            if not any(offsets[:-1]):
                yield Rename(_with_placeholders(old, pair[0]), _with_placeholders(new, pair[1]), sum(offsets))


def _with_placeholders(text, matches):
    for match in reversed(matches):
        text = f"{text[: match.start()]}#{text[match.end() :]}"
    return text
