"""Merged, averaged and dequantized models: as downloads, as jobs, under /hub and in a batch."""

import json
import os
import shutil
import subprocess
from types import SimpleNamespace

import peft
import pytest
import torch
from huggingface_hub import HfApi, HfFileSystem, errors, snapshot_download
from safetensors.torch import load, save_file
from transformers import AutoModelForCausalLM

import ckptsvc
from ckptsvc.service.registry import checkpoint_id
from tests.support.cases import Case, assert_same_tensors, load_export, tree, write_json
from tests.support.processes import COMMAND, ROOT, serving
from tests.support.synthetic import write_run

LORA, SHAPES, TOKEN = Case.named("hf-trainer-lora-z3"), [{"w": (90, 7)}], "reader"
NO_CACHED_SCANS = "from ckptsvc.service import registry; registry._QUICK_SCAN_SECONDS = 60"


def change_adapter_config(run, **changes):
    path = run / "adapter_config.json"
    write_json(path, json.loads(path.read_text()) | changes)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    root = tmp_path_factory.mktemp("computed")
    paths = {"lora": root / "lora" / "global_step3", "base": root / "org" / "tiny", "fp8": root / "fp8"}
    shutil.copytree(LORA.run, root / "lora")
    shutil.copytree(LORA.folder / "tiny-base", paths["base"])
    change_adapter_config(root / "lora", base_model_name_or_path="org/tiny")
    for step in (1, 2, 3):
        write_run(root / "run", SHAPES, step, 3, step=step, seed=step)
        paths[f"step{step}"] = root / "run" / f"global_step{step}"
    paths["fp8"].mkdir()
    fp8 = {"p.weight": torch.randn(130, 5).to(torch.float8_e4m3fn), "p.weight_scale_inv": torch.rand(2, 1)}
    save_file(fp8, paths["fp8"] / "model.safetensors")
    write_json(paths["fp8"] / "config.json", {"quantization_config": {"weight_block_size": [128, 128]}})
    ids = {name: checkpoint_id(str(path)) for name, path in paths.items()}
    with serving(root, "--token", "writer", "--read-token", TOKEN, before=NO_CACHED_SCANS) as http:
        http.headers["Authorization"] = f"Bearer {TOKEN}"
        with ckptsvc.Client(str(http.base_url), token="writer") as client:
            hub = str(http.base_url.join("/hub"))
            yield SimpleNamespace(root=root, paths=paths, ids=ids, http=http, client=client, hub=hub)


def with_models(options, models):
    return {name: models[value] if name in ("base", "average_with") else value for name, value in options.items()}


@pytest.mark.parametrize(
    ("source", "options"),
    [
        ("lora", {"merge_lora": True, "base": "base", "dtype": "bf16"}),
        ("step3", {"last": 3, "weights": "linear"}),
        ("step3", {"average_with": "step1", "weights": [1, 3]}),
        ("fp8", {"dequantize": True}),
    ],
)
def test_downloads_ranges_and_jobs_give_what_convert_writes(source, options, served, tmp_path, out):
    ckptsvc.convert(served.paths[source], out, **with_models(options, served.paths))
    expected, client, id = tree(out), served.client, served.ids[source]
    options = with_models(options, served.ids)
    assert {file["name"]: file["size"] for file in client.files(id, **options)} == {
        n: len(b) for n, b in expected.items()
    }
    job = client.wait(client.submit(id, **options))
    for name in expected:
        client.download(id, name, f"{tmp_path}/download/", **options)
        client.download_result(job, id, name, f"{tmp_path}/job/")
    assert tree(tmp_path / "download") == tree(tmp_path / "job") == expected
    query = options | ({"weights": "1,3"} if "average_with" in options else {})
    url = f"/v1/checkpoints/{id}/files/model.safetensors"
    part = served.http.get(url, params=query, headers={"Range": "bytes=-1001"})
    assert (part.status_code, part.content) == (206, expected["model.safetensors"][-1001:])


def test_every_input_and_option_changes_the_etag(served):
    seen = []

    def note(source, **query):
        response = served.http.head(f"/v1/checkpoints/{served.ids[source]}/files/model.safetensors", params=query)
        seen.append(response.raise_for_status().headers["etag"])

    merge = {"merge_lora": True, "base": served.ids["base"]}
    note("lora", **merge)
    os.utime(served.paths["base"] / "model.safetensors", (1, 1))
    note("lora", **merge)
    change_adapter_config(served.root / "lora", lora_alpha=5)
    note("lora", **merge)
    change_adapter_config(served.root / "lora", lora_alpha=6)
    for query in ({}, {"last": 2}, {"last": 3}, {"last": 3, "weights": "linear"}):
        note("step3", **query)
    os.utime(next(served.paths["step1"].glob("*optim_states.pt")), (1, 1))
    note("step3", last=3)
    assert len(set(seen)) == len(seen)
    note("lora", **merge)
    assert seen[-1] == seen[1]


def test_other_models_are_confined_to_the_roots(served, tmp_path):
    outside = shutil.copytree(LORA.folder / "tiny-base", tmp_path / "outside")
    (link := served.root / "link").symlink_to(outside)
    id = served.ids["lora"]
    for path in (
        str(outside),
        str(link),
        os.path.relpath(served.paths["base"]),
        f"{served.root}/../x",
        "hf://org/tiny",
    ):
        for name in ("base", "average_with"):
            for call in (served.client.files, served.client.submit):
                with pytest.raises(ckptsvc.AccessDenied) as raised:
                    call(id, merge_lora=True, **{name: path})
                assert (raised.value.code, raised.value.option) == ("outside_roots", name)
    link.unlink()
    change_adapter_config(served.root / "lora", base_model_name_or_path=str(outside))
    problem = served.http.get(f"/hub/api/models/{id}/revision/merged").json()
    change_adapter_config(served.root / "lora", base_model_name_or_path="org/tiny")
    assert "not served here. Ask for the revision merged+ID" in problem["detail"]


def test_advice_is_in_the_terms_of_http(served):
    client, id = served.client, served.ids["lora"]
    for call in (client.files, lambda id, **options: client.wait(client.submit(id, **options))):
        with pytest.raises(ckptsvc.CkptsvcError, match=r"started from as `base`\. adapter_config") as raised:
            call(id, merge_lora=True)
        assert raised.value.option == "base"


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_hubs_merged_model_and_adapter_give_the_same_logits(served, tmp_path):
    def download(repository, revision):
        return snapshot_download(repository, revision=revision, endpoint=served.hub, token=TOKEN, cache_dir=tmp_path)

    lora, base, tokens = f"checkpoints/{served.ids['lora']}", served.ids["base"], torch.arange(8).view(2, 4)
    model = AutoModelForCausalLM.from_pretrained(download(base, "hf"))
    untuned = model(tokens).logits
    expected = peft.PeftModel.from_pretrained(model, download(lora, "adapter"))(tokens).logits
    assert not torch.allclose(expected, untuned, atol=1e-4)
    for revision in ("merged", f"merged-fp32+{base}"):
        torch.testing.assert_close(
            AutoModelForCausalLM.from_pretrained(download(lora, revision))(tokens).logits, expected
        )
    api = HfApi(served.hub, TOKEN)
    assert {"merged-bf16", "adapter"} <= {branch.name for branch in api.list_repo_refs(lora).branches}
    for revision in ("merged-adapter", "linear", "merged+absent", "last9", "c" + "0" * 39):
        with pytest.raises(errors.RevisionNotFoundError):
            api.model_info(lora, revision=revision)


def test_a_runs_name_follows_its_newest_complete_step(served):
    run, api = served.root / "live", HfApi(served.hub, TOKEN)
    truths = {9: write_run(run, SHAPES, 2, 2, step=9, seed=9)["w"]}
    repository = f"latest/{checkpoint_id(str(run))}"

    def weight(revision="main"):
        files = HfFileSystem(endpoint=served.hub, token=TOKEN, skip_instance_cache=True)
        return load(files.read_bytes(f"{repository}@{revision}/model.safetensors"))["w"]

    commit = api.model_info(repository).sha
    truths |= {step: write_run(run, SHAPES, 2, 2, step=step, seed=step)["w"] for step in (10, 11)}
    next((run / "global_step11").glob("*optim_states.pt")).unlink()
    assert torch.equal(weight(), truths[10])
    assert torch.equal(weight(commit), truths[9])
    assert torch.equal(weight("last2-bf16"), ((truths[9] + truths[10]) / 2).bfloat16())
    (found,) = api.get_paths_info(repository, ["model.safetensors", "absent"])
    assert (found.path, found.size > truths[10].nbytes) == ("model.safetensors", True)
    with pytest.raises(errors.RepositoryNotFoundError):
        api.model_info("latest/absent")


def test_a_watch_keeps_a_rolling_average(tmp_path, out):
    run, truths = tmp_path / "run", {}
    run.mkdir()
    command = [*COMMAND, "batch", run, out, "--watch", "--interval", "0.05", "--json", "--last", "2"]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as process:
        try:
            for step, state in ((1, "skipped"), (2, "converted"), (3, "converted")):
                truths[step] = write_run(tmp_path / "trainer", SHAPES, 2, 2, step=step, seed=step)["w"]
                (tmp_path / "trainer" / f"global_step{step}").rename(run / f"global_step{step}")
                assert json.loads(process.stdout.readline())["state"] == state
        finally:
            process.terminate()
    assert not (out / "global_step1").exists()
    for step in (2, 3):
        assert_same_tensors(load_export(out / f"global_step{step}"), {"w": (truths[step - 1] + truths[step]) / 2})


def test_a_batch_merges_again_when_its_base_changes(cli, tmp_path, out):
    root = shutil.copytree(LORA.folder, tmp_path / "root", ignore=shutil.ignore_patterns("truth.*"))

    def states():
        outcome = cli("batch", root, out, "--merge-lora", "--base", root / "tiny-base", "--json")
        return [row["state"] for row in json.loads(outcome.stdout)["items"]]

    assert (states(), states()) == (["converted"], ["skipped"])
    os.utime(root / "tiny-base" / "model.safetensors", (1, 1))
    assert states() == ["converted"]
