"""The page tells the truth about each format, mesh and model, in its own words."""

import math
import re
import shutil

import pytest
import torch
from playwright.sync_api import expect
from safetensors.torch import save_file

from tests.support.browsing import card, downloaded, id_of, visit
from tests.support.cases import FIXTURES
from tests.support.planting import change_masters, write_intact_run
from tests.support.processes import serving
from tests.support.synthetic import write_nvme_run

EMA = torch.arange(32.0).reshape(8, 4)
TRAINERS = ["megatron-tp2-pp2", "verl-fsdp2-hybrid", "torchtitan0.2-fsdp2-tp2", "nanogpt"]
LAYERS = sorted(map(str, range(12)))


def save(folder, tensors, name="model"):
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / f"{name}.safetensors")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("shown") / "runs"
    for name in TRAINERS:
        shutil.copytree(FIXTURES / "trainers" / name / "checkpoint", root / name)
    write_nvme_run(root / "nvme", [{"w": (6, 5)}])
    for model in ("actor", "critic"):
        shutil.copytree(root / "verl-fsdp2-hybrid/global_step_3/actor", root / "ppo/global_step_3" / model)
    client_state = {"ema": {"w": EMA}, "rng": {"cpu": torch.get_rng_state()}}
    write_intact_run(root / "with-ema", [{"w": (8, 4)}], 2, 2, client_state=client_state)
    for step in (1, 2):
        write_intact_run(root / "nan", [{"w": (8, 4), "one": (1,)}], 2, 3, step=step, values={"w": -EMA.flip(0)})
    change_masters(root / "nan", 2, 1, lambda flat: flat[0].fill_(math.nan))
    for step in range(1, 41):
        layers = {f"layers.{layer}.w": torch.full((4,), 100.0 + step) for layer in LAYERS}
        save(root / f"plain/checkpoint-{step}", layers | {"lora_B": torch.full((4,), step - 1.0)})
    save(root / "unrelated", {"other": torch.ones(4)})
    save(root / "stray", {"w": EMA}, "my_weights")
    (root / "two").mkdir()
    torch.save({"ema": {"model": {"w": EMA}}, "policy": {"w": EMA + 1}, "value": {"w": EMA + 2}}, root / "two/ckpt.pt")
    with serving(root) as client:
        yield client


@pytest.mark.parametrize(
    ("name", "tiles", "label"),
    [
        ("megatron", "Megatron.*Ranks4pipeline 2 . tensor 2", "pipeline 0, tensor 1"),
        ("verl", "verl.*Ranks4ddp 2 . fsdp 2", "ddp 0, fsdp 1"),
        ("torchtitan", "DCP.*Ranks4", "rank 3"),
        ("nanogpt", "torch.save", "ckpt.pt"),
    ],
)
def test_each_format_is_described_and_drawn(page, server, name, tiles, label):
    visit(page, server, name)
    expect(page.locator(".tiles")).to_contain_text(re.compile(tiles))
    expect(card(page, "Health")).to_contain_text("Intact.")
    page.get_by_role("searchbox").fill("wq" if name == "torchtitan" else "0 proj weight")
    page.get_by_role("treeitem").first.click()
    expect(page.locator(".fragments")).to_contain_text(label)
    expect(page.locator("canvas")).to_be_visible()


def test_files_of_one_name_are_told_apart(page, server):
    visit(page, server, "nvme", "parameter?name=w")
    expect(page.locator(".fragments text")).to_have_text([f"rank {rank} · 10 values" for rank in range(3)])
    expect(page.locator("details.card")).to_contain_text("offloaded_tensors/rank02/0_1.tensor.swp")


def test_an_ema_can_be_chosen_downloaded_and_compared(page, server):
    visit(page, server, "with-ema", "parameter?name=w")
    expect(page.get_by_label("Model").locator("option")).to_have_text(["model", "ema"])
    page.get_by_label("Model").select_option("ema")
    expect(page.locator(".states .facts")).to_contain_text(["max31"])
    assert downloaded(page, page.get_by_role("link", name="Download", exact=True))["weight"].equal(EMA)
    page.get_by_role("link", name="Compare").click()
    page.get_by_label("Changes since").select_option("model")
    expect(page.locator(".tiles")).to_contain_text("1 of 1")


def test_a_critic_can_be_chosen(page, server):
    visit(page, server, "ppo/global_step_3/actor")
    page.get_by_label("Model").select_option("critic")
    expect(page).to_have_url(re.compile(id_of(server, "critic")))
    expect(page.get_by_role("heading", level=1)).to_contain_text("ppo/critic")


def test_a_step_without_a_default_model_asks_for_one(page, server):
    visit(page, server)
    card(page, "runs/two").get_by_role("link", name="several models").click()
    page.get_by_label("Model").select_option("value")
    page.get_by_role("treeitem", name="w").click()
    expect(page.locator(".states .facts")).to_contain_text(["max33"])


def test_a_nan_is_on_its_own_rank(page, server):
    visit(page, server, "nan/global_step2")
    expect(card(page, "Outliers").get_by_role("row").nth(1).get_by_role("cell").nth(4)).to_have_text("1")
    expect(card(page, "Jumps in this run").get_by_role("row").nth(1).get_by_role("cell").nth(6)).to_have_text("1")
    page.get_by_role("treeitem", name="one").click()
    expect(page.locator(".fragments text")).to_have_text(["rank 0 · 1 value"])


def test_changes_from_zero_and_models_with_nothing_in_common(page, server):
    visit(page, server, "plain/checkpoint-2", "compare")
    expect(page.locator(".tiles .name")).to_have_text("lora_B")
    expect(page.locator("summary .name")).to_have_text([*(f"layers.{n}" for n in range(12)), "lora_B"])
    page.get_by_label("Changes since").select_option("unrelated of runs/unrelated")
    expect(page.locator("main")).to_contain_text("no name in common")
    expect(page.locator("main")).not_to_contain_text("Relative change")


def test_a_long_run_of_plain_files(page, server):
    visit(page, server)
    expect(page.locator("details.card")).to_contain_text("runs/stray/my_weights.safetensors")
    card(page, "runs/plain").get_by_role("button", name="Show 28 earlier steps").click()
    card(page, "runs/plain").get_by_role("link", name="step 1 opens").click()
    expect(page.get_by_role("link", name="step 40, opens")).to_be_in_viewport(ratio=1)
    expect(page.locator("a.line .label")).to_have_text([*(f"{n}.w" for n in range(12)), "lora_B"])
    page.get_by_role("treeitem", name="10.w").click()
    expect(page.locator(".trend .point")).to_have_count(40)


def test_tabs_and_the_tree_keep_the_state_and_the_search(page, server):
    visit(page, server, "nan/global_step1", "parameter?name=one")
    page.get_by_role("button", name="exp_avg", exact=True).click()
    page.get_by_role("searchbox").fill("w")
    for role, name in (("link", "Compare"), ("link", "Parameter"), ("treeitem", "w")):
        page.get_by_role(role, name=name).click()
        expect(page.locator("main")).to_contain_text("Changes since" if name == "Compare" else "Heat map")
        expect(page.get_by_role("button", pressed=True)).to_have_text("exp_avg")
        expect(page.get_by_role("searchbox")).to_have_value("w")


@pytest.mark.parametrize(
    ("said", "shown"),
    [
        ("No run has the id 'x'. GET /v1/runs lists them.", "No run has the id 'x'."),
        ("There is no 'w'. The /parameters route lists the names.", "There is no 'w'."),
        ("It holds two. Choose one: key=ema, key=model.", "It holds two. Choose one: “Model: ema”, “Model: model”."),
        ("/runs/a--b/last=1 is cut. Use another step.", "/runs/a--b/last=1 is cut. Use another step."),
    ],
    ids=range(4),
)
def test_advice_is_in_the_words_of_the_page(page, server, said, shown):
    page.goto(f"{server.base_url}/#/none")
    assert page.evaluate("async said => (await import('./static/wording.js')).inPageWords(said)", said) == shown
