"""Rank 0's part of a save: naming it, committing it, and deleting older ones.

New shards get names of their own beside any old ones, and renaming the manifest switches from old to new. So a crash
at any point leaves every earlier checkpoint complete.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ..._version import __version__
from ...errors import CkptsvcError, OutputError
from ...storage import Listing, Store, writing
from ...storage.disk_transaction import DiskTransaction
from ...storage.output_files import make_folders, sync
from ...wording import some
from ..run_files import LATEST, read_tag
from .manifest import read_manifest, render_manifest
from .names import MANIFEST, ShardName, parse_shard_name
from .reader import checking_structure

# Deleting a step begins by giving its manifest this name. After a kill, it still says which files are left to delete.
_DELETED_MANIFEST = ".deleted-" + MANIFEST
_OLD_TEMPORARY_PREFIX = ".ckptsvc-pending-"  # left by a killed save of ckptsvc 0.1.0


@dataclass(frozen=True)
class Save:
    run: str
    tag: str
    sequence: int
    id: str

    @classmethod
    def begin(cls, run: str, tag: str) -> Save:
        make_folders(os.path.join(run, tag))
        shards = (shard for step in _steps(run) for shard in map(parse_shard_name, step.files) if shard)
        return cls(run, tag, 1 + max((shard.sequence for shard in shards), default=0), os.urandom(4).hex())

    @property
    def folder(self) -> str:
        return os.path.join(self.run, self.tag)

    def shard_path(self, rank: int, world_size: int) -> str:
        return os.path.join(self.folder, str(ShardName(rank, world_size, self.sequence, self.id)))

    def commit(self, contents: dict[str, Any], assets: Mapping[str, bytes], move_latest: bool) -> None:
        """Call this once every rank has synced its shard."""
        self._require_shards(contents)
        manifest = render_manifest(
            {"writer": f"ckptsvc {__version__}", "sequence": self.sequence, "assets": [*assets], **contents}
        )
        files = {**assets, MANIFEST: manifest}
        # Both transactions are staged before either commits, so that a full disk changes nothing.
        with DiskTransaction(self.folder, list(files)) as step, DiskTransaction(self.run, [LATEST]) as run:
            for name, data in files.items():
                step.write(name, data)
            if move_latest:
                run.write(LATEST, self.tag.encode())
            sync(self.folder)  # the shards' names
            step.commit()
            self._require_shards(contents)
            if move_latest:
                run.commit()

    def tidy(self) -> None:
        """After a commit or a failure, delete the shards in this folder that its manifest does not list."""
        with contextlib.suppress(CkptsvcError):  # if the manifest is unreadable, delete nothing
            step = Store().listing(self.folder)
            listed = _listed_shards(_read(step, MANIFEST)) if MANIFEST in step.files else {}
            unlisted = [name for name in step.files if parse_shard_name(name) and name not in listed]
            leftovers = [name for name in step.files if name.startswith((_OLD_TEMPORARY_PREFIX, _DELETED_MANIFEST))]
            writing.remove_files(map(step.child, unlisted + leftovers))
            writing.remove_empty_folders(self.folder, nested=False)

    def _require_shards(self, manifest: dict[str, Any]) -> None:
        if missing := _missing_shards(self.folder, manifest):
            raise OutputError(
                f"Rank 0 cannot see {some(missing, 1)} in {self.folder} at full size. Save to a file system that all "
                "ranks share.",
                "output_incomplete",
            )


def prune(run: str, keep_last: int, protected: Collection[str]) -> None:
    """Delete all but the last saved complete native checkpoints. `protected` folders and `latest`'s step stay."""
    kept = {os.path.realpath(folder) for folder in protected}
    with contextlib.suppress(CkptsvcError, ValueError):
        kept.add(os.path.realpath(os.path.join(run, read_tag(Store(), os.path.join(run, LATEST)))))
    complete, half_deleted = [], []
    for step in _steps(run):
        with contextlib.suppress(CkptsvcError):
            if MANIFEST in step.files:
                if not _missing_shards(step.path, manifest := _read(step, MANIFEST)):
                    complete.append((manifest["sequence"], step, manifest))
            elif _DELETED_MANIFEST in step.files:
                half_deleted.append((step, _read(step, _DELETED_MANIFEST)))
    for step, manifest in half_deleted:
        _finish_deleting(step, manifest)
    for _, step, manifest in sorted(complete, key=lambda entry: entry[:2])[:-keep_last]:
        if os.path.realpath(step.path) not in kept:
            writing.rename_file(step.child(MANIFEST), step.child(_DELETED_MANIFEST))
            _finish_deleting(step, manifest)


def _finish_deleting(step: Listing, manifest: dict[str, Any]) -> None:
    ours = sorted({*_listed_shards(manifest), *manifest["assets"]} & set(step.files))
    writing.remove_files(map(step.child, [*ours, _DELETED_MANIFEST]))
    writing.clean_up(step.path)
    writing.remove_empty_folders(step.path, nested=False)  # it stays if the user has put files in it


def _steps(run: str) -> Iterator[Listing]:
    """Links are skipped: someone has moved that step elsewhere to keep it."""
    store = Store()
    listing = store.listing(run)
    for path in map(listing.child, listing.folders):
        if not os.path.islink(path):
            with contextlib.suppress(CkptsvcError):
                yield store.listing(path)


def _read(step: Listing, name: str) -> dict[str, Any]:
    """The fields of a manifest that deleting relies on. They are checked, since another program may have written it."""
    store = Store()
    file = store.file(step.child(name))
    with store.reader() as reader, checking_structure(file):
        manifest = read_manifest(file, reader)
        if not all(type(name) is str for name in (*_listed_shards(manifest), *manifest["assets"])):
            raise TypeError("a file name is not a string")
        return {"sequence": int(manifest["sequence"]), "assets": list(manifest["assets"]), "parts": manifest["parts"]}


def _listed_shards(manifest: dict[str, Any]) -> dict[str, int]:
    return {file["name"]: file["size"] for part in manifest["parts"] for file in part["files"]}


def _missing_shards(folder: str, manifest: dict[str, Any]) -> list[str]:
    """Includes shards of the wrong size."""
    listed = _listed_shards(manifest)
    sizes = Store().sizes([os.path.join(folder, name) for name in listed])
    return [name for name, size in zip(listed, sizes, strict=True) if size != listed[name]]
