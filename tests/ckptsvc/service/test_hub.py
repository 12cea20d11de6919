"""Hugging Face's own clients, pointed at a real server."""

import json
import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from huggingface_hub import HfApi, errors, hf_hub_download, snapshot_download
from safetensors.torch import load_file

import ckptsvc
from ckptsvc.service.registry import checkpoint_id
from tests.support.cases import Case, assert_same_tensors, tree
from tests.support.processes import serving
from tests.support.synthetic import write_run

LLAMA, TOKEN = Case.named("z3-llama"), "hub-token"
SMALL_SHARDS = "from ckptsvc.service.routes import hub; hub._SHARD_SIZE = 20_000\n"
SMALL_SHARDS += "from ckptsvc.service import registry; registry._QUICK_SCAN_SECONDS = 60"
TOKENIZER = {
    "version": "1.0",
    "added_tokens": [],
    "pre_tokenizer": {"type": "Whitespace"},
    "model": {"type": "WordLevel", "vocab": {"?": 0, "hello": 7, "world": 9}, "unk_token": "?"},
}
LOAD = """
import sys
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer
id, folder = sys.argv[1:]
assert AutoTokenizer.from_pretrained(id)("hello world").input_ids == [7, 9]
for revision in ("main", "bf16", "fp16"):
    model, report = AutoModelForCausalLM.from_pretrained(id, revision=revision, output_loading_info=True)
    assert not any(report.values()), report
    save_file({name: value.clone() for name, value in model.state_dict().items()}, f"{folder}/{revision}")
"""


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    run = shutil.copytree(LLAMA.run, tmp_path_factory.mktemp("hub") / "llama")
    (run / "tokenizer.json").write_text(json.dumps(TOKENIZER))
    (run / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    (run / "additional_chat_templates").mkdir()
    (run / "additional_chat_templates" / "brief.jinja").write_text("{{ messages }}")
    shutil.copytree(Case.named("ds0.8-z3").run, run.parent / "lacking")
    return run.parent


@pytest.fixture(scope="module")
def hub(runs):
    # fp32 takes several files and an index, and 16 bits take one.
    with serving(runs, "--read-token", TOKEN, before=SMALL_SHARDS) as client:
        yield str(client.base_url.join("/hub"))


@pytest.fixture
def id(runs):
    return checkpoint_id(str(runs / "llama" / "global_step3"))


@pytest.fixture
def run_client(hub, tmp_path):
    env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    env |= {"HF_ENDPOINT": hub, "HF_TOKEN": TOKEN, "HF_HOME": str(tmp_path / "home"), "HF_HUB_DISABLE_TELEMETRY": "1"}
    env |= {"HF_HUB_DISABLE_UPDATE_CHECK": "1"}

    def run(*command):
        finished = subprocess.run(list(map(str, command)), env=env, capture_output=True, text=True, check=False)
        assert finished.returncode == 0, finished.stderr[-3000:]

    return run


def test_from_pretrained(run_client, id, tmp_path):
    run_client(sys.executable, "-c", LOAD, id, tmp_path)
    for revision, dtype in (("main", torch.float32), ("bf16", torch.bfloat16), ("fp16", torch.float16)):
        expected = {name: weight.to(dtype) for name, weight in LLAMA.weights.items()}
        assert_same_tensors(load_file(tmp_path / revision), expected)


def test_hf_download_and_snapshot_download_give_what_convert_writes(run_client, hub, id, runs, tmp_path):
    for dtype in ("fp32", "bf16"):
        ckptsvc.convert(runs / "llama", tmp_path / dtype, dtype=dtype, max_shard_size="20kB")
    snapshot = snapshot_download(id, endpoint=hub, token=TOKEN, cache_dir=tmp_path / "cache")
    assert tree(Path(snapshot)) == tree(tmp_path / "fp32")
    assert "model.safetensors.index.json" in tree(Path(snapshot))
    run_client(
        Path(sys.executable).with_name("hf"), "download", id, "--revision", "bf16", "--local-dir", tmp_path / "hf"
    )
    shutil.rmtree(tmp_path / "hf" / ".cache")
    assert tree(tmp_path / "hf") == tree(tmp_path / "bf16")


def test_a_commit_names_one_version_and_dtype_permanently(hub, runs, tmp_path):
    write_run(runs / "live", [{"w": (9,)}], 2, 2)
    id, api = checkpoint_id(str(runs / "live" / "global_step3")), HfApi(hub, TOKEN)
    commits = {ref.name: ref.target_commit for ref in api.list_repo_refs(id).branches}
    assert (len(set(commits.values())), commits["main"]) == (3, commits["fp32"])
    with serving(runs / "live", before=SMALL_SHARDS) as other:
        assert other.get(f"/hub/api/models/{id}/revision/{commits['bf16']}").json()["sha"] == commits["bf16"]
        moved = other.head(f"/hub/{id}/resolve/bf16/model.safetensors")
        assert moved.headers["location"] == f"/hub/{id}/resolve/{commits['bf16']}/model.safetensors"

    def weights(**options):
        return load_file(hf_hub_download(id, "model.safetensors", endpoint=hub, token=TOKEN, **options))

    weights(cache_dir=tmp_path / "cache")
    shutil.rmtree(runs / "live")
    truth = write_run(runs / "live", [{"w": (9,)}], 2, 2, seed=1)
    assert_same_tensors(weights(cache_dir=tmp_path / "cache"), {"w": truth["w"]})
    with pytest.raises(errors.RevisionNotFoundError):
        weights(cache_dir=tmp_path / "empty", revision=commits["main"])

    # An incomplete step must not look like an outage, because the clients would then use their cached copy.
    next((runs / "live").rglob("*optim_states.pt")).write_bytes(b"")
    for download in (weights, partial(snapshot_download, id, endpoint=hub, token=TOKEN)):
        with pytest.raises(errors.RevisionNotFoundError, match="is empty"):
            download(cache_dir=tmp_path / "cache")


def test_errors_become_the_clients_own_errors(hub, id, runs, tmp_path):
    api = HfApi(hub, TOKEN)
    with pytest.raises(errors.RepositoryNotFoundError):
        api.model_info("absent")
    with pytest.raises(errors.HfHubHTTPError, match="checkpoint's id"):
        api.model_info("runs/llama")
    with pytest.raises(errors.EntryNotFoundError):
        api.hf_hub_download(id, "optimizer.safetensors", cache_dir=tmp_path)
    with pytest.raises(errors.HfHubHTTPError, match="random values"):
        api.model_info(checkpoint_id(str(next((runs / "lacking").glob("global_step*")))))
    with pytest.raises(errors.HfHubHTTPError, match="401"):
        HfApi(hub, "wrong").model_info(id)
