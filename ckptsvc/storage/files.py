"""Files and folders as plain values, wherever they lie, and the faults that reading them can show."""

from __future__ import annotations

import os
from typing import NamedTuple

from ..errors import DamagedCheckpoint


class File(NamedTuple):
    """One version of a file. Reading it fails once the file in storage is another."""

    path: str
    size: int
    modified_ns: int
    inode: int  # in a bucket, a hash of the ETag
    rank: int | None = None

    @property
    def name(self) -> str:
        return os.path.basename(self.path)

    def __str__(self) -> str:
        return self.path if self.rank is None else f"{self.path} (rank {self.rank})"


class Decompressed(File):
    """A compressed zip archive inside `container`, as a file that ends with the one member that is read from it."""

    container: File
    start: int
    length: int
    member_start: int

    @classmethod
    def of(cls, container: File, start: int, length: int, member_start: int, member_size: int) -> Decompressed:
        identity = container.inode << 64 | start + 1  # so that it equals no other part of the container
        file = cls(container.path, member_start + member_size, container.modified_ns, identity, container.rank)
        file.container, file.start, file.length, file.member_start = container, start, length, member_start
        return file


class Listing(NamedTuple):
    """A folder's entries by name, sorted. A dangling link counts as a file, so that its reader can name it."""

    path: str
    files: tuple[str, ...]
    folders: tuple[str, ...]

    def child(self, name: str) -> str:
        return os.path.join(self.path, name)


def relative_to_step(path: str, step: str) -> str:
    """How reports name a file of a step. One in another node's folder is named from that node's step folder."""
    folder, parent = os.path.dirname(path), os.path.dirname(step)
    if path.startswith(f"{step}/"):
        return path[len(step) + 1 :]
    if folder != parent and os.path.dirname(folder) == parent:  # as Accelerate's optimizer_0 beside its model
        return f"..{path[len(parent.rstrip('/')) :]}"
    _, found, inside = path.rpartition(f"/{os.path.basename(step)}/")
    return inside if found else os.path.basename(path)


def damaged(file: File | str, problem: str, code: str = "malformed_file") -> DamagedCheckpoint:
    path, rank = (file, None) if isinstance(file, str) else (file.path, file.rank)
    advice = "Copy it again from where it was saved, or use another step."
    return DamagedCheckpoint(f"{file} {problem}. {advice}", code, file=path, rank=rank)


def changed(file: File) -> DamagedCheckpoint:
    return DamagedCheckpoint(
        f"{file} was changed or removed while it was being read. Wait until the trainer has finished with this step, "
        "then try again.",
        "checkpoint_changed",
        file=file.path,
        rank=file.rank,
    )
