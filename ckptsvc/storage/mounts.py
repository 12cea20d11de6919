"""FUSE mounts. On a mounted bucket each seek is a request, and a file can often be written only from start to end."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import re
from pathlib import Path

from ..errors import OutputError
from . import urls

_REFUSALS = (errno.EPERM, errno.ESPIPE, errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EIO, errno.EBADF)
_MOUNT_TABLE = "/proc/self/mounts"
_BUCKET_FILE_SYSTEMS = (b"fuse.rclone", b"fuse.s3fs", b"fuse.gcsfuse")


def is_remote(path: str) -> bool:
    """Only speed depends on it. It follows no links, and knows the mounts that existed when it was first asked."""
    return urls.is_url(path) or path.startswith(_mounted_buckets())


@functools.cache
def _mounted_buckets() -> tuple[str, ...]:
    try:
        with open(_MOUNT_TABLE, "rb") as table:
            folders = [fields[1] for fields in map(bytes.split, table) if fields[2] in _BUCKET_FILE_SYSTEMS]
    except OSError:  # not Linux
        return ()
    unescaped = (re.sub(rb"\\([0-7]{3})", lambda octal: bytes([int(octal[1], 8)]), folder) for folder in folders)
    return tuple(os.path.join(os.fsdecode(folder), "") for folder in unescaped)


def may_be_fuse(path: str) -> bool:
    """Only Linux tells the type."""
    device = os.stat(path).st_dev
    try:
        mounts = [line.split() for line in Path("/proc/self/mountinfo").read_bytes().splitlines()]
    except OSError:
        return True
    ours = b"%d:%d" % (os.major(device), os.minor(device))
    return any(mount[2] == ours and mount[mount.index(b"-") + 1].startswith(b"fuse") for mount in mounts)


def needs_writes_in_order(staging: str, output: str) -> bool:
    """Tries it in the staging folder. Refuses a mount that cannot rename, before anything is written in vain."""
    if not may_be_fuse(staging):
        return False
    trial = os.path.join(staging, "trial")
    Path(trial).write_bytes(b"0")
    try:
        os.rename(trial, f"{trial}-renamed")
    except OSError as error:
        if error.errno not in _REFUSALS:
            raise
        raise OutputError(
            f"{output} is on a mount that cannot rename files ({error.strerror}), which is how an output appears only "
            "once it is complete. Write to the bucket by its URL, or to a local disk."
        ) from None
    descriptor = os.open(trial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
    try:
        os.ftruncate(descriptor, 2)
        for offset in (1, 0):
            os.pwrite(descriptor, b"0", offset)
    except OSError as error:
        if error.errno not in _REFUSALS:
            raise
        return True
    finally:
        with contextlib.suppress(OSError):
            os.close(descriptor)
    return False
