"""A folder that the mount table calls a bucket is read as one."""

import os

import pytest

import ckptsvc
from ckptsvc.storage import Store, mounts
from tests.support.cases import assert_export_is
from tests.support.synthetic import write_run


@pytest.fixture
def mount(tmp_path, monkeypatch):
    (tmp_path / "table").write_text(f"/dev/a / ext4 rw 0 0\ns3:a {tmp_path}/my\\040bucket fuse.rclone ro 0 0\n")
    monkeypatch.setattr(mounts, "_MOUNT_TABLE", str(tmp_path / "table"))
    mounts._mounted_buckets.cache_clear()
    yield tmp_path / "my bucket"
    mounts._mounted_buckets.cache_clear()


def test_it_takes_a_few_reads_for_each_file(mount, out, monkeypatch):
    truth = write_run(mount, [{f"w{number}": (100, 100) for number in range(24)}], 8, 3)
    reads, preadv = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *arguments: reads.append(1) or preadv(*arguments))
    assert ckptsvc.convert(mount, out, optimizer=True).unchecked_bytes == 0
    assert len(reads) < 10 * 8
    assert_export_is(out, truth)
    assert not mounts.is_remote(f"{mount}s/file")


def test_a_file_that_is_replaced_is_not_read(mount):
    mount.mkdir()
    (mount / "file").write_bytes(b"old")
    file = Store().file(str(mount / "file"))
    (mount / "file").write_bytes(b"newer")
    with Store().reader() as reader:
        reader.expect([file])
        with pytest.raises(ckptsvc.DamagedCheckpoint, match="was changed"):
            reader.read(file, 0, 3)
