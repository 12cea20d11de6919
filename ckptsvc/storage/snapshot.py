"""Searching a tree of folders without asking for anything twice."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from ..errors import NotFound
from . import urls
from .files import File, Listing
from .store import Store

_MOST_KEYS = 100_000  # a larger tree is listed folder by folder, and only where the search goes


class _BucketFolder(NamedTuple):
    files: dict[str, File]
    folders: set[str]


def listing_once(store: Store, path: str) -> Store:
    """For one operation on `path`. In a bucket, all its searches then use one listing."""
    return Snapshot(store, path) if urls.is_url(path) else store


class Snapshot(Store):
    """A store that remembers each folder as it first saw it. It serves one search, and is then dropped.

    In a bucket, everything below `root` comes from one recursive listing.
    """

    def __init__(self, store: Store, root: str = "") -> None:
        super().__init__()
        self.roots, self._store, self._headers = store.roots, store, store._headers
        self._root = urls.absolute(root) if urls.is_url(root) else root
        self._listings: dict[str, Listing] = {}
        self._listing_agreed: set[bool] = set()  # with the lookups of single files
        self._resolved: dict[str, str] = {}
        self._bucket_folders: dict[str, _BucketFolder] = {}

    @classmethod
    def of(cls, store: Store, root: str = "") -> Snapshot:
        """The store itself, if it is already a snapshot that has listed the root."""
        return store if isinstance(store, Snapshot) and (not root or store._is_listed(root)) else cls(store, root)

    @property
    def listed_folders(self) -> list[str]:
        return list(self._listings)

    def resolved(self, path: str) -> str:
        if (real := self._resolved.get(path)) is None:
            parent, _, name = path.rpartition("/")
            is_plain = parent in self._resolved and name not in ("", ".", "..")
            if is_plain and (urls.is_url(path) or not os.path.islink(path)):
                real = f"{self._resolved[parent].rstrip('/')}/{name}"
            else:
                real = super().resolved(path)
            self._resolved[path] = real
        return real

    def exists(self, path: str) -> bool:
        if not self._is_listed(path):
            return super().exists(path)
        return self._listed_file(path) is not None or self.is_folder(path)

    def is_folder(self, path: str) -> bool:
        if path in self._listings:
            return True
        if not self._is_listed(path):
            parent, _, name = path.rpartition("/")
            known = self._bucket_folders.get(parent) if name not in ("", ".", "..") else None
            return super().is_folder(path) if known is None else name in known.folders
        return self.resolved(path) in self._tree or not urls.split(path)[1]

    def listing(self, path: str) -> Listing:
        if path not in self._listings:
            self._listings[path] = self._list(path)
        return self._listings[path]

    def file(self, path: str, rank: int | None = None) -> File:
        """A file that is to be read is looked up, and confined, anew."""
        found = self._store.file(path, rank)
        if urls.is_url(path) and (listed := self._listed_file(path)):
            self._listing_agreed.add(listed._replace(path=path, rank=rank) == found)
        return found

    def files(self, named: Sequence[tuple[str, int | None]]) -> list[File]:
        """From a bucket's listing, if lookups have shown that it names the same versions as they do."""
        listed = [
            found._replace(path=path, rank=rank)
            for path, rank in named
            if urls.is_url(path) and (found := self._listed_file(path))
        ]
        if len(listed) == len(named) and self._listing_agreed == {True}:
            return listed
        return self._store.files(named)

    def stamp(self, path: str, *, nested: bool = False) -> int:
        """Comparable only with the stamps of other snapshots."""
        if not self._is_listed(path):
            listed = self._listed_file(path) if urls.is_url(path) else None
            return super().stamp(path, nested=nested) if listed is None else hash(listed)
        if (folder := self._tree.get(self.resolved(path))) is None:
            return hash(self._listed_file(path))
        below = ((name, nested and self.stamp(f"{path}/{name}", nested=True)) for name in folder.folders)
        return hash((frozenset(folder.files.values()), frozenset(below)))

    def _list(self, path: str) -> Listing:
        if not urls.is_url(path) or not self.allows(path):
            return super().listing(path)
        url = self.resolved(path)
        if self._is_listed(path):
            folder = self._tree.get(url, _BucketFolder({}, set()))
        else:
            from .bucket import bucket_of

            files, folders = bucket_of(url).entries(url)
            folder = self._bucket_folders[url] = _BucketFolder({file.name: file for file in files}, set(folders))
        if urls.split(url)[1] and not folder.files and not folder.folders:
            raise NotFound(f"{path} does not exist. Check the path.", "checkpoint_not_found")
        return Listing(path, tuple(sorted(folder.files)), tuple(sorted(folder.folders)))

    def _listed_file(self, path: str) -> File | None:
        parent, _, name = self.resolved(path).rpartition("/")
        folder = self._tree.get(parent) if self._is_listed(path) else self._bucket_folders.get(parent)
        return folder.files.get(name) if folder else None

    def _is_listed(self, path: str) -> bool:
        """Whether the recursive listing has all there is to know about it."""
        is_below = (
            urls.is_url(self._root) and urls.is_url(path) and f"{self.resolved(path)}/".startswith(f"{self._root}/")
        )
        return is_below and self.allows(self._root) and bool(self._tree)

    @cached_property
    def _tree(self) -> dict[str, _BucketFolder]:
        """By URL. Empty if the root is no folder, or cannot be listed in one go."""
        from .bucket import bucket_of

        tree: dict[str, _BucketFolder] = {}
        for file in bucket_of(self._root).few_files_below(self._root, _MOST_KEYS):
            path, _, name = file.path.rpartition("/")
            if not file.path.startswith(f"{self._root}/") or name.startswith("._"):
                continue
            is_new = path not in tree
            tree.setdefault(path, _BucketFolder({}, set())).files[name] = file
            while is_new and path != self._root:
                path, _, name = path.rpartition("/")
                is_new = path not in tree
                tree.setdefault(path, _BucketFolder({}, set())).folders.add(name)
        for files, folders in tree.values():
            for name in folders & files.keys():
                if not files[name].size:  # consoles and mounts mark a folder with an empty object
                    del files[name]
        return tree
