"""Tensors cut along their dimensions, against numpy's slicing."""

import itertools
import math
import pickle
import random

import numpy as np
import pytest

from ckptsvc.catalog import Box, DType, EvenSplit, Partitions, SingleFile, Tensor, Tile, TilingError, tiled
from ckptsvc.reading import TensorReader
from ckptsvc.storage import Store


def stored(values, path, form):
    """The array as a Tensor: in one run, in Fortran order, or split over three buffers."""
    path.write_bytes(values.tobytes("F" if form == "strided" else "C") + bytes(12))
    file = Store().file(str(path))
    if form == "split":
        length = math.ceil(values.size / 3)
        layout = EvenSplit(Partitions([file] * 3, [4 * length * r for r in range(3)], [4 * length] * 3), length, 0)
    else:
        strides = tuple(math.prod(values.shape[:axis]) for axis in range(values.ndim))
        layout = SingleFile(file, 0, strides if form == "strided" else None)
    return Tensor(values.shape, DType.I32, layout)


def cut_at_random(values, folder, rng):
    edges = [sorted({0, size, *rng.choices(range(size), k=rng.randrange(3))}) for size in values.shape]
    tiles = []
    for number, spans in enumerate(itertools.product(*map(itertools.pairwise, edges))):
        block = values[tuple(slice(*span) for span in spans)]
        margins = [(rng.choice([0, 0, 2]), rng.choice([0, 0, 1])) for _ in spans]
        form = rng.choice(["plain", "strided", "split"])
        source = stored(np.pad(block, margins, constant_values=-1), folder / str(number), form)
        tiles.append(Tile(Box(tuple(a for a, _ in spans), block.shape), source, tuple(a for a, _ in margins)))
    rng.shuffle(tiles)
    return tiled(values.shape, tiles)


@pytest.mark.parametrize("seed", range(40))
def test_any_range_reads_and_every_element_has_one_place(seed, tmp_path):
    rng = random.Random(seed)
    shape = tuple(rng.randrange(1, 7) for _ in range(rng.randrange(1, 4)))
    values = np.arange(math.prod(shape), dtype=np.int32).reshape(shape)
    tensor = pickle.loads(pickle.dumps(cut_at_random(values, tmp_path, rng)))
    with Store().reader() as reader:
        for start, stop in [(0, values.size), *(sorted(rng.choices(range(values.size + 1), k=2)) for _ in range(10))]:
            assert TensorReader(reader).read(tensor, start, stop, DType.I32) == values.ravel()[start:stop].tobytes()
        for element in range(values.size):
            file, offset = tensor.locate(element)
            assert int.from_bytes(reader.read(file, offset, 4), "little") == element


def test_columns_are_read_in_large_pieces(tmp_path):
    values = np.arange(4000 * 200, dtype=np.int32).reshape(4000, 200)
    halves = [Tile.at((0, at), stored(values[:, at : at + 100], tmp_path / str(at), "plain")) for at in (0, 100)]
    sizes = []
    with Store().reader() as reader:
        read_into = reader.read_into
        reader.read_into = lambda file, offset, out: (sizes.append(len(out)), read_into(file, offset, out))
        assert TensorReader(reader).read(tiled(values.shape, halves), 0, values.size, DType.I32) == values.tobytes()
    assert (len(sizes), sum(sizes)) == (4, values.nbytes)


@pytest.mark.parametrize(
    ("corners", "problem"),
    [([(0, 0)], "hold 4 of its 8"), ([(0, 0), (0, 1)], "overlap"), ([(0, 0), (1, 2)], "do not fit")],
)
def test_gaps_and_overlaps_are_refused(corners, problem, tmp_path):
    block = stored(np.zeros((2, 2), np.int32), tmp_path / "block", "plain")
    with pytest.raises(TilingError, match=problem):
        tiled((2, 4), [Tile.at(corner, block) for corner in corners])


@pytest.mark.parametrize("axis", [0, 1])
def test_many_strips_are_not_all_compared(axis, tmp_path, monkeypatch):
    strip = stored(np.zeros((1, 1), np.int32), tmp_path / "strip", "plain")
    compared, overlaps = [], Box.overlaps
    monkeypatch.setattr(Box, "overlaps", lambda *boxes: compared.append(boxes) or overlaps(*boxes))
    order = slice(None, None, -1 if axis else 1)
    halves = [Tile.at((at, side)[order], strip) for at in range(200) for side in (0, 1)]
    tiled((200, 2)[order], halves)
    assert not compared  # a regular grid
    whole = stored(np.zeros((1, 2)[order], np.int32), tmp_path / "whole", "plain")
    tiled((201, 2)[order], [*halves, Tile.at((200, 0)[order], whole)])
    assert len(compared) == 200
