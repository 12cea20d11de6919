"""A tensor reduced to a small grid, for the web page."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from ..catalog import Catalog, Tensor
from ..catalog.boxes import boxes_of_range
from ..reading import UnreadBytes
from ..storage import Store
from .arithmetic import finite
from .scan import Array, Block, Scan

_MAX_ROWS, _MAX_COLUMNS = 64, 128


@dataclass(frozen=True)
class HeatMap:
    """The tensor is reshaped to (shape[0], -1), or to one row if it is a vector.

    Cell (i, j) covers the rows from `row_edges[i]` to `row_edges[i + 1]`, and likewise for columns. It holds the root
    mean square of those values, or None if one of them is not finite.
    """

    row_edges: list[int]
    column_edges: list[int]
    cells: list[list[float | None]]
    corrupt: list[str]


def heat_map(store: Store, catalog: Catalog, tensor: Tensor) -> HeatMap:
    if not tensor.numel:
        return HeatMap([0], [0], [], [])
    rows = tensor.shape[0] if len(tensor.shape) > 1 else 1
    job = _Job((tensor,), _edges(rows, _MAX_ROWS), _edges(tensor.numel // rows, _MAX_COLUMNS))
    scan = Scan(store, catalog.checksums)
    ((_, squares),) = scan.run(lambda: [job])
    cells = np.sqrt(squares / np.outer(np.diff(job.row_edges), np.diff(job.column_edges)))
    rounded = [[finite(float(f"{cell:.4g}")) for cell in row] for row in cells.tolist()]
    corrupt = [f"{mismatch}." for mismatch in scan.finish(UnreadBytes.SKIP)]
    return HeatMap(job.row_edges.tolist(), job.column_edges.tolist(), rounded, corrupt)


def _edges(size: int, most: int) -> Array:
    count = min(size, most)
    return np.arange(count + 1) * size // count


@dataclass(frozen=True)
class _Job:
    tensors: tuple[Tensor]
    row_edges: Array
    column_edges: Array

    def measure(self, block: Block) -> Array:
        squares = np.square(np.abs(block.read(self.tensors[0])), dtype=np.float64)
        sums = np.zeros((len(self.row_edges) - 1, len(self.column_edges) - 1))
        done = 0
        for (row, column), shape in boxes_of_range(
            (int(self.row_edges[-1]), int(self.column_edges[-1])), block.start, block.stop
        ):
            part = squares[done : (done := done + math.prod(shape))].reshape(shape)
            top, row_cuts = _cuts(self.row_edges, row, shape[0])
            left, column_cuts = _cuts(self.column_edges, column, shape[1])
            cells = np.add.reduceat(np.add.reduceat(part, column_cuts, axis=1), row_cuts, axis=0)
            sums[top : top + len(row_cuts), left : left + len(column_cuts)] += cells
        return sums

    def merge(self, earlier: Array, later: Array) -> Array:
        earlier += later
        return earlier


def _cuts(edges: Array, start: int, size: int) -> tuple[int, Array]:
    """The first cell that a range touches, and where within the range each cell begins."""
    first, last = np.searchsorted(edges, [start, start + size - 1], side="right") - 1
    return int(first), np.maximum(edges[first : last + 1] - start, 0)
