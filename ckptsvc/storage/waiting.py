"""Which failures may pass by themselves, and how long to wait for that."""

import os
import re

from ..errors import UsageError

TRANSIENT_CODES = ("bucket_error", "cluster_error", "read_failed")


def configured_seconds(variable: str, default: float) -> float:
    if not (text := os.environ.get(variable, "").strip()):
        return default
    if not re.fullmatch(r"[0-9]{1,6}(\.[0-9]+)?", text):
        raise UsageError(f"{variable} takes a number of seconds, such as {default:g}, not {text!r}.")
    return float(text)
