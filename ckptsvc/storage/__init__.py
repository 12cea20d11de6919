"""All access to files, on disks and in buckets: listing and reading a source, and committing an output."""

from .files import File, Listing, damaged, relative_to_step
from .store import Reader, Store

__all__ = ["File", "Listing", "Reader", "Store", "damaged", "relative_to_step"]
