"""Analysis reaches files only through the store, so a bucket gives the answers that a disk does."""

import math

import ckptsvc
from tests.support.buckets import s3_server
from tests.support.planting import change_masters, write_intact_run
from tests.support.processes import serving


def test_a_run_in_a_bucket(tmp_path, monkeypatch):
    for step in (1, 2):
        write_intact_run(tmp_path, [{"a": (40, 50), "b": (7,)}], 2, 3, step=step)
    shard = change_masters(tmp_path, 2, 1, lambda flat: flat[0].fill_(math.nan))
    with s3_server() as s3:
        for name, value in s3.env.items():
            monkeypatch.setenv(name, value)
        url = s3.upload(tmp_path, s3.new_bucket() + "/run")
        run = ckptsvc.verify_run(url)
        assert run.last_intact == f"{url}/global_step1"
        assert [(f.first_index, f.file) for f in run.steps[1].findings] == [(1000, shard.name)]
        assert ckptsvc.stats_over_steps(url).tracks == ckptsvc.stats_over_steps(tmp_path).tracks
        assert ckptsvc.diff(url, tmp_path).equal
        with serving(url) as client:
            (served,) = client.get("/v1/runs").json()["items"]
            assert client.get(f"/v1/runs/{served['id']}/verify").json()["last_intact_step"] == 1
