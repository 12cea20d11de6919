"""Verify, stats, heat maps and diff over HTTP."""

import dataclasses
import math
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import pytest
import torch
from safetensors.torch import save_file

import ckptsvc
from ckptsvc.analysis.selection import Selection
from ckptsvc.formats import open_source
from ckptsvc.service.scans import StatsByContent
from ckptsvc.storage import Store
from tests.support.cases import Case
from tests.support.planting import change_masters, flip_in_storage, write_intact_run
from tests.support.processes import bytes_read, eventually, serving

UNUSUAL = "50%/a[0]?"
SHARD = "bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt"


def urls(client, kind):
    items = client.get(f"/v1/{kind}").json()["items"]
    return {item["name"].partition("/")[2]: f"/v1/{kind}/{item['id']}" for item in items}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("analysis")
    for step in (9, 10, 11, 12):
        write_intact_run(root / "run", [{UNUSUAL: (40, 50), "b": (9,)}], 2, 3, step=step, seed=step)
    change_masters(root / "run", 10, 1, lambda flat: flat[:1000].mul_(50))
    change_masters(root / "run", 11, 1, lambda flat: flat[3].fill_(math.nan))
    (root / "run/global_step12" / SHARD).unlink()
    for number in (1, 2):
        write_intact_run(root / f"trainer/checkpoint-{number}", [{"a": (3,)}], 1, 2, step=number)
    (root / "plain").mkdir()
    save_file({"w": torch.zeros(1000, 3, 200)}, root / "plain/model.safetensors")
    return root


@pytest.fixture(scope="module")
def server(folder):
    with serving(folder) as client:
        client.steps, client.runs = urls(client, "checkpoints"), urls(client, "runs")
        yield client


def test_steps_are_grouped_by_run(server):
    runs = server.get("/v1/runs").json()["items"]
    assert {run["name"].partition("/")[2]: len(run["checkpoints"]) for run in runs} == {
        "plain": 1,
        "run": 4,
        "trainer": 2,
    }


def test_unrelated_checkpoints_are_separate_runs_and_other_files_are_named(tmp_path):
    for name in ("dcp-fsdp2", "dcp-tp4"):
        shutil.copytree(Case.named(name).run, tmp_path / "root" / name)
    (tmp_path / "root" / "data").mkdir()
    shutil.copy(Case.named("dcp-tp4").folder / "truth.safetensors", tmp_path / "root" / "data")
    with serving(tmp_path / "root") as client:
        runs = urls(client, "runs")
        assert list(runs) == ["dcp-fsdp2", "dcp-tp4"]
        assert client.get(runs["dcp-tp4"] + "/stats").json()["steps"] == [3]
        assert [item["name"] for item in client.get("/v1/left-out").json()["items"]] == ["root/data/truth.safetensors"]


def test_stats_are_the_librarys_page_by_page(client, url_of):
    url, rows, token = url_of("z2-bf16-everything") + "/stats", [], ""
    while token or not rows:
        page = client.get(url, params={"page_size": 20, "page_token": token, "sort": "norm"}).json()
        rows, token = rows + page["items"], page["next_page_token"]
    expected = ckptsvc.stats(Case.named("z2-bf16-everything").run, sort="norm").tensors
    assert rows == [dataclasses.asdict(row) for row in expected]


def test_one_parameter_whatever_its_name(server):
    url = f"{server.steps['run/global_step11']}/parameters/{quote(UNUSUAL, safe='')}/stats"
    rows = server.get(url, params={"states": "weight,exp_avg"}).json()["items"]
    assert [(row["name"], row["state"], row["nan_count"]) for row in rows] == [
        (UNUSUAL, "weight", 1),
        (UNUSUAL, "exp_avg", 0),
    ]


def test_verify_answers_for_every_step_and_for_the_run(server):
    (finding,) = server.get(server.steps["run/global_step11"] + "/verify").json()["findings"]
    assert (finding["parameter"], finding["first_index"], finding["rank"]) == (UNUSUAL, 1003, 1)
    unopened = server.get(server.steps["run/global_step12"] + "/verify").json()
    assert (unopened["verdict"], unopened["findings"][0]["file"]) == ("faulty", SHARD)
    assert server.get(server.runs["run"] + "/verify").json()["last_intact_step"] == 10


def test_jumps_over_the_run(server):
    series = server.get(server.runs["run"] + "/stats", params={"include": UNUSUAL, "states": "weight"}).json()
    assert [(jump["step"], jump["peak_rank"]) for jump in series["jumps"]] == [(10, 1), (11, None)]
    assert ([point["step"] for point in series["items"][0]["points"]], len(series["skipped"])) == ([9, 10, 11], 1)


def test_later_pages_of_a_run_repeat_no_list(server):
    url = server.runs["run"] + "/stats"
    first = server.get(url, params={"page_size": 4}).json()
    second = server.get(url, params={"page_token": first["next_page_token"]}).json()
    assert (len(first["items"]), len(second["items"]), bool(first["jumps"]), second["jumps"]) == (4, 2, True, [])


def test_a_step_that_cannot_be_read_is_an_error_as_in_the_library(client, url_of):
    with pytest.raises(ckptsvc.Unsupported) as refusal:
        ckptsvc.verify(Case.named("ds0.4-z2").run)
    assert client.get(url_of("ds0.4-z2") + "/verify").json()["code"] == refusal.value.code


def test_a_copy_shares_the_statistics_only_once_its_checksums_hold(tmp_path):
    write_intact_run(tmp_path / "a", [{"w": (40, 50)}], 2, 3)
    copy, rotten = (shutil.copytree(tmp_path / "a", tmp_path / name) for name in ("copy", "rotten"))
    flip_in_storage(rotten / "global_step3" / SHARD, -1)
    write_intact_run(tmp_path / "other", [{"w": (40, 50)}], 2, 3, seed=1)
    cache = StatsByContent(Store())
    first, second, third, fourth = (
        cache.measure(open_source(Store(), str(run)), Selection())
        for run in (tmp_path / "a", copy, rotten, tmp_path / "other")
    )
    assert (second.stats.tensors is first.stats.tensors, second.stats.path) == (True, str(copy / "global_step3"))
    assert (len(third.stats.corrupt), third.stats.tensors) == (1, ckptsvc.stats(rotten, sort="model").tensors)
    assert fourth.stats.tensors != first.stats.tensors


def test_diff(server, folder):
    other = server.steps["run/global_step10"].rpartition("/")[2]
    answer = server.get(f"{server.steps['run/global_step9']}/diff/{other}", params={"atol": 1}).json()
    expected = ckptsvc.diff(folder / "run/global_step9", folder / "run/global_step10", atol=1)
    assert (answer["equal"], answer["items"]) == (False, [dataclasses.asdict(row) for row in expected.tensors])
    url = f"{server.steps['run/global_step9']}/diff/{other}"
    (first,) = server.get(url, params={"top": 1, "states": "weight"}).json()["items"]
    assert first["name"] == UNUSUAL
    assert UNUSUAL not in [row["name"] for row in server.get(url, params={"exclude": UNUSUAL}).json()["items"]]
    assert server.get(url, params={"top": 0}).status_code in (400, 422)


def test_a_heat_map_and_statistics_are_kept_until_the_content_changes(server, folder):
    url, path = server.steps["plain"] + "/parameters/w", folder / "plain/model.safetensors"
    assert server.get(url + "/stats").json()["items"][0]["norm"] == 0
    server.get(url + "/heatmap")
    before = bytes_read(server.process.pid)
    assert [server.get(url + route).status_code for route in ("/stats", "/heatmap")] == [200, 200]
    assert bytes_read(server.process.pid) - before < 100_000

    values, old = torch.randn(1000, 600, generator=torch.Generator().manual_seed(0)), path.stat()
    values[999, 0] = math.inf
    with path.open("r+b") as file:  # the same size, inode and time of modification
        file.seek(-4 * values.numel(), os.SEEK_END)
        file.write(values.numpy().tobytes())
    os.utime(path, ns=(old.st_atime_ns, old.st_mtime_ns))
    assert server.get(url + "/stats").json()["items"][0]["inf_count"] == 1
    heat = server.get(url + "/heatmap").json()
    bands = values.double().square().tensor_split(heat["row_edges"][1:-1])
    expected = [
        cell.mean().sqrt().item() for band in bands for cell in band.tensor_split(heat["column_edges"][1:-1], 1)
    ]
    cells = [math.inf if cell is None else cell for row in heat["cells"] for cell in row]
    assert (len(cells), cells) == (64 * 128, pytest.approx(expected, rel=1e-3))


@pytest.mark.parametrize(
    ("step", "route", "status", "code"),
    [
        (9, "/stats?sort=size", 422, "invalid_argument"),
        (9, "/stats?include=x", 404, "parameter_not_found"),
        (9, "/parameters/*/stats", 404, "parameter_not_found"),
        (9, "/parameters/b/heatmap?state=x", 404, "state_not_found"),
        (9, "/diff/x", 404, "checkpoint_not_found"),
        (9, "/diff/x?atol=-1", 422, "invalid_argument"),
        (12, "/stats", 409, "shard_missing"),
    ],
)
def test_problems(server, step, route, status, code):
    answer = server.get(server.steps[f"run/global_step{step}"] + route)
    assert (answer.status_code, answer.json()["code"]) == (status, code)


def test_long_scans_hold_up_no_other_request(folder, tmp_path):
    stall = f"""
import os, time
from ckptsvc.analysis import verify
from ckptsvc.service import scans
scans._LONG_FROM_BYTES = 1_000_000
real = verify.verify_source
def stalled(*given):
    open({str(tmp_path / "began")!r}, "w").close()
    while not os.path.exists({str(tmp_path / "go")!r}):
        time.sleep(0.02)
    return real(*given)
verify.verify_source = stalled
"""
    with serving(folder, before=stall) as client, ThreadPoolExecutor(45) as pool:  # more than the server's own threads
        steps = urls(client, "checkpoints")
        scans = [pool.submit(client.get, steps["plain"] + "/verify") for _ in range(45)]
        try:
            eventually((tmp_path / "began").exists)
            for route in ("", "/parameters/b/stats", "/files/model.safetensors"):
                assert client.get(steps["run/global_step9"] + route).status_code == 200
            assert not any(scan.done() for scan in scans)
        finally:
            (tmp_path / "go").touch()
        assert {scan.result().status_code for scan in scans} == {200}
