"""The arithmetic of averages, dequantized weights and merged adapters. It needs numpy, so import it only to use it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache

import numpy as np

from ..catalog import DType, Tensor
from ..reading.computed import Computed
from ..reading.operands import Array, Operands

_CHUNK = 64 << 10  # elements; as float64, this many stay in a core's cache
_LEFT_ROWS = 8192  # of LoRA's left factor are prepared at once; for an embedding it has one for each token


class WeightedSum(Computed):
    """Summed in float64, then divided. The tensors are read one after another, so memory does not grow with them."""

    def __init__(self, tensors: Sequence[Tensor], weights: Sequence[float], divisor: float = 1) -> None:
        super().__init__(tensors[0].shape, tensors)
        self._terms = list(zip(tensors, weights, strict=True))
        self._factor = 1 / divisor

    def compute(self, start: int, out: Array, operands: Operands) -> None:
        total = operands.buffer("total", len(out), DType.F64)
        for index, (tensor, weight) in enumerate(self._terms):
            if tensor.dtype is DType.F64:
                values = operands.read(tensor, start, operands.buffer("term", len(out), DType.F64), DType.F64)
            else:
                values = operands.read(tensor, start, out)
            if index == 0 and weight == 1:
                total[...] = values
            elif index == 0:
                np.multiply(values, weight, out=total, dtype=np.float64)
            elif weight == 1:
                total += values
            else:
                for at in range(0, len(out), _CHUNK):
                    part = values[at : at + _CHUNK]
                    product = operands.buffer("product", len(part), DType.F64)
                    total[at : at + _CHUNK] += np.multiply(part, weight, out=product, dtype=np.float64)
        np.multiply(total, self._factor, out=out, casting="same_kind")


class BlockScaled(Computed):
    """FP8 codes, each times the scale of its block. Blocks divide the last two dimensions, and may end early."""

    def __init__(self, codes: Tensor, scales: Tensor, block: tuple[int, int]) -> None:
        super().__init__(codes.shape, (codes, scales))
        self._codes, self._scales, self._block = codes, scales, block

    def compute(self, start: int, out: Array, operands: Operands) -> None:
        codes = operands.read(self._codes, start, operands.buffer("codes", len(out), DType.U8), self._codes.dtype)
        table = _fp8_values(self._codes.dtype)
        for at in range(0, len(out), _CHUNK):
            table.take(codes[at : at + _CHUNK], out=out[at : at + _CHUNK], mode="wrap")
        scales = operands.prepared(self, lambda: operands.read(self._scales, 0, np.empty(self._scales.numel, "f4")))
        (rows, columns), (height, width) = self.shape[-2:], self._block
        grid = scales.reshape(-1, -(-rows // height), -(-columns // width))
        for row, column, part in _rectangles(start, out, columns, rows, height):
            part *= grid[row // rows, row % rows // height].repeat(width)[column : column + part.shape[1]]


class LowRankSum(Computed):
    """`weight + scale * left @ right`, for a stack of matrices: left is (n, rows, rank) and right (n, rank, columns).

    A BLAS library adds in an order that depends on the processor and on the sizes, and so its results vary. Here each
    row of `left` and each column of `right` is first rounded to about 24 bits below its largest value. Their product is
    then exact in float64, in any order, and about as accurate as one in fp32.
    """

    def __init__(self, weight: Tensor, left: Tensor, right: Tensor, scale: float) -> None:
        super().__init__(weight.shape, (weight, left, right))
        self._weight, self._left, self._right, self._scale = weight, left, right, scale
        _, self._rows, self._rank = left.shape
        self._columns = right.shape[2]
        self._bits = (53 - (self._rank - 1).bit_length()) // 2

    def compute(self, start: int, out: Array, operands: Operands) -> None:
        operands.read(self._weight, start, out)
        for row, column, part in _rectangles(start, out, self._columns, self._rows, _LEFT_ROWS):
            matrix, first = divmod(row, self._rows)
            left = self._left_rows(matrix, first - first % _LEFT_ROWS, operands)[first % _LEFT_ROWS :][: len(part)]
            right = self._right_matrix(matrix, operands)[:, column : column + part.shape[1]]
            product = np.matmul(left, right, out=operands.buffer("product", part.size, DType.F64).reshape(part.shape))
            rounded = operands.buffer("rounded", part.size, DType.F32).reshape(part.shape)
            rounded[...] = product
            part += rounded

    def _left_rows(self, matrix: int, first: int, operands: Operands) -> Array:
        def make() -> Array:
            values = np.empty(min(_LEFT_ROWS, self._rows - first) * self._rank, np.float32)
            operands.read(self._left, (matrix * self._rows + first) * self._rank, values)
            return _fixed_point(values.reshape(-1, self._rank) * np.float64(self._scale), 1, self._bits)

        return operands.prepared((self, matrix, first), make)

    def _right_matrix(self, matrix: int, operands: Operands) -> Array:
        def make() -> Array:
            size = self._rank * self._columns
            values = operands.read(self._right, matrix * size, np.empty(size, np.float32))
            return _fixed_point(values.reshape(self._rank, -1).astype(np.float64), 0, self._bits)

        return operands.prepared((self, matrix), make)


class Renormalized(Computed):
    """DoRA: each row of `weight`, or each column, scaled so that its length is its entry in `magnitude`.

    The lengths take a pass of their own over `weight`.
    """

    def __init__(self, weight: Tensor, magnitude: Tensor, by_column: bool) -> None:
        super().__init__(weight.shape, (weight, magnitude))
        self._weight, self._magnitude, self._by_column = weight, magnitude, by_column
        self._rows, self._columns = weight.shape[0], weight.numel // weight.shape[0]

    def compute(self, start: int, out: Array, operands: Operands) -> None:
        factors = operands.prepared(self, lambda: self._factors(operands))
        operands.read(self._weight, start, out)
        for row, column, part in _rectangles(start, out, self._columns, self._rows, self._rows):
            height, width = part.shape
            part *= factors[column : column + width] if self._by_column else factors[row : row + height, None]

    def _factors(self, operands: Operands) -> Array:
        sums, step = np.zeros(self._magnitude.numel), max(1, 4 * _CHUNK // self._columns)
        for row in range(0, self._rows, step):
            values = operands.buffer("rows", min(step, self._rows - row) * self._columns, DType.F32)
            operands.read(self._weight, row * self._columns, values)
            squares = np.square(values, dtype=np.float64).reshape(-1, self._columns)
            if self._by_column:
                sums += squares.sum(axis=0)
            else:
                sums[row : row + step] = squares.sum(axis=1)
        factors: Array = operands.read(self._magnitude, 0, np.empty(len(sums), np.float32))
        factors /= np.sqrt(sums).astype(np.float32)
        return factors


def _rectangles(start: int, out: Array, columns: int, rows: int, height: int) -> Iterator[tuple[int, int, Array]]:
    """Split a flat range of a stack of (rows, columns) matrices into 2-D views, each with its first row and column.

    No view crosses into the next matrix, or a multiple of `height` rows in a matrix.
    """
    done = 0
    while done < len(out):
        row, column = divmod(start + done, columns)
        whole_rows = 0 if column else (len(out) - done) // columns
        count = min(whole_rows, rows - row % rows, height - row % rows % height, max(8, 2 * _CHUNK // columns))
        size = count * columns or min(columns - column, len(out) - done)
        yield row, column, out[done : done + size].reshape(count or 1, -1)
        done += size


def _fixed_point(values: Array, axis: int, bits: int) -> Array:
    """Round in place to multiples of one power of two along `axis`, so that the largest value has `bits` bits."""
    unit = np.ldexp(1.0, np.frexp(np.abs(values).max(axis=axis, keepdims=True))[1] - bits)
    values /= unit
    np.rint(values, out=values)
    values *= unit
    return values


@cache
def _fp8_values(dtype: DType) -> Array:
    """The value of each byte. Looking them up is several times faster than ml_dtypes' own cast."""
    import ml_dtypes

    values: Array = np.arange(256, dtype=np.uint8).view(getattr(ml_dtypes, dtype.full_name)).astype(np.float32)
    return values


class Zeros(Computed):
    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__(shape, ())

    def compute(self, start: int, out: Array, operands: Operands) -> None:
        out.fill(0)
