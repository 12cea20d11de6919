"""Running a plan into a folder: its bytes by a crew, checksums in the same pass, then one commit."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from ..catalog import Catalog
from ..reading import ChecksumVerifier, UnreadBytes
from ..storage import Store
from ..storage.commit import Staging
from .destination import Destination
from .files import PlannedFile
from .plan import Plan
from .threads import Threads
from .work import Crew, Progress, Work


@dataclass(frozen=True)
class Manner:
    """How an export is written. None of it changes a byte of the output."""

    fsync: bool = True
    dry_run: bool = False
    scheduler: str | None = None
    progress: Progress | None = None
    before_commit: Callable[[], object] = lambda: None


class Written(NamedTuple):
    overflows: Counter[str]
    checked_bytes: int
    unchecked_bytes: int


def write(store: Store, catalog: Catalog, plan: Plan, to: Destination, gaps: UnreadBytes, manner: Manner) -> Written:
    work = Work(store, ChecksumVerifier(catalog.checksums), plan.size, manner.progress)
    names = [file.name for file in plan.files]
    replaceable = partial(to.replaceable, plan.files)
    last_with_tensors = next((file for file in reversed(plan.files) if file.outputs), None)

    def finish_audit() -> None:
        with store.reader() as reader:
            work.audit.finish(reader, gaps)

    def settle(file: PlannedFile) -> None:
        if file is last_with_tensors:  # once it is there, the tensors are complete with or without an index
            finish_audit()

    with contextlib.ExitStack() as stack:
        crew: Crew = Threads(work, settle=settle)
        if manner.scheduler is not None:
            from .cluster import connected

            crew = stack.enter_context(connected(manner.scheduler, work, catalog))
        if to.in_bucket:
            from ..storage.upload import Upload

            # A worker's upload can neither be called back nor wait for the others' checksums.
            staged = manner.scheduler is not None or to.contested or to.holds_any(names) or bool(replaceable())
            upload = stack.enter_context(Upload(to.folder, names, staged=staged))
            crew.send(plan.files, upload.claim)
            finish_audit()
            manner.before_commit()
            upload.commit(replaceable)
        else:
            staging = stack.enter_context(Staging(to.folder, durable=manner.fsync))
            crew.fill(plan.files, staging)
            finish_audit()
            manner.before_commit()
            staging.commit(names, replaceable)
    return Written(work.overflows, work.audit.checked_bytes, work.audit.unchecked_bytes)
