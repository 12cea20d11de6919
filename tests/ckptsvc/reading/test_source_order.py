"""Reading in the order of the source's files gives what reading in the tensors' own order does, in fewer reads."""

import os
import random
import zlib
from dataclasses import asdict

import numpy as np
import pytest
import torch

import ckptsvc
from ckptsvc.analysis import rank_order, scan
from ckptsvc.catalog import Checksums, Concatenated, DType, EvenSplit, Extent, Partitions, SingleFile, Tensor, views
from ckptsvc.catalog.tiles import Tile, tiled
from ckptsvc.export.threads import ThreadExecutor, WriteState
from ckptsvc.planned import Entry, Output, PlannedFile
from ckptsvc.reading import ChecksumVerifier, TensorReader, UnreadBytes, source_order
from ckptsvc.storage import Store
from ckptsvc.transforms.formulas import WeightedSum
from tests.support.buckets import s3_server
from tests.support.cases import assert_export_is, tree
from tests.support.synthetic import write_run

RANKS = 16
SHAPES = {f"layers.{number}.weight": (160 + number, 201) for number in range(40)}
VECTORS = {f"layers.{number}.bias": (3 + 5 * number,) for number in range(40)}


def random_tensors(folder, generator):
    """Tensors of every layout, and the checksums of their files."""
    ranks = generator.choice([3, 9, 20])
    shapes = [(generator.randint(1, 30), generator.randint(1, 40)) for _ in range(12)]
    lengths = [-(-rows * columns // ranks) for rows, columns in shapes]
    size, files, checksums = 4 * sum(lengths), [], {}
    for rank in range(ranks):
        values = np.random.default_rng(generator.getrandbits(32)).normal(0, 4e4, sum(lengths)).astype(np.float32)
        (folder / str(rank)).write_bytes(b"odd" + values.tobytes())
        files.append(Store().file(str(folder / str(rank))))
        checksums[files[-1]] = Checksums([Extent(3, 3 + size, zlib.crc32(values))])
    partitions = Partitions(files, [3] * ranks, [size] * ranks)
    tensors = [
        Tensor(shape, DType.F32, EvenSplit(partitions, lengths[at], sum(lengths[:at])))
        for at, shape in enumerate(shapes)
    ]
    a, b = generator.sample(tensors, 2)
    chunks = [Tensor((2, 3), DType.F32, SingleFile(file, 7)) for file in files]
    tensors += [
        a,  # tied
        views.slice_dim(b, 0, b.shape[0] // 3, b.shape[0]),
        views.slice_dim(b, 1, 0, b.shape[1], 2),
        views.transpose(a, 0, 1),
        views.permute_rows(a, generator.sample(range(a.shape[0]), a.shape[0])),
        views.concatenate([b, b]),
        views.concatenate([b, b], 1),
        views.concatenate([a, WeightedSum([a, a], [1, 2]).as_tensor()]),
        views.slice_dim(WeightedSum([b], [3]).as_tensor(), 0, b.shape[0] // 2, b.shape[0]),
        tiled((2 * ranks, 3), [Tile.at((2 * at, 0), chunk) for at, chunk in enumerate(reversed(chunks))]),
        tiled((2, 3 * ranks), [Tile.at((0, 3 * at), chunk) for at, chunk in enumerate(chunks)]),
        Tensor((2 * sum(lengths),), DType.F32, Concatenated(partitions, sum(lengths), 5)),
        Tensor((2, 3), DType.F32, SingleFile(files[0], 3, (1, 2))),
        Tensor((0, 3), DType.F32, SingleFile(files[0], 0)),
    ]
    return generator.sample(tensors, len(tensors) - 2), checksums


class WrittenOnce:
    def __init__(self, size):
        self.data, self.writes = bytearray(size), []

    def write(self, offset, block):
        self.data[offset : offset + len(block)] = block
        self.writes += range(offset, offset + len(block))


@pytest.mark.parametrize("is_remote", [False, True])
def test_every_layout_gives_the_bytes_of_its_own_order(is_remote, tmp_path, monkeypatch):
    monkeypatch.setattr(PlannedFile, "from_bucket", is_remote)
    for seed in range(20):
        generator = random.Random(seed)
        for name in ("_LOCAL_READ_BYTES", "_REMOTE_READ_BYTES", "_JOINED_BYTES", "_LARGEST_GAP", "_MOST_PARTITIONS"):
            monkeypatch.setattr(source_order, name, generator.choice([40, 300, 5000]))
        (folder := tmp_path / str(seed)).mkdir()
        tensors, checksums = random_tensors(folder, generator)
        outputs, offsets, size = [], [], 4
        for number, tensor in enumerate(tensors):
            start = generator.choice([0, 0, generator.randint(0, tensor.numel)])
            dtype = generator.choice([DType.F32, DType.F32, DType.BF16, DType.F16])
            outputs.append(Output(Entry(str(number), dtype, (tensor.numel - start,)), tensor, start))
            offsets.append(size + generator.choice([0, 0, 5]))
            size = offsets[-1] + outputs[-1].entry.size
        file, expected = PlannedFile("file", b"head", outputs, offsets), bytearray(size)
        state, output = WriteState(ChecksumVerifier(checksums), size, None), WrittenOnce(size)
        cuts = [0, *sorted(generator.sample(range(1, size), seed % 3)), size]  # as Dask's tasks
        for wanted in map(range, cuts, cuts[1:]):
            ThreadExecutor(Store(), state, durable=False).write_range(file, wanted, output)
        with Store().reader() as reader:
            overflows = file.fill(0, memoryview(expected), TensorReader(reader))
            state.verifier.finish(reader, UnreadBytes.READ)
        assert (output.data, sorted(output.writes)) == (expected, list(range(size))), seed
        assert state.verifier.unchecked_bytes == 0
        assert len(cuts) > 2 or state.overflows == overflows


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("many_ranks")
    return folder, write_run(folder, [SHAPES, VECTORS], RANKS, 3)


@pytest.mark.parametrize("command", ["convert", "verify"])
def test_a_disk_is_read_once_in_large_reads(command, run, out, monkeypatch):
    sizes, preadv = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *arguments: sizes.append(preadv(*arguments)) or sizes[-1])
    report = ckptsvc.convert(run[0], out, optimizer=True) if command == "convert" else ckptsvc.verify(run[0])
    partitions = 4 * sum(-(-rows * columns // RANKS) for rows, columns in SHAPES.values())
    large = [size for size in sizes if size >= partitions]
    assert (len(large) <= 3 * RANKS, report.unchecked_bytes) == (True, 0)
    assert sum(large) >= 3 * (RANKS - 1) * partitions  # the last rank has padding
    assert sum(sizes) < 1.1 * 3 * RANKS * partitions
    if command == "convert":
        assert_export_is(out, run[1])


def located(report):
    return [(f.code, f.parameter, f.count, f.first_index, f.rank) for f in report.findings]


@pytest.fixture(scope="module")
def server(run):
    with s3_server() as s3:
        yield s3, s3.upload(run[0], s3.new_bucket())


@pytest.fixture
def in_bucket(server, monkeypatch):
    for name, value in server[0].env.items():
        monkeypatch.setenv(name, value)
    server[0].requests.clear()
    return server


@pytest.mark.parametrize("is_upload", [False, True])
def test_a_conversion_takes_a_few_requests_for_each_file(is_upload, run, in_bucket, tmp_path):
    s3, url = in_bucket
    ckptsvc.convert(run[0], tmp_path / "expected", optimizer=True)
    output = s3.new_bucket() if is_upload else tmp_path / "out"
    ckptsvc.convert(url, output, optimizer=True)
    requests = [query for _, path, query, _ in s3.requests if path.startswith(url[4:])]
    assert len(requests) <= 4 * 2 * RANKS  # for 240 partitions on each rank
    assert sum("list-type" in query for query in requests) == 1
    assert (s3.tree if is_upload else tree)(output) == tree(tmp_path / "expected")


def test_verify_opens_each_file_in_a_bucket_once(run, in_bucket):
    s3, url = in_bucket
    ckptsvc.open(url)
    opening = len(s3.requests)
    remote, local = (ckptsvc.verify(source) for source in (url, run[0]))
    assert (located(remote), remote.checked_bytes) == (located(local), local.checked_bytes)
    assert len(s3.requests) - 2 * opening <= RANKS + len(SHAPES)  # the last rank's padding is fetched by itself


def figures(rows):
    return [
        {name: pytest.approx(value, rel=1e-9) if type(value) is float else value for name, value in asdict(row).items()}
        for row in rows
    ]


@pytest.mark.parametrize("command", ["stats", "diff"])
def test_stats_and_diff_read_many_tensors_in_one_request(command, run, in_bucket, tmp_path, monkeypatch):
    s3, url = in_bucket
    monkeypatch.setattr(rank_order, "_BATCH_BYTES", 4 << 20)  # so that no batch has all ranks
    monkeypatch.setattr(scan, "_BATCH_BYTES", 1 << 20)
    if command == "diff":
        ckptsvc.convert(run[0], tmp_path / "rounded", dtype="bf16")
    others = [tmp_path / "rounded"] if command == "diff" else []
    remote, local = (getattr(ckptsvc, command)(source, *others) for source in (url, run[0]))
    assert (list(map(asdict, remote.tensors)), remote.corrupt) == (figures(local.tensors), [])
    assert len(s3.requests) <= 12 * RANKS


def test_damage_is_refused_and_located(tmp_path, out):
    values = torch.ones(50, 41)
    values[33, 7] = values[49, 40] = torch.nan
    write_run(tmp_path / "run", [{"a": (30,), "b": (50, 41), "c": (9, 9)}], 9, 3, values={"b": values})
    found = [finding for finding in located(ckptsvc.verify(tmp_path / "run")) if finding[0] == "nan"]
    assert found == [("nan", "b", 1, 33 * 41 + 7, 5), ("nan", "b", 1, 50 * 41 - 1, 8)]
    [shard] = (tmp_path / "run").glob("*/*rank_4_*optim_states.pt")
    shard.write_bytes(shard.read_bytes().replace(np.ones(2, np.float32).tobytes(), bytes(8), 1))
    with pytest.raises(ckptsvc.DamagedCheckpoint, match=r"rank 4.*checksum"):
        ckptsvc.convert(tmp_path / "run", out)
    assert not out.exists()
    assert "checksum_mismatch" in [finding.code for finding in ckptsvc.verify(tmp_path / "run").findings]
