"""Turning a catalog's tensors into bytes: gathering fragments, casting, and checking what was read."""

from .checksums import ChecksumVerifier, UnreadBytes
from .elements import BLOCK_BYTES, TensorReader

__all__ = ["BLOCK_BYTES", "ChecksumVerifier", "TensorReader", "UnreadBytes"]
