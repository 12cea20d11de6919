"""Tokens, hosts, limits, settings, and the server's log and metrics."""

import contextlib
import http.client
import socket

import pytest
from prometheus_client.parser import text_string_to_metric_families

from ckptsvc import UsageError
from ckptsvc.service import server, settings
from tests.support.processes import eventually, serving

WRITER, READER = "writer-s3cret", "reader-s3cret"


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


@pytest.fixture(scope="module")
def guarded(root, tmp_path_factory):
    log = tmp_path_factory.mktemp("log") / "log"
    env = {"CKPTSVC_READ_TOKEN": f"older,{READER}", "CKPTSVC_TOKEN": "overruled", "CKPTSVC_ROOTS": str(root)}
    with log.open("w") as file, serving("--token", WRITER, env=env, log=file) as client:
        client.log = log
        yield client


def test_every_route_but_the_open_ones_needs_a_token(guarded):
    paths = guarded.get("/openapi.json").json()["paths"]
    routes = [(method.upper(), path) for path, methods in paths.items() for method in methods]
    open_to_all = {route for route in routes if guarded.request(*route).status_code != 401}
    assert open_to_all - {("GET", "/")} == {("GET", "/healthz"), ("DELETE", "/v1/session")}
    assert len(routes) > 20


@pytest.mark.parametrize("header", ["Bearer overruled", "Bearer", f"Bearer {WRITER[:-1]}", f"Basic {WRITER}", WRITER])
def test_a_wrong_token(header, guarded):
    response = guarded.get("/v1/checkpoints", headers={"Authorization": header})
    challenge = 'Bearer realm="ckptsvc"' + (', error="invalid_token"' if header.startswith("Bearer ") else "")
    assert (response.status_code, response.headers["www-authenticate"]) == (401, challenge)


def test_what_each_token_may_do(guarded):
    body = {"pattern": "*/z2-bf16-*"}
    assert guarded.get("/v1/checkpoints", headers=bearer(READER) | {"Host": "any.example"}).status_code == 200
    url = guarded.post("/v1/jobs", json=body, headers=bearer(WRITER)).headers["location"]
    assert guarded.get(url, headers=bearer(READER)).status_code == 200
    for method, path in (("POST", "/v1/jobs"), ("POST", url + "/cancel"), ("DELETE", url)):
        assert guarded.request(method, path, json=body, headers=bearer(READER)).json()["code"] == "read_only_token"


def test_a_browsers_cookie_only_reads(guarded):
    assert guarded.get("/v1/session", headers=bearer(WRITER)).json() == {"access": "write", "tokens": True}
    ((name, value),) = guarded.cookies.items()
    assert (guarded.get("/v1/jobs").status_code, guarded.post("/v1/jobs", json={}).status_code) == (200, 403)
    guarded.delete("/v1/session")
    assert guarded.get("/v1/jobs").status_code == 401
    assert guarded.get("/v1/jobs", headers={"Cookie": f"{name}=9{value}"}).status_code == 401


def test_requests_are_logged_and_counted_without_tokens_or_names(guarded):
    guarded.get(f"/v1/checkpoints/no-such-id?token={WRITER}", headers=bearer(READER))
    eventually(lambda: "GET '/v1/checkpoints/no-such-id' 404" in guarded.log.read_text())
    text = guarded.get("/metrics", headers=bearer(READER)).text
    assert "s3cret" not in guarded.log.read_text() + text
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    labels = {"method": "GET", "route": "/v1/checkpoints/{id}", "status": "404"}
    assert [sample.value for sample in samples if sample.labels == labels and sample.name.endswith("total")] == [1]
    assert {"ckptsvc_job_items_queued", "ckptsvc_downloads_active"} <= {sample.name for sample in samples}


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:9"}, 200),
        ({"Host": "[::1]:9"}, 200),
        ({"Host": "localhost:9", "Origin": "http://localhost:9"}, 200),
        ({"Host": "rebound.example"}, 403),
        ({"Host": "rebound.example", "Origin": "http://rebound.example"}, 403),
        ({"Host": "localhost.rebound.example"}, 403),
        ({"Host": "localhost:9", "Origin": "http://localhost:10"}, 403),
        ({"Origin": "https://other.example"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_without_tokens_other_sites_are_refused(headers, status, client):
    assert client.get("/v1/jobs", headers=headers).status_code == status


def test_binding_beyond_loopback_needs_a_token_or_consent(root, cli, monkeypatch):
    monkeypatch.setattr(socket.socket, "bind", lambda *_: pytest.fail("it went on to bind"))
    for host in ("0.0.0.0", "::"):
        outcome = cli("serve", root, "--host", host)
        assert (outcome.status, "--allow-unauthenticated" in outcome.stderr) == (2, True)
    for flags in ({"token": ["t"]}, {"read_token": ["t"]}, {"allow_unauthenticated": True}):
        server.require_protection(settings.load({"roots": ["r"], **flags}), "0.0.0.0")


@pytest.mark.parametrize(("name", "value"), [("PORT", "70000"), ("WORKERS", "0"), ("TOKEN", "s3cret with spaces")])
def test_a_bad_setting_is_named_but_not_quoted(name, value, monkeypatch):
    monkeypatch.setenv(f"CKPTSVC_{name}", value)
    with pytest.raises(UsageError, match=f"CKPTSVC_{name}") as caught:
        settings.load({"roots": ["r"]})
    assert value not in str(caught.value)


def test_the_port_variable_that_kubernetes_sets_is_ignored(monkeypatch):
    monkeypatch.setenv("CKPTSVC_PORT", "tcp://127.0.0.1:80")
    assert settings.load({"roots": ["r"]}).port == 8000


def test_an_oversized_body_gets_413(client):
    connection = http.client.HTTPConnection("127.0.0.1", client.base_url.port)
    connection.request("POST", "/v1/jobs", headers={"Content-Length": str(10**12)})
    assert connection.getresponse().status == 413
    connection.close()
    assert client.post("/v1/jobs", content=iter([b" " * 600_000] * 2)).status_code == 413
    chunked = client.post(
        "/v1/jobs", content=iter([b'{"pattern"', b':"no"}']), headers={"Content-Type": "application/json"}
    )
    assert "matches no" in chunked.json()["detail"]


def half_a_post(client):
    connection = http.client.HTTPConnection("127.0.0.1", client.base_url.port, timeout=60)
    connection.request("POST", "/v1/jobs", b"{", {"Content-Length": "50"})
    return contextlib.closing(connection)


def test_a_body_that_never_comes_frees_its_place(root):
    with serving(root / "large", "--stall-timeout", 1) as client, half_a_post(client) as connection:
        assert connection.getresponse().status == 408


def test_requests_that_outlast_a_shutdown_end_without_a_traceback(root, tmp_path):
    hurry = "from ckptsvc.service import server; server._SHUTDOWN_SECONDS = 0.1"
    with (tmp_path / "log").open("w") as log, serving(root / "large", log=log, before=hurry) as client:
        client.get("/healthz")
        with half_a_post(client) as connection:
            (item,) = client.get("/v1/checkpoints").json()["items"]
            with client.stream("GET", f"/v1/checkpoints/{item['id']}/files/optimizer.safetensors"):
                client.process.terminate()
                assert client.process.wait(60) == 0
            assert connection.getresponse().status == 503
    assert "Traceback" not in (tmp_path / "log").read_text()
