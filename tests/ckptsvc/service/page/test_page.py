"""The web page in headless Chromium, against a real server."""

import math
import re
import shutil

import numpy as np
import pytest
from playwright.sync_api import expect
from safetensors.numpy import save_file

from tests.support.browsing import card, downloaded, visit
from tests.support.cases import Case
from tests.support.planting import change_masters, write_intact_run
from tests.support.processes import eventually, serving

MARKUP = '<img src=x onerror="alert(1)">/#?&%'
SHAPES = [{"layers.0.w": (30, 20), "layers.1.w": (30, 20), "layers.1.b": (30,), MARKUP: (6,)}]
SHARD = "bf16_zero_pp_rank_2_mp_rank_00_optim_states.pt"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("page") / "runs"


@pytest.fixture(scope="module")
def truth(folder):
    """Of step 1. In step 3 rank 2's part of layers.1.w has grown, step 4 has a NaN, and step 5 lacks a shard."""
    truths = [write_intact_run(folder / "a", SHAPES, 3, 3, step=step) for step in range(1, 6)]
    change_masters(folder / "a", 3, 2, lambda flat: flat[200:400].mul_(100))
    change_masters(folder / "a", 4, 2, lambda flat: flat[21].fill_(math.nan))
    (folder / "a/global_step5" / SHARD).unlink()
    experts = {f"layers.0.experts.{n}.w": (64, 4) for n in range(40)}
    write_intact_run(folder / "wide", [experts], 64, 3, step=8)
    write_intact_run(folder / "wide", [experts], 1, 3, step=9)
    change_masters(folder / "wide", 9, 0, lambda flat: flat[-1].fill_(9))
    shutil.copytree(Case.named("autotp-z2").run, folder / "split")
    return truths[0]


@pytest.fixture(scope="module")
def server(folder, truth):
    with serving(folder) as client:
        yield client


def test_from_the_runs_to_the_nan(page, server):
    visit(page, server)
    run = card(page, "runs/a")
    expect(run.locator(".step")).to_contain_text(["opens"] * 4 + ["incomplete"])
    run.get_by_role("button", name="Verify all steps").click()
    expect(run).to_contain_text("The last intact step is step 3.")
    run.get_by_role("link", name="step 4 faulty").click()
    expect(card(page, "Health").get_by_role("cell")).to_have_text(
        ["NaN", "layers.0.w", "weight", "1", "[21, 1]", "2", SHARD]
    )
    expect(card(page, "Outliers").get_by_role("link").first).to_have_text("layers.0.w")
    expect(card(page, "Jumps in this run").get_by_role("row").nth(1)).to_contain_text("2 → 3layers.1.w")
    page.get_by_role("link", name="step 5, incomplete").click()
    expect(card(page, "Health")).to_contain_text(f"{SHARD} (rank 2) is missing")


def test_a_parameter_is_drawn_and_its_link_can_be_shared(page, server, truth):
    visit(page, server, "global_step3", "parameter?name=layers.1.w")
    expect(page.locator(".fragments text")).to_have_text([f"rank {rank} · 200 values" for rank in range(3)])
    expect(page.get_by_role("img", name="Histogram")).to_have_count(3)
    expect(page.locator(".trend .point")).to_have_count(4)
    expect(page.locator(".trend .jump")).to_have_attribute("aria-label", re.compile("^step 3, .* on rank 2"))
    pixels = page.locator("canvas").evaluate("c => [...c.getContext('2d').getImageData(0, 0, c.width, c.height).data]")
    brightness = np.reshape(pixels, (30, 20, 4)).mean(axis=(1, 2))
    assert brightness[20:].min() > brightness[:20].max()

    page.get_by_role("button", name="exp_avg", exact=True).click()
    page.get_by_role("link", name="step 1, opens").press("Enter")
    expect(page.get_by_role("heading", level=1)).to_contain_text("step 1")
    expect(page.get_by_role("link", name="step 1, opens")).to_be_focused()
    page.reload()
    expect(page.get_by_role("heading", level=1)).to_contain_text("step 1")
    expect(page.get_by_role("button", name="exp_avg", exact=True)).to_have_attribute("aria-pressed", "true")
    expect(page.get_by_role("treeitem", selected=True)).to_have_attribute("title", "layers.1.w")
    state = downloaded(page, page.get_by_role("link", name="Download", exact=True))
    assert state["exp_avg"].equal(truth["layers.1.w::exp_avg"])


def test_column_pieces_stand_side_by_side(page, server):
    visit(page, server, "split", "parameter?name=model.layers.0.self_attn.o_proj.weight")
    expect(page.locator(".fragments text")).to_contain_text(["data 0, tensor 0", "data 0, tensor 1"])
    expect(page.locator(".caption").first).to_contain_text("On 2 of 4 ranks (data 2 \N{MULTIPLICATION SIGN} tensor 2)")
    left, right = (piece.bounding_box() for piece in page.locator(".fragments rect").all())
    assert (right["x"], right["y"]) == pytest.approx((left["x"] + left["width"], left["y"]))


def test_many_ranks_are_drawn_in_groups_and_told_apart_by_the_pointer(page, server):
    visit(page, server, "global_step8", "parameter?name=layers.0.experts.0.w")
    expect(page.locator(".fragments text")).to_have_text([f"ranks {n} to {n + 7} · 32 values" for n in range(0, 64, 8)])
    page.locator(".fragments").hover(position={"x": 50, "y": 208 * 41.5 / 64})
    expect(page.get_by_role("tooltip").locator("strong")).to_have_text("rank 41")


def test_the_one_expert_that_changed_comes_first_and_a_phone_can_see_it(page, server):
    page.set_viewport_size({"width": 360, "height": 700})
    visit(page, server, "global_step9", "compare")
    page.locator("summary", has_text="layers.0").press("Enter")
    expect(page.locator(".layers").get_by_role("link").first).to_have_text("layers.0.experts.39.w")
    assert page.locator("main").evaluate("main => main.scrollWidth - main.clientWidth") == 0


def test_names_stay_text(page, server):
    visit(page, server, "global_step1")
    expect(card(page, "Outliers")).to_contain_text("layers")
    page.get_by_role("treeitem", name="<img").click()
    expect(page.locator("h2.title")).to_have_text(MARKUP)
    expect(page.get_by_role("img", name="Histogram")).to_have_count(3)
    expect(page.locator("#view img")).to_have_count(0)


def test_a_diff_by_layer(page, server):
    visit(page, server, "global_step3", "compare")
    expect(page.locator(".tiles")).to_contain_text("1 of 4")
    expect(page.locator(".tiles .name")).to_have_text("layers.1.w")
    page.locator("summary", has_text="layers.1").press("Enter")
    expect(page.get_by_role("row", name="layers.1.w").get_by_role("cell").nth(1)).to_have_text("200")
    visit(page, server, "global_step2", "compare")
    expect(page.locator("main")).to_contain_text("Equal: no value differs in 4 tensors")


def test_fifty_thousand_tensors_by_keyboard(page, tmp_path):
    one = np.ones(1, np.float32)
    save_file({f"layers.{n // 1000}.experts.{n % 1000}.w": one for n in range(50_000)}, tmp_path / "model.safetensors")
    with serving(tmp_path) as client:
        visit(page, client, tmp_path.name)
        expect(page.locator("aside footer")).to_have_text("50,000 tensors")
        page.keyboard.press("/")
        page.keyboard.type("experts")
        expect(page.locator("aside footer")).to_have_text("50,000 of 50,000 tensors")
        assert page.get_by_role("treeitem").count() < 100
        page.keyboard.type(".999 s.4")
        for key in ("ArrowDown", "End", "ArrowUp", "Enter"):
            page.keyboard.press(key)
        expect(page.locator("h2.title")).to_have_text("layers.48.experts.999.w")
        page.get_by_role("searchbox").fill("nothing")
        expect(page.locator("aside")).to_contain_text("No name matches")


def test_arrows_walk_the_tree(page, server):
    visit(page, server, "global_step1")
    expect(page.locator("aside footer")).to_have_text("4 tensors")
    page.get_by_role("tree").focus()
    for key in ("ArrowLeft", "ArrowRight", "ArrowRight", "ArrowDown", "ArrowRight", "ArrowDown", "ArrowDown", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("h2.title")).to_have_text("layers.1.b")


def test_loading_error_and_empty_states(page, server):
    held = []
    page.route("**/v1/runs?*", lambda route: held.append(route))
    visit(page, server)
    eventually(lambda: page.title() and held)  # routes are handled only during a call to the browser
    expect(page.get_by_role("status")).to_have_text("Looking for runs")
    held[0].abort()
    expect(page.get_by_role("alert")).to_contain_text("The server does not answer")
    page.route("**/v1/runs?*", lambda route: route.fulfill(json={"items": [], "next_page_token": ""}))
    page.get_by_role("button", name="Try again").click()
    expect(page.locator("main")).to_contain_text("No checkpoints yet")
    page.get_by_role("link", name="Jobs").click()
    expect(page.locator("main")).to_contain_text("No jobs yet")
    visit(page, server, "global_step1", "parameter?name=layers.9.w")
    expect(page.get_by_role("alert")).to_contain_text("has no parameter named 'layers.9.w'")


def test_the_theme_follows_the_system_until_it_is_chosen(page, server):
    light, dark = re.compile(r"rgb\(2\d\d,"), re.compile(r"rgb\(\d\d?,")
    visit(page, server)
    expect(page.locator("body")).to_have_css("background-color", light)
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", dark)
    page.get_by_role("button", name="Light theme").click()
    page.reload()
    expect(page.locator("body")).to_have_css("background-color", light)
