"""Telling that two steps hold the same bytes, as a copy or a restored backup does, for less than measuring both."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass

from ..catalog import Catalog, Checksums, Tensor
from ..storage import Store
from .scan import Block, Scan


def recorded_content(catalog: Catalog) -> str | None:
    """A digest of what the step says that it holds, wherever it lies. None if it has no checksums."""
    if not catalog.checksums:
        return None
    digest = hashlib.sha256(ascii((catalog.training.step, catalog.groups)).encode())
    for file in catalog.files:
        checksums = catalog.checksums.get(file) or Checksums(())
        digest.update(ascii((file.name, file.size, file.rank)).encode())
        for index in range(len(checksums)):
            digest.update(b"%d,%d,%d;" % checksums[index])
    for parameter in catalog.stored:
        places = [(state, _place(tensor)) for state, tensor in parameter.tensors.items()]
        digest.update(ascii((parameter.name, parameter.group, dict(parameter.scalars), places)).encode())
    return digest.hexdigest()


def holds_recorded_content(store: Store, catalog: Catalog) -> bool:
    """Checksums stay as they are when the bytes under them rot, so only reading can tell."""
    scan = Scan(store, catalog.checksums)
    for _ in scan.run(lambda: (_Reading((t,)) for parameter in catalog.stored for t in parameter.tensors.values())):
        if scan.verifier.unchecked_bytes:
            return False
    return not scan.finish_all()


def _place(tensor: Tensor) -> object:
    first = next(tensor.fragments(), None)
    return (
        tensor.shape,
        tensor.dtype.name,
        first and (first.file.name, first.stop, first.offset, first.strides, first.box),
    )


@dataclass(frozen=True, slots=True)
class _Reading:
    tensors: tuple[Tensor]

    def measure(self, block: Block) -> None:
        block.read_bits(self.tensors[0], "values")

    def merge(self, earlier: None, later: None) -> None:
        pass
