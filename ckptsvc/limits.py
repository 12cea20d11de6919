"""Limits on the size of a checkpoint's metadata. The docs state them for users."""

import math
from collections.abc import Sequence

from .errors import Unsupported

PICKLE_BYTES = 64 << 20
PICKLE_OPERATIONS = 10_000_000
# A DCP .metadata lists the chunks of all ranks, so its pickle limits are multiplied by its data's size over this.
DCP_BYTES_FOR_A_PICKLE = 32 << 20
DCP_PICKLES = 32
VALUES = 10_000_000  # in a JSON document, or in a pickle, where shared values count once for each reference
NESTING = 100
TENSORS = 250_000
TENSORS_IN_A_FILE = 4 * TENSORS  # a weight, its master and two moments
STATES = 256  # optimizer states of one parameter or flat partition
DIMENSIONS = 32
ELEMENTS = 1 << 48  # for an empty tensor, the product of its nonzero dimensions
REPEATED_BYTES = 256 << 20  # bytes that stride-0 views may add to one file
NAME_LENGTH = 4096
PATTERN_SECONDS = 10  # of CPU time, to match an adapter's regular expressions against all its layers
RANKS = 65_536
ZIP_DIRECTORY_BYTES = 256 << 20
JSON_BYTES = 100_000_000  # the safetensors format's own bound on a header


def exceeded(where: object, what: str, limit: int) -> Unsupported:
    return Unsupported(
        f"{where} is past the limit of {limit:,} {what}. If a trainer really wrote it, save it again with less in it "
        "(large client state is the usual cause); otherwise it is corrupt, so restore it from a backup.",
        "limit_exceeded",
        file=getattr(where, "path", None),  # if it is a File
        rank=getattr(where, "rank", None),
    )


def check_shape(where: object, shape: Sequence[int]) -> None:
    if len(shape) > DIMENSIONS:
        raise exceeded(where, "dimensions in a tensor", DIMENSIONS)
    if math.prod(filter(None, shape)) > ELEMENTS:
        raise exceeded(where, "elements in a tensor", ELEMENTS)
