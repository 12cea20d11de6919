"""Views against numpy, over every layout, and how much they read."""

import itertools
import math
import pickle
import random
import sys
import tracemalloc
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from ckptsvc import DamagedCheckpoint
from ckptsvc.catalog import (
    Box,
    Checksums,
    Concatenated,
    DType,
    EvenSplit,
    Extent,
    Partitions,
    SingleFile,
    Tensor,
    Tile,
    tiled,
    views,
)
from ckptsvc.planned import Entry, Output, PlannedFile
from ckptsvc.reading import BLOCK_BYTES, ChecksumVerifier, TensorReader, UnreadBytes
from ckptsvc.storage import Reader, Store

LAYOUTS = ["single file", "strided", "zero 2", "zero 3", "tiled"]


class Files:
    """Stores arrays in any layout, with one checksum for each file."""

    def __init__(self, folder, rng):
        self.folder, self.rng = folder, rng
        self.checksums, self.contents = {}, {}

    def write(self, data):
        path = self.folder / str(len(self.contents))
        path.write_bytes(data)
        file = Store().file(str(path))
        self.contents[file] = data
        self.checksums[file] = Checksums([Extent(0, len(data), zlib.crc32(data))])
        return file

    def store(self, values, layout):
        size, dtype = values.itemsize, {1: DType.U8, 2: DType.U16, 4: DType.U32, 8: DType.U64}[values.itemsize]
        dtype = DType.F32 if values.dtype == np.float32 else dtype
        if layout == "tiled":
            return self.store_tiles(values)
        if layout in ("single file", "strided"):
            stored = np.asfortranarray(values) if layout == "strided" and values.ndim else values
            strides = None if stored is values else tuple(stride // size for stride in stored.strides)
            file = self.write(b"pad" + values.tobytes("F" if strides else "C"))
            return Tensor(values.shape, dtype, SingleFile(file, 3, strides))
        ranks, before = self.rng.randint(2, 5), self.rng.randrange(4)
        data = bytes(before * size if layout == "zero 2" else 0) + values.tobytes()
        length = math.ceil(len(data) / size / ranks)
        parts = [data[rank * length * size :][: length * size].ljust(length * size) for rank in range(ranks)]
        parts = parts if layout == "zero 2" else [bytes(before * size) + part for part in parts]
        partitions = Partitions(list(map(self.write, parts)), [0] * ranks, list(map(len, parts)))
        rule = Concatenated if layout == "zero 2" else EvenSplit
        return Tensor(values.shape, dtype, rule(partitions, length, before))

    def store_tiles(self, values):
        """The sources have margins, and may be tiled themselves."""
        rng, tiles = self.rng, []
        edges = [sorted({0, size, rng.randrange(size)}) for size in values.shape]
        for spans in itertools.product(*map(itertools.pairwise, edges)):
            block = values[(*(slice(*span) for span in spans), ...)]
            margins = [(rng.choice([0, 0, 1]), rng.choice([0, 0, 1])) for _ in spans]
            layout = rng.choices(LAYOUTS, [3, 3, 3, 3, 1])[0]
            source = self.store(np.pad(block, margins) if margins else block, layout)
            tiles.append(Tile(Box(tuple(a for a, _ in spans), block.shape), source, tuple(a for a, _ in margins)))
        return tiled(values.shape, tiles)


def random_view(tensor, values, files):
    """One operation, applied to the tensor and to its numpy twin."""
    rng, shape = files.rng, values.shape
    operation = rng.choice(
        ["reshape", "stack", *(["slice", "split", "unbind", "permute", "rows", "join", "tile"] * bool(shape))]
    )
    if operation == "reshape":
        sizes, rest = [], values.size
        for _ in range(rng.randrange(3) if rest else 0):
            sizes.append(rng.choice([size for size in range(1, rest + 1) if rest % size == 0]))
            rest //= sizes[-1]
        return views.reshape(tensor, [*sizes, -1]), values.reshape([*sizes, -1])
    if operation == "stack":
        dim, others = rng.randint(-len(shape) - 1, len(shape)), np.asarray(values ^ 85)
        other = files.store(others, rng.choice(LAYOUTS[:4])) if values.size else tensor
        return views.stack([other, tensor], dim), np.stack([others, values], dim)
    dim = rng.randrange(-len(shape), len(shape))
    size = shape[dim]
    if operation == "slice":
        start, step = rng.randint(0, size // 2), rng.choice([1, 1, 2, 3])
        stop = rng.randint(start, size) if rng.random() < 0.1 else rng.randint((size + 1) // 2, size)
        return views.slice_dim(tensor, dim, start, stop, step), values.take(np.arange(start, stop, step), dim)
    if operation == "unbind" and size:
        index = rng.randrange(size)
        part = rng.choice([views.select(tensor, dim, index), views.unbind(tensor, dim)[index]])
        return part, np.asarray(values.take(index, dim))
    if operation == "rows":
        order = rng.choice([rng.sample(range(shape[0]), shape[0]), np.roll(range(shape[0]), 2).astype(int).tolist()])
        return views.permute_rows(tensor, order), values[order]
    if operation in ("split", "join", "tile"):
        cut = rng.randint(0, size)
        (a, b), (x, y) = views.split(tensor, [cut, size - cut], dim), np.split(values, [cut], dim)
        if operation == "split":
            return (a, x) if x.size > y.size else (b, y)
        if operation == "join":
            return views.concatenate([b, a, b], dim), np.concatenate([y, x, y], dim)
        corner = tuple((size - cut) * (axis == dim % len(shape)) for axis in range(len(shape)))
        return tiled(shape, [Tile.at((0,) * len(shape), b), Tile.at(corner, a)]), np.concatenate([y, x], dim)
    if rng.random() < 0.5:
        return views.transpose(tensor, 0, dim), values.swapaxes(0, dim)
    dims = rng.sample(range(len(shape)), len(shape))
    return views.permute(tensor, dims), values.transpose(dims)


def follow_fragments(tensor, start, stop, contents):
    """What the fragments say the range holds, worked out element by element from their definition."""
    size, found = tensor.dtype.size, {}
    for first, last, file, offset, strides, box in tensor.fragments(start, stop):
        corner, shape = box or ((0,) * len(tensor.shape), tensor.shape)
        for index in range(first, last):
            within = np.unravel_index(index, shape)
            position = int(np.ravel_multi_index(np.add(within, corner), tensor.shape)) if shape else 0
            at = offset + size * (index - first if strides is None else int(np.dot(within, strides)))
            assert position not in found
            found[position] = contents[file][at : at + size]
    assert sorted(found) == list(range(start, stop))
    return b"".join(found[position] for position in range(start, stop))


@pytest.fixture(params=["real sizes", "tiny sizes"])
def thresholds(request, monkeypatch):
    """With tiny thresholds, small tensors take the paths of large ones."""
    if request.param == "tiny sizes":
        import ckptsvc.reading.strided  # noqa: F401

        sizes = {
            "LONG_RUN_BYTES": 20,
            "_LARGEST_SEGMENT": 96,
            "_SMALLEST_SEGMENT": 16,
            "_LARGEST_READ": 64,
            "_SHORT_RUN_BYTES": 6,
            "_LARGEST_GAP": 12,
        }
        modules = [sys.modules[f"ckptsvc.reading.{name}"] for name in ("elements", "read_ahead", "strided")]
        for name, size in sizes.items():
            users = [module for module in modules if hasattr(module, name)]
            assert users, name
            for module in users:
                monkeypatch.setattr(module, name, size)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("seed", range(8))
def test_nested_views_equal_numpy_in_every_range(seed, layout, thresholds, tmp_path):
    rng = random.Random(f"{seed} {layout}")
    files = Files(tmp_path, rng)
    for _ in range(4):
        shape = [rng.randint(1, 7) for _ in range(rng.choice([0, 1, 2, 2, 2, 3, 3]))]
        item_size = rng.choice([1, 2, 4, 8])
        values = np.frombuffer(rng.randbytes(math.prod(shape) * item_size), f"u{item_size}").reshape(shape)
        tensor = files.store(values, layout)
        for _ in range(rng.randint(1, 5)):
            if values.size < 400:
                tensor, values = random_view(tensor, values, files)
        tensor, flat = pickle.loads(pickle.dumps(tensor)), values.ravel()
        assert tensor.shape == values.shape
        edges = range(flat.size + 1)
        every = itertools.combinations_with_replacement(edges, 2)
        ranges = list(every) if flat.size < 13 else [sorted(rng.choices(edges, k=2)) for _ in range(12)]
        ranges += [(0, flat.size), *itertools.pairwise([*edges[::5], flat.size])]
        verifier = ChecksumVerifier(files.checksums)
        with Store().reader() as reader:
            tensors = TensorReader(reader, verifier)
            for start, stop in ranges:
                if rng.random() < 0.5:
                    tensors.expect([(tensor, start, stop)])
                assert tensors.read(tensor, start, stop, tensor.dtype) == flat[start:stop].tobytes()
            verifier.finish(reader, UnreadBytes.READ)
        assert verifier.unchecked_bytes == 0
        for start, stop in [(0, flat.size), *rng.choices(ranges, k=3)]:
            assert follow_fragments(tensor, start, stop, files.contents) == flat[start:stop].tobytes()
        for element in rng.choices(range(flat.size), k=min(flat.size, 10)):
            file, offset = tensor.locate(element)
            assert files.contents[file][offset : offset + item_size] == flat[element].tobytes()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_byte_range_of_a_planned_file_with_a_cast_view(layout, tmp_path):
    """HTTP ranges may begin and end inside an element."""
    values = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    stored = Files(tmp_path, random.Random(layout)).store(values, layout)
    view = views.permute_rows(views.stack(views.unbind(views.transpose(stored, 0, 2))[1:3], 1), [2, 0, 1])
    expected = b"head" + np.stack(list(values.T[1:3]), 1)[[2, 0, 1]].astype(np.float16).tobytes()
    file = PlannedFile("file", b"head", [Output(Entry("view", DType.F16, view.shape), view)], [4])
    with Store().reader() as reader:
        for start, stop in itertools.combinations(range(len(expected) + 1), 2):
            file.fill(start, memoryview(out := bytearray(stop - start)), TensorReader(reader))
            assert out == expected[start:stop]


def rotary(tensor, heads):
    rows, columns = tensor.shape
    return views.reshape(views.transpose(views.reshape(tensor, (heads, -1, 2, columns)), 1, 2), (rows, columns))


def rotary_order(rows, heads):
    return np.arange(rows).reshape(heads, -1, 2).swapaxes(1, 2).ravel().tolist()


def qkv(tensor):
    groups = views.reshape(tensor, (4, 6, -1, tensor.shape[1]))
    return [views.reshape(part, (-1, tensor.shape[1])) for part in views.split(groups, [4, 1, 1], 1)]


SHUFFLED = random.Random(0).sample(range(1536), 1536)
# On a matrix of 1,536 x 1,536: the views, and numpy's result for them.
USES = {
    "transpose": (lambda t: [views.transpose(t, 0, 1)], lambda v: [v.T]),
    "rotary": (lambda t: [rotary(t, 12)], lambda v: [v[rotary_order(1536, 12)]]),
    "rotary by rows": (
        lambda t: [views.permute_rows(t, rotary_order(1536, 12))],
        lambda v: [v[rotary_order(1536, 12)]],
    ),
    "shuffled rows": (lambda t: [views.permute_rows(t, SHUFFLED)], lambda v: [v[SHUFFLED]]),
    "shuffled columns": (lambda t: [views.permute_rows(views.transpose(t, 0, 1), SHUFFLED)], lambda v: [v.T[SHUFFLED]]),
    "qkv": (qkv, lambda v: np.split(v.reshape(4, 6, -1), [4, 5], 1)),
    "unfused experts": (
        lambda t: [
            views.transpose(half, 0, 1)
            for expert in views.unbind(views.reshape(t, (2, 768, 1536)))
            for half in views.split(expert, [768, 768], 1)
        ],
        lambda v: [half.T for expert in v.reshape(2, 768, 1536) for half in np.split(expert, 2, 1)],
    ),
    "stacked experts": (
        lambda t: [views.transpose(views.stack(views.split(t, [512] * 3)), 1, 2)],
        lambda v: [v.reshape(3, 512, 1536).swapaxes(1, 2)],
    ),
}


@pytest.fixture(scope="module")
def matrix(tmp_path_factory):
    values = np.arange(1536 * 1536, dtype=np.uint32).reshape(1536, 1536)
    files = Files(tmp_path_factory.mktemp("matrix"), random.Random(0))
    shards = [files.store(half, "zero 2") for half in np.split(values, 2, 1)]
    columns = tiled(values.shape, [Tile.at((0, 768 * rank), shard) for rank, shard in enumerate(shards)])
    return values, {"zero 3": files.store(values, "zero 3"), "tensor parallel": columns}, files.checksums


@pytest.fixture
def read_sizes(monkeypatch):
    sizes, read_into = [], Reader.read_into
    monkeypatch.setattr(Reader, "read_into", lambda *call: (sizes.append(len(call[3])), read_into(*call)))
    return sizes


def read_in_blocks(tensor, verifier, block_bytes=BLOCK_BYTES // 4):
    """As the service does: on several threads, with a new reader for each block."""

    def read(start):
        with Store().reader() as reader:
            return TensorReader(reader, verifier).read(tensor, start, min(start + step, tensor.numel), tensor.dtype)

    step = block_bytes // tensor.dtype.size
    with ThreadPoolExecutor(2) as pool:
        return b"".join(pool.map(read, range(0, tensor.numel, step)))


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["zero 3", "tensor parallel"])
@pytest.mark.parametrize("segment_bytes", [32 << 20, 2 << 20])
@pytest.mark.parametrize("use", USES)
def test_reading_in_blocks_reads_the_source_about_once(use, segment_bytes, layout, matrix, read_sizes, monkeypatch):
    monkeypatch.setattr("ckptsvc.reading.read_ahead._LARGEST_SEGMENT", segment_bytes)
    values, tensors, checksums = matrix
    make_views, make_arrays = USES[use]
    verifier = ChecksumVerifier(checksums)
    for view, expected in zip(make_views(tensors[layout]), make_arrays(values), strict=True):
        assert read_in_blocks(view, verifier) == expected.tobytes()
    with Store().reader() as reader:
        verifier.finish(reader, UnreadBytes.READ)
    assert verifier.checked_bytes >= values.nbytes
    # Half of each row is read with the other half. Each segment of shuffled columns needs all of the source.
    segments = math.ceil(values.nbytes / segment_bytes)
    passes = {"unfused experts": 2, "stacked experts": min(2, segments), "shuffled columns": segments}.get(use, 1)
    assert sum(read_sizes) <= values.nbytes * passes * 1.3


@pytest.mark.parametrize("use", USES)
def test_reads_are_announced_so_that_a_bucket_can_join_them(use, matrix, monkeypatch):
    announced, unannounced, read_into = [], [], Reader.read_into

    def read(reader, file, offset, out):
        if not any(file == f and start <= offset and offset + len(out) <= start + size for f, start, size in announced):
            unannounced.append(offset)
        read_into(reader, file, offset, out)

    def prefetch(_, ranges):
        announced[:] = list(ranges) or announced

    monkeypatch.setattr(Reader, "prefetch", prefetch)
    monkeypatch.setattr(Reader, "read_into", read)
    view = USES[use][0](matrix[1]["tensor parallel"])[0]
    with Store().reader() as reader:
        TensorReader(reader).read(view, 0, BLOCK_BYTES // 4, view.dtype)
    assert (bool(announced), unannounced) == (True, [])


def test_a_small_range_of_a_transposed_view_reads_little(matrix, read_sizes):
    values, tensors, _ = matrix
    with Store().reader() as reader:
        found = TensorReader(reader).read(views.transpose(tensors["zero 3"], 0, 1), 5000, 5010, DType.U32)
    assert (found, sum(read_sizes) < 64 << 10) == (values.T.ravel()[5000:5010].tobytes(), True)


@pytest.mark.parametrize("use", USES)
def test_a_corrupt_source_is_noticed_through_a_view(use, matrix):
    _, tensors, checksums = matrix
    file = tensors["zero 3"].locate(0)[0]
    verifier = ChecksumVerifier({**checksums, file: Checksums([checksums[file][0]._replace(crc=1)])})

    def read_all():
        for view in USES[use][0](tensors["zero 3"]):
            read_in_blocks(view, verifier)
        with Store().reader() as reader:
            verifier.finish(reader, UnreadBytes.READ)

    with pytest.raises(DamagedCheckpoint, match="checksum"):
        read_all()


def test_views_of_256_experts_on_1024_ranks_are_small(tmp_path):
    (tmp_path / "file").touch()
    file = Store().file(str(tmp_path / "file"))._replace(size=1 << 40)
    partitions = Partitions([file._replace(rank=rank) for rank in range(1024)], [0] * 1024, [1 << 40] * 1024)
    fused = Tensor((256, 7168, 4096), DType.F32, EvenSplit(partitions, 7168 * 1024, 0))
    tracemalloc.start()
    halves = [views.transpose(half, 0, 1) for e in views.unbind(fused) for half in views.split(e, [2048, 2048], 1)]
    stacked = views.stack(halves)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 500 * len(halves)
    assert [fragment.file.rank for fragment in halves[-1].fragments()] == [1020, 1021, 1022, 1023]
    assert stacked.locate(stacked.numel - 1) == fused.locate(fused.numel - 1)


@pytest.mark.parametrize(
    "call",
    [
        lambda t: views.reshape(t, (5, -1)),
        lambda t: views.reshape(t, (-1, -1, 12)),
        lambda t: views.reshape(t, (-3, -4)),
        lambda t: views.slice_dim(t, 0, 1, 4),
        lambda t: views.slice_dim(t, 0, -1, 2),
        lambda t: views.slice_dim(t, 2, 0, 1),
        lambda t: views.slice_box(t, Box((2, 0), (2, 4))),
        lambda t: views.select(t, 1, 4),
        lambda t: views.split(t, [1, 1]),
        lambda t: views.split(t, [4, -1]),
        lambda t: views.permute(t, (0, 0)),
        lambda t: views.permute_rows(t, [0, 1, 1]),
        lambda t: views.stack([]),
        lambda t: views.stack([t, views.reshape(t, (4, 3))]),
        lambda t: views.concatenate([t, views.reshape(t, (4, 3))]),
        lambda t: views.concatenate([t, views.reshape(views.select(t, 1, 0), (3,))], 1),
        lambda t: views.concatenate([t, Tensor(t.shape, DType.I32, t.layout)]),
    ],
)
def test_arguments_that_do_not_fit_are_refused(call, tmp_path):
    tensor = Files(tmp_path, None).store(np.zeros((3, 4), np.uint32), "single file")
    with pytest.raises(ValueError, match=r"shape|Shapes|dimension|dtype"):
        call(tensor)
