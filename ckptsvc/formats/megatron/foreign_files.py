"""Telling a `.distcp` file of another save from an optimizer layout that is not understood.

In both cases some master weights do not round to the stored weights. A foreign file makes those wrong too.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import NamedTuple

from ...catalog import DType, Tensor
from ...reading import TensorReader
from ...storage import File

_LENGTH = 8


class Comparison(NamedTuple):
    master: File
    weight: File
    agrees: bool


def compare(master: Tensor, weight: Tensor, reader: TensorReader) -> Iterator[Comparison]:
    """A few elements at each end of a matrix. Vectors such as norms can be the same in every run."""
    if master.dtype is DType.F32 and weight.dtype in (DType.BF16, DType.F16) and len(weight.shape) > 1:
        for start in (0, weight.numel - _LENGTH) if weight.numel >= _LENGTH else ():
            files = [{fragment.file for fragment in t.fragments(start, start + _LENGTH)} for t in (master, weight)]
            first, second = (reader.read(t, start, start + _LENGTH, weight.dtype) for t in (master, weight))
            if len(files[0]) == len(files[1]) == 1 and any(second):
                yield Comparison(files[0].pop(), files[1].pop(), first == second)


def foreign_files(comparisons: Iterable[Comparison]) -> list[File]:
    """The files with weights, or the ranks, that always agree with themselves and never with another."""
    found = set(comparisons)
    if all(comparison.agrees for comparison in found):
        return []
    owners: tuple[Callable[[File], Hashable], ...] = (lambda file: file, lambda file: file.rank)
    for owner in owners:
        suspects = {owner(file): file for file in sorted({comparison.weight for comparison in found}, reverse=True)}
        for master, weight, agrees in found:
            ends = {owner(master), owner(weight)}
            if not agrees:
                suspects = {own: file for own, file in suspects.items() if own in ends and len(ends) == 2}
            elif len(ends) == 2:
                suspects = {own: file for own, file in suspects.items() if own not in ends}
        if suspects:
            return list(suspects.values())
    return []
