"""`ckptsvc.open(URL)` and `hf://` names, against a real server."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

import ckptsvc
from ckptsvc.storage import Store
from tests.support.cases import Case, assert_same_tensors, load_export
from tests.support.processes import serving
from tests.support.synthetic import write_run

NAMES = ("hf-trainer-z3", "z3-bf16-everything", "z3-exclude-frozen")


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """The server's address, and for each run its folder and its id."""
    root = tmp_path_factory.mktemp("runs")
    for name in NAMES:
        shutil.copytree(Case.named(name).run, root / name)
    write_run(root / "changing", [{"w": (4,)}], 1, 2)
    with serving(root) as client:
        ids = {item["path"]: item["id"] for item in client.get("/v1/checkpoints").json()["items"]}
        runs = {run.name: (run, ids[ckptsvc.open(run).path]) for run in root.iterdir()}
        yield str(client.base_url).rstrip("/"), runs


def both(served, name):
    run, id = served[1][name]
    return ckptsvc.open(f"{served[0]}/v1/checkpoints/{id}"), ckptsvc.open(run)


@pytest.mark.filterwarnings("ignore:.*(never stored|exclude_frozen)")
@pytest.mark.parametrize("name", NAMES)
def test_a_served_checkpoint_reads_like_the_local_one(name, served):
    remote, local = both(served, name)
    assert (list(remote), remote.parameters(), remote.step) == (list(local), local.parameters(), local.step)
    assert replace(remote.summary(), path="", chosen="") == replace(local.summary(), path="", chosen="")
    for dtype in (None, torch.bfloat16):
        assert_same_tensors(dict(remote.state_dict(dtype)), dict(local.state_dict(dtype)))
    trained = next(row.name for row in local.parameters() if row.group is not None and len(row.shape) > 1)
    assert remote.describe(trained) == local.describe(trained)
    np.testing.assert_equal(remote.state(trained), local.state(trained))
    np.testing.assert_equal(remote.read(trained, rows=(1, 2)), local.read(trained, rows=(1, 2)))


def test_a_model_and_its_optimizer_load_from_a_server(served):
    case = Case.named("hf-trainer-z3")
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**case.about["llama"]))
    optimizer = torch.optim.AdamW([{"params": [p for p in model.parameters() if p.dim() == n]} for n in (1, 2)])
    both(served, "hf-trainer-z3")[0].load_into(model, optimizer)
    assert_same_tensors(model.state_dict(), case.weights)
    assert torch.equal(optimizer.state[model.model.norm.weight]["exp_avg"], case.truth["model.norm.weight::exp_avg"])


def test_what_cannot_be_read_is_named(served):
    remote, _ = both(served, "changing")
    shutil.rmtree(run := served[1]["changing"][0])
    write_run(run, [{"w": (4,)}], 1, 2)
    with pytest.raises(ckptsvc.DamagedCheckpoint, match="Open it again"):
        remote["w"]
    with pytest.raises(ckptsvc.NotFound):
        ckptsvc.open(f"{served[0]}/v1/checkpoints/absent")
    with pytest.raises(ckptsvc.UsageError, match="/v1/checkpoints/ID"):
        ckptsvc.open(served[0])
    with pytest.raises(ckptsvc.UsageError, match="names one step"):
        ckptsvc.open(remote.path, step=0)


def test_a_model_on_a_hub_is_a_source(served, tmp_path, out):
    def convert(*words):  # huggingface_hub reads its settings when it is imported
        settings = {"HF_ENDPOINT": f"{served[0]}/hub", "HF_HOME": str(tmp_path / "hf"), "HF_HUB_OFFLINE": "0"}
        env = os.environ | settings | {"HF_HUB_CACHE": str(tmp_path / "hf/hub")}
        command = [sys.executable, "-m", "ckptsvc", "convert", *map(str, words)]
        return subprocess.run(command, env=env, capture_output=True, text=True, check=False)

    name = f"hf://{served[1]['hf-trainer-z3'][1]}"
    assert convert(Case.named("z1-fp32").run, tmp_path / "assets", "--assets-from", name).returncode == 0
    assert (tmp_path / "assets/config.json").exists()
    assert not list((tmp_path / "hf").rglob("*.safetensors"))
    assert convert(f"{name}@bf16", out).returncode == 0
    weights = Case.named("hf-trainer-z3").weights
    assert_same_tensors(load_export(out), {key: value.bfloat16().float() for key, value in weights.items()})
    for wrong, complaint in [
        ("hf://absent", "The Hub has no"),
        (f"{name}@absent", "revision"),
        ("hf://a/b/c", "Write it"),
    ]:
        assert complaint in convert(wrong, tmp_path / "nothing").stderr


def test_a_server_never_downloads(tmp_path):
    with pytest.raises(ckptsvc.AccessDenied, match="outside the served roots"):
        Store([str(tmp_path)]).absolute("hf://")
