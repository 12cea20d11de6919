"""The records with which a transaction takes over the files that an interrupted one has finished.

They lie in a subfolder of the staging folder. Its name has a hash of the output folder, and the writer's *resume key*,
which must change with anything that changes a byte of the output.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
from collections.abc import Iterable
from typing import Any, NamedTuple

from ..errors import CkptsvcError, DamagedCheckpoint
from . import urls
from .files import File
from .store import Store
from .waiting import TRANSIENT_CODES

RECORDS_PREFIX = "finished-"
ANY_KEY = ""


class FinishedFile(NamedTuple):
    name: str
    size: int
    version: int
    note: Any  # the writer's own, as JSON

    @classmethod
    def at(cls, location: str, name: str, note: object) -> FinishedFile:
        file = Store().file(location)
        return cls(name, file.size, _version(file), note)

    @property
    def record_name(self) -> str:
        return f"{_digest(self.name)}.json"

    def encode(self) -> bytes:
        return json.dumps(self._asdict()).encode()


def records_name(folder: str, resume_key: str) -> str:
    return f"{RECORDS_PREFIX}{_digest(folder)}-{resume_key}"


def read(records: Iterable[File]) -> list[FinishedFile]:
    found = []
    with Store().reader() as reader:
        for record in records:
            with contextlib.suppress(DamagedCheckpoint, TypeError, ValueError):  # cut short by a kill
                found.append(FinishedFile(**json.loads(reader.read(record, 0, record.size))))
    return found


def are_intact(finished: list[FinishedFile], folder: str) -> bool:
    """All or none are used, because a check of the source may span several of them."""
    try:
        files = Store().files([(os.path.join(folder, file.name), None) for file in finished])
    except DamagedCheckpoint:
        return False
    return bool(files) and [(f.size, _version(f)) for f in files] == [(f.size, f.version) for f in finished]


def is_interruption(error: BaseException | None) -> bool:
    """Whether the same command may succeed next time."""
    is_transient = isinstance(error, CkptsvcError) and error.code in TRANSIENT_CODES
    return is_transient or isinstance(error, (KeyboardInterrupt, SystemExit))


def tell_of_kept(where: str) -> None:
    import logging

    logging.getLogger("ckptsvc").warning("The finished files stay in %a. Run the same again to resume.", where)


def _version(file: File) -> int:
    return file.inode if urls.is_url(file.path) else file.modified_ns


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:20]
