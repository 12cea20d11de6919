"""Writing and deleting files, by path or by URL."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import TYPE_CHECKING

from ..errors import OutputError
from . import disk_transaction, urls
from .disk_transaction import DiskTransaction
from .finished_files import ANY_KEY, RECORDS_PREFIX
from .output_files import write_in_order
from .transaction import JOURNAL, STAGING_PREFIX, Transaction, interrupted_files

if TYPE_CHECKING:
    from .bucket import Bucket


def begin(
    folder: str, names: Sequence[str], *, durable: bool = True, staged: bool = True, resume_key: str | None = None
) -> Transaction:
    """`durable` applies to a disk, and `staged` to a bucket."""
    if not urls.is_url(folder):
        return DiskTransaction(folder, names, durable=durable, resume_key=resume_key)
    from .bucket_transaction import BucketTransaction

    return BucketTransaction(folder, names, staged=staged, resume_key=resume_key)


def can_resume_unstaged(folder: str, resume_key: str) -> bool:
    """Whether the files in a bucket's folder are those of an interrupted transaction with this key."""
    if not urls.is_url(folder):
        return False
    from .bucket_transaction import find_interrupted

    return (earlier := find_interrupted(folder, resume_key)) is not None and not earlier.staged


def upload(location: str, size: int, blocks: Callable[[], Generator[bytearray | memoryview]]) -> None:
    """In a bucket, the object appears only if the blocks end without raising. They may be asked for again."""

    def attempt() -> None:
        with contextlib.closing(blocks()) as data:
            if urls.is_url(location):
                _bucket(location).put(location, size, data)
            else:
                write_in_order(location, data)

    if urls.is_url(location):
        _bucket(location).again_if_cut_off(attempt)
    else:
        attempt()


def require_space(folder: str, size: int, resume_key: str | None = None) -> None:
    if not urls.is_url(folder):
        disk_transaction.require_space(folder, size, resume_key)


def clean_up(folder: str, resume_key: str | None = None) -> None:
    """Undo what killed writers left on a disk. In a bucket, that happens only as part of a transaction."""
    if not urls.is_url(folder):
        disk_transaction.clean_up(folder, resume_key)


def remove_files(paths: Iterable[str]) -> None:
    """In order. A file that does not exist is skipped."""
    for path in paths:
        if urls.is_url(path):
            _bucket(path).remove(path)
            continue
        try:
            os.unlink(path)
        except FileNotFoundError:
            continue
        except OSError as error:
            raise OutputError(f"Cannot remove {path}: {error.strerror}. Remove it by hand, then try again.") from None


def remove_in_parallel(outputs: Sequence[Sequence[str]]) -> None:
    """`remove_files` for each list. The lists run in parallel in a bucket, where each request waits for the network."""
    if any(urls.is_url(paths[0]) for paths in outputs if paths):
        from .bucket_reader import at_once

        at_once(remove_files, outputs)
    else:
        remove_files(path for paths in outputs for path in paths)


def rename_file(path: str, new_path: str) -> None:
    """Atomic, and only on a disk."""
    os.rename(path, new_path)


def remove_unfinished(folder: str, *, keep_resumable: bool = False) -> None:
    """Delete what unfinished transactions left in `folder`. Only for a folder that nobody is writing to."""
    clean_up(folder, ANY_KEY if keep_resumable else None)
    remove_files(os.path.join(folder, name) for name in (*interrupted_files(folder), JOURNAL))
    if urls.is_url(folder):
        below = (file.path for file in _bucket(folder).files_below(folder))
        staged = [path for path in below if f"/{STAGING_PREFIX}" in path.removeprefix(folder)]
        if not (keep_resumable and any(f"/{RECORDS_PREFIX}" in path.removeprefix(folder) for path in staged)):
            remove_files(staged)


def remove_empty_folders(top: str, *, nested: bool = True) -> None:
    """Includes `top` itself. A bucket has no empty folders."""
    if not urls.is_url(top):
        for folder in [folder for folder, _, _ in os.walk(top, topdown=False)] if nested else [top]:
            with contextlib.suppress(OSError):  # not empty
                os.rmdir(folder)


def _bucket(url: str) -> Bucket:
    from .bucket import bucket_of

    return bucket_of(url)
