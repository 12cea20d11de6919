"""Models that torch.save wrote whole, and the optimizer file that the Trainer saves beside a model."""

import os
import shutil
from itertools import pairwise

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import ckptsvc
from tests.support.cases import FIXTURES, Case, assert_export_is, assert_same_tensors, load_export


@pytest.fixture
def real(tmp_path):
    return lambda name: Case(shutil.copytree(FIXTURES / "trainers" / name, tmp_path / name))


def trained(groups=lambda model: model.parameters(), widths=(3, 4, 4, 4)):
    model = nn.Sequential(*(nn.Linear(*pair) for pair in pairwise(widths)), nn.BatchNorm1d(4, affine=False))
    optimizer = torch.optim.AdamW(groups(model))
    model(torch.randn(5, 3)).exp().sum().backward()
    optimizer.step()
    return model, optimizer


def truth_of(model, optimizer):
    states = ((name, optimizer.state.get(parameter, {})) for name, parameter in model.named_parameters())
    moments = {f"{name}::{key}": state[key] for name, state in states for key in state if key != "step"}
    return dict(model.state_dict()) | moments


@pytest.mark.parametrize("name", ["nanogpt", "lightning-plain", "hf-trainer-fsdp2-full"])
def test_real_checkpoints_give_their_weights_and_moments(name, out):
    case = Case(FIXTURES / "trainers" / name)
    prefix = "_orig_mod." if name == "nanogpt" else None
    assert ckptsvc.convert(case.run, out, optimizer=True, strip_prefix=prefix).step == 3
    assert_export_is(out, case.truth)
    assert ckptsvc.verify(case.run).verdict == "intact"


def test_the_trainers_fsdp_model_file_has_the_optimizer_too(out):
    case = Case(FIXTURES / "trainers" / "hf-trainer-fsdp2-full")
    ckptsvc.convert(case.run / "checkpoint-3" / "pytorch_model_fsdp.bin", out, optimizer=True)
    assert_export_is(out, case.truth)


def test_moments_that_the_trainer_overwrote_are_refused(refusal, out):
    """FSDP1 on CPU ranks saved exp_avg_sq under both names."""
    case = Case(FIXTURES / "trainers" / "hf-trainer-fsdp1-full")
    assert "are the same bytes" in refusal(case.run, "--optimizer")
    ckptsvc.convert(case.run, out)
    assert_same_tensors(load_export(out), case.weights)


def test_nanogpts_arguments_and_tie():
    checkpoint = ckptsvc.open(FIXTURES / "trainers" / "nanogpt" / "checkpoint" / "ckpt.pt")
    assert checkpoint._catalog.training.model_settings["n_head"] == 4
    assert checkpoint.describe("_orig_mod.lm_head.weight").tied_to == "_orig_mod.transformer.wte.weight"


@pytest.mark.parametrize("has_index", [True, False])
def test_numbered_shards(has_index, real, refusal, out):
    case = real("hf-bin-sharded")
    if not has_index:
        (case.run / "pytorch_model.bin.index.json").unlink()
    first, second, _ = shards = sorted(case.run.glob("*.bin"))
    for path in shards:
        saved = path.read_bytes()
        os.truncate(path, len(saved) // 2)
        assert path.name in refusal(case.run)
        path.unlink()
        assert path.name in refusal(case.run)
        path.write_bytes(saved)
    ckptsvc.convert(second, out, dtype="bf16")
    assert_same_tensors(load_export(out), {name: weight.bfloat16() for name, weight in case.weights.items()})
    shutil.copy(first, second)
    assert second.name in refusal(case.run, "--overwrite")


GROUPS = {
    "one group": lambda model: model.parameters(),
    "with names": lambda model: reversed(list(model.named_parameters())),
    "by dimensions": lambda model: [{"params": [p for p in model.parameters() if p.dim() == n]} for n in (2, 1)],
    "a frozen layer": lambda model: (model[1].requires_grad_(False), model.parameters())[1],
}


@pytest.mark.parametrize("groups", GROUPS)
@pytest.mark.parametrize("zipped", [True, False])
def test_a_scripts_own_dict(groups, zipped, tmp_path, out):
    model, optimizer = trained(GROUPS[groups])
    saved = {"epoch": 1, "net": model.state_dict(), "opt": optimizer.state_dict()}
    torch.save(saved, tmp_path / "saved.pth", _use_new_zipfile_serialization=zipped)
    ckptsvc.convert(tmp_path / "saved.pth", out, optimizer=True)
    assert_export_is(out, truth_of(model, optimizer))


@pytest.mark.parametrize(
    "groups",
    [
        lambda model: [{"params": layer.parameters()} for layer in reversed(model[:3])],
        lambda model: model[2].parameters(),
        lambda model: reversed(list(model.parameters())),
    ],
)
def test_positions_that_the_shapes_do_not_settle_are_refused(groups, tmp_path, refusal, out):
    model, optimizer = trained(groups)
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "saved.pt")
    assert "saved by position" in refusal(tmp_path / "saved.pt", "--optimizer")
    ckptsvc.convert(tmp_path / "saved.pt", out)
    assert_same_tensors(load_export(out), model.state_dict())


def test_the_optimizer_is_not_given_to_an_ema(tmp_path, refusal):
    (model, optimizer), (ema, _) = trained(), trained()
    path = tmp_path / "saved.pt"
    torch.save({"ema": ema.state_dict(), "model": model.state_dict(), "optimizer": optimizer.state_dict()}, path)
    assert "exp_avg" in ckptsvc.open(path).state("0.weight")
    assert ckptsvc.open(path, key="ema").read("0.weight").tolist() == ema[0].weight.tolist()
    assert "goes with 'model'" in refusal(path, "--key", "ema", "--optimizer")


def test_files_in_one_folder_are_steps(tmp_path):
    for name, step in (("epoch=1-step=9.ckpt", 9), ("epoch=2-step=10.ckpt", 10), ("last.ckpt", 12)):
        torch.save({"global_step": step, "state_dict": {"w": torch.ones(2)}}, tmp_path / name)
    assert ckptsvc.open(tmp_path).path == str(tmp_path / "last.ckpt")
    assert ckptsvc.open(tmp_path, step=10).path == str(tmp_path / "epoch=2-step=10.ckpt")


def test_files_of_several_models_need_a_key(tmp_path, refusal):
    (run := tmp_path / "run").mkdir()
    for name in ("generator", "discriminator"):
        torch.save({name: torch.ones(2)}, run / f"{name}.pt")
    assert "--key discriminator.pt, --key generator.pt" in refusal(run)
    assert list(ckptsvc.open(run, key="generator")) == ["generator"]


@pytest.mark.parametrize("stray", ["notes.pt", "pytorch_model.bin", "checkpoint-9/model.pt"])
def test_a_torch_file_does_not_hide_a_run_of_safetensors(stray, tmp_path):
    for step in (5, 9):
        (tmp_path / f"checkpoint-{step}").mkdir()
    save_file({"w": torch.ones(2)}, tmp_path / "checkpoint-5" / "model.safetensors")
    torch.save({"w": torch.zeros(2)}, tmp_path / stray)
    assert (ckptsvc.open(tmp_path).path, ckptsvc.open(tmp_path).step) == (str(tmp_path / "checkpoint-5"), 5)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_nothing_in_the_file_is_run(tmp_path, out):
    torch.save({"state_dict": {"w": torch.ones(2)}, "hyper_parameters": Trap(tmp_path / "sprung")}, tmp_path / "a.ckpt")
    ckptsvc.convert(tmp_path / "a.ckpt", out)
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize(
    ("name", "saved", "complaint"),
    [
        ("model.pt", nn.Linear(2, 2), "save its state_dict()"),
        ("model.pt", torch.ones(2), "holds no state dict"),
        ("model.pt", {"epoch": 3}, "holds no model"),
        ("model_rank0.pt", {"w": torch.ones(2)}, "one rank's torch.save file"),
    ],
)
def test_a_file_without_a_whole_state_dict(name, saved, complaint, tmp_path, refusal):
    torch.save(saved, tmp_path / name)
    assert complaint in refusal(tmp_path / name)


def test_a_cut_optimizer_file_is_named_and_leaves_the_weights(real, refusal, out):
    case = real("hf-trainer-fsdp2-full")
    os.truncate(case.run / "checkpoint-3" / "optimizer.bin", 5000)
    assert "optimizer.bin" in refusal(case.run, "--optimizer")
    assert [(f.severity, f.file) for f in ckptsvc.verify(case.run).findings] == [("fault", "optimizer.bin")]
    assert ckptsvc.convert(case.run, out).warnings == []


def test_the_optimizer_file_of_another_model_is_refused(real, refusal):
    case = real("hf-trainer-fsdp2-full")
    torch.save(trained(GROUPS["with names"])[1].state_dict(), case.run / "checkpoint-3" / "optimizer.bin")
    assert "the model beside it has no" in refusal(case.run, "--optimizer")
