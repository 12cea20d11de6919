"""Partitions that are read together, against numpy's own split of the same values."""

import random

import numpy as np
import pytest

from ckptsvc.catalog import DType, EvenSplit, Partitions, Tensor
from ckptsvc.reading import TensorReader
from ckptsvc.storage import Store


@pytest.mark.parametrize("seed", range(40))
def test_a_hint_changes_no_value(seed, tmp_path):
    """With gaps, padding that is trimmed from the files, and ranges that are partial, repeated or overlap."""
    rng = random.Random(seed)
    ranks = rng.choice([1, 2, 5, 16])
    values = [np.arange(rng.randint(1, 60), dtype=np.int32) + 1000 * number for number in range(12)]
    buffers, places = [bytearray() for _ in range(ranks)], []
    for tensor in values:
        length, position = -(-len(tensor) // ranks), len(buffers[0]) // 4 + rng.choice([0, 0, 0, 3, 5000])
        places.append((length, position))
        for rank, buffer in enumerate(buffers):
            if len(piece := tensor[rank * length : (rank + 1) * length]):
                buffer += b"\xff" * (4 * position - len(buffer)) + piece.tobytes()
    store, files = Store(), []
    for rank, buffer in enumerate(buffers):
        (tmp_path / str(rank)).write_bytes(bytes(rank) + buffer)
        files.append(store.file(str(tmp_path / str(rank))))
    partitions = Partitions(files, range(ranks), list(map(len, buffers)))
    tensors = [Tensor(v.shape, DType.I32, EvenSplit(partitions, *at)) for v, at in zip(values, places, strict=True)]

    def some_range(number):
        count = len(values[number])
        return (0, count) if rng.random() < 0.5 else sorted(rng.randint(0, count) for _ in range(2))

    hinted = [(number, *some_range(number)) for number in rng.choices(range(12), k=14)]
    with store.reader() as files_reader:
        reader = TensorReader(files_reader)
        reader.expect((tensors[number], start, stop) for number, start, stop in hinted)
        for number, start, stop in hinted + [(number, *some_range(number)) for number in range(12)]:
            assert reader.read(tensors[number], start, stop, DType.I32) == values[number][start:stop].tobytes()
