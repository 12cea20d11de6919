"""Files that are assembled on the fly, against a real server."""

import json
import random
import shutil
import sys

import httpx
import numpy as np
import pytest
from safetensors.torch import load

import ckptsvc
from ckptsvc.service.registry import checkpoint_id
from tests.support.cases import Case, assert_same_tensors, tree
from tests.support.processes import bytes_read
from tests.support.synthetic import write_run

CASE = Case.named("z2-bf16-everything")


def test_state(client, url_of):
    url = url_of("z2-bf16-everything") + "/parameters/head.weight/state"
    whole = {"weight": CASE.truth["head.weight"]} | {
        s: CASE.truth[f"head.weight::{s}"] for s in ("exp_avg", "exp_avg_sq")
    }
    assert_same_tensors(load(client.get(url).content), whole)
    part = client.get(url, params={"states": "weight,exp_avg", "rows": "5:9", "dtype": "bf16"})
    assert_same_tensors(
        load(part.content), {"weight": whole["weight"][5:9].bfloat16(), "exp_avg": whole["exp_avg"][5:9]}
    )
    assert len({client.head(url, params={"rows": rows}).headers["etag"] for rows in ("0:4", "5:9")}) == 2


@pytest.mark.parametrize(
    ("name", "dtype"), [("hf-trainer-z3", "bf16"), ("z2-bf16-everything", "fp32"), ("large", "fp16")]
)
def test_files_are_exactly_the_bytes_that_convert_writes(name, dtype, client, url_of, root, out):
    ckptsvc.convert(root / name, out, optimizer=True, dtype=dtype, fsync=False)
    url, query = url_of(name) + "/files", {"dtype": dtype}
    listed = {item["name"]: item["size"] for item in client.get(url, params=query).json()["items"]}
    assert {file: client.get(f"{url}/{file}", params=query).content for file in listed} == tree(out)
    for file, size in listed.items():
        head = client.head(f"{url}/{file}", params=query)
        assert (int(head.headers["content-length"]), head.content) == (size, b"")
        assert size == (out / file).stat().st_size


@pytest.mark.parametrize("query", ["", "?dtype=bf16"])
def test_any_range_is_that_part_of_the_file(query, client, url_of):
    url = url_of("z2-bf16-everything") + "/files/model.safetensors" + query
    whole = client.get(url).content
    rng = random.Random(0)
    for _ in range(100):
        first = rng.randrange(len(whole))
        last = min(first + rng.choice([0, 1, 2, 5, 100, 9000]), len(whole) - 1)
        part = client.get(url, headers={"Range": f"bytes={first}-{last}"})
        assert (part.status_code, part.content) == (206, whole[first : last + 1])
        assert part.headers["content-range"] == f"bytes {first}-{last}/{len(whole)}"


@pytest.mark.parametrize(
    ("headers", "status", "part"),
    [
        ({"Range": "bytes=-7"}, 206, slice(-7, None)),
        ({"Range": "bytes=7-"}, 206, slice(7, None)),
        ({"Range": "bytes=7-99999999"}, 206, slice(7, None)),
        ({"Range": "bytes=-99999999"}, 206, slice(None)),
        ({"Range": "bytes=7-", "If-Range": "ETAG"}, 206, slice(7, None)),
        ({"Range": "bytes=7-", "If-Range": "W/ETAG"}, 200, slice(None)),
        ({"Range": "bytes=7-", "If-Range": '"older"'}, 200, slice(None)),
        ({"Range": "bytes=9-2"}, 200, slice(None)),
        ({"Range": "bytes=0-1,5-6"}, 200, slice(None)),
        ({"Range": "rows=0-1"}, 200, slice(None)),
        ({"If-None-Match": '"other", W/ETAG'}, 304, slice(0)),
        ({"If-Match": '"older"'}, 412, None),
        ({"Range": "bytes=99999999-"}, 416, None),
        ({"Range": "bytes=-0"}, 416, None),
    ],
)
def test_conditions_and_ranges(headers, status, part, client, url_of):
    url = url_of("z2-bf16-everything") + "/files/model.safetensors"
    whole = client.get(url)
    response = client.get(
        url, headers={key: value.replace("ETAG", whole.headers["etag"]) for key, value in headers.items()}
    )
    assert response.status_code == status
    assert part is None or response.content == whole.content[part]
    assert status != 416 or response.headers["content-range"] == f"bytes */{len(whole.content)}"


def test_head_ignores_range_and_repeated_conditions_are_one_list(client, url_of):
    url = url_of("large") + "/parameters/50%2525%2Fstate/state"
    whole, head = client.get(url), client.head(url, headers={"Range": "bytes=0-1"})
    assert (head.status_code, int(head.headers["content-length"])) == (200, len(whole.content))
    assert 'filename="state.safetensors"' in head.headers["content-disposition"]
    for name, status in (("If-None-Match", 304), ("If-Match", 200)):
        assert client.get(url, headers=[(name, '"other"'), (name, whole.headers["etag"])]).status_code == status


def test_ranges_and_rows_past_4_gib(client, root):
    """The source is a sparse file, with values in its last row alone."""
    shape, row = [(1 << 20) + 9, 1024], np.arange(1024, dtype="<f4")
    size = shape[0] * row.nbytes
    header = json.dumps({"w": {"dtype": "F32", "shape": shape, "data_offsets": [0, size]}}).encode()
    (folder := root / "huge").mkdir()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.seek(size - row.nbytes, 1)
        file.write(row.tobytes())
    id = checkpoint_id(str(folder))
    for url in (f"/v1/checkpoints/{id}/files/model.safetensors", f"/hub/{id}/resolve/main/model.safetensors"):
        length = int(client.head(url, follow_redirects=True).headers["content-length"])
        part = client.get(url, headers={"Range": f"bytes={length - 4099}-"}, follow_redirects=True)
        assert (length > size > 1 << 32, part.content) == (True, bytes(3) + row.tobytes())
        assert part.headers["content-range"] == f"bytes {length - 4099}-{length - 1}/{length}"
    last = client.get(f"/v1/checkpoints/{id}/parameters/w/state?rows=-1:")
    assert load(last.content)["weight"].tolist() == [row.tolist()]
    shutil.rmtree(folder)


def test_missing_weights_are_served_only_on_request(client, url_of):
    url = url_of("ds0.8-z3") + "/files/"
    assert_same_tensors(
        load(client.get(url + "model.safetensors?allow_missing=true").content), Case.named("ds0.8-z3").weights
    )
    assert client.get(url + "optimizer.safetensors").status_code == 200


def test_a_step_that_is_saved_again_gets_a_new_etag(client, url_of, root):
    write_run(root / "again", [{"w": (9,)}], 2, 2)
    url = url_of("again") + "/files/model.safetensors"
    etag = client.head(url).headers["etag"]
    shutil.rmtree(root / "again")
    truth = write_run(root / "again", [{"w": (9,)}], 2, 2, seed=1)
    response = client.get(url, headers={"Range": "bytes=9-", "If-Range": etag})
    assert_same_tensors(load(response.content), {"w": truth["w"]})


@pytest.mark.parametrize("length", [100, 1_000_000])
def test_a_corrupt_download_never_completes(length, client, url_of, root):
    run = root / f"corrupt{length}"
    write_run(run, [{"w": (length + 1,)}], 2, 3)
    fragment = ckptsvc.open(run).describe("w").fragments["weight"][1]
    with (run / "global_step3" / fragment.file).open("r+b") as file:
        file.seek(fragment.offset + 8)
        file.write(b"oops")
    url = url_of(run.name) + "/files/model.safetensors"
    if length == 100:
        assert client.get(url).json()["code"] == "checksum_mismatch"
    else:
        with pytest.raises(httpx.RemoteProtocolError):
            client.get(url)


@pytest.mark.skipif(sys.platform != "linux", reason="counts bytes through /proc")
def test_one_parameter_costs_only_its_own_bytes(client, url_of):
    url = url_of("large") + "/parameters/50%2525%2Fstate/state"
    client.get(url)
    before = bytes_read(client.process.pid)
    assert client.get(url).status_code == 200
    assert 12_000 <= bytes_read(client.process.pid) - before < 13_000
