"""The export form in headless Chromium. What it gives is judged by loading it, and its commands by running them."""

import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import huggingface_hub
import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
from playwright.sync_api import expect
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import ckptsvc
from ckptsvc.options import OPTIONS
from ckptsvc.service.registry import checkpoint_id
from tests.support.browsing import SCANNING_ALWAYS, held_request
from tests.support.cases import Case, assert_same_tensors, tree
from tests.support.processes import ROOT, serving
from tests.support.synthetic import write_run

LORA = Case.named("hf-trainer-lora-z3")
AWKWARD = 'it\'s a $(run) "é"'
SHAPES = [{"layers.0.w": (30, 20), "layers.0.b": (30,)}]
TOKEN = "secret"
ARCHIVE = "Download as one archive"
needs_curl = pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("form")


@pytest.fixture(scope="module")
def truths(root):
    """Of the steps 1 to 4 of the run. Its step 5 lacks a shard."""
    truths = [write_run(root / AWKWARD, SHAPES, 2, 3, step=step, seed=step) for step in range(1, 6)]
    next((root / AWKWARD).glob("global_step5/*1_mp_rank_00_optim_states.pt")).unlink()
    for name in ("hf-trainer-lora-z3", "hf-trainer-z3", "z3-exclude-frozen", "ds0.8-z3"):
        shutil.copytree(Case.named(name).run, root / name)
    shutil.copytree(LORA.folder / "tiny-base", root / "tiny-base")
    (root / "large").mkdir()
    late = torch.ones(2_000_000).index_fill_(0, torch.tensor([1_999_999]), 1e6)
    save_file({"late": late}, root / "large/model.safetensors")
    return truths[:4]


@pytest.fixture(scope="module")
def server(root, truths):
    with serving(root, "--token", TOKEN, "--read-token", "reader", before=SCANNING_ALWAYS) as client:
        client.headers["Authorization"] = f"Bearer {TOKEN}"
        yield client


@pytest.fixture
def visit(page, root, server):
    def visit(name, aim=None, token=TOKEN):
        is_first = page.url == "about:blank"
        page.goto(f"{server.base_url}/#/c/{checkpoint_id(str(root / name))}/export")
        if is_first:
            page.get_by_label("Token").fill(token)
            page.keyboard.press("Enter")
        if aim:
            page.get_by_role("radio", name=re.compile(f"^{aim}")).check()

    return visit


def choose(page, *words):
    for word in words:
        page.get_by_role("button", name=word, exact=True).click()


def saved(page, name):
    with page.expect_download() as download:
        page.get_by_role("link", name=name).click()
    return download.value.path()


def unpacked(page, folder, link=ARCHIVE):
    with tarfile.open(saved(page, link)) as archive:
        archive.extractall(folder, filter="data")
    (inner,) = folder.iterdir()
    return inner


def command(page, kind):
    choose(page, kind)
    return page.locator("pre").inner_text()


def run_shell(text, folder):
    """Returns the one folder that the commands make."""
    folder.mkdir()
    script = f'set -e; ckptsvc() {{ "{sys.executable}" -m ckptsvc "$@"; }}\n{text}'
    env = os.environ | {"PYTHONPATH": str(ROOT), "CKPTSVC_TOKEN": TOKEN, "no_proxy": "*"}
    subprocess.run(["sh", "-c", script], cwd=folder, env=env, check=True, capture_output=True)
    return next(filter(Path.is_dir, folder.iterdir()), None)


@pytest.fixture
def run_python(monkeypatch, tmp_path):
    monkeypatch.setenv("CKPTSVC_TOKEN", TOKEN)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))

    def run(text):
        exec(text, names := {})
        return names["model"], Path(names["folder"])

    return run


def finished_job(page, server):
    expect(page.locator(".job [role=status]")).to_have_text("succeeded")
    return server.get(f"/v1/jobs/{page.url.rpartition('/')[2]}").json()


@needs_curl
@pytest.mark.parametrize("aim", ["Adapter", "Merged model"])
def test_a_lora_run_loads_and_its_commands_give_the_same_bytes(aim, page, visit, run_python, tmp_path):
    visit("hf-trainer-lora-z3/global_step3", aim)
    expect(page.locator(".aim strong")).to_have_text(["Adapter", "Merged model", "Full state", "Checkpoint to resume"])
    expect(page.locator(".missing")).to_contain_text("lacks 21 weights")
    folder = unpacked(page, tmp_path / "archive")
    assert tree(run_shell(command(page, "Command line"), tmp_path / "cli")) == tree(folder)
    assert tree(run_shell(command(page, "curl"), tmp_path / "curl")) == tree(folder)
    model, cached = run_python(command(page, "from_pretrained"))
    assert tree(cached) == tree(folder)

    config = peft.PeftConfig.from_pretrained(LORA.run)
    config.base_model_name_or_path = None
    trained = peft.get_peft_model(
        AutoModelForCausalLM.from_pretrained(LORA.folder / "tiny-base", dtype=torch.float), config
    )
    assert not trained.load_state_dict({n: v for n, v in LORA.weights.items() if ".lora_" in n}, strict=False)[1]
    tokens = torch.arange(12)[None]
    torch.testing.assert_close(model(tokens).logits, trained.eval()(tokens).logits)


@needs_curl
def test_a_model_without_a_revision_loads_from_the_archive(page, visit, run_python, tmp_path, monkeypatch):
    visit("hf-trainer-z3/global_step3")
    page.get_by_text("More options").click()
    page.get_by_label("Largest file").fill("5kB")
    folder = run_shell(command(page, "curl"), tmp_path / "curl")
    monkeypatch.chdir(folder.parent)
    model, _ = run_python(command(page, "from_pretrained"))
    assert (folder / "model.safetensors.index.json").exists()
    assert_same_tensors(model.state_dict(), Case.named("hf-trainer-z3").weights)


@needs_curl
def test_an_average_with_awkward_text_in_its_commands(page, visit, truths, tmp_path):
    visit(f"{AWKWARD}/global_step4", "Average")
    page.get_by_label("Steps to average").fill("2")
    page.get_by_label("Averaging weights").fill("1,3")
    page.get_by_text("More options").click()
    page.get_by_label("Exclude").fill("-nothing\n*.b\n")
    page.get_by_label("Rename").press_sequentially(f"layers.={AWKWARD}/`x`&#")
    page.reload()
    folder = unpacked(page, tmp_path / "archive")
    mean = (truths[2]["layers.0.w"] + 3 * truths[3]["layers.0.w"]) / 4
    torch.testing.assert_close(load_file(folder / "model.safetensors"), {f"{AWKWARD}/`x`&#0.w": mean})
    assert tree(run_shell(command(page, "Command line"), tmp_path / "cli")) == tree(folder)
    assert tree(run_shell(command(page, "curl"), tmp_path / "curl")) == tree(folder)
    page.context.grant_permissions(["clipboard-read"])
    choose(page, "Copy")
    assert page.evaluate("navigator.clipboard.readText()") == page.locator("pre").inner_text()


def test_full_state_as_files_an_archive_and_a_job(page, visit, server, truths, tmp_path):
    visit(f"{AWKWARD}/global_step1", "Full state")
    folder = unpacked(page, tmp_path / "archive")
    assert {file.name: saved(page, file.name).read_bytes() for file in folder.iterdir()} == tree(folder)
    moments = [value for name, value in load_file(folder / "optimizer.safetensors").items() if name.endswith("_sq")]
    assert any(value.equal(truths[0]["layers.0.w::exp_avg_sq"]) for value in moments)
    choose(page, "Start a job")
    finished_job(page, server)
    assert tree(unpacked(page, tmp_path / "job", "Download")) == tree(folder)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_checkpoint_to_resume_loads(page, visit, server, truths, tmp_path):
    visit(f"{AWKWARD}/global_step2", "Checkpoint to resume")
    page.get_by_label("Ranks", exact=True).fill("0")
    expect(page.locator(".export .notice.bad")).to_contain_text("“Ranks” takes a number of ranks from 1")
    page.get_by_label("Ranks", exact=True).fill("3")
    choose(page, "2")
    expect(page.get_by_role("row", name="zero_optimization.stage")).to_contain_text("2")
    choose(page, "dcp")
    written = run_shell(command(page, "Command line"), tmp_path / "cli")
    choose(page, "Start a job")
    finished_job(page, server)
    folder = unpacked(page, tmp_path / "job", "Download")
    weight, moment = torch.empty(30, 20), torch.empty(30, 20)
    state = {"model": {"layers.0.w": weight}, "optimizer": {"state": {"layers.0.w": {"exp_avg": moment}}}}
    dcp.load(state, checkpoint_id=folder)
    assert weight.equal(truths[1]["layers.0.w"])
    assert moment.equal(truths[1]["layers.0.w::exp_avg"])
    assert tree(written) == tree(folder)


@needs_curl
def test_a_range_and_a_whole_run(page, visit, server, truths, tmp_path):
    visit(f"{AWKWARD}/global_step4", "Average")
    page.get_by_label("Steps to average").fill("3")
    choose(page, "The whole run")
    expect(page.locator(".export .notice")).to_contain_text(["1 step that cannot be opened", "2 steps with too few"])
    page.get_by_role("radio", name="Model to serve").check()
    choose(page, "A range")
    page.get_by_label("From", exact=True).select_option(label="step 3")
    page.get_by_label("To", exact=True).select_option(label="step 2")
    expect(page.get_by_role("link", name=ARCHIVE)).to_have_count(0)
    by_command = run_shell(command(page, "Command line"), tmp_path / "cli")
    run_shell(command(page, "curl"), tmp_path / "curl")
    choose(page, "Start a job")
    job, by_curl = finished_job(page, server), server.get("/v1/jobs").json()["items"][1]
    assert by_curl["options"] == job["options"]
    for item, other, truth in zip(job["items"], by_curl["items"], truths[1:3], strict=True):
        assert load_file(f"{item['output']}/model.safetensors")["layers.0.w"].equal(truth["layers.0.w"])
        assert tree(by_command / other["checkpoint"]) == tree(Path(item["output"]))


def test_a_path_on_the_server_needs_a_job(page, visit, server, root):
    visit(f"{AWKWARD}/global_step1")
    page.get_by_text("More options").click()
    page.get_by_label("Config and tokenizer from").fill(str(root / "absent"))
    choose(page, "Start a job")
    expect(page.locator(".export [role=alert]")).to_contain_text("absent does not exist")
    expect(page.locator(".field.refused")).to_contain_text("Config and tokenizer from")
    page.get_by_label("Config and tokenizer from").fill(str(root / "tiny-base"))
    expect(page.get_by_role("link", name=ARCHIVE)).to_have_count(0)
    choose(page, "Start a job")
    assert "config.json" in [file["name"] for file in finished_job(page, server)["items"][0]["files"]]


def test_the_whole_run_includes_a_step_that_was_just_saved(page, visit, root):
    for step in (1, 2):
        write_run(root / "live", SHAPES, 1, 3, step=step)
    visit("live/global_step1")
    choose(page, "The whole run")
    expect(page.locator("pre")).to_contain_text("global_step2")
    write_run(root / "live", SHAPES, 1, 3, step=3)
    expect(page.locator("pre")).to_contain_text("global_step3")


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_the_chosen_model_is_the_one_exported(page, visit, server, root):
    models = {"model": {"w": torch.ones(2)}, "ema": {"w": torch.zeros(2)}}
    dcp.save(models, checkpoint_id=root / "two/step_1")
    visit("two/step_1")
    page.get_by_label("Model", exact=True).select_option(label="ema")
    expect(page.locator("pre")).to_contain_text("--key ema")
    assert_same_tensors(load_file(saved(page, "model.safetensors")), models["ema"])
    choose(page, "Start a job")
    output = finished_job(page, server)["items"][0]["output"]
    assert_same_tensors(load_file(f"{output}/model.safetensors"), models["ema"])


def test_a_step_without_its_optimizer_files_gives_its_weights(page, visit, root):
    case = Case.named("z2-fp16")
    shutil.copytree(case.run, root / "slim", ignore=shutil.ignore_patterns("*optim_states.pt"))
    visit("slim/global_step3")
    expect(page.locator(".export .notice.bad")).to_contain_text("“Allow missing” exports the weights")
    page.get_by_label("Allow missing").check()
    weight = load_file(saved(page, "model.safetensors"))["embed.weight"]
    assert weight.equal(case.weights["embed.weight"].half().float())


def test_every_declared_option_has_a_control_or_an_aim(page, visit):
    visit(f"{AWKWARD}/global_step4")
    helps = set()
    for aim in ("Average", "Model to serve"):
        page.get_by_role("radio", name=aim).check()
        helps |= set(page.locator(".field .help").evaluate_all("all => all.map(help => help.id.slice(5))"))
    assert OPTIONS.keys() - helps == {"adapter", "merge_lora", "optimizer", "key", "dequantize"}


def test_a_late_answer_does_not_replace_a_newer_choice(page, visit):
    visit(f"{AWKWARD}/global_step1")
    expect(page.get_by_role("link", name=ARCHIVE)).to_be_visible()
    held = held_request(page, re.compile(r"/export\?.*fp16"), lambda: choose(page, "fp16"))
    expect(page.get_by_role("link", name=ARCHIVE)).to_have_count(0)
    choose(page, "bf16")
    expect(page.locator("pre")).to_contain_text("--dtype bf16")
    held.continue_()
    assert load_file(saved(page, "model.safetensors"))["layers.0.w"].dtype is torch.bfloat16


def test_a_lost_answer_makes_no_second_job(page, visit, server):
    def lose(route):
        route.fetch()
        route.abort()

    def count():
        return len(server.get("/v1/jobs?page_size=1000").json()["items"])

    before = count()
    visit(f"{AWKWARD}/global_step1")
    page.route("**/v1/jobs", lose, times=1)
    choose(page, "Start a job")
    expect(page.locator(".export [role=alert]")).to_contain_text("it will not start twice")
    page.reload()
    choose(page, "Start a job")
    finished_job(page, server)
    assert count() == before + 1
    page.go_back()
    choose(page, "Start a job")
    finished_job(page, server)
    assert count() == before + 2


def test_a_download_that_fails_midway_says_why(page, visit, root):
    visit("large")
    choose(page, "fp16")
    page.get_by_role("link", name=ARCHIVE).click()
    reason = "The download failed. late has values that overflow this dtype. Ask for “Type: bf16”"
    expect(page.locator(".export [role=alert]")).to_contain_text(reason)

    write_run(root / "corrupt", [{"w": (900, 900)}], 1, 3, step=1)
    (fragment,) = ckptsvc.open(root / "corrupt").describe("w").fragments["weight"]
    with (root / "corrupt/global_step1" / fragment.file).open("r+b") as file:
        file.seek(fragment.offset + 3_000_000)
        file.write(b"\x55\x55")
    visit("corrupt/global_step1", "Full state")
    held = held_request(page, "**/v1/downloads/*", page.get_by_role("link", name="model.safetensors").click)
    page.get_by_role("link", name="Jobs").click()
    expect(page.get_by_role("heading", name="Jobs")).to_be_visible()
    held.continue_()
    expect(page.locator(".late-failure")).to_contain_text(f"{fragment.file} (rank 0) is corrupt")


def test_a_deleted_step_is_not_downloaded(page, visit, root):
    write_run(root / "pruned", SHAPES, 1, 3, step=1)
    visit("pruned/global_step1")
    expect(page.get_by_role("link", name=ARCHIVE)).to_be_visible()
    page.route(re.compile(r"/v1/checkpoints/[^/]+$"), lambda route: None)  # or the page notices by itself
    shutil.rmtree(root / "pruned")
    page.get_by_role("link", name=ARCHIVE).click()
    expect(page.locator(".export [role=alert]")).to_have_text(re.compile(r"^No checkpoint has the id '[^']+'\.$"))


def test_missing_weights_and_warnings_are_on_the_form(page, visit):
    visit("z3-exclude-frozen/global_step3", token="reader")
    expect(page.locator(".missing")).to_contain_text("lacks the frozen weights of the model. So does this export")
    expect(page.locator(".export")).to_contain_text("saved with exclude_frozen_parameters")
    expect(page.get_by_role("button", name="Start a job")).to_be_disabled()

    visit("ds0.8-z3/global_step3")
    case = Case.named("ds0.8-z3")
    count = len(json.loads((case.folder / "case.json").read_text())["not_in_checkpoint"])
    expect(page.locator(".missing")).to_contain_text(f"lacks {count} weights")
    expect(page.locator(".export .notice.bad")).to_contain_text("all that is stored with “Allow missing”")
    expect(page.get_by_role("link", name=ARCHIVE)).to_have_count(0)
    page.get_by_label("Allow missing").check()
    expect(page.locator(".missing")).to_contain_text("So does this export")
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.locator("main").evaluate("main => main.scrollWidth - main.clientWidth") == 0
