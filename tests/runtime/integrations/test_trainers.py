"""Unchanged jobs of the real trainers give the same results on the runtime as on real DeepSpeed."""

import argparse
import json
import os
import subprocess
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from tests.runtime.ranks import ROOT
from tests.support.deepspeed_writer import forking_ranks


@pytest.fixture(scope="module")
def run_on(tmp_path_factory):
    """Runs a function of jobs.py, once for each set of options. Returns its result, and the folder that it wrote."""
    finished = {}

    def run(engine, job, ranks=2, **options):
        key = json.dumps([engine, job, ranks, options], sort_keys=True)
        if key not in finished:
            out = tmp_path_factory.mktemp(f"{job}-on-{engine}")
            parents[engine]("run", out, {"job": job, **options}, ranks, 240)
            finished[key] = json.loads((out / "result.json").read_text()), out
        return finished[key]

    with ExitStack() as stack:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
            start = lambda engine: stack.enter_context(forking_ranks(f"tests.runtime.integrations.on_{engine}"))  # noqa: E731
            parents = {engine: start(engine) for engine in ("deepspeed", "runtime")}
        yield run


def assert_same(ours, theirs):
    assert ours.keys() == theirs.keys()
    for key, values in theirs.items():
        assert values
        assert ours[key] == pytest.approx(values, rel=2e-4, abs=2e-5), key


def compare(run_on, job, **options):
    (ours, our_folder), (theirs, their_folder) = (run_on(name, job, **options) for name in ("runtime", "deepspeed"))
    assert_same(ours, theirs)
    return our_folder, their_folder


def assert_same_file(name, ours, theirs):
    assert_close(load_file(ours / name), load_file(theirs / name), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("stage", [2, 3])
def test_the_trainer(run_on, stage):
    ours, theirs = compare(run_on, "trainer", stage=stage)
    assert_same_file("final/model.safetensors", ours, theirs)
    assert not list(ours.glob("checkpoint-2/global_step2/*.pt"))
    assert list(theirs.glob("checkpoint-2/global_step2/*.pt"))


def test_resized_embeddings(run_on):
    assert_same_file("final/model.safetensors", *compare(run_on, "trainer", stage=3, new_tokens=3))


@pytest.mark.parametrize("lora", [{}, {"modules_to_save": ["lm_head"]}], ids=["plain", "modules_to_save"])
def test_peft(run_on, lora):
    assert_same_file("final/adapter_model.safetensors", *compare(run_on, "trainer", stage=3, lora=lora))


@pytest.mark.parametrize(
    ("saved_by", "ranks", "options"),
    [("runtime", 3, {"stage": 3}), ("deepspeed", 3, {"stage": 2}), ("deepspeed", 2, {"stage": 3, "lora": {}})],
)
def test_the_trainer_resumes_from_either_engine_on_any_number_of_ranks(run_on, saved_by, ranks, options):
    checkpoint = run_on(saved_by, "trainer", **options)[1] / "checkpoint-2"
    resumed, folder = run_on("runtime", "trainer", ranks, resume=str(checkpoint), **options)
    assert not (folder / "checkpoint-2").exists()
    assert_same(resumed, run_on("deepspeed", "trainer", **options)[0])


def test_without_gathering_the_trainers_advice_to_run_zero_to_fp32_works(run_on):
    final = run_on("runtime", "trainer", stage=3, gather=False)[1] / "final"
    assert not (final / "model.safetensors").exists()
    command = [sys.executable, "zero_to_fp32.py", ".", "weights/", "--safe_serialization", "--max_shard_size=1GB"]
    subprocess.run(command, cwd=final, env=os.environ | {"PYTHONPATH": str(ROOT)}, check=True)
    assert_same_file("model.safetensors", final / "weights", run_on("deepspeed", "trainer", stage=3)[1] / "final")


@pytest.mark.parametrize("stage", [2, 3])
def test_an_accelerate_loop_with_generate(run_on, stage):
    compare(run_on, "accelerate_loop", stage=stage)


@pytest.mark.parametrize(
    "options",
    [
        {"method": "sft", "stage": 3},
        {"method": "sft", "stage": 3, "lora": True, "stage3_param_persistence_threshold": 10_000},
        {"method": "dpo", "stage": 3},
        {"method": "dpo", "stage": 2, "lora": True},
        {"method": "grpo", "stage": 3},
    ],
    ids=lambda options: "-".join(map(str, options.values())),
)
def test_trl(run_on, options):
    compare(run_on, "trl_job", **options)


@pytest.mark.parametrize("stage", [2, 3])
def test_lightning_fits_resumes_tests_and_converts(run_on, stage):
    ours, our_folder = run_on("runtime", "lightning_job", stage=stage)
    theirs, their_folder = run_on("deepspeed", "lightning_job", stage=2)  # its stage 3 fails to load for the test
    assert_same(ours, theirs)
    load = partial(torch.load, weights_only=False)
    converted, expected = load(our_folder / "single.pt"), load(their_folder / "single.pt")
    assert_close(converted["state_dict"], expected["state_dict"], rtol=1e-4, atol=1e-4)
    hyperparameters = {"options": argparse.Namespace(lr=0.05), "folder": Path("data"), "dtype": torch.float32}
    assert converted["hyper_parameters"] == expected["hyper_parameters"] == hyperparameters


@pytest.mark.parametrize("stage", [2, 3])
def test_fabric(run_on, stage):
    compare(run_on, "fabric_job", stage=stage)
