"""`ckptsvc.Client`, against a real server and through a connection that breaks."""

import contextlib
import dataclasses
import http.server
import shutil
import socket
import socketserver
import threading

import numpy as np
import pytest

import ckptsvc
from tests.support.cases import Case, tree
from tests.support.synthetic import write_run

CASE = Case.named("z2-bf16-everything")


@pytest.fixture
def remote(client):
    with ckptsvc.Client(str(client.base_url), retries=1) as remote:
        yield remote


@pytest.fixture
def id_of(url_of):
    return lambda name: url_of(name).rpartition("/")[2]


@contextlib.contextmanager
def breaking_line(client, limit, retries, drop=b"\0"):
    """A client whose every connection ends after `limit` bytes from the server, and the list of its requests.

    The header `drop` does not reach the server.
    """
    requests = []

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection(("127.0.0.1", client.base_url.port)) as server:
                requests.append(self.request.recv(9999))
                server.sendall(requests[-1].replace(b"keep-alive", b"close").replace(drop, b"Dropped"))
                self.request.sendall(server.makefile("rb").read(limit))

    with socketserver.TCPServer(("127.0.0.1", 0), Relay) as relay:
        threading.Thread(target=relay.serve_forever, args=(0.02,)).start()
        try:
            with ckptsvc.Client(f"http://127.0.0.1:{relay.server_address[1]}", retries=retries) as remote:
                yield remote, requests
        finally:
            relay.shutdown()


def test_it_reads_what_the_library_reads(remote, id_of, root):
    id, local = id_of("z2-bf16-everything"), ckptsvc.open(CASE.run)
    assert id in [item["id"] for item in remote.checkpoints()]
    assert [row["name"] for row in remote.parameters(id)] == list(local)
    assert remote.describe(id, "head.weight") == dataclasses.asdict(local.describe("head.weight"))
    for name in local:
        np.testing.assert_equal(remote.state(id, name), local.state(name))
        assert remote.read(id, name).dtype == local.read(name).dtype
    for rows in (slice(2, 5), range(2, 5), (2, 5)):
        np.testing.assert_equal(
            remote.read(id, "head.weight", "exp_avg", rows=rows), CASE.truth["head.weight::exp_avg"][2:5].numpy()
        )
    np.testing.assert_equal(
        remote.read(id_of("large"), "50%25/state"), ckptsvc.open(root / "large").read("50%25/state")
    )


def test_errors_are_the_librarys(remote, id_of, out):
    with pytest.raises(ckptsvc.NotFound, match="no parameter"):
        remote.read(id_of("large"), "..")
    with pytest.raises(ckptsvc.NotFound, match="no state"):
        remote.read(id_of("large"), "50%25/state", "")
    with pytest.raises(ckptsvc.Unsupported):
        remote.parameters(id_of("ds0.4-z2"))
    with pytest.raises(ckptsvc.ExportRefused):
        remote.download(id_of("ds0.8-z3"), "model.safetensors", out / "model")
    assert tree(out) == {}
    with pytest.raises(ckptsvc.UsageError, match="optimiser"):
        remote.submit(id_of("large"), optimiser=True)


def test_a_download_goes_on_where_it_was_cut(client, id_of, root, out, tmp_path):
    ckptsvc.convert(root / "large", out)
    with breaking_line(client, 5_000_000, retries=0) as (remote, _), pytest.raises(ckptsvc.CkptsvcError, match="conn"):
        remote.download(id_of("large"), "model.safetensors", tmp_path)
    assert not (tmp_path / "model.safetensors").exists()
    with breaking_line(client, 4_000_000, retries=1) as (remote, requests):
        remote.download(id_of("large"), "model.safetensors", tmp_path)
        with pytest.raises(ckptsvc.OutputError, match="overwrite"):
            remote.download(id_of("large"), "model.safetensors", tmp_path)
    assert (tmp_path / "model.safetensors").read_bytes() == (out / "model.safetensors").read_bytes()
    assert (len(requests), list(tmp_path.glob("*.part*"))) == (2, [])


@pytest.mark.parametrize("drop", [b"\0", b"If-Range"])
def test_a_part_of_an_older_version_is_dropped(drop, client, id_of, root, out, tmp_path):
    shutil.rmtree(root / "resaved", ignore_errors=True)
    write_run(root / "resaved", [{"w": (50_000,)}], 2, 2)
    with breaking_line(client, 100_000, retries=0) as (cut, _), pytest.raises(ckptsvc.CkptsvcError):
        cut.download(id_of("resaved"), "model.safetensors", tmp_path)
    shutil.rmtree(root / "resaved")
    write_run(root / "resaved", [{"w": (50_000,)}], 2, 2, seed=1)
    with breaking_line(client, 1_000_000, retries=1, drop=drop) as (remote, _):
        remote.download(id_of("resaved"), "model.safetensors", tmp_path)
    ckptsvc.convert(root / "resaved", out)
    assert (tmp_path / "model.safetensors").read_bytes() == (out / "model.safetensors").read_bytes()


def test_resuming_does_not_get_a_corrupt_download_past_its_checksum(remote, id_of, root, tmp_path):
    write_run(root / "rotten", [{"w": (2_000_001,)}], 2, 3)
    fragment = ckptsvc.open(root / "rotten").describe("w").fragments["weight"][0]
    with (root / "rotten" / "global_step3" / fragment.file).open("r+b") as file:
        file.seek(fragment.offset + 8)
        file.write(b"oops")
    with pytest.raises(ckptsvc.DamagedCheckpoint, match="checksum"):
        remote.download(id_of("rotten"), "model.safetensors", tmp_path)
    assert not (tmp_path / "model.safetensors").exists()


def test_files_downloaded_into_a_folder_make_up_the_export(remote, id_of, root, out, tmp_path):
    run = shutil.copytree(Case.named("z3-llama").run, root / "templates")
    (run / "additional_chat_templates").mkdir()
    (run / "additional_chat_templates" / "empty.jinja").touch()
    for file in remote.files(id := id_of("templates")):
        remote.download(id, file["name"], f"{tmp_path}/got/")
    ckptsvc.convert(run, out, optimizer=True)
    assert tree(tmp_path / "got") == tree(out)


def test_submit_wait_and_fetch(remote, id_of, out, tmp_path):
    id, options = id_of("z2-bf16-everything"), {"dtype": "bf16", "exclude": "*.bias", "rename": {"head": "top"}}
    job = remote.submit([id, id_of("ds0.8-z3")], **options)
    with pytest.raises(ckptsvc.CkptsvcError, match=r"1 of the 2 items .* lacks"):
        remote.wait(job)
    assert remote.wait(job["id"], check=False) == remote.jobs()[0] == remote.cancel_job(job)
    remote.download_result(job, id, "model.safetensors", f"{tmp_path}/got/")
    ckptsvc.convert(CASE.run, out, **options)
    assert tree(tmp_path / "got") == tree(out)


def test_reports_have_all_their_pages(remote, id_of, monkeypatch):
    id = id_of("z2-bf16-everything")
    assert remote.verify(id)["findings"] == []
    assert len(whole := remote.stats(id)["tensors"]) > 10
    monkeypatch.setattr(remote._http, "params", {"page_size": 10})
    assert remote.stats(id)["tensors"] == whole
    assert len(remote.stats(id, include="head.weight", states=["weight", "exp_avg"])["tensors"]) == 2
    assert remote.diff(id, id, atol=0)["equal"]


@pytest.mark.parametrize(("url", "token"), [("http://127.0.0.1:port", None), ("http://127.0.0.1", "s3cret\nmore")])
def test_a_bad_url_or_token_is_refused_and_no_token_quoted(url, token):
    with pytest.raises(ckptsvc.UsageError) as caught:
        ckptsvc.Client(url, token=token)
    assert "s3cret" not in str(caught.value)


def test_a_login_page_is_not_taken_for_an_answer(out):
    class Login(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(b'HTTP/1.0 200 OK\r\nETag: "1"\r\n\r\n<html>Log in</html>')

    with socketserver.TCPServer(("127.0.0.1", 0), Login) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.02,)).start()
        try:
            with ckptsvc.Client(f"http://127.0.0.1:{proxy.server_address[1]}") as remote:
                for ask in (remote.checkpoints, lambda: remote.download("id", "model.safetensors", out / "model")):
                    with pytest.raises(ckptsvc.CkptsvcError, match="proxy"):
                        ask()
        finally:
            proxy.shutdown()
    assert tree(out) == {}
