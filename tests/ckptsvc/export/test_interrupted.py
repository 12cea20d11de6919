"""Resuming a large conversion, on a disk and in a bucket. Here every conversion counts as large."""

import contextlib
import os
import shutil
from dataclasses import replace

import pytest

import ckptsvc
from ckptsvc.export import resuming, threads
from ckptsvc.storage import staging
from tests.support.buckets import s3_server
from tests.support.cases import tree
from tests.support.processes import run_command
from tests.support.synthetic import write_run

SHAPES = [{f"w{n}": (1000,) for n in range(4)}]
SHARDS = [f"model-0000{n}-of-00004.safetensors" for n in (1, 2, 3, 4)]
KILL_BEFORE_THE_THIRD = """
import os
from ckptsvc.export import resuming
from ckptsvc.storage.disk_transaction import DiskTransaction
resuming._SMALLEST_BYTES, add = 0, DiskTransaction.add
DiskTransaction.add = lambda self, name, size: os.kill(os.getpid(), 9) if "00003-of" in name else add(self, name, size)
"""


@pytest.fixture
def run(tmp_path):
    write_run(tmp_path / "run", SHAPES, 2, 3)
    return tmp_path / "run"


@pytest.fixture
def convert(run, monkeypatch):
    """Returns the report and the shards that were written. `stop` is raised before the third."""
    monkeypatch.setattr(resuming, "_SMALLEST_BYTES", 0)
    write = threads.ThreadExecutor.write

    def call(output, stop=None, **options):
        written = []

        def watched(files):
            for file in files:
                if stop and file.name == SHARDS[2]:
                    raise stop
                written.append(file.name)
                yield file

        monkeypatch.setattr(threads.ThreadExecutor, "write", lambda self, files, to: write(self, watched(files), to))
        report = ckptsvc.convert(run, output, max_shard_size="4000", **options)
        return replace(report, output=""), [name for name in written if name in SHARDS]

    return call


def interrupt(convert, output, **options):
    with pytest.raises(KeyboardInterrupt):
        convert(output, KeyboardInterrupt, **options)


@pytest.mark.parametrize("how", ["Ctrl-C", "killed", "killed on another machine"])
def test_finished_files_are_not_redone(how, convert, run, out, tmp_path, monkeypatch):
    if how == "Ctrl-C":
        interrupt(convert, out)
    else:
        assert run_command("convert", run, out, "--max-shard-size=4000", before=KILL_BEFORE_THE_THIRD).returncode == -9
    if "another" in how:
        monkeypatch.setattr(staging, "_machine", lambda _: "other")
    assert not out.exists()
    expected, _ = convert(tmp_path / "whole")  # a neighbour's clean-up spares them
    assert convert(out) == (expected, SHARDS[2:])
    assert tree(out) == tree(tmp_path / "whole")
    assert len(list(tmp_path.glob(".ckptsvc*"))) == ("another" in how)


@pytest.mark.parametrize("change", ["source", "option", "finished file", "another error"])
def test_nothing_is_reused_after_a_change(change, convert, run, out, tmp_path):
    options = {"keep_fp32": "w0"} if change == "option" else {}
    interrupt(convert, out)
    if change == "source":
        shutil.rmtree(run)
        write_run(run, SHAPES, 2, 3, seed=1)
    elif change == "finished file":
        os.utime(next(tmp_path.glob(f".ckptsvc*/new/{SHARDS[0]}")), (1, 1))
    elif change == "another error":
        with pytest.raises(ZeroDivisionError):
            convert(out, ZeroDivisionError)
    assert convert(out, **options)[1] == SHARDS
    assert not list(tmp_path.glob(".ckptsvc*"))


def test_corrupt_bytes_in_a_finished_file_are_found_by_the_resumed_run(convert, run, out):
    fragment = ckptsvc.open(run).describe("w0").fragments["weight"][0]
    path = run / "global_step3" / fragment.file
    clean = path.read_bytes()

    def rewrite(data):
        status = path.stat()
        path.write_bytes(data)
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))

    rewrite(clean[: fragment.offset] + b"oops" + clean[fragment.offset + 4 :])
    interrupt(convert, out)
    rewrite(clean)  # so that reading the source again would not show it
    with pytest.raises(ckptsvc.DamagedCheckpoint, match="checksum"):
        convert(out)
    assert convert(out)[1] == SHARDS


@pytest.mark.parametrize("options", [{"world_size": 4}, {"world_size": 4, "stage": 2}, {"to": "dcp"}])
@pytest.mark.parametrize("in_bucket", [False, True])
def test_reshard_resumes(in_bucket, options, run, out, tmp_path, monkeypatch):
    monkeypatch.setattr(resuming, "_SMALLEST_BYTES", 0)
    expected = ckptsvc.reshard(run, tmp_path / "whole", **options)
    write, written = threads.ThreadExecutor.write, []

    def watched(files):
        for file in files:
            written.append(file.name)
            if len(written) == 2:
                raise KeyboardInterrupt
            yield file

    monkeypatch.setattr(threads.ThreadExecutor, "write", lambda self, files, to: write(self, watched(files), to))
    with s3_server() if in_bucket else contextlib.nullcontext() as s3:
        os.environ.update(s3.env if s3 else {})
        output = s3.new_bucket() + "/run" if s3 else out
        with pytest.raises(KeyboardInterrupt):
            ckptsvc.reshard(run, output, **options)
        assert replace(ckptsvc.reshard(run, output, **options), output=expected.output) == expected
        files = {name: (tmp_path / "whole" / name).read_bytes() for name in expected.files}
        assert s3.tree(output) == files if s3 else tree(out) == tree(tmp_path / "whole")
    assert sorted(written[:1] + written[2:]) == sorted(files)  # each only once


def test_in_a_bucket(convert, out, monkeypatch):
    expected, _ = convert(out)
    with s3_server() as s3:
        os.environ.update(s3.env)
        url = s3.new_bucket() + "/model"
        for options in ({}, {"overwrite": True}):  # straight to the final names, and then staged
            with pytest.raises(ckptsvc.CkptsvcError, match="outage"):
                convert(url, ckptsvc.CkptsvcError("outage", "bucket_error"), **options)
            assert convert(url, **options) == (expected, SHARDS[2:])
            assert s3.tree(url) == tree(out)
        interrupt(convert, url, overwrite=True, keep_fp32="w0")
        assert convert(url, overwrite=True)[1] == SHARDS
        assert s3.tree(url) == tree(out)
