"""Runs, meshes and file names, as `ls`, `inspect`, `stats` and `verify` report them."""

import json
import math
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

import ckptsvc
from tests.support.cases import FIXTURES, Case
from tests.support.planting import plant_in_shard

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def save_dcp(folder, step, scale=1.0):
    dcp.save({"model": {"w": torch.ones(2) * scale}, "step": step}, checkpoint_id=folder)


def test_ls(tmp_path, cli):
    shutil.copytree(Case.named("autotp-z2").run, tmp_path / "tp")
    for step in (10, 9):
        (tmp_path / "plain" / f"checkpoint-{step}").mkdir(parents=True)
        save_file({"w": torch.ones(3)}, tmp_path / "plain" / f"checkpoint-{step}" / "model.safetensors")
    (tmp_path / "plain" / "checkpoint-10" / "model.safetensors").write_bytes(b"")
    (tmp_path / "other").mkdir()
    save_file({"w": torch.ones(3)}, tmp_path / "other" / "mine.safetensors")
    listed = json.loads(cli("ls", tmp_path, "--json").stdout)
    found = [
        (run["name"], step["step"], step["format"], step["code"]) for run in listed["runs"] for step in run["steps"]
    ]
    assert found == [
        ("plain", 9, "safetensors", None),
        ("plain", 10, "safetensors", "file_empty"),
        ("tp", 3, "deepspeed", None),
    ]
    assert listed["runs"][0]["steps"][0]["size"] == (tmp_path / "plain/checkpoint-9/model.safetensors").stat().st_size
    outcome = cli("ls", tmp_path)
    assert (outcome.status, len(outcome.stdout.splitlines())) == (0, 4)
    assert "mine.safetensors is left out" in outcome.stderr
    assert list(ckptsvc.open(listed["left_out"][0]["path"])) == ["w"]


def test_ls_of_a_folder_without_checkpoints(tmp_path, cli):
    assert "holds no checkpoint" in cli("ls", tmp_path).stderr
    assert "does not exist" in cli("ls", tmp_path / "absent").stderr


@pytest.mark.parametrize(
    ("names", "runs"),
    [
        ("llama qwen", 2),
        ("seed_1 seed_2", 2),
        ("llama_step1 qwen_step2", 2),
        ("llama_final qwen_final", 2),
        ("step-1 step-2", 1),
        ("model_100 model_200", 1),
        ("llama-epoch=1 last", 1),
    ],
)
def test_folders_side_by_side_are_one_run_only_if_their_names_say_so(names, runs, tmp_path):
    for step, name in enumerate(names.split(), 1):
        save_dcp(tmp_path / name, step, scale=100.0**step)
    assert len(ckptsvc.ls(tmp_path).runs) == runs
    if runs == 1:
        assert [jump.step for jump in ckptsvc.stats_over_steps(tmp_path).jumps] == [2]
    else:
        with pytest.raises(ckptsvc.NotFound, match="steps of one run"):
            ckptsvc.stats_over_steps(tmp_path)


@pytest.mark.parametrize(("name", "count"), [("nvme-z3", 1), ("dcp-tp-accelerate", 2)])
def test_files_are_named_by_their_path_from_the_step(name, count):
    case = Case.named(name)
    checkpoint = ckptsvc.open(case.run)
    parameter = max(checkpoint.parameters(), key=lambda row: len(row.states) * math.prod(row.shape)).name
    fragments = checkpoint.describe(parameter).fragments
    files = {state: {fragment.file for fragment in fragments[state]} for state in fragments}
    assert len(files["exp_avg"]) >= count
    every = [f for row in checkpoint.parameters() for f in checkpoint.describe(row.name).fragments["weight"]]
    assert len({(f.file, f.rank) for f in every}) == len({f.file for f in every}) > 1
    assert files["weight"].isdisjoint(files["exp_avg"])
    first = fragments["exp_avg"][0]
    with open(f"{checkpoint.path}/{first.file}", "rb") as file:
        file.seek(first.offset)
        assert file.read(4) == checkpoint.read(parameter, "exp_avg").tobytes()[:4]


def test_verify_tells_accelerates_two_folders_apart(copy_of):
    case = copy_of("dcp-tp-accelerate")
    (case.run / "checkpoint-3" / "optimizer_0" / "__1_0.distcp").unlink()
    assert [finding.file for finding in ckptsvc.verify(case.run).findings] == ["../optimizer_0/__1_0.distcp"]


@pytest.mark.parametrize(
    ("case", "mesh"),
    [
        ("checkpoints/autotp-z2", {"data": 2, "tensor": 2}),
        ("checkpoints/pipe-tp-z1", {"pipeline": 2, "data": 1, "tensor": 2}),
        ("trainers/megatron-tp2-pp2", {"pipeline": 2, "data": 1, "tensor": 2}),
        ("trainers/megatron-legacy-tp2", {"data": 1, "tensor": 2}),
        ("trainers/verl-fsdp2-hybrid", {"ddp": 2, "fsdp": 2}),
    ],
)
def test_the_mesh_and_each_fragments_place_in_it(case, mesh, cli):
    checkpoint = ckptsvc.open(Case(FIXTURES / case).run)
    assert (checkpoint.summary().mesh, checkpoint.summary().rank_count) == (mesh, math.prod(mesh.values()))
    places = [f.place for name in checkpoint for f in checkpoint.describe(name).fragments["weight"]]
    for axis in mesh.keys() & {"pipeline", "tensor", "fsdp"}:
        assert {place[axis] for place in places if axis in place} == set(range(mesh[axis]))
    assert f"{math.prod(mesh.values())} ranks" in cli("inspect", checkpoint.path).stdout


def test_a_nan_is_reported_on_the_rank_that_holds_it(copy_of, cli):
    case, name = copy_of("z3-fp32"), "head.weight"
    last = ckptsvc.open(case.run).describe(name).fragments["weight"][-1]
    plant_in_shard(case, name, 0, 1e9)
    plant_in_shard(case, name, last.start, math.nan)
    (row,) = ckptsvc.stats(case.run, include=name, states="weight").tensors
    assert (row.peak_rank, row.non_finite_rank, row.non_finite_index) == (0, last.rank, last.start)
    assert last.rank > 0
