"""Reporting how far a long operation has come."""

from collections.abc import Callable

# Called with the bytes done and the total bytes, from any thread but never twice at once. If it raises, the work stops.
Progress = Callable[[int, int], None]
