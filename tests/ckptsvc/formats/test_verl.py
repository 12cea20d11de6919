"""verl's per-rank files: real ones against their live optimizers' values, and written ones for other meshes."""

import json
import os
import shutil

import pytest
import torch

import ckptsvc
from tests.support.cases import FIXTURES, Case, assert_export_is, assert_same_tensors, load_export
from tests.support.deepspeed_writer import run_ranks
from tests.support.processes import ROOT

REAL = sorted(path.name for path in (FIXTURES / "trainers").glob("verl*"))
MESHES = {
    "empty-shards": {"sizes": {"width": 5, "inner": 2, "layers": 11}},
    "tp2": {"tp": 2, "sizes": {"inner": 10}},
    "columns": {"columns": True, "sizes": {"width": 8}},
    "fsdp1-12-layers": {"fsdp": 1, "sizes": {"layers": 12}},
    "fsdp1-hybrid-orig": {"fsdp": 1, "replicas": 2, "use_orig_params": True},
    "fsdp1-other-wrapping": {"fsdp": 1, "wrap": "linear"},
    "later": {"fsdp": 1, "replicas": 2, "use_orig_params": True, "steps": 4},
}


@pytest.fixture
def real(tmp_path):
    def copy(name):
        case = Case(shutil.copytree(FIXTURES / "trainers" / name, tmp_path / name))
        return case, case.run / "global_step_3" / "actor"

    return copy


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("verl")
    run_ranks(ROOT / "tests" / "support" / "verl_writer.py", [folder, json.dumps(MESHES)], world_size=4)
    return folder


@pytest.mark.parametrize("name", REAL)
def test_real_checkpoints_give_their_weights_and_moments(name, out):
    case = Case(FIXTURES / "trainers" / name)
    report = ckptsvc.convert(case.run, out, optimizer=True, fsync=False)
    assert (report.step, report.unchecked_bytes) == (3, 0)
    assert_export_is(out, case.truth)
    assert (out / "config.json").exists()
    assert ckptsvc.verify(case.run).verdict == "intact"
    assert sum(row.tied_to is not None for row in ckptsvc.open(case.run).parameters()) == case.about["tied"]


@pytest.mark.parametrize("mesh", [name for name in MESHES if "wrap" not in name])
def test_other_meshes(mesh, written, out):
    case = Case(written / mesh)
    assert ckptsvc.convert(case.run, out, optimizer=True, fsync=False).warnings == []
    assert_export_is(out, case.truth)


def test_an_unknown_wrapping_gives_the_weights_alone(written, refusal, out):
    case = Case(written / "fsdp1-other-wrapping")
    assert "saved by position" in refusal(case.run, "--optimizer")
    ckptsvc.convert(case.run, out)
    assert_same_tensors(load_export(out), case.weights)


@pytest.mark.parametrize("part", ["model", "optim"])
def test_a_file_of_another_step_is_named(part, written, tmp_path, refusal):
    step = shutil.copytree(written / "fsdp1-hybrid-orig/checkpoint/global_step_3/actor", tmp_path / "actor")
    name = f"{part}_world_size_4_rank_3.pt"
    shutil.copy(written / "later/checkpoint/global_step_4/actor" / name, step)
    assert refusal(step, "--optimizer").startswith(f"error: {step / name} (rank 3) is from another save")


@pytest.mark.parametrize("name", ["verl-fsdp1", "verl-fsdp2", "verl-fsdp1-hybrid"])
def test_the_weights_file_is_the_same_with_and_without_the_optimizer(name, tmp_path):
    for optimizer in (False, True):
        ckptsvc.convert(FIXTURES / "trainers" / name / "checkpoint", tmp_path / str(optimizer), optimizer=optimizer)
    assert (tmp_path / "True/model.safetensors").read_bytes() == (tmp_path / "False/model.safetensors").read_bytes()


def test_the_key_picks_the_role(real, refusal):
    case, actor = real("verl-fsdp2")
    critic = shutil.copytree(real("verl-fsdp1-hybrid")[1], actor.with_name("critic"))
    assert "--key actor, --key critic" in refusal(case.run)
    for source in (case.run, actor.parent):
        assert [ckptsvc.open(source, key=key).path for key in ("actor", "critic")] == [str(actor), str(critic)]


def test_a_supervised_run_has_no_role_folder(real):
    case, actor = real("verl-fsdp2")
    actor.rename(case.run / "global_step_20")
    (case.run / "latest_checkpointed_iteration.txt").write_text("20")
    assert ckptsvc.open(case.run).step == 20


def test_each_lost_or_cut_file_is_named(real, refusal):
    case, actor = real("verl-fsdp1")
    for path in sorted(actor.glob("*.pt")):
        saved = path.read_bytes()
        os.truncate(path, len(saved) // 2)
        assert path.name in refusal(case.run)
        assert [finding.file for finding in ckptsvc.verify(case.run).findings] == [path.name]
        path.unlink()
        assert path.name in refusal(case.run)
        path.write_bytes(saved)


def test_the_weights_do_not_need_every_optimizer_file(real, out):
    case, actor = real("verl-fsdp2")
    (actor / "optim_world_size_3_rank_1.pt").unlink()
    assert "optim_world_size_3_rank_1.pt" in ckptsvc.convert(case.run, out, allow_missing=True).warnings[0]
    assert_same_tensors(load_export(out), case.weights)


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("verl-fsdp2", "model_world_size_3_rank_{}.pt"),
        ("verl-fsdp2", "optim_world_size_3_rank_{}.pt"),
        ("verl-fsdp1-hybrid", "model_world_size_4_rank_{}.pt"),
        ("verl-fsdp1-shardedtensor", "model_world_size_2_rank_{}.pt"),
    ],
)
def test_a_copy_of_another_ranks_file_is_named(name, pattern, real, refusal):
    case, actor = real(name)
    shutil.copy(actor / pattern.format(0), actor / pattern.format(1))
    assert f"{pattern.format(1)} (rank 1) was written by rank 0" in refusal(case.run, "--optimizer")


def test_a_file_of_another_model_is_named(real, refusal):
    case, actor = real("verl-fsdp2")
    torch.save({"weight": torch.ones(2)}, actor / "model_world_size_3_rank_0.pt")
    assert refusal(case.run).startswith(f"error: {actor}/model_world_size_3_rank_0.pt (rank 0) is from another save")


def test_plain_tensors_that_differ_by_rank_are_not_taken_for_the_model(tmp_path, refusal):
    (step := tmp_path / "actor").mkdir()
    for rank in range(2):
        torch.save({"weight": torch.full((2,), rank * 1.0)}, step / f"model_world_size_2_rank_{rank}.pt")
    assert "differ in their copies of weight" in refusal(step)


def test_a_lora_run_gives_an_adapter_and_a_merged_model(tmp_path, out):
    from peft import PeftModel
    from transformers import AutoConfig, AutoModelForCausalLM

    case = Case(FIXTURES / "trainers" / "verl-fsdp2-lora")
    ckptsvc.convert(case.run, tmp_path / "adapter", adapter=True)
    ckptsvc.convert(case.run, out, merge_lora=True)
    base = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(out))
    frozen = {name: weight for name, weight in case.weights.items() if ".lora_" not in name}
    base.load_state_dict({n.removeprefix("base_model.model.").replace(".base_layer", ""): w for n, w in frozen.items()})
    model = PeftModel.from_pretrained(base, tmp_path / "adapter")
    assert_same_tensors(model.state_dict(), case.weights)
    assert model.base_model.model.model.layers[0].self_attn.q_proj.scaling == {"default": 6 / 3}
    torch.testing.assert_close(load_export(out), dict(model.merge_and_unload().state_dict()))
