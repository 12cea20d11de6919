"""The first rank's side of a save: naming it, committing it, and pruning older ones.

New shards lie beside any old ones under names of their own, and the manifest's rename switches from the old to the new.
So a crash at any point leaves every checkpoint that was whole before, whole.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ..._version import __version__
from ...errors import CkptsvcError, OutputError
from ...storage import Listing, Store
from ...storage.durable import PENDING_PREFIX, make_folders, replacing, sync
from ..run_files import LATEST, read_tag
from .manifest import render_manifest
from .names import MANIFEST, ShardName, parse_shard_name
from .reader import checking_structure, open_manifest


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
        """Call once every rank has its shard on disk."""
        if lacking := _lacking_shards(self.folder, contents):
            raise OutputError(
                f"Rank 0 cannot see {lacking[0]} in {self.folder}. Save to a file system that all ranks share."
            )
        manifest = render_manifest(
            {"writer": f"ckptsvc {__version__}", "sequence": self.sequence, "assets": [*assets], **contents}
        )
        files = {os.path.join(self.folder, name): data for name, data in {**assets, MANIFEST: manifest}.items()}
        if move_latest:
            files[os.path.join(self.run, LATEST)] = self.tag.encode()
        with contextlib.ExitStack() as stack:
            replacements = [stack.enter_context(replacing(path)) for path in files]
            for replacement, data in zip(replacements, files.values(), strict=True):
                replacement.write(data)
            sync(self.folder)  # the shards' names
            for replacement in replacements:
                replacement.commit()

    def tidy(self) -> None:
        """Whether the commit came or not, remove the shards here that the manifest does not list."""
        with contextlib.suppress(OSError, CkptsvcError):  # an unreadable manifest is no licence to delete
            listing = Store().listing(self.folder)
            listed = _listed_shards(_manifest(listing)) if MANIFEST in listing.files else {}
            for name in listing.files:
                if (parse_shard_name(name) and name not in listed) or name.startswith(PENDING_PREFIX):
                    os.unlink(listing.child(name))
            os.rmdir(self.folder)  # which succeeds only after a first save that failed


def prune(run: str, keep_last: int, protected: Collection[str]) -> list[str]:
    """Remove all but the last saved of our whole checkpoints, sparing the `protected` ones and what `latest` names."""
    spared = {os.path.realpath(folder) for folder in protected}
    with contextlib.suppress(CkptsvcError, ValueError):
        spared.add(os.path.realpath(os.path.join(run, read_tag(Store(), os.path.join(run, LATEST)))))
    whole = []
    for step in _steps(run):
        with contextlib.suppress(CkptsvcError):
            if MANIFEST in step.files and not _lacking_shards(step.path, manifest := _manifest(step)):
                whole.append((manifest["sequence"], step.path, [*_listed_shards(manifest), *manifest["assets"]], step))
    removed = []
    for _, path, ours, step in sorted(whole)[:-keep_last]:
        if os.path.realpath(path) not in spared:
            os.unlink(step.child(MANIFEST))  # first, so that what a crash leaves is plainly incomplete
            for name in set(ours) & set(step.files):
                os.unlink(step.child(name))
            with contextlib.suppress(OSError):  # the user's own files keep the folder
                os.rmdir(path)
            removed.append(step.path)
    return removed


def _steps(run: str) -> Iterator[Listing]:
    """A link leads to a folder that someone has put elsewhere to keep it."""
    store = Store()
    listing = store.listing(run)
    for path in map(listing.child, listing.folders):
        if not os.path.islink(path):
            with contextlib.suppress(CkptsvcError):
                yield store.listing(path)


def _manifest(step: Listing) -> dict[str, Any]:
    """With each field that pruning relies on checked, since it may be another program's."""
    file, manifest = open_manifest(Store(), [step])
    with checking_structure(file):
        if not all(type(name) is str for name in (*_listed_shards(manifest), *manifest["assets"])):
            raise TypeError("a file's name is no string")
        return {"sequence": int(manifest["sequence"]), "assets": list(manifest["assets"]), "parts": manifest["parts"]}


def _listed_shards(manifest: dict[str, Any]) -> dict[str, int]:
    return {file["name"]: file["size"] for part in manifest["parts"] for file in part["files"]}


def _lacking_shards(folder: str, manifest: dict[str, Any]) -> list[str]:
    def size(name: str) -> int | None:
        try:
            return os.stat(os.path.join(folder, name)).st_size
        except (OSError, ValueError):
            return None

    return [name for name, expected in _listed_shards(manifest).items() if size(name) != expected]
