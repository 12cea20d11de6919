"""A checkpoint's weights as a mapping of torch tensors, each read when it is asked for."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Iterator, Mapping

import torch

from ..catalog import Catalog
from ..errors import NameNotFound, NotFound
from ..options import ExportOptions
from ..reading import ChecksumVerifier, TensorReader, UnreadBytes
from ..storage import Store
from ..transforms import Context
from ..transforms.cast import cast
from .values import torch_dtype, writable_bytes


def read_weight(catalog: Catalog, name: str, reader: TensorReader) -> torch.Tensor:
    try:
        parameter = catalog.parameter(str(name))
    except NotFound as error:
        raise NameNotFound(str(error), error.code) from None
    dtype = catalog.output_dtype(parameter)
    values = torch.empty(parameter.weight.shape, dtype=torch_dtype(dtype), device="cpu")
    if overflows := reader.read_into(parameter.weight, 0, writable_bytes(values), dtype):
        warnings.warn(f"{overflows:,} values of {name} became infinite in {values.dtype}.", stacklevel=3)
    return values


class LazyStateDict(Mapping[str, torch.Tensor]):
    """It keeps no tensor, so each lookup reads the files again and gives a new one."""

    def __init__(self, store: Store, catalog: Catalog, dtype: str | None) -> None:
        self._store = store
        self._catalog = catalog if dtype is None else cast(catalog, Context(catalog, ExportOptions(dtype=dtype)))
        # One CRC may cover many tensors, so all lookups share a verifier. It is finished when each has been read.
        self._verifier = ChecksumVerifier(catalog.checksums)
        self._is_blockwise = all(checksums.is_blockwise for checksums in catalog.checksums.values())
        self._unread = {parameter.name for parameter in catalog.stored}
        self._lock = threading.Lock()

    def __getitem__(self, name: str) -> torch.Tensor:
        with self._lock, self._store.reader() as reader:
            values = read_weight(self._catalog, name, TensorReader(reader, self._verifier))
            was_last = self._unread == {stored := self._catalog.parameters[name].name}
            if was_last or self._is_blockwise:
                self._verifier.finish(reader, UnreadBytes.READ)
            self._unread.discard(stored)
        return values

    def __contains__(self, name: object) -> bool:
        return name in self._catalog.parameters

    def __iter__(self) -> Iterator[str]:
        return iter(self._catalog.parameters)

    def __len__(self) -> int:
        return len(self._catalog.parameters)

    def __repr__(self) -> str:
        return f"<state dict of {self._catalog.path!r}: {len(self)} tensors>"
