"""No request reaches a file outside the served roots."""

import http.client
import json
import shutil
from pathlib import Path
from urllib.parse import quote

import pytest

import ckptsvc
from ckptsvc.service.registry import checkpoint_id
from tests.support.cases import Case

SECRET = '{"secret": "outside the root"}'


@pytest.fixture(scope="module")
def outside(root):
    folder = shutil.copytree(Case.named("z1-fp32").run, root.parent / "root-outside")
    for path in (folder / "config.json", folder / "tokenizer.json", root.parent / "config.json"):
        path.write_text(SECRET)
    return folder


def test_a_linked_folder_is_not_listed_or_served(client, root, outside):
    (root / "linked").symlink_to(outside)
    (root / "loop").symlink_to(root)
    names = [item["name"] for item in client.get("/v1/checkpoints").json()["items"]]
    assert not [name for name in names if "linked" in name or "loop" in name]
    assert client.get(f"/v1/checkpoints/{checkpoint_id(str(outside / 'global_step3'))}").status_code == 404


def test_linked_shards_work_inside_the_roots_and_not_outside(client, root, outside, url_of):
    inside = root / "z2-client-state" / "global_step3"
    for name, step in (("shards-outside", outside / "global_step3"), ("shards-inside", inside)):
        (root / name / "global_step3").mkdir(parents=True)
        for shard in step.iterdir():
            (root / name / "global_step3" / shard.name).symlink_to(shard)
    assert client.get(url_of("shards-inside") + "/files/model.safetensors").status_code == 200
    assert client.get(url_of("shards-outside") + "/files/model.safetensors").json()["code"] == "outside_roots"


def test_a_linked_asset_is_not_served(client, root, outside, url_of):
    run = shutil.copytree(Case.named("z3-llama").run, root / "assets")
    (run / "added_tokens.json").symlink_to(outside / "tokenizer.json")
    assert client.get(url_of("assets") + "/files/added_tokens.json").status_code == 404
    assert client.get(url_of("assets") + "/files/config.json").json()["model_type"] == "llama"


def test_the_folder_above_a_root_supplies_no_config(client, root, outside):
    shutil.copytree(outside / "global_step3", root / "global_step3")
    url = f"/v1/checkpoints/{checkpoint_id(str(root / 'global_step3'))}/files/"
    assert client.get(url + "model.safetensors").status_code == 200
    assert client.get(url + "config.json").status_code == 404


@pytest.mark.parametrize(
    "path", ["../../../config.json", "..%2F..%2F..%2Fconfig.json", "%2e%2e/latest", "ABSOLUTE", "%00"]
)
def test_paths_in_file_names_and_ids(path, client, outside, url_of):
    path = path.replace("ABSOLUTE", str(outside / "config.json"))
    for url in (f"{url_of('large')}/files/{path}", f"/v1/checkpoints/{path}/files/config.json"):
        connection = http.client.HTTPConnection("127.0.0.1", client.base_url.port)  # sends the path as it is
        connection.request("GET", url)
        assert connection.getresponse().status == 404
        connection.close()


@pytest.mark.parametrize("option", ["assets_from", "tp_rules", "shard_dirs"])
def test_paths_in_job_options(option, client, root, outside, url_of):
    (link := root / f"link-{option}").symlink_to(outside)
    id = url_of("large").rpartition("/")[2]
    for path in (outside, link, f"{root}/../{outside.name}", f"../{outside.name}", "~", ""):
        options = {option: [str(path)] if option == "shard_dirs" else str(path)}
        assert client.post("/v1/jobs", json={"checkpoints": [id], "options": options}).json()["code"] == "outside_roots"


def test_a_job_and_the_hub_follow_no_link_out(client, root, outside, url_of):
    run = shutil.copytree(Case.named("z3-llama").run, root / "job-links")
    (run / "tokenizer.json").symlink_to(outside / "tokenizer.json")
    id = url_of("job-links").rpartition("/")[2]
    with ckptsvc.Client(str(client.base_url)) as remote:
        job = remote.wait(remote.submit(id))
    output = Path(job["items"][0]["output"])
    assert sorted(path.name for path in output.iterdir()) == ["config.json", "model.safetensors"]
    (output / "config.json").unlink()
    (output / "config.json").symlink_to(outside / "config.json")
    files = f"/v1/jobs/{job['id']}/items/{id}/files/"
    assert client.get(files + "config.json").json()["code"] == "outside_roots"
    for prefix in (files, f"/hub/{id}/resolve/main/"):
        for name in ("tokenizer.json", "..%2F..%2F..%2Fjobs.sqlite", quote(str(outside / "config.json"), safe="")):
            assert client.get(prefix + name).status_code == 404
    shutil.rmtree(output)
    output.symlink_to(outside)
    assert client.delete(f"/v1/jobs/{job['id']}").status_code == 403
    assert (outside / "config.json").read_text() == SECRET


@pytest.mark.parametrize("how", ["relative", "absolute", "linked"])
def test_paths_in_an_index(how, client, root, outside):
    ckptsvc.convert(outside, outside.with_name("secret.safetensors"), overwrite=True)
    (folder := root / f"index-{how}").mkdir()
    (folder / "linked.safetensors").symlink_to(secret := outside.with_name("secret.safetensors"))
    name = {"relative": "../../secret.safetensors", "absolute": str(secret), "linked": "linked.safetensors"}[how]
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"head.weight": name}}))
    response = client.get(f"/v1/checkpoints/{checkpoint_id(str(folder))}/files/model.safetensors")
    assert response.json()["code"] == ("outside_roots" if how == "linked" else "malformed_file")
