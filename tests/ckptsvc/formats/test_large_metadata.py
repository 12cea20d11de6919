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
from ckptsvc.formats.torchfile import Opaque, StoredTensor, TorchFiles, archive, items, pickling
from ckptsvc.storage import Store
from tests.support.at_scale import Model, write_deepspeed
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


def comparable(value):
    if isinstance(value, pickling.Call):
        value = Opaque(*value.reduce())
    if type(value) is pickling.Unshared:
        value = dict([value.items])
    if type(value) is Opaque:
        return ("object", *map(comparable, (value.maker, value.arguments, value.state, list(value.contents))))
    if type(value) is dict:
        return [(key, comparable(item)) for key, item in value.items()]
    return (type(value), [*map(comparable, value)]) if type(value) in (list, tuple) else value


@pytest.mark.parametrize("verbatim", [False, True])
def test_a_large_state_dict_is_read_as_the_interpreter_reads_it(tmp_path, monkeypatch, verbatim):
    generator, flat = random.Random(0), torch.zeros(70_000)
    kinds = [
        lambda: torch.empty(0, dtype=torch.bfloat16),
        lambda: torch.zeros([generator.choice([1, 2, 114]) for _ in range(generator.randint(1, 2))]),
        lambda: torch.zeros(2, 3, 1, 2, 2).transpose(0, 1),
    ]
    rare = [lambda: flat[generator.randrange(69_000) :][:300], lambda: torch.tensor(1), lambda: flat]
    module = {f"é.{n}.weight": generator.choice(rare if n % 333 == 332 else kinds)() for n in range(3000)}
    tree = {"module": module, "shapes": {name: tensor.shape for name, tensor in module.items()}}
    torch.save(tree | {"versions": {str(n): {"version": n % 3} for n in range(2500)}}, tmp_path / "model.pt")
    counts, read_value = [], items.ItemReader._read_value
    monkeypatch.setattr(items.ItemReader, "_read_value", lambda *a: counts.append(found := read_value(*a)) or found)

    def root():
        with Store().reader() as reader:
            return comparable(TorchFiles(reader, verbatim).open(Store().file(str(tmp_path / "model.pt"))).root)

    quick = root()
    assert {type(found[0]) for found in counts if found} == (
        {Opaque, items._Rebuild, pickling.Unshared} if verbatim else {StoredTensor, tuple, dict}
    )
    monkeypatch.setattr(archive, "_LARGE_PICKLE", 1 << 30)
    assert quick == root()


def test_model_files_with_the_first_ones_pickle_are_left_to_verify(tmp_path, monkeypatch):
    monkeypatch.setattr(archive, "_LARGE_PICKLE", 1000)
    model = Model.of_experts(30)
    write_deepspeed(tmp_path, model, 3, 10)
    checkpoint, name = ckptsvc.open(tmp_path), list(model.shapes)[7]
    assert checkpoint.summary().not_checked == "9 model files with the same pickle as the first"
    assert (checkpoint.read(name).ravel() == model.values(name)).all()
    last, other = (tmp_path / "global_step3" / f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt" for rank in (8, 1))
    sound = last.read_bytes()

    last.write_bytes(sound.replace(b"input_layernorm", b"input_layernorn"))
    assert [finding.file for finding in ckptsvc.verify(tmp_path).findings] == [last.name]

    def from_another_step():
        torch.save(torch.load(other, map_location="cpu") | {"global_steps": 4}, last)

    for spoil in (
        from_another_step,
        lambda: last.write_bytes(sound[:-1]),
        lambda: last.write_bytes(other.read_bytes()),
    ):
        spoil()
        with pytest.raises(ckptsvc.DamagedCheckpoint, match=last.name):
            ckptsvc.open(tmp_path)


@pytest.mark.parametrize("own_state", [lambda _: 7, int, "cuda:{}".format, lambda rank: torch.tensor([rank, 1])])
def test_resharding_shares_a_pickle_only_between_ranks_with_nothing_of_their_own(tmp_path, monkeypatch, own_state):
    write_deepspeed(tmp_path / "run", Model.of_experts(5), 3, 2)
    name = "global_step3/zero_pp_rank_{}_mp_rank_00_model_states.pt".format
    for rank in range(2):
        tree = torch.load(tmp_path / "run" / name(rank), map_location="cpu") | {"own": own_state(rank)}
        with monkeypatch.context() as patch:
            patch.setattr(torch.serialization, "location_tag", lambda _, rank=rank: f"cuda:{rank}")
            torch.save(tree, tmp_path / "run" / name(rank))
    ckptsvc.reshard(tmp_path / "run", tmp_path / "out", world_size=4)
    found = [torch.load(tmp_path / "out" / name(rank), weights_only=False) for rank in range(4)]
    assert [repr(tree["own"]) for tree in found] == [repr(own_state(rank % 2)) for rank in range(4)]
    assert all(len(tree["module"]) == 5 for tree in found)


def test_large_client_state_comes_through_a_reshard_unchanged_and_unshared(tmp_path):
    write_deepspeed(tmp_path / "run", Model.of_experts(3), 2, 2)
    path = "global_step3/mp_rank_00_model_states.pt"
    tensors = {f"t{n}": torch.full((2, 3), float(n)).T for n in range(1500)}
    client = {
        "tensors": tensors,
        "shapes": {f"s{n}": torch.Size((n % 3, 2)) for n in range(1500)},
        "versions": {f"v{n}": {"version": n % 2} for n in range(1500)},
    }
    torch.save(torch.load(tmp_path / "run" / path, weights_only=False) | client, tmp_path / "run" / path)
    ckptsvc.reshard(tmp_path / "run", tmp_path / "out", world_size=3, fsync=False)
    found = torch.load(tmp_path / "out" / path, weights_only=False)
    assert (found["shapes"], found["versions"]) == (client["shapes"], client["versions"])
    assert len(set(map(id, found["versions"].values()))) == 1500
    assert {name: (t.tolist(), t.stride()) for name, t in found["tensors"].items()} == {
        name: (t.tolist(), t.stride()) for name, t in tensors.items()
    }
