"""Many clients, stalled clients, changing files and generated requests. benchmarks/service.py has the timings."""

import contextlib
import http.client
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from ckptsvc.service.registry import checkpoint_id
from tests.support.processes import bytes_read, eventually, serving
from tests.support.synthetic import write_run

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and TCP_USER_TIMEOUT")


def model_url(run):
    return f"/v1/checkpoints/{checkpoint_id(str(run / 'global_step3'))}/files/model.safetensors"


def begin(client, url):
    """A download that stalls until it is read, since its window is far smaller than the file."""
    connection = http.client.HTTPConnection("127.0.0.1", client.base_url.port, timeout=60)
    connection.sock = socket.socket()
    connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
    connection.sock.connect(("127.0.0.1", client.base_url.port))
    connection.request("GET", url, headers={"Connection": "close"})
    return connection.getresponse()


def active_downloads(client):
    return float(client.get("/metrics").text.split("\nckptsvc_downloads_active ")[1].split()[0])


def test_64_downloads_and_one_too_many(root):
    url = model_url(root / "large")
    with serving(root / "large", "--max-downloads", 64) as client, contextlib.ExitStack() as stack:
        server, whole = psutil.Process(client.process.pid), client.get(url).content
        descriptors, threads = server.num_fds(), server.num_threads()
        downloads = [stack.enter_context(begin(client, url)) for _ in range(64)]
        assert {download.status for download in downloads} == {200}
        refused = client.get(url)
        assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
        refused = client.get(f"/hub/{url.split('/')[3]}/resolve/main/model.safetensors", follow_redirects=True)
        assert (refused.status_code, "retry-after" in refused.headers) == (429, True)  # huggingface_hub retries 429
        assert (client.head(url).status_code, client.get("/v1/checkpoints").status_code) == (200, 200)
        assert server.num_threads() < threads + 10
        assert all(download.read() == whole for download in downloads[:4])
        stack.close()
        eventually(lambda: active_downloads(client) == 0 and server.num_fds() <= descriptors)


@linux_only
def test_a_stalled_client_loses_its_place(root):
    with serving(root / "large", "--stall-timeout", 1) as client, begin(client, model_url(root / "large")) as stalled:
        eventually(lambda: active_downloads(client) == 0)
        with pytest.raises((http.client.IncompleteRead, ConnectionError)):
            stalled.read()


@pytest.mark.parametrize("change", ["rewritten", "replaced", "deleted"])
def test_a_change_aborts_a_download(change, client, root):
    run = shutil.copytree(root / "large", root / change)
    whole = client.get(model_url(run)).content
    with begin(client, model_url(run)) as download:
        for shard in list(run.glob("*/*optim_states.pt")):
            size = shard.stat().st_size
            if change != "rewritten":
                shard.unlink()
            if change != "deleted":
                shard.write_bytes(b"\xff" * size)
        with pytest.raises(http.client.IncompleteRead) as caught:
            download.read()
    assert whole.startswith(caught.value.partial)
    shutil.rmtree(run)


@linux_only
def test_listing_1000_checkpoints_opens_only_the_page(tmp_path):
    write_run(tmp_path / "one", [{"w": (9,)}], 2, 2)
    for number in range(1000):
        shutil.copytree(tmp_path / "one", tmp_path / "root" / str(number), copy_function=os.link)
    lagging = "from ckptsvc.service import registry; registry._QUICK_SCAN_SECONDS = 0"
    with serving(tmp_path / "root", before=lagging) as client:
        first = client.get("/v1/checkpoints?page_size=1").json()
        before = bytes_read(client.process.pid)
        page = client.get("/v1/checkpoints", params={"page_size": 10, "page_token": first["next_page_token"]}).json()
        assert [item["name"].split("/")[1] for item in page["items"]] == list(map(str, range(1, 11)))
        assert bytes_read(client.process.pid) - before < 20 * page["items"][0]["size"]
        shutil.copytree(tmp_path / "one", tmp_path / "root" / "new")
        assert client.post("/v1/jobs", json={"pattern": "root/new/*"}).status_code == 202
        shutil.rmtree(tmp_path / "root" / "0")
        eventually(lambda: client.get("/v1/checkpoints?page_size=1").json()["items"][0]["id"] == page["items"][0]["id"])


def test_schemathesis_finds_no_server_error(root, tmp_path):
    """Most generated ids name nothing, so a real checkpoint and parameter are filled in."""
    id = checkpoint_id(str(root / "z2-bf16-everything" / "global_step3"))
    (tmp_path / "schemathesis.toml").write_text(
        f'[parameters]\n"path.id" = "{id}"\n"path.other" = "{id}"\n"path.name" = "head.weight"\n'
    )
    with serving(root / "z2-bf16-everything") as client:
        command = [Path(sys.executable).with_name("schemathesis"), "run", str(client.base_url.join("/openapi.json"))]
        command += ["--checks", "not_a_server_error", "--phases", "fuzzing", "--max-examples", "8", "--seed", "1"]
        command += ["--suppress-health-check", "all"]
        finished = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert finished.returncode == 0, finished.stdout[-5000:]


def test_a_stop_lets_a_download_end(root):
    with serving(root / "large") as client:
        whole = client.get(url := model_url(root / "large")).content
        with begin(client, url) as download:
            client.process.terminate()
            assert download.read() == whole
        assert client.process.wait(60) == 0
