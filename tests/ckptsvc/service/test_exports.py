"""Aims, previews, archives and the outcomes of downloads."""

import io
import json
import shutil
import tarfile
from itertools import pairwise

import httpx
import pytest
import torch
from safetensors.torch import save_file

import ckptsvc
from ckptsvc.service.archives import Archive
from ckptsvc.service.downloads import Download
from ckptsvc.service.registry import checkpoint_id
from tests.support.cases import Case, tree
from tests.support.processes import eventually, serving
from tests.support.synthetic import write_run

LORA = Case.named("hf-trainer-lora-z3")
SHAPES = [{"a": (700, 500), "b": (501, 700), "c": (3,)}]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("exports")
    for name in ("z3-exclude-frozen", "ds0.8-z3", "hf-trainer-z3", "z2-moe", LORA.folder.name):
        shutil.copytree(Case.named(name).run, root / name)
    shutil.copytree(LORA.folder / "tiny-base", root / "tiny-base")
    shutil.copytree(LORA.run, root / "baseless")
    config = root / "baseless/adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"base_model_name_or_path": "org/elsewhere"}))
    for step in (1, 2, 3):
        write_run(root / "run", SHAPES, 2, 3, step=step, seed=step)
    (root / "huge-values").mkdir()
    late = torch.ones(2_000_000).index_fill_(0, torch.tensor([1_999_999]), 1e6)
    save_file({"late": late}, root / "huge-values/model.safetensors")
    return root


@pytest.fixture(scope="module")
def client(root):
    with serving(root) as client:
        yield client


@pytest.fixture
def url(root):
    return lambda name: f"/v1/checkpoints/{checkpoint_id(str(root / name))}"


def unpacked(content):
    with tarfile.open(fileobj=io.BytesIO(content)) as archive:
        (_,) = {name.partition("/")[0] for name in archive.getnames()}
        return {member.name.partition("/")[2]: archive.extractfile(member).read() for member in archive}


@pytest.mark.parametrize(
    ("name", "aims"),
    [
        ("tiny-base", ["model"]),
        ("run/global_step1", ["model", "state", "resume"]),
        ("run/global_step3", ["model", "average", "state", "resume"]),
        ("z2-moe/global_step3", ["model", "state", "resume"]),
        ("hf-trainer-z3/global_step3", ["model", "state", "resume"]),
        ("hf-trainer-lora-z3/global_step3", ["adapter", "merged", "state", "resume"]),
    ],
)
def test_each_aim_that_is_offered_can_be_planned(name, aims, client, url):
    offered = client.get(f"{url(name)}/aims").json()["aims"]
    assert [aim["name"] for aim in offered] == aims
    for aim in offered:
        preview = client.get(f"{url(name)}/{'reshard' if aim['name'] == 'resume' else 'export'}", params=aim["options"])
        assert preview.json()["size"] > 0


def test_the_base_model_tells_all_the_missing_weights(client, url):
    def missing(run):
        return client.get(f"{url(f'{run}/global_step3')}/aims").json()["missing"]

    absent = json.loads((LORA.folder / "case.json").read_text())["not_in_checkpoint"]
    assert missing(LORA.folder.name) == {"names": absent, "all_named": True}
    assert set(missing("baseless")["names"]) < set(absent)
    assert not missing("baseless")["all_named"]
    assert missing("z3-exclude-frozen") == {"names": [], "all_named": False}
    assert missing("ds0.8-z3")["all_named"]
    assert missing("hf-trainer-z3") is None


@pytest.mark.parametrize(
    "options",
    [{}, {"optimizer": True, "max_shard_size": "1MB"}, {"to": "torch", "dtype": "bf16", "max_shard_size": "1MB"}],
)
def test_an_archive_and_its_ranges_hold_what_convert_writes(options, root, client, url, out):
    ckptsvc.convert(root / "run/global_step3", out, **options)
    address = url("run/global_step3")
    size = int(client.head(f"{address}/export.tar", params=options).headers["content-length"])
    cuts = [0, 1, 511, 1_100_003, size - 1025, size - 3, size]
    ranges = [  # from the end, so that the CRCs of torch.save's files are not known yet
        client.get(f"{address}/export.tar", params=options, headers={"Range": f"bytes={start}-{stop - 1}"}).content
        for start, stop in reversed(list(pairwise(cuts)))
    ]
    whole = client.get(f"{address}/export.tar", params=options)
    assert unpacked(whole.content) == tree(out)
    assert b"".join(reversed(ranges)) == whole.content
    preview = client.get(f"{address}/export", params=options).json()
    assert {file["name"]: file["size"] for file in preview["files"]} == {n: len(b) for n, b in tree(out).items()}
    assert f'filename="{preview["folder"]}.tar"' in whole.headers["content-disposition"]


def test_an_archives_etag_follows_each_file(root, client, url):
    def etag(**options):
        return client.head(f"{url('tiny-base')}/export.tar", params=options).headers["etag"]

    before = etag()
    assert before == etag() != etag(dtype="bf16")
    config = root / "tiny-base/generation_config.json"
    config.write_text(config.read_text().replace("  ", " \t"))
    assert etag() != before


def test_a_member_may_be_larger_than_a_plain_tar_header_allows():
    class Large(Download):
        name, size, etag = "model.safetensors", 9 << 30, ""

    header = Archive.of("model", [Large(None, None)], 0).parts[0].download.file.head
    with tarfile.open(fileobj=io.BytesIO(header), mode="r|") as archive:
        assert archive.next().size == 9 << 30


def test_a_jobs_archive_holds_its_output(root, client, out):
    id = checkpoint_id(str(root / "run/global_step3"))
    job = client.post("/v1/jobs", json={"checkpoints": [id], "reshard": {"world_size": 3}}).json()["id"]
    eventually(lambda: client.get(f"/v1/jobs/{job}").json()["finished_at"])
    ckptsvc.reshard(root / "run/global_step3", out, world_size=3)
    files = {name: content for name, content in tree(out).items() if (out / name).is_file()}
    assert unpacked(client.get(f"/v1/jobs/{job}/items/{id}/export.tar").content) == files


def test_the_server_tells_how_a_download_ended(client, url):
    def outcome(id, file, **options):
        try:
            client.get(f"{url('huge-values')}/{file}", params={"download_id": id, **options})
        except httpx.RemoteProtocolError:
            assert id == "dropped"
        found = client.get(f"/v1/downloads/{id}").json()
        return found["state"], found["problem"] and found["problem"]["code"]

    assert outcome("fine", "export.tar") == ("sent", None)
    assert outcome("dropped", "export.tar", dtype="fp16") == ("failed", "dtype_overflow")
    assert outcome("refused", "files/absent.json") == ("failed", "file_not_found")
    assert client.get("/v1/downloads/other").json()["code"] == "download_not_found"


def test_an_archive_of_numbered_shards_checks_the_whole_source(tmp_path):
    write_run(tmp_path, [{f"w{n}": (300, 300) for n in range(12)}], 1, 3, step=1)
    (shard,) = tmp_path.glob("*/*optim_states.pt")
    step, name = ckptsvc.open(tmp_path), "w5"
    with shard.open("r+b") as file:
        file.seek(step.describe(name).fragments["weight"][0].offset)
        file.write(b"\x55")
    with serving(tmp_path) as client:
        address = f"/v1/checkpoints/{checkpoint_id(str(shard.parent))}/export.tar"
        with pytest.raises(httpx.RemoteProtocolError):
            client.get(address, params={"max_shard_size": "400kB", "download_id": "d"})
        assert client.get("/v1/downloads/d").json()["problem"]["code"] == "checksum_mismatch"
