"""Recognising a copy of a step by its checksums, so that the service can reuse the statistics of the original."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass

from ..catalog import Catalog, Checksums, Tensor
from ..storage import Store
from .scan import Block, Scan


def content_hash(catalog: Catalog) -> str | None:
    """A hash of the step's metadata and recorded checksums, without its path. None if it has no checksums."""
    if not catalog.checksums:
        return None
    digest = hashlib.sha256(ascii((catalog.training.step, catalog.groups)).encode())
    for file in catalog.files:
        checksums = catalog.checksums.get(file) or Checksums(())
        digest.update(ascii((file.name, file.size, file.rank)).encode())
        for index in range(len(checksums)):
            digest.update(b"%d,%d,%d;" % checksums[index])
    for parameter in catalog.stored:
        locations = [(state, _location(tensor)) for state, tensor in parameter.tensors.items()]
        digest.update(ascii((parameter.name, parameter.group, dict(parameter.scalars), locations)).encode())
    return digest.hexdigest()


def matches_checksums(store: Store, catalog: Catalog) -> bool:
    """Whether every byte has a checksum and matches it. This reads the step, but is faster than `stats`."""
    scan = Scan(store, catalog.checksums)
    for _ in scan.run(lambda: (_ReadOnlyJob((t,)) for parameter in catalog.stored for t in parameter.tensors.values())):
        if scan.verifier.unchecked_bytes:
            return False
    return not scan.finish_all()


def _location(tensor: Tensor) -> object:
    first = next(tensor.fragments(), None)
    return (
        tensor.shape,
        tensor.dtype.name,
        first and (first.file.name, first.stop, first.offset, first.strides, first.box),
    )


@dataclass(frozen=True, slots=True)
class _ReadOnlyJob:
    tensors: tuple[Tensor]

    def measure(self, block: Block) -> None:
        block.read_bits(self.tensors[0], "values")

    def merge(self, earlier: None, later: None) -> None:
        pass
