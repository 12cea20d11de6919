"""Loading what DeepSpeed wrote, and what earlier releases of the runtime wrote."""

import shutil

import numpy
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import ckptsvc
import runtime
from tests.runtime.persistence.common import Stateful, assert_identical, engine_of, state_of
from tests.runtime.ranks import Logged
from tests.runtime.reference import Stack, seeded, settings, start, train
from tests.support.cases import FIXTURES, Case


def shaped_like(case):
    """A module with a fixture's names, ties, frozen parameters and buffers."""
    root, made = nn.Module(), {}
    truth = case.truth
    for row in ckptsvc.open(case.run).parameters():
        *path, leaf = row.name.split(".")
        module = root
        for part in path:
            if not hasattr(module, part):
                module.add_module(part, nn.Module())
            module = getattr(module, part)
        if row.kind == "buffer":
            module.register_buffer(leaf, torch.zeros_like(truth[row.name]))
        else:
            fresh = nn.Parameter(torch.zeros(row.shape), requires_grad=row.kind == "trainable")
            module.register_parameter(leaf, made.setdefault(row.tied_to or row.name, fresh))
    return root


def from_deepspeed(name, stage):
    case = Case.named(name)
    model = shaped_like(case)
    params = [param for param in model.parameters() if param.requires_grad]
    groups = [{"params": [p for p in params if p.dim() > 1]}, {"params": [p for p in params if p.dim() <= 1]}]
    engine = start(model, settings(stage, case.about.get("dtype", "fp32")), model_parameters=groups)
    with Logged() as log:
        _, client_state = engine.load_checkpoint(case.run)
    assert_identical(state_of(engine), case.truth)
    steps = 4 if name == "z0-bf16" else 3  # DeepSpeed's stage 0 wrapper takes a dummy step at its start
    assert engine.global_steps == 3
    assert runtime.utils.safe_get_full_optimizer_state(params[0], "step").item() == steps
    if stage < 3:  # the restored state can be stepped
        engine.backward(sum(param.float().sum() for param in params))
        engine.step()
        assert runtime.utils.safe_get_full_optimizer_state(params[0], "step").item() == steps + 1
    return engine.optimizer.param_groups[1]["lr"], engine.optimizer.loss_scale, client_state, log.text


@pytest.mark.parametrize(
    ("name", "size", "stage"),
    [
        ("z2-bf16-everything", 2, 3),
        ("z3-bf16-everything", 1, 2),
        ("z3-sub-groups", 2, 1),
        ("z2-twelve-ranks", 3, 2),
        ("ds0.14-z3", 3, 0),
    ],
)
def test_directly_from_deepspeeds_shards(name, size, stage, ranks):
    assert {result[0] for result in ranks(size).run(from_deepspeed, name, stage)} == {3e-3}


@pytest.mark.parametrize("name", ["z0-bf16", "z2-offload", "z2-round-robin", "z2-elastic"])
def test_deepspeeds_other_optimizer_layouts(name, ranks):
    assert ranks(2).run(from_deepspeed, name, 2)[0][0] == 0.01


def test_deepspeeds_loss_scale_and_client_state(ranks):
    assert ranks(3).run(from_deepspeed, "z2-fp16", 2)[0][1] == 16
    _, _, state, log = ranks(1).run(from_deepspeed, "z2-client-state", 2)[0]
    assert set(state) == {"args", "np_rng", "py_rng", "torch_rng", "callback"}
    numpy.random.RandomState().set_state(state["np_rng"])
    torch.Generator().set_state(state["torch_rng"])
    assert "client_state['callback']" in log


def load_corrupt(run, case_name):
    engine = start(shaped_like(Case.named(case_name)), settings(3))
    with pytest.raises(runtime.CheckpointError, match=r"\(rank 1\) is corrupt.*partly loaded"):
        engine.load_checkpoint(run)


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("name", ["z1-fp32", "z3-fp32"])
def test_a_flipped_bit_in_deepspeeds_shard_is_found_though_no_rank_reads_all_of_it(name, size, copy_of, ranks):
    case = copy_of(name)
    fragment = ckptsvc.open(case.run).describe("head.weight").fragments["exp_avg"][-1]
    with (case.step / fragment.file).open("r+b") as file:
        file.seek(fragment.offset)
        file.write(b"oops")
    ranks(size).run(load_corrupt, case.run, name)


def from_version_1(folder):
    engine = engine_of(3, "fp16", model=Stateful, seed=1)
    _, client_state = engine.load_checkpoint(folder / "run")
    truth = load_file(folder / "truth.safetensors")
    assert_identical(state_of(engine) | {"average": truth["average"]}, truth)
    assert (engine.global_steps, engine.lr_scheduler.last_batch_iteration, engine.optimizer.loss_scale) == (3, 2, 512)
    assert_identical(client_state.pop("tensor"), torch.arange(3))
    assert client_state.pop("array").tolist() == [[1.0, 0.0], [0.0, 1.0]]
    assert client_state == {"epoch": 2, "pair": (b"\xff", float("inf")), 7: None}


@pytest.mark.parametrize("size", [2, 3])
def test_the_frozen_checkpoint_of_version_1_resumes(size, ranks, tmp_path):
    ranks(size).run(from_version_1, shutil.copytree(FIXTURES / "formats" / "native-1", tmp_path / "frozen"))


def resumed_without_bias_correction(folder):
    config = settings(2, optimizer={"type": "Adam", "params": {"lr": 0.01, "bias_correction": False}})
    straight, resumed = start(seeded(Stack), config), start(Stack(), settings(2))
    train(straight, 2)
    straight.save_checkpoint(folder)
    resumed.load_checkpoint(folder)
    for engine in (straight, resumed):
        train(engine, 2, first=2)
    torch.testing.assert_close(resumed.module.state_dict(), straight.module.state_dict(), rtol=0, atol=0)
    model = Stack()
    with Logged() as log:
        start(model, settings(2), optimizer=torch.optim.AdamW(model.parameters())).load_checkpoint(folder)
    return log.text


def test_a_run_without_bias_correction_resumes_so_or_warns(ranks, tmp_path):
    assert "torch's Adam always applies it" in ranks(2).run(resumed_without_bias_correction, tmp_path)[0]
