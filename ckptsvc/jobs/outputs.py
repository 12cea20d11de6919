"""Deleting what jobs wrote under the output root, and nothing that anyone else put there."""

from __future__ import annotations

import os

from ..errors import AccessDenied, OutputError
from ..formats import format_named
from ..formats.asset_names import is_asset_name
from ..formats.safetensors.conventions import OPTIMIZER_JSON
from ..reshard_options import TARGETS
from ..storage import Store, urls, writing
from ..storage.output_files import make_folders
from .model import Item, Job
from .versions import holds_tensors


class OutputRoot:
    def __init__(self, path: str) -> None:
        self.path = path
        self.store = Store([path])
        if urls.is_url(path):
            Store().listing(urls.split(path)[0])  # report a wrong bucket or key now, and not with the first job
            return
        try:
            make_folders(os.path.abspath(path))
        except OSError as error:
            raise OutputError(f"Cannot use {path}: {error.strerror}. Choose another output root.") from None
        writing.clean_up(path)

    def discard(self, item: Item) -> None:
        """Delete whatever a failed or killed attempt has published. No other item writes to its folder."""
        if not self.store.allows(item.output):
            return
        writing.remove_unfinished(item.output, keep_resumable=item.state == "queued")
        if self.store.is_folder(item.output):
            top = self.store.listing(item.output)
            below = (self.store.listing(top.child(name)) for name in top.folders if not name.startswith("."))
            names = [*top.files, *(f"{os.path.basename(inner.path)}/{name}" for inner in below for name in inner.files)]
            tensors = [name for name in names if holds_tensors(name) or _is_resharded(name)]
            others = [name for name in names if name == OPTIMIZER_JSON or is_asset_name(name)]
            writing.remove_files(os.path.join(item.output, name) for name in (*tensors, *others))
        writing.remove_empty_folders(item.output)

    def remove(self, job: Job) -> None:
        # In reverse, so that the file that a loader looks for goes first.
        outputs = [[os.path.join(item.output, name) for name in reversed(item.result.files)] for item in job.items]
        if not all(self.store.allows(os.path.dirname(path)) for paths in outputs for path in paths):
            raise AccessDenied(
                f"{job.folder} leads outside the output root. Serve with the output root that the job ran under.",
                "outside_roots",
            )
        writing.remove_in_parallel(outputs)
        if self.store.allows(job.folder):
            for item in job.items:
                if item.state == "cancelled" and item.attempts:  # it may have kept files to resume with
                    writing.clean_up(item.output)
            writing.remove_unfinished(job.folder)
            writing.remove_empty_folders(job.folder)


def _is_resharded(name: str) -> bool:
    return any(format_named(target).is_own_file(os.path.basename(name)) for target in TARGETS)
