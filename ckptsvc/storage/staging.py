"""Naming staging folders, and telling from the name whether a folder's writer is dead.

A lock cannot tell that: on NFS, Lustre and FUSE, `flock` on a folder is seen by one machine only. So the name records
the machine and the process. A folder from another machine counts as abandoned only after a day without a write.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import os
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from .transaction import STAGING_PREFIX

ABANDONED_AFTER_NS = 24 * 3600 * 10**9
STOPPED_SUFFIX = ".stopped"  # its writer has left it for another to resume
_NAME = re.compile(re.escape(STAGING_PREFIX) + r"(?P<machine>\w+)-(?P<pid>[0-9]{1,9})-(?P<started>[0-9]+)-\w+")


def new_name(scope: object) -> str:
    """Processes of one machine may judge each other's folders only if they pass an equal `scope`."""
    return f"{STAGING_PREFIX}{_machine(scope)}-{os.getpid()}-{_start_time(os.getpid())}-{os.urandom(4).hex()}"


def is_abandoned(name: str, scope: object, last_write_ns: Callable[[], int]) -> bool:
    if name.endswith(STOPPED_SUFFIX):
        return True
    owner = _NAME.fullmatch(name)
    if owner and owner["machine"] == _machine(scope):
        return _start_time(int(owner["pid"])) != owner["started"]
    return time.time_ns() - last_write_ns() > ABANDONED_AFTER_NS


def on_disk_above(folder: str) -> Iterator[str]:
    """The staging folders in `folder` and its ancestors on the same file system, which is where its own can be."""
    for parent in with_ancestors(os.path.realpath(folder)):
        names = []
        with contextlib.suppress(OSError):
            names = os.listdir(parent) if os.access(parent, os.W_OK) else []
        yield from (os.path.join(parent, name) for name in names if name.startswith(STAGING_PREFIX))
        if os.path.ismount(parent):
            return


@contextlib.contextmanager
def lock_if_abandoned(path: str) -> Iterator[bool]:
    """Yields whether the writer is dead. A writer in another container has no process id here, but holds the lock."""
    status = os.lstat(path)

    def last_write_ns() -> int:
        return max(entry.lstat().st_mtime_ns for entry in (Path(path), *Path(path).rglob("*")))

    may_delete = os.geteuid() in (0, status.st_uid) and not os.path.islink(path)
    if may_delete and is_abandoned(os.path.basename(path), status.st_dev, last_write_ns):
        with locked(path, wait=False) as acquired:
            yield acquired
    else:
        yield False


@contextlib.contextmanager
def locked(folder: str, *, wait: bool = True) -> Iterator[bool]:
    """Yields False if another process of this machine holds the lock."""
    descriptor, acquired = os.open(folder, os.O_RDONLY | os.O_DIRECTORY), True
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except OSError as error:  # a file system without locks raises another error
            acquired = not isinstance(error, BlockingIOError)
        yield acquired
    finally:
        os.close(descriptor)


def with_ancestors(path: str) -> list[str]:
    return [path, *map(str, Path(path).parents)]


def _machine(scope: object) -> str:
    boot = Path("/proc/sys/kernel/random/boot_id")  # the same in all containers of a machine, unlike the host name
    identity = boot.read_text() if boot.exists() else os.uname().nodename
    return hashlib.sha256(ascii((identity, scope)).encode()).hexdigest()[:10]


def _start_time(pid: int) -> str | None:
    """Tells a process from a later one with the same id. None if it has ended, and "0" where there is no /proc."""
    try:
        if os.path.exists("/proc/self/stat"):
            state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()
            return None if state == "Z" else fields[18]
        os.kill(pid, 0)
    except (FileNotFoundError, ProcessLookupError):
        return None
    except PermissionError:  # another user's process
        pass
    return "0"
