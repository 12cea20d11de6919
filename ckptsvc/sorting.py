"""The one order for names that contain numbers."""

import re

_DIGITS = re.compile(r"[0-9]+")


def natural_key(text: str) -> str:
    """A sort key that compares numbers by value: `layers.9` comes before `layers.10`."""
    return _DIGITS.sub(lambda digits: digits[0].zfill(20), text)
