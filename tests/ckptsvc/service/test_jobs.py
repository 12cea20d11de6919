"""Jobs, against real servers and their worker processes."""

import shutil
import signal
import sqlite3
from pathlib import Path

import psutil
import pytest

import ckptsvc
from ckptsvc.service.registry import checkpoint_id
from tests.support.brake import Brake
from tests.support.cases import FIXTURES, Case, assert_export_is, tree
from tests.support.processes import eventually, serving
from tests.support.synthetic import write_run

CASE = Case.named("z2-bf16-everything")


@pytest.fixture(scope="module")
def ids(root):
    names = {"small": "z2-bf16-everything", "other": "z2-client-state", "large": "large", "lacking": "ds0.8-z3"}
    return {key: checkpoint_id(str(next((root / name).glob("global_step*")))) for key, name in names.items()}


@pytest.fixture
def brake(tmp_path):
    brake = Brake(tmp_path / "brake")
    brake.apply()
    yield brake
    brake.release()


def submit(client, *checkpoints, headers=None, **options):
    response = client.post("/v1/jobs", json={"checkpoints": checkpoints, "options": options}, headers=headers)
    assert response.status_code == 202, response.text
    return response.headers["location"]


def finished(client, url):
    return eventually(lambda: (job := client.get(url).json())["finished_at"] and job)


def states(job):
    return [item["state"] for item in job["items"]]


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_one_bad_checkpoint_does_not_stop_the_others(client, ids):
    job = finished(client, submit(client, ids["lacking"], ids["small"], ids["small"], optimizer=True))
    bad, good = job["items"]
    assert (job["state"], bad["state"], good["state"]) == ("failed", "failed", "succeeded")
    assert (bad["problem"]["code"], Path(bad["output"]).exists()) == ("weights_missing", False)
    assert_export_is(Path(good["output"]), CASE.truth)
    assert job["bytes_done"] == job["bytes_total"] == sum(map(len, tree(Path(good["output"])).values()))


@pytest.mark.parametrize("run", [{"world_size": 2, "stage": 3}, {"to": "dcp"}])
def test_a_job_reshards(run, client, ids, root, out):
    body = {"checkpoints": [ids["small"]], "reshard": run}
    url = client.post("/v1/jobs", json=body).headers["location"]
    (item,) = finished(client, url)["items"]
    ckptsvc.reshard(root / "z2-bf16-everything", out, **run)
    assert tree(Path(item["output"])) == tree(out)
    name = item["files"][0]["name"]
    assert client.get(f"{url}/items/{ids['small']}/files/{name}").content == (out / name).read_bytes()
    assert (client.delete(url).status_code, Path(item["output"]).exists()) == (204, False)
    assert client.post("/v1/jobs", json=body | {"options": {"dtype": "bf16"}}).json()["option"] == "dtype"
    outside = {"reshard": run | {"ds_config": str(out / name)}}
    assert client.post("/v1/jobs", json=body | outside).json()["code"] == "outside_roots"


def test_options_give_what_convert_gives(client, root, out):
    options = {"dtype": "bf16", "max_shard_size": "2kB", "exclude": ["*.bias"], "rename": ["head=top"], "tied": "once"}
    options["assets_from"] = str(root / "hf-trainer-z3")
    url = client.post("/v1/jobs", json={"pattern": "*/z2-bf16-*", "options": options}).headers["location"]
    (item,) = finished(client, url)["items"]
    ckptsvc.convert(CASE.run, out, **options)
    files = f"{url}/items/{item['checkpoint']}/files/"
    assert {file["name"]: client.get(files + file["name"]).content for file in item["files"]} == tree(out)
    part = client.get(files + "config.json", headers={"Range": "bytes=5-9"})
    assert (part.status_code, part.content) == (206, (out / "config.json").read_bytes()[5:10])


@pytest.mark.parametrize(
    ("body", "status"),
    [
        ({"checkpoints": []}, 422),
        ({"checkpoints": ["absent"]}, 404),
        ({"pattern": "absent*"}, 422),
        ({"options": {"dtype": "int8"}}, 422),
        ({"options": {"optimiser": True}}, 422),
        ({"options": {"max_shard_size": "lots"}}, 422),
        ({"options": {"rename": ["nothing"]}}, 422),
        ({"options": {"assets_from": "/\0"}}, 422),
        ({"output": "/tmp"}, 422),
    ],
)
def test_a_bad_request_starts_nothing(body, status, client, ids):
    before = client.get("/v1/jobs?page_size=1000").json()["items"]
    assert client.post("/v1/jobs", json={"checkpoints": [ids["small"]]} | body).status_code == status
    assert len(client.get("/v1/jobs?page_size=1000").json()["items"]) == len(before)


@pytest.mark.parametrize(
    ("body", "kind", "words"),
    [("{}", "application/x-www-form-urlencoded", "Content-Type"), ("{", "application/json", "not valid JSON")],
)
def test_a_mistyped_curl_request_is_explained(body, kind, words, client):
    assert words in client.post("/v1/jobs", content=body, headers={"Content-Type": kind}).json()["detail"]


def test_idempotency_and_paging(client, ids):
    key = {"Idempotency-Key": "once"}
    first = submit(client, ids["small"], headers=key)
    second = submit(client, ids["small"])
    assert submit(client, ids["small"], headers=key) == first != second
    other = client.post("/v1/jobs", json={"checkpoints": [ids["other"]]}, headers=key)
    assert (other.status_code, other.json()["code"]) == (422, "idempotency_key_reused")
    page = client.get("/v1/jobs?page_size=1").json()
    after = client.get("/v1/jobs", params={"page_size": 1, "page_token": page["next_page_token"]}).json()
    assert [f"/v1/jobs/{found['items'][0]['id']}" for found in (page, after)] == [second, first]


def test_delete_removes_only_what_the_job_wrote(client, ids):
    url = submit(client, ids["small"], ids["other"])
    first, second = (Path(item["output"]) for item in finished(client, url)["items"])
    (second / "notes.txt").write_text("mine")
    assert client.delete(url).status_code == 204
    assert (client.get(url).status_code, first.exists(), tree(second)) == (404, False, {"notes.txt": b"mine"})


def test_the_final_model_of_a_trainer_is_not_taken_for_a_step_below_it(client, root):
    write_run(root / "trained" / "checkpoint-3", [{"w": (9,)}], 2, 2)
    ckptsvc.convert(CASE.run, root / "final")
    shutil.move(root / "final" / "model.safetensors", root / "trained")
    (item,) = finished(client, submit(client, checkpoint_id(str(root / "trained"))))["items"]
    assert set(ckptsvc.open(item["output"])) == set(CASE.weights)


def test_progress_bounds_cancel_and_a_killed_worker(root, ids, brake, tmp_path):
    words = root, "--output-root", tmp_path / "outputs", "--workers", 1, "--max-jobs", 2
    with serving(*words, env=brake.env) as client:
        running = submit(client, ids["small"], ids["large"], ids["other"])
        (worker,) = brake.held()
        queued = submit(client, ids["large"])
        job = eventually(lambda: (job := client.get(running).json())["items"][1]["bytes_done"] and job)
        assert states(job) == ["succeeded", "running", "queued"]
        assert job["items"][1]["bytes_done"] <= job["items"][1]["bytes_total"] > 12_000_000
        assert (client.get(queued).json()["state"], client.get(queued).headers["retry-after"]) == ("queued", "1")
        full = client.post("/v1/jobs", json={"checkpoints": [ids["small"]]})
        assert (full.status_code, "retry-after" in full.headers) == (429, True)
        assert client.delete(running).status_code == 409

        assert client.post(running + "/cancel").status_code == 200
        job = finished(client, running)
        assert (job["state"], states(job), is_gone(worker)) == ("cancelled", ["succeeded", *["cancelled"] * 2], True)
        assert list((tmp_path / "outputs" / job["id"]).iterdir()) == [Path(job["items"][0]["output"])]
        assert client.post(running + "/cancel").json() == job

        (second,) = set(brake.held(2)) - {worker}
        psutil.Process(second).kill()
        brake.release()
        (item,) = finished(client, queued)["items"]
        assert (item["state"], item["attempts"]) == ("succeeded", 2)
        assert not list((tmp_path / "outputs").rglob(".*"))


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_an_accepted_job_finishes_after_a_restart(number, root, ids, brake, tmp_path, out, cli):
    words, key = (root, "--data-dir", tmp_path / "data", "--workers", 1), {"Idempotency-Key": "k"}
    with serving(*words, env=brake.env) as client:
        url = submit(client, ids["small"], ids["large"], ids["other"], headers=key)
        (worker,) = brake.held()
        done, cut, _ = (Path(item["output"]) for item in client.get(url).json()["items"])
        inode = (done / "model.safetensors").stat().st_ino
        client.process.send_signal(number)
        eventually(lambda: is_gone(worker))
    assert list(cut.parent.iterdir()) == [done]
    with serving(*words) as client:
        job = finished(client, url)
        assert submit(client, ids["small"], ids["large"], ids["other"], headers=key) == url
        second = cli("serve", *words, "--port", 0)
    assert (job["state"], [item["attempts"] for item in job["items"]]) == ("succeeded", [1, 2, 1])
    assert (done / "model.safetensors").stat().st_ino == inode
    ckptsvc.convert(root / "large", out)
    assert tree(cut) == tree(out)
    assert (second.status, "another --data-dir" in second.stderr) == (1, True)


def test_records_of_schema_1_are_read_and_later_ones_refused(root, tmp_path, cli):
    database = sqlite3.connect(tmp_path / "jobs.sqlite")
    database.executescript((FIXTURES / "formats" / "jobs-1" / "jobs.sql").read_text())
    with serving(root, "--data-dir", tmp_path) as client:
        job = finished(client, "/v1/jobs/frozen")
    assert (states(job), job["options"]["dtype"]) == (["succeeded", "failed", "failed"], "bf16")
    assert job["items"][0]["files"] == [{"name": "model.safetensors", "size": 4096}]
    # The last was running, so it is tried again, and lies outside this server's roots.
    assert [(item["problem"] or {}).get("code") for item in job["items"]] == [None, "file_cut", "checkpoint_not_found"]
    database.executescript("PRAGMA user_version = 2")
    database.close()
    refused = cli("serve", root, "--data-dir", tmp_path, "--port", 0)
    assert (refused.status, "Upgrade ckptsvc" in refused.stderr) == (1, True)
