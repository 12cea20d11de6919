"""Listing and describing, against a real server."""

import re
import shutil
import sys
from pathlib import Path
from urllib.parse import quote

import pytest
from starlette.testclient import TestClient

import ckptsvc
from ckptsvc.service import app, registry, server
from ckptsvc.service.registry import checkpoint_id
from ckptsvc.service.settings import Settings
from tests.support.cases import Case
from tests.support.processes import serving
from tests.support.synthetic import write_run


def pages(client, url, size):
    token = ""
    while True:
        page = client.get(url, params={"page_size": size, "page_token": token}).json()
        yield page["items"]
        if not (token := page["next_page_token"]):
            return


def test_it_listens_on_loopback_and_is_healthy(client):
    assert client.base_url.host == "127.0.0.1"
    assert client.get("/healthz").json()["status"] == "ok"


def test_openapi_describes_the_routes(client):
    paths = client.get("/openapi.json").json()["paths"]
    assert set(paths["/v1/checkpoints/{id}/files/{file}"]) == {"get", "head"}
    parameters = paths["/v1/checkpoints/{id}/parameters/{name}/state"]["get"]["parameters"]
    assert {parameter["name"] for parameter in parameters} == {"id", "name", "states", "rows", "dtype", "key"}


def test_head_works_wherever_get_does_and_allow_lists_every_method(client):
    for url in ("/healthz", "/v1/checkpoints/absent", "/openapi.json"):
        head, get = client.head(url), client.get(url)
        assert (head.status_code, head.content, int(head.headers["content-length"])) == (
            get.status_code,
            b"",
            len(get.content),
        )
    allowed = [client.put(url).headers["allow"] for url in ("/v1/jobs", "/v1/jobs/1", "/v1/jobs/1/cancel")]
    assert allowed == ["GET, HEAD, POST", "GET, HEAD, DELETE", "POST"]


def test_a_summary(client, url_of):
    found = client.get(url_of("z2-bf16-everything")).json()
    assert (found["health"], found["step"], found["stage"], found["world_size"]) == ("ok", 3, 2, 3)
    assert [group["hyperparameters"]["weight_decay"] for group in found["groups"]] == [0.1, 0.0]
    assert set(vars(ckptsvc.open(Case.named("z2-bf16-everything").run).summary())) - set(found) == {"chosen"}
    unsupported = client.get(url_of("ds0.4-z2")).json()
    assert (unsupported["health"], unsupported["problem"]["code"]) == ("unsupported", "unsupported_layout")


def test_the_listing_follows_a_live_run_in_step_order(client, root):
    def steps():
        items = [item for page in pages(client, "/v1/checkpoints", 2) for item in page if "/live/" in item["name"]]
        return [(item["step"], item["health"]) for item in items]

    for step in (10, 9):
        write_run(root / "live", [{"w": (9,)}], 2, 2, step=step)
    assert steps() == [(9, "ok"), (10, "ok")]
    shard = next((root / "live" / "global_step10").glob("*rank_1*"))
    data = shard.read_bytes()
    shard.write_bytes(data[:100])
    assert steps() == [(9, "ok"), (10, "incomplete")]
    shard.write_bytes(data)
    shutil.rmtree(root / "live" / "global_step9")
    assert steps() == [(10, "ok")]


def test_parameters_are_paged_in_the_models_order(client, url_of):
    found = list(pages(client, url_of("z2-bf16-everything") + "/parameters", 10))
    assert [len(page) for page in found] == [10, 10, 6]
    shapes = {name: list(weight.shape) for name, weight in Case.named("z2-bf16-everything").weights.items()}
    assert {row["name"]: row["shape"] for page in found for row in page} == shapes


@pytest.mark.parametrize(("checkpoint", "name"), [("z2-client-state", "größe/x y.weight"), ("large", "50%25/state")])
def test_names_with_any_character(checkpoint, name, client, url_of):
    url = f"{url_of(checkpoint)}/parameters/{quote(name, safe='')}"
    found = client.get(url).json()
    assert (found["name"], list(found["fragments"])) == (name, ["weight", "exp_avg", "exp_avg_sq"])
    assert client.get(url + "/state").status_code == 200


@pytest.mark.parametrize(
    ("checkpoint", "path", "status", "code"),
    [
        (None, "/nowhere", 404, "not_found"),
        (None, "/docs", 404, "not_found"),  # it would load a CDN's scripts
        (None, "/v1/checkpoints/absent", 404, "checkpoint_not_found"),
        (None, "/v1/checkpoints?page_token=%00x", 422, "invalid_page_token"),
        (None, "/v1/checkpoints?page_size=many", 422, "invalid_argument"),
        ("large", "/parameters/absent", 404, "parameter_not_found"),
        ("large", "/parameters/bulk/state?states=velocity", 404, "state_not_found"),
        ("large", "/parameters/bulk/state?rows=1", 422, "invalid_argument"),
        ("large", "/parameters/bulk/state?rows=0:3001", 422, "invalid_rows"),
        ("large", "/parameters/bulk/state?dtype=int8", 422, "invalid_argument"),
        ("large", "/files/latest", 404, "file_not_found"),
        ("ds0.4-z2", "/files/model.safetensors", 409, "unsupported_layout"),
        ("ds0.8-z3", "/files/model.safetensors", 409, "weights_missing"),
    ],
)
def test_errors_are_problems_with_codes(checkpoint, path, status, code, client, url_of):
    response = client.get((url_of(checkpoint) if checkpoint else "") + path)
    assert response.headers["content-type"] == "application/problem+json"
    assert (response.status_code, response.json()["status"], response.json()["code"]) == (status, status, code)


@pytest.mark.parametrize("path", ["/", "/a/--x--/..y../_", "/größe/" + "long-" * 60, "/a/b/global_step3"])
def test_ids_are_valid_hub_names(path):
    id = checkpoint_id(path)
    assert re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,94}[A-Za-z0-9]", id)
    assert "--" not in id
    assert ".." not in id


def test_ids_and_etags_outlive_a_restart_with_other_roots(client, url_of, root):
    url = url_of("large") + "/files/model.safetensors"
    with serving(root / "large" / "global_step3", root / "large") as other:
        assert len(other.get("/v1/checkpoints").json()["items"]) == 1
        assert other.head(url).headers["etag"] == client.head(url).headers["etag"]


def test_a_bad_root_or_a_taken_port_is_one_clear_line(client, root, cli):
    for words, message in (([root / "absent"], "does not exist"), ([root, "--port", client.base_url.port], "--port")):
        outcome = cli("serve", *words)
        assert (outcome.status, outcome.stderr.count("\n"), message in outcome.stderr) == (1, 1, True)


@pytest.mark.parametrize("name", ["universal-z1", "nvme-z3", "dcp-tp-accelerate"])
def test_files_below_or_beside_a_step_are_noticed_too(name, client, url_of, root, out):
    run = shutil.copytree(Case.named(name).run, root / f"live-{name}")
    url = url_of(run.name) + "/files/optimizer.safetensors"
    step = Path(ckptsvc.open(run).path)
    late = max(
        (path for path in step.parent.rglob("*") if path.suffix in (".pt", ".swp", ".distcp") and path.parent != step),
        key=lambda path: path.stat().st_size,
    )
    whole = late.read_bytes()
    before = client.get(url).headers["etag"]
    late.write_bytes(b"")
    assert client.get(url_of(run.name)).json()["health"] != "ok"
    late.write_bytes(whole)
    ckptsvc.convert(run, out, optimizer=True)
    after = client.get(url)
    assert (after.content, after.headers["etag"] != before) == ((out / "optimizer.safetensors").read_bytes(), True)


def test_reads_are_served_where_the_default_data_folder_cannot_be_made(root, tmp_path):
    (tmp_path / "file").touch()
    env = {"XDG_STATE_HOME": str(tmp_path / "file")}
    with serving(root / "large", env=env) as client:
        (item,) = client.get("/v1/checkpoints").json()["items"]
        paths = (f"/v1/checkpoints/{item['id']}/parameters/bulk/state?rows=0:1", "/metrics")
        assert [client.get(path).status_code for path in paths] == [200, 200]
        for response in (client.get("/v1/jobs"), client.post("/v1/jobs", json={"pattern": "*"})):
            assert (response.status_code, response.json()["code"]) == (409, "jobs_unavailable")
            assert "--data-dir" in response.json()["detail"]


@pytest.mark.parametrize("incomplete", [False, True])
def test_a_root_with_nothing_to_read_is_named_in_the_log(incomplete, tmp_path, caplog):
    if incomplete:
        write_run(tmp_path, [{"w": (9,)}], 2, 2)
        next(tmp_path.rglob("*optim_states.pt")).write_bytes(b"")
    app._log_what_is_served(registry.Registry([str(tmp_path)]))
    assert ("optim_states.pt (rank" if incomplete else "No checkpoint lies under") in caplog.text


def test_a_page_of_slow_checkpoints_ends_early_and_loses_none(root, tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_PAGE_SECONDS", 0)
    roots = [str(root / name) for name in ("ds0.4-z2", "ds0.8-z3", "z2-client-state")]
    hurried = TestClient(app.create_app(Settings(roots=roots, data_dir=str(tmp_path))), base_url="http://localhost")
    with hurried:
        found = [[item["name"].partition("/")[0] for item in page] for page in pages(hurried, "/v1/checkpoints", 2)]
    assert found == [["ds0.4-z2"], ["ds0.8-z3"], ["z2-client-state"]]


@pytest.mark.parametrize(
    ("module", "words", "extra"),
    [
        ("distributed", ["--scheduler", "tcp://127.0.0.1:1"], "cluster"),
        ("obstore", ["--output-root", "s3://b"], "cloud"),
    ],
)
def test_a_missing_extra_stops_the_server_before_any_job(module, words, extra, root, tmp_path, cli, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.delitem(sys.modules, "ckptsvc.storage.bucket", raising=False)
    monkeypatch.setattr(server, "serve", lambda *_: pytest.fail("it went on to serve"))
    outcome = cli("serve", root, "--port", 0, "--data-dir", tmp_path, *words)
    assert (outcome.status, outcome.stderr.count("\n"), f"`{extra}`" in outcome.stderr) == (2, 1, True)
