"""Planning one safetensors file."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..catalog import DType, Tensor
from ..formats.safetensors.conventions import state_key
from ..formats.safetensors.header import in_file_order, lay_out
from ..planned import Entry, PlannedFile, PlannedTensor


class ExportedTensor(NamedTuple):
    """A complete weight or optimizer state. There can be 150,000, so it is four times smaller than `Output`."""

    parameter: str
    state: str | None
    source: Tensor
    dtype: DType

    @property
    def entry(self) -> Entry:
        name = self.parameter if self.state is None else state_key(self.parameter, self.state)
        return Entry(name, self.dtype, self.source.shape)

    @property
    def start(self) -> int:
        return 0


def safetensors_file(name: str, outputs: Sequence[PlannedTensor], metadata: Mapping[str, str]) -> PlannedFile:
    ordered = in_file_order(outputs)
    head, offsets = lay_out((output.entry for output in ordered), metadata)
    return PlannedFile(name, head, ordered, offsets)
