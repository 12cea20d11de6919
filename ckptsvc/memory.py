"""Giving freed memory back to the system."""

import sys


def release_freed() -> None:
    """glibc keeps large freed buffers for later ones, but Python's small objects and other threads cannot use them."""
    if sys.platform == "linux":
        import ctypes

        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # musl has none
            trim(0)
