"""Steps from which a user has deleted files to save space, and what else a Trainer's folder holds."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

import ckptsvc
from tests.support.cases import FIXTURES, Case, assert_same_tensors, load_export
from tests.support.synthetic import write_run

SHAPES = [{"w": (50, 3)}]


def delete_optimizer_files(folder):
    for path in list(folder.rglob("*zero_pp_rank*optim_states.pt")):
        path.unlink()


def test_without_optimizer_files_the_16_bit_weights_are_offered(refusal, cli, out):
    case = Case(FIXTURES / "faults" / "z2-optimizer-files-deleted")
    assert "--allow-missing" in refusal(case.run)
    assert "optimizer files are missing" in refusal(case.run, "--allow-missing", "--optimizer")
    assert "not from the fp32 masters" in cli("convert", case.run, out, "--allow-missing").stderr
    assert_same_tensors(load_export(out), case.weights)
    assert ckptsvc.verify(case.run).verdict == "faulty"


@pytest.mark.parametrize("name", ["z1-frozen", "z2-bf16-everything", "z2-fp16", "autotp-z2", "z2-moe", "moe-tp-z1"])
def test_every_layout_of_stages_1_and_2(name, copy_of, out):
    case = copy_of(name)
    precision = ckptsvc.open(case.run).summary().precision
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}[precision]
    trained = {row.name for row in ckptsvc.open(case.run).parameters() if row.kind == "trainable"}
    delete_optimizer_files(case.run)
    ckptsvc.convert(case.run, out, allow_missing=True)
    rounded = {name: value.to(dtype).float() if name in trained else value for name, value in case.weights.items()}
    assert_same_tensors(load_export(out), rounded)


@pytest.mark.parametrize("name", ["z3-bf16-everything", "pipe-z1"])
def test_stage_3_and_tied_pipelines_need_their_optimizer_files(name, copy_of, refusal):
    case = copy_of(name)
    delete_optimizer_files(case.run)
    assert "optim_states.pt (rank 0)" in refusal(case.run, "--allow-missing")


def test_a_complete_step_comes_before_one_without_optimizer_files(tmp_path, out):
    for step in (1, 2):
        write_run(tmp_path / "run", SHAPES, 2, 2, step=step)
    (tmp_path / "run" / "latest").unlink()
    delete_optimizer_files(tmp_path / "run" / "global_step2")
    assert ckptsvc.convert(tmp_path / "run", out, allow_missing=True).step == 1
    delete_optimizer_files(tmp_path / "run")
    assert ckptsvc.convert(tmp_path / "run", out, allow_missing=True, overwrite=True).step == 2


@pytest.fixture
def output(tmp_path):
    for step in (4, 6):
        save = tmp_path / "output" / f"checkpoint-{step}"
        write_run(save, SHAPES, 2, 2, step=step)
        save_file({"w": torch.full((50, 3), float(step))}, save / "model.safetensors")
    return tmp_path / "output"


def test_a_step_pruned_to_its_model_file(output):
    shutil.rmtree(output / "checkpoint-4" / "global_step4")
    for checkpoint in (ckptsvc.open(output / "checkpoint-4"), ckptsvc.open(output, step=4)):
        assert checkpoint.read("w")[0, 0] == 4
        assert "global_step4', which is not there" in checkpoint.summary().warnings[0]
    assert ckptsvc.open(output).step == 6
    shutil.rmtree(output / "checkpoint-6" / "global_step6")
    assert ckptsvc.open(output).read("w")[0, 0] == 6


def test_stage_3_placeholders_do_not_pass_for_a_pruned_step(output, refusal):
    shutil.rmtree(output / "checkpoint-4" / "global_step4")
    save_file({"w": torch.empty(0)}, output / "checkpoint-4" / "model.safetensors")
    assert "empty tensors of stage 3" in refusal(output / "checkpoint-4")


def test_the_trainers_best_step_and_final_model_are_mentioned(output, cli, out):
    state = {"best_model_checkpoint": "runs/elsewhere/checkpoint-4", "global_step": 6}
    (output / "checkpoint-6" / "trainer_state.json").write_text(json.dumps(state))
    save_file({"w": torch.full((50, 3), 9.0)}, output / "model.safetensors")
    warnings = cli("convert", output, out).stderr
    assert "best step is checkpoint-4. To read that one, give --tag checkpoint-4" in warnings
    assert str(output / "model.safetensors") in warnings
    assert ckptsvc.open(output, tag="checkpoint-4").step == 4
    assert ckptsvc.open(output / "model.safetensors").read("w")[0, 0] == 9
    assert ckptsvc.open(output, step=6).summary().warnings == []
