"""The jobs in headless Chromium."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect
from safetensors.numpy import save_file

from ckptsvc.service.registry import checkpoint_id
from tests.support.browsing import held_request
from tests.support.processes import serving

# A worker reads slowly, and stands still halfway through its file until it is cancelled.
HALFWAY = """
import os, select, sys, time
preadv = os.preadv

def held(descriptor, buffers, offset):
    if len(buffers[0]) > 100_000:
        time.sleep(0.1)
        if offset >= 4e6 and select.select([0], [], [], 120):
            os._exit(1)
    return preadv(descriptor, buffers, offset)

if any("worker" in word for word in sys.orig_argv[:4]):
    os.preadv = held
"""


def write_model(folder, size=3):
    folder.mkdir(parents=True)
    save_file({"w": np.ones(size, np.float32)}, folder / "model.safetensors")
    return checkpoint_id(str(folder))


@pytest.fixture
def held_server(tmp_path):
    """Its one worker never finishes a large model, so later jobs stay queued."""
    large = write_model(tmp_path / "runs/large", 2_000_000)
    (tmp_path / "sitecustomize.py").write_text(HALFWAY)
    with serving(tmp_path / "runs", "--workers", 1, env={"PYTHONPATH": str(tmp_path)}) as client:
        client.first_job = client.post("/v1/jobs", json={"checkpoints": [large]}).json()["id"]
        yield client


def test_a_job_shows_its_progress_and_can_be_cancelled(page, held_server):
    page.goto(f"{held_server.base_url}/#/jobs")
    expect(page.locator(".gauge")).to_contain_text(re.compile(r"^[1-4](\.\d+)? MB of 8 MB$"))
    expect(page.locator(".job [role=status]")).to_have_text("running")
    expect(page.get_by_role("button", name="Delete")).to_have_count(0)
    assert 0.1 < page.get_by_role("progressbar").evaluate("bar => bar.value") < 0.6
    page.get_by_role("button", name="Cancel").click()
    expect(page.locator(".job [role=status]")).to_have_text("cancelled")
    expect(page.get_by_role("progressbar")).to_be_hidden()
    assert held_server.get(f"/v1/jobs/{held_server.first_job}").json()["state"] == "cancelled"


def test_every_job_and_every_step_is_on_some_page(page, held_server, tmp_path):
    steps = [write_model(tmp_path / f"runs/a/checkpoint-{number}") for number in range(1, 24)]
    for number in range(54):
        job = held_server.post("/v1/jobs", json={"checkpoints": steps[:1], "options": {"strip_prefix": f"p{number}"}})
        held_server.post(f"/v1/jobs/{job.json()['id']}/cancel")
    held_server.post("/v1/jobs", json={"checkpoints": steps, "options": {"dtype": "bf16", "exclude": ["a", "b"]}})
    page.goto(f"{held_server.base_url}/#/jobs")
    newest = page.locator(".job").first
    expect(newest.locator(".job-options li")).to_have_text(["Format safetensors", "Type bf16", "Exclude a, b"])
    for first in (23, 13, 3):
        names = [f"runs/a/checkpoint-{number}" for number in range(first, max(0, first - 10), -1)]
        expect(newest.locator(".job-items a")).to_have_text(names)
        if first > 3:
            newest.get_by_role("button", name="Older steps").click()
    expect(newest.get_by_role("button", name="Older steps")).to_be_disabled()
    for first in range(44, 0, -10):
        page.get_by_role("button", name="Older", exact=True).click()
        prefixes = [f"p{number}" for number in range(first, max(-1, first - 10), -1)]
        expect(page.locator(".job-options li", has_text="Strip prefix").locator(".name")).to_have_text(prefixes)
    expect(page.get_by_role("button", name="Older", exact=True)).to_be_disabled()
    page.get_by_role("link", name="runs/large").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("runs/large")


def test_deleting_a_job_removes_its_output(page, tmp_path):
    id = write_model(tmp_path / "model")
    with serving(tmp_path) as client:
        jobs = [client.post("/v1/jobs", json={"checkpoints": [id]}).json() for _ in range(2)]
        older, newer = (Path(job["items"][0]["output"]) for job in jobs)
        page.goto(f"{client.base_url}/#/jobs")
        expect(page.locator(".job [role=status]")).to_have_text(["succeeded"] * 2)
        stale, held = client.get("/v1/jobs").json(), held_request(page, "**/v1/jobs?*", lambda: None)
        page.get_by_role("button", name="Delete", exact=True).first.click()
        assert newer.exists()
        page.get_by_role("button", name="Delete the job and its output").click()
        expect(page.locator(".job")).to_have_count(1)
        held.fulfill(json=stale)
        assert (older.exists(), newer.exists()) == (True, False)

        shutil.rmtree(older)
        page.get_by_role("link", name="Download").click()
        expect(page.locator(".job-items [role=alert]")).to_contain_text("model.safetensors is no longer in")
        assert page.locator(".job").count() == 1
        page.goto(f"{client.base_url}/#/jobs/{jobs[1]['id']}")
        expect(page.locator("main")).to_contain_text("This job does not exist")
