"""The server behind real nginx: with the manual's configuration, and with a bare proxy_pass."""

import re
import shutil
import socket
import subprocess

import httpx
import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from playwright.sync_api import expect
from safetensors.numpy import load_file, save_file

import ckptsvc
from tests.support.processes import ROOT, eventually, serving

NGINX = shutil.which("nginx") or shutil.which("/usr/sbin/nginx")
pytestmark = pytest.mark.skipif(not NGINX, reason="needs nginx")


@pytest.fixture(scope="module")
def proxy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nginx")
    (folder / "runs/mine").mkdir(parents=True)
    save_file({"a/b c": np.ones(3, np.float32)}, folder / "runs/mine/model.safetensors")
    (manual,) = re.findall(r"```nginx\n(.*?)```", (ROOT / "docs/reference/server.md").read_text(), re.DOTALL)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with serving(folder / "runs") as server:
        upstream = str(server.base_url).rstrip("/")
        paths = "".join(f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
        (folder / "nginx.conf").write_text(
            f"daemon off; master_process off; pid pid; events {{}} http {{ access_log off; {paths} server {{"
            f"listen 127.0.0.1:{port}; {manual.replace('http://127.0.0.1:8000', upstream)}"
            f"location / {{ proxy_pass {upstream}; }} }} }}"
        )
        with subprocess.Popen([NGINX, "-p", folder, "-c", "nginx.conf", "-e", "stderr"]) as nginx:
            try:
                eventually(lambda: (folder / "pid").exists() or nginx.poll() is not None)
                yield f"http://127.0.0.1:{port}"
            finally:
                nginx.terminate()


def test_redirects_and_locations_keep_the_prefix(proxy, tmp_path):
    with ckptsvc.Client(f"{proxy}/ckptsvc") as client, httpx.Client(base_url=proxy, trust_env=False) as http:
        (id,) = (item["id"] for item in client.checkpoints())
        path = hf_hub_download(id, "model.safetensors", endpoint=f"{proxy}/ckptsvc/hub", cache_dir=tmp_path)
        assert load_file(path)["a/b c"].tolist() == [1, 1, 1]
        branch = f"/hub/{id}/resolve/main/model.safetensors"
        assert http.head(f"/ckptsvc{branch}").headers["location"].startswith(f"/ckptsvc/hub/{id}/resolve/")
        assert http.head(branch, headers={"X-Forwarded-Prefix": "//other"}).headers["location"].startswith("/hub/")
        job = http.post("/ckptsvc/v1/jobs", json={"checkpoints": [id]}, headers={"Origin": proxy})
        assert job.headers["location"] == f"/ckptsvc/v1/jobs/{job.json()['id']}"
        assert http.get(f"/ckptsvc/v1/checkpoints/{id}/parameters/a%2Fb%20c").json()["name"] == "a/b c"
        assert http.post("/v1/jobs", json={}, headers={"Origin": "http://127.0.0.1:1"}).status_code == 403


@pytest.mark.parametrize("path", ["/", "/ckptsvc/", "/ckptsvc"])
def test_the_page_shows(path, proxy, page):
    page.goto(proxy + path)
    expect(page.locator("#view")).to_contain_text("mine")
