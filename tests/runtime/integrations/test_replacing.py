"""`replace_deepspeed()` and `-m runtime`, each in a process of its own."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import runtime
from tests.runtime.ranks import ROOT, launch

SCRIPT = """
import importlib.metadata, importlib.util, subprocess, sys
import torch
import deepspeed, neighbour
import deepspeed.comm as dist
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from deepspeed.ops.adam import FusedAdam

assert (__name__, sys.argv[1:]) == ("__main__", ["--help", "a b"])
assert importlib.metadata.version("deepspeed") == "0.20.3+ckptsvc"
assert deepspeed.__version__.startswith("0.20.3+ckptsvc")
model = torch.nn.Linear(2, 2)
config = {"train_batch_size": 2, "zero_optimization": {"stage": 3}}
engine, *_ = deepspeed.initialize(model=model, optimizer=FusedAdam(model.parameters()), config=config)
assert type(engine).__module__.startswith("runtime.") and isinstance(engine, deepspeed.DeepSpeedEngine)
assert dist.get_world_size() == 2 and not hasattr(torch.ones(1), "ds_status")
for absent in ("import deepspeed.moe.layer", "deepspeed.init_inference"):
    try:
        exec(absent)
    except (ImportError, AttributeError) as error:
        assert "replaced by ckptsvc's runtime" in str(error)
    else:
        sys.exit(absent)
if dist.get_rank() == 0:
    subprocess.run([sys.executable, "-c", "import deepspeed; assert deepspeed.is_ckptsvc_runtime"], check=True)
dist.barrier()
"""


def python(*words, path=(ROOT,)):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, path))}
    return subprocess.run([sys.executable, *words], env=environment, capture_output=True, text=True)


def test_a_script_and_the_processes_that_it_starts_get_the_runtime(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    (tmp_path / "neighbour.py").touch()
    launch(2, "-m", "runtime", tmp_path / "script.py", "--help", "a b")


def test_a_module_can_be_run_and_its_status_is_kept(tmp_path):
    (tmp_path / "job.py").write_text("import sys, deepspeed; sys.exit(int(sys.argv[1]) * deepspeed.is_ckptsvc_runtime)")
    assert python("-m", "runtime", "-m", "job", "7", path=(ROOT, tmp_path)).returncode == 7


@pytest.mark.parametrize(("words", "message"), [([], "usage: torchrun"), (["absent.py"], "no script absent.py")])
def test_a_wrong_command_line(words, message):
    from runtime.__main__ import main

    with pytest.raises(SystemExit, match=message):
        main(words)


WITHOUT_DEEPSPEED = """
import importlib.util, sys, runtime
assert importlib.util.find_spec("deepspeed") is None  # nothing is replaced unless it is asked for
import transformers.integrations.deepspeed
try:
    runtime.replace_deepspeed()
except RuntimeError as error:
    print(error)
del sys.modules["transformers.integrations.deepspeed"]
runtime.replace_deepspeed()
runtime.replace_deepspeed()
from accelerate.utils import is_deepspeed_available
from transformers.integrations.deepspeed import HfDeepSpeedConfig
from transformers import LlamaConfig, AutoModel
config = HfDeepSpeedConfig({"train_batch_size": "auto", "zero_optimization": {"stage": 3}})
sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "vocab_size": 8}
print(is_deepspeed_available(), repr(AutoModel.from_config(LlamaConfig(**sizes)).norm.weight))
"""


def test_deepspeed_need_not_be_installed(tmp_path):
    for package in Path(sysconfig.get_path("purelib")).iterdir():
        if not package.name.startswith("deepspeed"):
            (tmp_path / package.name).symlink_to(package)
    finished = python("-S", "-c", WITHOUT_DEEPSPEED, path=(ROOT, tmp_path))
    assert "called too late: transformers has already found" in finished.stdout, finished.stderr
    assert "True Partitioned parameter" in finished.stdout, finished.stderr


def test_it_is_too_late_once_deepspeed_is_imported(monkeypatch):
    monkeypatch.setitem(sys.modules, "deepspeed", os)
    with pytest.raises(RuntimeError, match=r"DeepSpeed is imported already.*-m runtime"):
        runtime.replace_deepspeed()
