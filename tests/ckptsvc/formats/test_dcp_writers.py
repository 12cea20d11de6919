"""torchtitan, and DCP's other writers: zstd, the safetensors serialization and Hugging Face's pieces."""

import json
import os
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch.distributed.checkpoint._extension import ZStandard
from torch.distributed.checkpoint.filesystem import SerializationFormat

import ckptsvc
from tests.support.cases import FIXTURES, Case, assert_export_is, assert_same_tensors, load_export

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
WRITERS = {
    "zstd": {"_extensions": [ZStandard()]},
    "safetensors": {"serialization_format": SerializationFormat.SAFETENSORS},
}


@pytest.fixture
def real(tmp_path):
    return lambda name: Case(shutil.copytree(FIXTURES / "trainers" / name, tmp_path / name))


@pytest.mark.parametrize("name", ["torchtitan0.2-fsdp2-tp2", "torchtitan0.4-fsdp2", "dcp-zstd"])
def test_weights_and_moments(name, out):
    case = Case(FIXTURES / "trainers" / name)
    assert ckptsvc.convert(case.run, out, optimizer=True).step == 3
    assert_export_is(out, case.truth)


@pytest.mark.parametrize(
    "inside",
    [
        "dcp-safetensors/checkpoint",
        "dcp-hf-sharded/checkpoint",
        "dcp-hf-sharded/checkpoint/shard-00002-model-00001-of-00002.safetensors",
    ],
)
def test_weights(inside, out):
    assert ckptsvc.convert(FIXTURES / "trainers" / inside, out).warnings == []
    assert_same_tensors(load_export(out), Case(FIXTURES / "trainers" / inside.partition("/")[0]).weights)


@pytest.mark.parametrize("writer", WRITERS)
def test_large_tensors_beside_plain_values(writer, tmp_path, out):
    model = torch.nn.Linear(1500, 1100)
    optimizer = torch.optim.AdamW(model.named_parameters(), lr=0.25)
    model(torch.randn(2, 1500)).sum().backward()
    optimizer.step()
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    dcp.save(state, storage_writer=dcp.FileSystemWriter(tmp_path / "saved", **WRITERS[writer]))
    ckptsvc.convert(tmp_path / "saved", out, optimizer=True)
    assert_same_tensors(load_export(out), model.state_dict())
    assert torch.equal(load_export(out, "optimizer")["weight.exp_avg"], optimizer.state[model.weight]["exp_avg"])
    checkpoint = ckptsvc.open(tmp_path / "saved")
    for start in (900, 10):
        rows = torch.from_numpy(checkpoint.read("weight", rows=slice(start, start + 5)))
        assert torch.equal(rows, model.weight[start : start + 5])
    assert (checkpoint.state("bias")["step"], checkpoint.state("bias")["hyperparameters"]["lr"]) == (1, 0.25)


def test_a_flipped_bit_in_a_compressed_tensor_is_found(tmp_path, refusal):
    noise = torch.randint(256, (300_000,), dtype=torch.uint8)  # zstd stores it as it is, without a checksum
    dcp.save({"weight": noise}, storage_writer=dcp.FileSystemWriter(tmp_path / "saved", **WRITERS["zstd"]))
    data = bytearray((file := tmp_path / "saved" / "__0_0.distcp").read_bytes())
    data[200_000] ^= 1
    file.write_bytes(data)
    assert "__0_0.distcp (rank 0) is corrupt" in refusal(tmp_path / "saved")
    assert ckptsvc.verify(tmp_path / "saved").verdict == "faulty"


@pytest.mark.parametrize("name", ["dcp-zstd", "dcp-safetensors", "dcp-hf-sharded"])
def test_each_lost_or_cut_file_is_named(name, real, refusal):
    case = real(name)
    for path in sorted(case.run.iterdir()):
        saved = path.read_bytes()
        os.truncate(path, len(saved) - 40)
        assert path.name in refusal(case.run)
        path.unlink()
        assert path.name in refusal(case.run)
        path.write_bytes(saved)


@pytest.mark.parametrize("name", ["dcp-zstd", "dcp-safetensors"])
def test_another_ranks_file_is_named(name, real, refusal):
    case = real(name)
    shutil.copy(case.run / "__0_0.distcp", case.run / "__1_0.distcp")
    assert "__1_0.distcp (rank 1)" in refusal(case.run)


@pytest.mark.parametrize("has_config", [True, False])
def test_a_lost_last_rank_does_not_pass_for_a_smaller_model(has_config, real, refusal):
    case = real("dcp-hf-sharded")
    if has_config:
        shutil.copy(case.folder / "hf" / "config.json", case.run)
    for path in case.run.glob("shard-00003-*"):
        path.unlink()
    assert "from shard-00003-* on, are missing" in refusal(case.run)


def test_pieces_whose_shapes_nothing_confirms_come_with_a_warning(tmp_path):
    for rank in range(2):
        offsets = {"DCP_SHARDING_INFO": json.dumps({"weight": {"saved_offsets": [2 * rank]}})}
        save_file(
            {"weight": torch.full((2,), rank)},
            tmp_path / f"shard-0000{rank + 1}-model-00001-of-00001.safetensors",
            offsets,
        )
    checkpoint = ckptsvc.open(tmp_path)
    assert checkpoint.read("weight").tolist() == [0, 0, 1, 1]
    assert "only if 2 was the number of ranks" in checkpoint.summary().warnings[0]
