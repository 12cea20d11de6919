"""Checkpoints whose metadata is read by shortcuts, or in part, because there is so much of it."""

import json
import pickle
import random

import pytest
import torch
from torch.distributed.checkpoint import FileSystemReader
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)

import ckptsvc
from ckptsvc.cli.app import run
from ckptsvc.formats.dcp import entries, records
from ckptsvc.formats.dcp.metadata import read_metadata
from ckptsvc.storage import Store
from tests.support.sparse_checkpoints import write_dcp


def random_metadata(generator):
    """Names and sizes are sometimes shared, so that records refer to each other. Offsets have every length."""
    listed, placed = {}, []
    for number in range(60):
        name = f"model.{'é—j' * (number % 3)}{'x' * generator.choice([1, 140, 300])}.{number}"
        rest = [generator.choice([1, 106, 300]) for _ in range(generator.randrange(5))]
        rows, count = generator.choice([1, 148, 1000]), generator.randint(1, 20)
        size, chunks = torch.Size([rows, *rest]), []
        for rank in range(count):
            corner = torch.Size([rank * rows, *(0 for _ in rest)])
            chunks.append(ChunkStorageMetadata(corner, size if number % 2 else torch.Size(list(size))))
            own_name = name if generator.random() < 0.3 else name[:1] + name[1:]
            offset, length = (generator.getrandbits(generator.randint(1, 47)) for _ in range(2))
            placed.append((MetadataIndex(own_name, corner, generator.choice([None, rank])), rank, offset, length))
        listed[name] = TensorStorageMetadata(TensorProperties(torch.float32), torch.Size([rows * count, *rest]), chunks)
    generator.shuffle(placed)
    files = [f"__{rank}_0.distcp" for rank in range(20)]
    return Metadata(listed, None, {index: _StorageInfo(files[rank], *place) for index, rank, *place in placed})


@pytest.mark.parametrize(("seed", "protocol"), [(0, 4), (1, 4), (2, 5), (3, 2)])
def test_each_chunk_is_where_torch_says(tmp_path, monkeypatch, seed, protocol):
    (tmp_path / ".metadata").write_bytes(pickle.dumps(random_metadata(random.Random(seed)), protocol))
    counts, read_places = [], records.ChunkRecords._read_places
    monkeypatch.setattr(
        records.ChunkRecords, "_read_places", lambda *given: counts.append(found := read_places(*given)) or found
    )
    with Store().reader() as reader:
        ours = read_metadata(Store().file(str(tmp_path / ".metadata")), reader)
    theirs = FileSystemReader(tmp_path).read_metadata()
    expected = {
        (name, tuple(chunk.offsets), tuple(chunk.sizes)): (info.relative_path, info.offset, info.length, False)
        for name, tensor in theirs.state_dict_metadata.items()
        for chunk in tensor.chunks
        for info in [theirs.storage_data[MetadataIndex(name, chunk.offsets)]]
    }
    assert {(name, *box): place for name, entry in ours.items() for box, place in entry.chunks.items()} == expected
    assert any(operations for _, operations in counts) == (protocol > 2)


def test_inspect_says_which_chunks_it_left_unread_and_a_conversion_reads_them(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(entries, "_MOST_CHUNKS_ALWAYS_READ", 10)
    step = write_dcp(tmp_path / "step", [f"model.{n}.weight" for n in range(5)], ranks=4)
    whole = ckptsvc.open(step)
    assert whole.summary().not_checked is None
    assert whole.read("4.weight")[::2, 0].tolist() == [0, 1, 2, 3]
    assert run(["inspect", str(step), "4.weight", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["states"] == json.loads(
        json.dumps(whole.describe("4.weight").states, default=vars)
    )

    shard = step / "__2_0.distcp"
    shard.write_bytes(shard.read_bytes().replace(b"FloatStorage", b"ShortStorage"))
    assert run(["inspect", str(step)]) == 0
    assert "the headers of most of its 20 chunks" in capsys.readouterr().out
    with pytest.raises(ckptsvc.DamagedCheckpoint, match=shard.name):
        ckptsvc.convert(step, tmp_path / "out")
    assert not (tmp_path / "out").exists()
    assert ckptsvc.verify(step).verdict == "faulty"

    shard.write_bytes(shard.read_bytes()[:-1])
    assert run(["inspect", str(step)]) == 1
