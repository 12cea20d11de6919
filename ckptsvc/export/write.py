"""The one writer: planned files go to a disk or a bucket, by threads or Dask, in one transaction.

The source's checksums are verified on the same reads that produce the output, and before anything is published.
"""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from ..catalog import Catalog
from ..planned import PlannedFiles
from ..progress import Progress
from ..reading import ChecksumVerifier, UnreadBytes
from ..storage import Store, urls, writing
from .destination import Destination, EmptyFolder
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
    if not options.dry_run:
        writing.clean_up(to.folder)
    old_files = to.old_files(planned)
    writing.require_space(to.folder, planned.size)
    if options.dry_run:
        return Written({}, Counter(), 0, 0)
    state = WriteState(ChecksumVerifier(catalog.checksums), planned.size, options.progress)

    def finish_verifying() -> None:
        with store.reader() as reader:
            state.verifier.finish(reader, unread)

    # Uploading straight to the final names saves a copy, but needs one writer that goes in order and replaces nothing.
    staged = options.scheduler is not None or options.may_be_retry or bool(old_files) or _holds_any(to.folder, planned)
    with contextlib.ExitStack() as stack:
        if options.scheduler is None:
            before_completing = {planned.last_with_tensors: finish_verifying}
            execute = ThreadExecutor(store, state, options.fsync, before_completing=before_completing).write
        else:
            from .cluster import DaskExecutor, connect

            client = stack.enter_context(connect(options.scheduler))
            execute = DaskExecutor(client, store, catalog, state, options.fsync).write
        transaction = stack.enter_context(writing.begin(to.folder, planned.names, durable=options.fsync, staged=staged))
        execute(planned.files, transaction)
        finish_verifying()
        state.finish()
        options.before_commit()
        transaction.commit(partial(to.old_files, planned))
    return Written(transaction.sizes, state.overflows, state.verifier.checked_bytes, state.verifier.unchecked_bytes)


def _holds_any(folder: str, planned: PlannedFiles) -> bool:
    urls_to_write = [f"{folder}/{name}" for name in planned.names] if urls.is_url(folder) else []
    return any(size is not None for size in Store().sizes(urls_to_write))
