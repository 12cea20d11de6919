"""What the trainers need of an engine, where their own jobs on CPU ranks do not reach it."""

import argparse
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.testing import assert_close

import runtime
from runtime import utils
from runtime.integrations import zero_to_fp32
from runtime.integrations.engine import initialize
from runtime.integrations.optimizers import DeepSpeedCPUAdagrad
from tests.runtime.ranks import Logged
from tests.runtime.reference import EdgeCases, Reference, Stack, offload, seeded, settings, train, train_and_compare
from tests.support.cases import Case

OBJECTS = {
    "options": argparse.Namespace(data=Path("a/b"), inner=SimpleNamespace(layers={1, 2}), betas=(0.9, 0.99)),
    "kinds": [torch.bfloat16, torch.device("cpu"), timedelta(days=1, microseconds=5)],
}


def with_objects_in_the_client_state(folder):
    engine = initialize(model=Stack(), config=settings(2))[0]
    with Logged() as log:
        engine.save_checkpoint(folder, client_state=OBJECTS | {"hyper_parameters": {"activation": torch.nn.Tanh()}})
    assert "saved as text, since nothing is pickled: Tanh" in log.text
    assert engine.load_checkpoint(folder)[1] == OBJECTS | {"hyper_parameters": {"activation": "Tanh()"}}
    with pytest.raises(runtime.CheckpointError, match=r"client_state\['needed'\] is a .*Tanh"):
        engine.save_checkpoint(folder, client_state={"needed": torch.nn.Tanh()})


def test_common_objects_in_the_client_state_come_back_without_a_pickle(ranks, tmp_path):
    ranks(1).run(with_objects_in_the_client_state, tmp_path)


def with_adagrad_as_accelerate_rebuilds_it():
    model = seeded(Stack)
    reference = Reference(model, optimizer=lambda named: torch.optim.Adagrad(named.values(), lr=0.1, eps=1e-3))
    groups = torch.optim.Adagrad(model.parameters(), lr=0.1, eps=1e-3).param_groups
    rebuilt = DeepSpeedCPUAdagrad(groups, lr=0.1, weight_decay=0, adamw_mode=False)
    config = settings(2, optimizer=None, zero=offload("cpu", "", params=False))
    engine, optimizer, *_ = initialize(model=model, optimizer=rebuilt, config=config)
    train_and_compare(engine, reference)
    states = [optimizer.state[param]["sum"] for param in optimizer.param_groups[0]["params"]]
    assert_close(states, [utils.safe_get_local_optimizer_state(param, "sum") for param in model.parameters()])


def test_offloaded_adagrad_and_the_optimizers_state(ranks):
    ranks(2).run(with_adagrad_as_accelerate_rebuilds_it)


def compiled_as_accelerate_does():
    torch.compiler.reset()
    graphs, reference = [], Reference(seeded(Stack))
    options = {"backend": lambda graph, _: graphs.append(graph) or graph, "compile_kwargs": {"dynamic": False}}
    engine = initialize(model=seeded(Stack), config=settings(2))[0]
    engine.compile(**options)
    train_and_compare(engine, reference)
    assert graphs
    with pytest.raises(runtime.ConfigError, match="Use stage 2"):
        initialize(model=Stack(), config=settings(3))[0].compile(**options)


def test_compile(ranks):
    ranks(2).run(compiled_as_accelerate_does)


def saved_after_lightning_moved_the_model(folder):
    model = seeded(EdgeCases)
    engine = initialize(model=model, config=settings(3, zero={"stage3_param_persistence_threshold": 10}))[0]
    train(engine, 1)
    expected = engine.consolidated_state_dict()
    assert model.embed.to("meta").weight.device.type == "cpu"  # stands for a move from a GPU, as does the next line
    engine.device = torch.device("meta")
    model.norm.bias.data = moved = model.norm.bias.data.clone()
    engine.save_checkpoint(folder)
    assert model.norm.bias.data_ptr() == moved.data_ptr()
    if dist.get_rank() == 0:
        assert_close(zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint(folder), expected, rtol=0, atol=0)
        loaded = zero_to_fp32.load_state_dict_from_zero_checkpoint(EdgeCases(), folder)
        assert_close(loaded.state_dict(), expected, rtol=0, atol=0)
        zero_to_fp32.convert_zero_checkpoint_to_fp32_state_dict(folder, folder / "out", exclude_frozen_parameters=True)
        assert expected.keys() - torch.load(folder / "out/pytorch_model.bin").keys() == {"frozen.weight", "frozen.bias"}


def test_saving_after_a_move_to_the_cpu_and_reading_it_with_zero_to_fp32(ranks, tmp_path):
    ranks(2).run(saved_after_lightning_moved_the_model, tmp_path)


def test_zero_to_fp32_reads_deepspeeds_checkpoints_too(tmp_path):
    case = Case.named("z3-llama")
    state = zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint(case.run)
    truth = load_file(case.folder / "truth.safetensors")
    assert_close(state, {name: value.float() for name, value in truth.items() if "::" not in name}, rtol=0, atol=0)
    with pytest.raises(runtime.CheckpointError, match="absent"):
        zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint(tmp_path / "absent")
