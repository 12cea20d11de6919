"""A refusal to open or read a step, as findings."""

import re
from collections.abc import Iterable

from ..errors import CkptsvcError, FilesAbsent
from .findings import Finding, Severity

_FILE = re.compile(r"(?:\S*/)?([^\s/]+)(?: \(rank ([0-9]+)\))?")


def findings_of(error: CkptsvcError, folders: Iterable[str], severity: Severity = "fault") -> list[Finding]:
    """An error begins with the file at fault, as `str(File)` gives it, or else lists the absent ones."""
    message = str(error)
    absent = error.files if isinstance(error, FilesAbsent) else ()
    culprits: list[tuple[str | None, int | None]] = [(name.rpartition("/")[2], rank) for name, rank in absent]
    for folder in sorted(folders, key=len, reverse=True):
        if culprits or message.startswith(folder + " "):  # it is about the folder itself
            break
        if first := message.startswith(folder + "/") and _FILE.match(message, len(folder) + 1):
            culprits = [(first[1], int(first[2]) if first[2] else None)]
    return [
        Finding(severity, error.code, message, rank=None if rank is None else int(rank), file=file)
        for file, rank in culprits or [(None, None)]
    ]
