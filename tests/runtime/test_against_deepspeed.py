"""Real DeepSpeed as the reference for schedules, loss scaling and a whole script. Skipped where it is not installed."""

import importlib.util
import json
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from runtime import lr_schedules
from runtime.config import Fp16Config
from runtime.training.loss_scaler import LossScaler
from tests.runtime.ranks import LOCAL_ONLY, ROOT, launch

pytestmark = pytest.mark.skipif(importlib.util.find_spec("deepspeed") is None, reason="needs DeepSpeed")

CYCLE = {"cycle_min_lr": 0.1, "cycle_max_lr": [1, 2], "cycle_first_step_size": 6}
SCHEDULES = [
    ("WarmupLR", {"warmup_num_steps": 7}),
    ("WarmupLR", {"warmup_min_lr": 0.1, "warmup_max_lr": [1, 2], "warmup_num_steps": 1, "warmup_type": "linear"}),
    ("WarmupDecayLR", {"total_num_steps": 20, "warmup_min_lr": 1e-4, "warmup_num_steps": 5}),
    ("WarmupCosineLR", {"total_num_steps": 20, "warmup_min_ratio": 0.1, "warmup_num_steps": 5}),
    ("LRRangeTest", {"lr_range_test_step_size": 4, "lr_range_test_step_rate": 2}),
    ("LRRangeTest", {"lr_range_test_step_size": 4, "lr_range_test_staircase": True}),
    ("OneCycle", CYCLE),
    ("OneCycle", CYCLE | {"decay_step_size": 3, "decay_lr_rate": 0.5, "decay_mom_rate": 0.01}),
    ("OneCycle", CYCLE | {"cycle_second_step_size": 9, "cycle_first_stair_count": 3, "cycle_momentum": False}),
]


@pytest.fixture(autouse=True)
def _environment(monkeypatch):
    for name, value in {**LOCAL_ONLY, "DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": ""}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")


def history(module, name, options):
    optimizer = torch.optim.Adam([{"params": [torch.nn.Parameter(torch.ones(1))], "lr": lr} for lr in (0.3, 0.6)])
    scheduler = getattr(module, name)(optimizer, **options)
    values = []
    for _ in range(30):
        values += [value for group in optimizer.param_groups for value in (group["lr"], *group["betas"])]
        scheduler.step()
    return [*values, scheduler.state_dict()["last_batch_iteration"]]


@pytest.mark.parametrize(("name", "options"), SCHEDULES)
def test_schedules(name, options):
    from deepspeed.runtime import lr_schedules as theirs

    assert history(lr_schedules, name, options) == pytest.approx(history(theirs, name, options), abs=1e-12)


@pytest.mark.parametrize(("hysteresis", "consecutive"), [(1, False), (2, False), (3, True)])
def test_loss_scale(monkeypatch, hysteresis, consecutive):
    from deepspeed.runtime.fp16 import loss_scaler

    monkeypatch.setattr(loss_scaler.dist, "get_rank", lambda: 1)
    theirs = loss_scaler.DynamicLossScaler(2**40, 3, 1, hysteresis, consecutive)
    options = {"loss_scale_window": 3, "hysteresis": hysteresis, "consecutive_hysteresis": consecutive}
    ours = LossScaler(Fp16Config(enabled=True, initial_scale_power=40, **options))
    for overflow in (torch.rand(200, generator=torch.Generator().manual_seed(0)) < 0.25).tolist():
        theirs.update_scale(overflow)
        ours.update(overflow)
        assert ours.scale == theirs.cur_scale


def test_a_script_gives_the_same_weights_with_only_its_import_changed(tmp_path):
    example = ROOT / "examples" / "train_zero.py"
    config = json.loads(example.with_suffix(".json").read_text())
    config["optimizer"]["params"]["torch_adam"] = True  # DeepSpeed would otherwise compile a kernel first
    config["communication_data_type"] = "fp32"
    (tmp_path / "config.json").write_text(json.dumps(config))
    no_compiler = 'deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False'
    theirs = example.read_text().replace("import runtime as deepspeed", f"import deepspeed; {no_compiler}")
    (tmp_path / "theirs.py").write_text(theirs)
    for name, script in (("ours", example), ("theirs", tmp_path / "theirs.py")):
        launch(2, script, "--deepspeed_config", tmp_path / "config.json", "--epochs", "1", "--out", tmp_path / name)
    assert_close(load_file(tmp_path / "ours"), load_file(tmp_path / "theirs"), rtol=1e-4, atol=1e-4)
