"""The one writer: planned files go to a disk or a bucket, by threads or Dask, in one transaction.

The source's checksums are verified on the same reads that produce the output, and before anything is published.
"""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from ..catalog import Catalog
from ..planned import PlannedFiles
from ..progress import Progress
from ..reading import ChecksumVerifier, UnreadBytes
from ..storage import Store, urls, writing
from .destination import Destination, EmptyFolder
from .resuming import RecordingVerifier, Resumption, resume_key
from .threads import ThreadExecutor, WriteState


@dataclass(frozen=True)
class WriteOptions:
    """None of these changes a byte of the output."""

    fsync: bool = True
    dry_run: bool = False
    scheduler: str | None = None
    progress: Progress | None = None
    before_commit: Callable[[], object] = lambda: None
    may_be_retry: bool = False  # an earlier attempt at the same output may still be running or cleaning up
    input_version: Callable[[], object] | None = None  # of all that decides the output; with it, a large write resumes


class Written(NamedTuple):
    sizes: dict[str, int]  # empty after a dry run
    overflows: Counter[str]
    checked_bytes: int
    unchecked_bytes: int


def write(
    store: Store,
    catalog: Catalog,
    planned: PlannedFiles,
    to: Destination | EmptyFolder,
    unread: UnreadBytes,
    options: WriteOptions,
) -> Written:
    key = resume_key(planned, options.input_version, options.fsync)
    must_stage = options.scheduler is not None or options.may_be_retry
    goes_on_unstaged = key is not None and not must_stage and writing.can_resume_unstaged(to.folder, key)
    if goes_on_unstaged and isinstance(to, Destination):
        to = replace(to, overwrite=True)
    if not options.dry_run:
        writing.clean_up(to.folder, key)
    old_files = to.old_files(planned)
    writing.require_space(to.folder, planned.size, key)
    if options.dry_run:
        return Written({}, Counter(), 0, 0)
    state = WriteState(
        (RecordingVerifier if key else ChecksumVerifier)(catalog.checksums), planned.size, options.progress
    )

    def finish_verifying() -> None:
        with store.reader() as reader:
            state.verifier.finish(reader, unread)

    # Uploading straight to the final names saves a copy, but needs one writer that goes in order and replaces nothing.
    staged = not goes_on_unstaged and (must_stage or bool(old_files) or _holds_any(to.folder, planned))
    with contextlib.ExitStack() as stack:
        if options.scheduler is None:
            before_completing = {planned.last_with_tensors: finish_verifying}
            execute = ThreadExecutor(store, state, options.fsync, before_completing=before_completing).write
        else:
            from .cluster import DaskExecutor, connect

            client = stack.enter_context(connect(options.scheduler))
            execute = DaskExecutor(client, store, catalog, state, options.fsync).write
        transaction = stack.enter_context(
            writing.begin(to.folder, planned.names, durable=options.fsync, staged=staged, resume_key=key)
        )
        files = planned.files
        if isinstance(state.verifier, RecordingVerifier):
            files = Resumption(transaction, state, state.verifier).remaining(files)
        execute(files, transaction)
        finish_verifying()
        state.finish()
        options.before_commit()
        transaction.commit(partial(to.old_files, planned))
    return Written(transaction.sizes, state.overflows, state.verifier.checked_bytes, state.verifier.unchecked_bytes)


def _holds_any(folder: str, planned: PlannedFiles) -> bool:
    urls_to_write = [f"{folder}/{name}" for name in planned.names] if urls.is_url(folder) else []
    return any(size is not None for size in Store().sizes(urls_to_write))
