"""The formats that ckptsvc reads. A new format is a package and an entry here."""

from __future__ import annotations

from ..catalog import Catalog
from ..storage import Listing, Store
from .base import Extras, Format
from .dcp import Dcp
from .deepspeed import DeepSpeed
from .megatron import Megatron
from .native import Native, UncommittedNative
from .plain_torch import PlainTorch
from .safetensors import Safetensors
from .verl import Verl

# If several recognise a folder, the first one reads it. The runtime may have saved over a DeepSpeed tag, so its
# manifest comes first. Its shards alone come last, so that an unfinished save does not hide an older checkpoint.
FORMATS: list[Format] = [
    Native(),
    DeepSpeed(),
    Megatron(),
    Dcp(),
    Verl(),
    UncommittedNative(),
    Safetensors(),
    PlainTorch(),
]


def sharded_format(listing: Listing) -> Format | None:
    return next((format for format in FORMATS if format.sharded and format.recognises(listing)), None)


def unsharded_format(listing: Listing) -> Format | None:
    return next((format for format in FORMATS if not format.sharded and format.recognises(listing)), None)


def format_of_file(name: str) -> Format | None:
    return next((format for format in FORMATS if format.is_own_file(name)), None)


def format_named(name: str) -> Format:
    return next(format for format in FORMATS if format.name == name)


def format_of(catalog: Catalog) -> Format:
    return format_named(catalog.format)


def read_extras(store: Store, catalog: Catalog, rank: int = 0) -> Extras:
    return format_of(catalog).read_extras(store, catalog, rank)
