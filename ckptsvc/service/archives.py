"""Several downloads as one uncompressed tar file, which is never written. Any range of it can be sent."""

from __future__ import annotations

import hashlib
import tarfile
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..planned import PlannedFile
from ..reading import UnreadBytes
from .downloads import Download, Part

_END_OF_ARCHIVE = 2 * tarfile.BLOCKSIZE  # zeros


@dataclass(frozen=True)
class Archive:
    name: str
    size: int
    etag: str
    parts: Sequence[Part]
    unread = UnreadBytes.READ  # it holds every numbered shard, so it is checked as `convert` checks

    @classmethod
    def of(cls, folder: str, files: Sequence[Download], modified: float) -> Archive:
        """It unpacks into `folder`. `modified` is the files' time, which must not depend on when they are asked for."""
        parts, offset, digest = [], 0, hashlib.sha256()
        for download in files:
            member = tarfile.TarInfo(f"{folder}/{download.name}")
            member.size, member.mtime = download.size, int(modified)
            header = member.tobuf(tarfile.PAX_FORMAT)
            digest.update(header + download.etag.encode())
            parts += [
                Part(offset, replace(download, file=PlannedFile("", header))),
                Part(offset + len(header), download),
            ]
            offset += len(header) + download.size + -download.size % tarfile.BLOCKSIZE
        return cls(f"{folder}.tar", offset + _END_OF_ARCHIVE, digest.hexdigest()[:40], parts)


def folder_name(checkpoint_id: str) -> str:
    """The readable part of the id."""
    return checkpoint_id.rpartition("-")[0]
