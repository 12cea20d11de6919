"""Searches ask a bucket for one listing, and a disk for each folder once."""

import os
import shutil
from collections import Counter

import pytest

import ckptsvc
from ckptsvc.formats import walk
from ckptsvc.jobs import watch
from ckptsvc.jobs.batch import Batch
from ckptsvc.options import ExportOptions
from ckptsvc.service.registry import Registry
from ckptsvc.service.runs import Runs
from ckptsvc.storage import Store, snapshot
from ckptsvc.storage.snapshot import Snapshot
from tests.support.buckets import s3_server
from tests.support.synthetic import write_run

STEPS = 7


@pytest.fixture
def root(tmp_path):
    write_run(tmp_path / "saved", [{"w": (3,)}], 2, 3)
    for number in range(STEPS):
        shutil.copytree(tmp_path / "saved", folder := tmp_path / "root" / "run" / f"checkpoint-{number}")
        (folder / "tokenizer.json").write_text("{}")
    return tmp_path / "root"


@pytest.fixture
def s3(monkeypatch):
    with s3_server() as s3:
        for name, value in s3.env.items():
            monkeypatch.setenv(name, value)
        yield s3


@pytest.mark.parametrize(("prefix", "most_keys"), [("", 1000), ("/a b", 1000), ("/a b", 3)])
def test_a_snapshot_answers_as_the_bucket_does(prefix, most_keys, root, s3, monkeypatch):
    monkeypatch.setattr(snapshot, "_MOST_KEYS", most_keys)
    bucket = s3.new_bucket()
    url = s3.upload(root / "run" / "checkpoint-0", f"{bucket}{prefix}/run").removesuffix("/run")
    for key in ("a b/run/", "run/", "a b/run/._latest", "a bc/other"):
        s3.api.put_object(Bucket=bucket[5:], Key=key, Body=b"")
    live = Store([url])
    seen = Snapshot(live, url)
    for path in (url, f"{url}/run", f"{url}/run/", f"{url}/run/latest", f"{url}/ru", f"{bucket}/a bc"):
        assert (seen.exists(path), seen.is_folder(path)) == (live.exists(path), live.is_folder(path)), path
        assert not live.is_folder(path) or seen.listing(path) == live.listing(path)
    assert list(walk(seen, seen.listing(url))) == list(walk(live, live.listing(url))) != []
    with pytest.raises(ckptsvc.NotFound):
        seen.listing(f"{url}/ru")


def test_a_link_out_of_the_roots_stays_closed(root, tmp_path):
    (root / "link").symlink_to(tmp_path / "saved")
    seen = Snapshot(Store([str(root)]), str(root))
    assert len(list(walk(seen, seen.listing(str(root))))) == STEPS
    with pytest.raises(ckptsvc.AccessDenied):
        seen.listing(str(root / "link"))


def test_a_look_at_a_bucket_is_one_request(root, s3, out):
    url = s3.upload(root, s3.new_bucket() + "/root")
    watching = watch.Watch(Batch(url, str(out), ExportOptions()))
    s3.requests.clear()
    assert ([len(watching.poll()) for _ in range(3)], len(s3.requests)) == ([0, STEPS, 0], 3)
    for name in ("tokenizer.json", "global_step3/zero_pp_rank_1_mp_rank_00_model_states.pt"):
        s3.api.put_object(Bucket=url.split("/")[2], Key=f"root/run/checkpoint-2/{name}", Body=b"[]")
        assert (watching.poll(), [step.named_numbers[0] for step in watching.poll()]) == ([], [2])
    s3.requests.clear()
    assert [len(run.entries) for run in Runs(Registry([url])).all()] == [STEPS]
    assert len(s3.requests) <= 4


def test_a_watch_of_many_steps_looks_at_a_few_each_time_and_misses_none(root, out, monkeypatch):
    monkeypatch.setattr(watch, "_STEPS_IN_A_LOOK", 2)
    monkeypatch.setattr(watch, "_QUICK_SEARCH_SECONDS", -1)
    monkeypatch.setattr(watch, "_SEARCH_COST_SHARE", 1e-9)
    for folder, _, _ in os.walk(root):
        os.utime(folder, (0, 0))
    listed, scandir = Counter(), os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: listed.update([path]) or scandir(path))
    watching = watch.Watch(Batch(str(root), str(out), ExportOptions()))

    def found(looks):
        return [step.named_numbers[0] for _ in range(looks) for step in watching.poll()]

    assert (found(1), set(listed.values())) == ([], {1})
    assert (found(1), found(4)) == ([0, 1], [2, 3, 4, 5, 6])
    listed.clear()
    assert (found(1), len(listed)) == ([], 5)  # two steps, their save folders, and the run
    shutil.copytree(root / "run" / "checkpoint-0", root / "run" / "checkpoint-9")
    assert found(2) == [9]
    (root / "run" / "checkpoint-5" / "tokenizer.json").write_text('{"changed": 1}')  # no folder's time changes
    assert found(6) == [5]
