"""A checkpoint with several state dicts, models or optimizers gives the right one, or an error with the choices."""

import copy
import random
import re
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch import nn

import ckptsvc
from tests.support.cases import FIXTURES, Case, assert_export_is, assert_same_tensors, load_export
from tests.support.synthetic import write_run

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def case_of(name):
    return Case(FIXTURES / "faults" / name)


def keys_in(message):
    return re.findall(r"key='([^']+)'", str(message))


def test_a_compiled_model_beside_its_ema(out):
    case = case_of("dcp-compiled-and-ema")
    report = ckptsvc.convert(case.run, out, optimizer=True, strip_prefix="_orig_mod")
    assert_export_is(out, case.truth)
    assert keys_in(report.warnings) == ["ema"]


def test_the_ema_is_chosen_by_its_key_and_has_no_optimizer_state(cli, refusal, out):
    case = case_of("dcp-ema-unreachable")
    assert "--key model" in refusal(case.run, "--key", "ema", "--optimizer")
    assert "--key model, --key ema" in refusal(case.run, "--key", "emma")
    assert cli("convert", case.run, out, "--key", "ema").stderr == ""
    assert_same_tensors(load_export(out), case.weights)
    assert ckptsvc.open(case.run, key="ema").step == ckptsvc.open(case.run).step == 3


def test_a_teacher_never_gets_the_students_moments(refusal, out):
    case = case_of("dcp-teacher-student")
    assert "--key student" in refusal(case.run, "--optimizer")
    assert "--key student" in refusal(case.run, "--optimizer", "--key", "model")
    ckptsvc.convert(case.run, out)
    assert_same_tensors(load_export(out), case.weights)
    assert "exp_avg" in ckptsvc.open(case.run, key="student").state("a.weight")


def test_a_discriminator_has_its_own_optimizer(out):
    case = case_of("dcp-model-and-discriminator")
    ckptsvc.convert(case.run, out, optimizer=True)
    assert_export_is(out, case.truth)
    discriminator = ckptsvc.open(case.run, key="discriminator")
    assert list(discriminator) == ["0.weight", "0.bias"]
    assert [group.parameter_count for group in discriminator.summary().groups] == [2]


def test_dora_under_its_saved_names(out):
    case = case_of("dcp-dora-accelerate")
    ckptsvc.convert(case.run, out, adapter=True, optimizer=True)
    assert_same_tensors(load_export(out, "adapter_model"), case.weights)
    assert len(load_export(out, "optimizer")) == 6


@pytest.mark.parametrize("inside", ["", "checkpoint-3"])
def test_accelerates_two_models_are_not_two_steps(inside, tmp_path, refusal, out):
    case, run = case_of("accelerate-two-models"), tmp_path / "run"
    shutil.copytree(case.run, run / inside)
    assert "--key pytorch_model_fsdp_0, --key pytorch_model_fsdp_1" in refusal(run)
    assert "--key pytorch_model_fsdp_1" in refusal(run, "--step", 3)
    for options in ({"key": "pytorch_model_fsdp_0"}, {"key": "0", "step": 3}, {"tag": "pytorch_model_fsdp_0"}):
        ckptsvc.convert(run, out, optimizer=True, overwrite=True, **options)
        assert_export_is(out, case.truth)
    assert ckptsvc.open(run, key="1").path == str(run / inside / "pytorch_model_fsdp_1")
    assert len(ckptsvc.verify_run(run).steps) == 2
    with pytest.raises(ckptsvc.NotFound, match="several models"):
        ckptsvc.stats_over_steps(run)


def test_accelerates_two_deepspeed_engines_whose_latest_names_the_second(tmp_path, refusal, out):
    truths = {}
    for seed, tag in enumerate(("pytorch_model", "pytorch_model_1")):
        truths[tag] = write_run(tmp_path / "run", [{"w": (5, 3)}], 2, 2, seed=seed)
        (tmp_path / "run" / "global_step3").rename(tmp_path / "run" / tag)
        (tmp_path / "run" / "latest").write_text(tag)
    assert "--key pytorch_model, --key pytorch_model_1" in refusal(tmp_path / "run")
    for tag, truth in truths.items():
        ckptsvc.convert(tmp_path / "run", out, key=tag, optimizer=True, overwrite=True)
        assert_export_is(out, truth)


def test_a_folder_for_each_dict_of_a_step(tmp_path):
    for step in (9, 10):
        for offset, name in enumerate(("model", "ema", "optim")):
            dcp.save({"w": torch.full((2,), step + offset / 10)}, checkpoint_id=tmp_path / f"step_{step}" / name)
    assert ckptsvc.open(tmp_path).read("w")[0] == 10
    assert keys_in(ckptsvc.open(tmp_path).summary().warnings) == ["ema"]
    assert ckptsvc.open(tmp_path, key="ema", step=9).read("w")[0] == pytest.approx(9.1)


def test_accelerates_second_safetensors_model(tmp_path):
    save_file({"w": torch.zeros(2)}, tmp_path / "model.safetensors")
    save_file({"w": torch.ones(2)}, tmp_path / "model_1.safetensors")
    assert keys_in(ckptsvc.open(tmp_path).summary().warnings) == ["model_1"]
    assert ckptsvc.open(tmp_path, key="model_1").read("w")[0] == 1


@pytest.mark.parametrize("stage", [2, 3])
def test_an_ema_in_deepspeeds_client_state(stage, tmp_path, refusal, out):
    ema = {"w": torch.randn(5, 3)}
    state = {"ema": ema, "shard": {"w": torch.empty(0)}}
    write_run(tmp_path / "run", [{"w": (5, 3)}], 2, stage, client_state=state)
    assert "--key ema" in refusal(tmp_path / "run", "--key", "average")
    if stage == 3:
        assert "only rank 0's part" in refusal(tmp_path / "run", "--key", "shard")
    assert ckptsvc.convert(tmp_path / "run", out, key="ema").unchecked_bytes == 0
    assert_same_tensors(load_export(out), ema)


def test_a_key_that_names_a_submodule_is_told_how_to_select_it(tmp_path, refusal):
    write_run(tmp_path / "run", [{"net.w": (2,), "ema.w": (2,)}], 1, 2)
    assert "--include 'ema.*' with --strip-prefix ema" in refusal(tmp_path / "run", "--key", "ema")


WRAPPERS = ["", "", "_orig_mod.", "module.", "module._orig_mod.", "_fsdp_wrapped_module."]


class Trained:
    """A small model after one step of Adam, with its state as `get_state_dict` names it."""

    def __init__(self, rng, width):
        self.model = nn.Sequential(nn.Linear(width, width), nn.Linear(width, width))
        if rng.random() < 0.3:
            self.model[1].weight = self.model[0].weight
        self.model.register_buffer("seen", torch.randn(2))
        optimizer = torch.optim.Adam(self.model.parameters())
        self.model(torch.randn(3, width)).square().sum().backward()
        optimizer.step()
        self.states = {name: optimizer.state[value] for name, value in self.model.named_parameters()}
        self.wrapper, self.inner = rng.choice(WRAPPERS), rng.choice(["", "._checkpoint_wrapped_module"])

    def saved_name(self, name):
        return self.wrapper + name.replace("1.", f"1{self.inner}.")

    def weights(self):
        return {self.saved_name(name): value.clone() for name, value in self.model.state_dict().items()}

    def optimizer(self, rng):
        prefix = rng.choice(["", self.wrapper])
        state = {prefix + name: copy.deepcopy(value) for name, value in self.states.items()}
        return {"state": state, "param_groups": [{"lr": 0.1, "params": list(state)}]}


def random_checkpoint(rng):
    """The dict to save, and by key the model that each state dict is and whether an optimizer of its own was saved."""
    saved, models = {}, {}
    trainable = rng.sample(["model", "student", "generator", "critic", "net"], rng.randint(1, 3))
    for key in trainable + rng.sample(["ema", "teacher", "ref_model"], rng.randint(0, 2)):
        model = Trained(rng, rng.choice([3, 3, 4]))
        has_optimizer = key in trainable and rng.random() < 0.7
        # Beside a student, any other model is a teacher, or has an optimizer that is named after it.
        may_be_plain = key == "student" or "student" not in trainable
        name = rng.choice(["optimizer", "opt", f"{key}_optimizer"] if may_be_plain else [f"{key}_optimizer"])
        if has_optimizer := has_optimizer and name not in saved:
            saved[name] = model.optimizer(rng)
        saved[key], models[key] = model.weights(), (model, name if has_optimizer else None)
    saved = dict(rng.sample(list(saved.items()), len(saved)))
    return ({"app": saved}, "app.", models) if rng.random() < 0.2 else (saved, "", models)


def assert_is_model(checkpoint, model, optimizer_name, prefix=""):
    for name, value in model.weights().items():
        assert torch.equal(torch.from_numpy(checkpoint.read(prefix + name)), value)
    rows = {row.name: row for row in checkpoint.parameters()}
    for name, state in model.states.items():
        if "exp_avg" in rows[name := prefix + model.saved_name(name)].states:
            assert optimizer_name is not None
            assert torch.equal(torch.from_numpy(checkpoint.read(name, "exp_avg")), state["exp_avg"])
        else:
            assert optimizer_name is None or checkpoint.summary().optimizer_problem


@pytest.mark.parametrize("seed", range(120))
def test_each_reading_of_a_random_checkpoint_is_right_or_refused(seed, tmp_path):
    torch.manual_seed(seed)
    saved, root, models = random_checkpoint(random.Random(seed))
    dcp.save(saved, checkpoint_id=tmp_path)
    for key, (model, optimizer_name) in models.items():
        chosen = ckptsvc.open(tmp_path, key=key)
        assert list(chosen) == list(model.weights())
        assert_is_model(chosen, model, optimizer_name)
        if optimizer_name and (problem := chosen.summary().optimizer_problem):
            paired = f"{root}{key}+{root}{optimizer_name}"
            assert paired in keys_in(problem)
            paired = ckptsvc.open(tmp_path, key=paired)
            assert paired.summary().optimizer_problem is None
            assert_is_model(paired, model, optimizer_name)
    default = ckptsvc.open(tmp_path)
    summary = default.summary()
    if len(models) > 1:
        assert keys_in(summary.warnings)
    if len(default) == sum(len(model.weights()) for model, _ in models.values()) and len(models) > 1:
        for key, (model, optimizer_name) in models.items():
            assert_is_model(default, model, optimizer_name, f"{root}{key}.")
    else:
        key = summary.key.removeprefix(root) if summary.key else next(iter(models))
        assert key not in ("ema", "teacher", "ref_model")
        assert_is_model(default, *models[key])
