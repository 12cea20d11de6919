"""Importing the package and joining a process group."""

import runpy
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import runtime
from tests.runtime.ranks import ROOT, Logged


def test_without_torch_the_import_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ModuleNotFoundError, match=r"needs torch\. Install ckptsvc with its extra `train`"):
        runpy.run_path(str(ROOT / "runtime" / "__init__.py"))


@pytest.mark.parametrize("gpus", [1, 2])
def test_nccl_is_told_its_device_and_too_few_are_pointed_out(gpus, monkeypatch):
    chosen, started = [0], []
    fakes = {"is_available": lambda: True, "device_count": lambda: gpus, "current_device": lambda: chosen[-1]}
    for name, fake in (fakes | {"set_device": chosen.append}).items():
        monkeypatch.setattr(torch.cuda, name, fake)
    launched = {"DS_ACCELERATOR": "cuda", "LOCAL_RANK": 1, "LOCAL_WORLD_SIZE": 2, "WORLD_SIZE": 2, "MASTER_PORT": 1}
    for name, value in launched.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(dist, "is_initialized", lambda: False)
    monkeypatch.setattr(dist, "init_process_group", lambda backend, *_, **rest: started.append((backend, rest)))
    with Logged() as log:
        runtime.init_distributed()
    assert [(backend, rest["device_id"]) for backend, rest in started] == [("nccl", torch.device("cuda", gpus - 1))]
    assert ("NCCL needs one for each" in log.text) == (gpus == 1)


def test_deepspeed_timeout_is_in_minutes_and_an_argument_wins(monkeypatch):
    timeouts = []
    monkeypatch.setattr(dist, "is_initialized", lambda: False)
    monkeypatch.setattr(dist, "init_process_group", lambda backend, method, timeout, **_: timeouts.append(timeout))
    for name, value in {"WORLD_SIZE": "2", "MASTER_PORT": "1", "DEEPSPEED_TIMEOUT": "90"}.items():
        monkeypatch.setenv(name, value)
    runtime.init_distributed()
    runtime.init_distributed(timeout=timedelta(seconds=5))
    assert timeouts == [timedelta(minutes=90), timedelta(seconds=5)]
    for wrong in ("10m", "0", "inf"):
        monkeypatch.setenv("DEEPSPEED_TIMEOUT", wrong)
        with pytest.raises(runtime.ConfigError, match="number of minutes"):
            runtime.init_distributed()
