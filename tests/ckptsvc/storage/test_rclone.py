"""Writing to a real rclone mount of the loopback S3 server. Skipped without rclone or FUSE."""

import errno
import os
import shutil
import subprocess

import pytest

import ckptsvc
from tests.support.buckets import s3_server
from tests.support.cases import Case, tree
from tests.support.processes import eventually

pytestmark = pytest.mark.skipif(
    not (shutil.which("rclone") and shutil.which("fusermount3") and os.access("/dev/fuse", os.W_OK)),
    reason="needs rclone and FUSE",
)
RUN = Case.named("z3-llama").run


@pytest.fixture
def mount(tmp_path, request):
    """The mounted folder, and a function that returns what has reached the bucket."""
    (folder := tmp_path / "mount").mkdir()
    with s3_server() as s3:
        url = s3.new_bucket()
        remote = f":s3,provider=Other,endpoint='{s3.endpoint}',access_key_id=dummy,secret_access_key=dummy:{url[5:]}"
        cache = [
            "--vfs-cache-mode",
            getattr(request, "param", "writes"),
            "--vfs-write-back",
            "1s",
            "--cache-dir",
            tmp_path / "cache",
        ]
        command = ["rclone", "--config", os.devnull, "mount", remote, folder, *cache]
        with subprocess.Popen(command, env={"PATH": os.environ["PATH"], "HOME": str(tmp_path)}) as rclone:
            try:
                eventually(lambda: os.path.ismount(folder) or rclone.poll() is not None)
                if not os.path.ismount(folder):
                    pytest.skip("this machine does not allow FUSE mounts")
                yield folder, lambda: s3.tree(url)
            finally:
                rclone.terminate()


@pytest.mark.parametrize(
    ("write", "options"),
    [(ckptsvc.convert, {"max_shard_size": "2kB"}), (ckptsvc.reshard, {"world_size": 4})],
    ids=["convert", "reshard"],
)
def test_every_file_arrives_when_only_some_were_uploaded_before_the_commit(write, options, mount, out):
    folder, uploaded = mount

    def wait_halfway(done, total):
        if done > total / 2:
            eventually(uploaded)

    write(RUN, out, **options)
    write(RUN, folder / "a", progress=wait_halfway, **options)
    expected = {f"a/{name}": data for name, data in tree(out).items() if (out / name).is_file()}
    eventually(lambda: uploaded().keys() == expected.keys(), 30)
    assert uploaded() == expected


@pytest.mark.parametrize("mount", ["off"], indirect=True)
def test_a_mount_that_allows_only_sequential_writes(mount, out, monkeypatch):
    folder, uploaded = mount
    for place in (out, folder):
        ckptsvc.convert(RUN, place / "a", max_shard_size="20kB")
        ckptsvc.convert(RUN, place / "a", to="torch", overwrite=True)
    assert uploaded() == {name: data for name, data in tree(out).items() if (out / name).is_file()}

    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(os, "rename", refuse)  # as Mountpoint for S3 does
    with pytest.raises(ckptsvc.OutputError, match="cannot rename files"):
        ckptsvc.convert(RUN, folder / "b")
