"""The page while answers are late, the trainer saves and prunes, and the server restarts."""

import os
import re
import shutil

import pytest
from playwright.sync_api import expect

from tests.support.browsing import SCANNING_ALWAYS, card, downloaded, held_request, id_of, poll_often, visit
from tests.support.planting import change_masters, write_intact_run
from tests.support.processes import serving

SHAPES = [{"layers.0.w": (30, 20), "layers.1.w": (30, 20)}]
SHARD = "bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("live")


@pytest.fixture(scope="module")
def server(root):
    with serving(root, before=SCANNING_ALWAYS) as client:
        yield client


@pytest.fixture
def run(root, page):
    poll_often(page)
    for step in (1, 2):
        save(root / "run", step)
    yield root / "run"
    shutil.rmtree(root / "run")


def save(run, step):
    return write_intact_run(run, SHAPES, 2, 3, step=step)


def pretend_steps_are_large(page):
    def enlarge(route):
        answer = route.fetch().json()
        for item in answer.get("items", [answer]):
            item["size"] = item["size"] and 10**10
        route.fulfill(json=answer)

    page.route(re.compile(r"/v1/checkpoints(\?.*|/[^/]+)$"), enlarge)


def test_a_late_answer_to_an_earlier_choice_is_cancelled(page, server, run):
    change_masters(run, 1, 0, lambda flat: flat[300:].zero_())
    visit(page, server, "global_step1")
    outliers = card(page, "Outliers")
    expect(outliers.get_by_role("table")).to_be_visible()
    late = held_request(page, "**/stats?sort=norm*", outliers.get_by_role("button", name="Norm").click)
    expect(outliers.get_by_role("table")).to_be_hidden()
    with page.expect_event("requestfailed", lambda request: request == late.request):
        outliers.get_by_role("button", name="Zeros").click()
    expect(outliers.get_by_role("row").nth(1)).to_contain_text(re.compile("^layers.1.wweight.*50%"))


def test_a_verdict_lasts_only_as_long_as_the_files(page, server, run):
    visit(page, server)
    page.get_by_role("button", name="Verify all steps").click()
    expect(page.locator(".run")).to_contain_text("The last intact step is step 2.")
    os.truncate(run / "global_step2" / SHARD, 1000)
    expect(page.locator(".step")).to_contain_text(["intact", "incomplete"])
    expect(page.locator(".run")).not_to_contain_text("last intact")
    page.locator(".step").last.click()
    expect(card(page, "Health")).to_contain_text(SHARD)
    page.get_by_role("link", name="step 1, intact").click()
    expect(card(page, "Health")).to_contain_text("Intact.")
    change_masters(run, 1, 1, lambda flat: flat[0].fill_(float("nan")))
    expect(card(page, "Health")).to_contain_text("Not intact")


def test_a_step_that_is_being_saved_opens_when_it_is_complete(page, server, run, tmp_path):
    visit(page, server, "global_step2", "parameter?name=layers.0.w")
    expect(page.locator(".trend .point")).to_have_count(2)
    save(tmp_path, 3)
    (tmp_path / "global_step3" / SHARD).rename(tmp_path / SHARD)
    shutil.move(tmp_path / "global_step3", run)
    page.get_by_role("link", name="step 3, incomplete").click()
    page.get_by_role("button", name="Verify").click()
    expect(card(page, "Health")).to_contain_text("This step does not open")
    assert not re.search("shard_dirs|shard folders", card(page, "Health").inner_text())
    shutil.move(tmp_path / SHARD, run / "global_step3")
    expect(page.get_by_role("link", name="step 3, opens")).to_be_visible()
    expect(page.locator(".trend .point")).to_have_count(3)
    expect(page.locator("aside footer")).to_have_text("2 tensors")
    save(run, 4)
    expect(page.locator(".trend .point")).to_have_count(4)


def test_a_pruned_step_leads_to_its_run(page, server, run):
    visit(page, server, "global_step1", "parameter?name=layers.1.w")
    expect(page.locator("h2.title")).to_be_visible()
    shutil.rmtree(run / "global_step1")
    expect(page.locator("main")).to_contain_text("This step no longer exists")
    page.reload()
    page.locator(".step", has_text="step 2").click()
    expect(page.locator("h2.title")).to_have_text("layers.1.w")
    page.goto(f"{server.base_url}/#/c/other-global_step1-0123456789")
    expect(page.locator("main")).to_contain_text("There is no such step")


def test_a_comparison_follows_the_other_step(page, server, run):
    visit(page, server, "global_step2", "compare")
    expect(page.locator("main")).to_contain_text("Equal")
    change_masters(run, 1, 0, lambda flat: flat[0].add_(1))
    expect(page.locator(".tiles")).to_contain_text("1 of 2")
    shutil.rmtree(run / "global_step1")
    expect(page.locator("main")).to_contain_text("The other step no longer exists")


def test_nothing_large_is_read_without_a_click(page, server, run):
    pretend_steps_are_large(page)
    reads = []
    page.on("request", lambda request: re.search("/(stats|verify)", request.url) and reads.append(request.url))
    visit(page, server, "global_step2")
    page.get_by_role("button", name="Peak").click()
    page.get_by_role("button", name="Find jumps").click()
    jumps = card(page, "Jumps in this run")
    expect(jumps).to_contain_text("No tensor jumps over 2 steps")
    save(run, 3)
    expect(jumps).to_contain_text("No tensor jumps over 2 steps.Not included: 1 new step. This reads 10 GB.")
    assert all("/runs/" in url for url in reads)
    with page.expect_request("**/stats?sort=peak*"):
        page.get_by_role("button", name="Find outliers").click()
    page.unroute_all(behavior="ignoreErrors")


def test_two_tabs_and_a_restart(page, tmp_path):
    poll_often(page)
    weight = save(tmp_path, 1)["layers.0.w"]
    words, second = (tmp_path, "--token", "secret"), page.context.new_page()
    download = page.get_by_role("link", name="Download", exact=True)
    with serving(*words) as client:
        client.headers["Authorization"] = "Bearer secret"
        address = f"{client.base_url}/#/c/{id_of(client, 'global_step1')}/parameter?name=layers.0.w"
        page.goto(address)
        page.get_by_label("Token").fill("secret")
        page.keyboard.press("Enter")
        expect(download).to_be_visible()
        second.goto(address)
        expect(second.locator("#session")).to_have_text("Sign out")  # and not "read only"
    expect(page.locator("#away")).to_be_visible()
    download.click()
    expect(page.get_by_role("alert")).to_contain_text("The server does not answer")

    with serving(*words, port=client.base_url.port):
        assert downloaded(page, download)["weight"].equal(weight)
        expect(page.locator("#away")).to_be_hidden()
    second.get_by_role("button", name="Sign out").click()
    expect(second.locator("main")).to_contain_text("You are signed out. The server did not answer")
    expect(page.get_by_label("Token")).to_be_visible()

    with serving(*words, port=client.base_url.port):
        expect(second.locator("main")).not_to_contain_text("did not answer")
        assert page.context.cookies() == []
