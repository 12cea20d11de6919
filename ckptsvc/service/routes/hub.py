"""As much of the Hugging Face Hub's protocol as its clients need to download a model.

A checkpoint is a repository with a branch for each dtype. A commit is a hash of the files' ETags, so it is not
stored, survives a restart, and stops resolving once the checkpoint changes.
"""

import hashlib
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse

from ...errors import NotFound
from ...formats import Source
from ...options import DEFAULT_SHARD_SIZE, FLOAT_TYPES, ExportOptions
from ..downloads import Download, DownloadServer, get_and_head
from ..exports import ExportPlans
from ..parameters import Segment
from ..problems import RESPONSES, problem
from ..registry import Registry

_BRANCHES = {"main": "fp32", **{name: name for name in FLOAT_TYPES}}
_FIRST_DIGITS = {"fp32": "3", "bf16": "b", "fp16": "f"}  # a commit's first digit gives its dtype
_SHARD_SIZE = DEFAULT_SHARD_SIZE


@dataclass(frozen=True)
class _Snapshot:
    commit: str
    files: dict[str, Download]


class _Repositories:
    def __init__(self, registry: Registry, exports: ExportPlans) -> None:
        self._registry = registry
        self._exports = exports

    def snapshot(self, id: str, revision: str) -> _Snapshot:
        source = self._registry.source(id)
        if revision in _BRANCHES:
            return self._head_of(id, source, _BRANCHES[revision])
        for dtype, digit in _FIRST_DIGITS.items():
            if revision.startswith(digit) and (snapshot := self._head_of(id, source, dtype)).commit == revision:
                return snapshot
        raise NotFound(
            f"{id} has no revision {revision!r}. Choose from: {', '.join(_BRANCHES)}. A commit is valid only "
            "until the checkpoint changes.",
            "revision_not_found",
        )

    def _head_of(self, id: str, source: Source, dtype: str) -> _Snapshot:
        files = self._exports.plan(source, ExportOptions(dtype=dtype, max_shard_size=_SHARD_SIZE))
        contents = [id, *((name, download.etag) for name, download in files.items())]
        return _Snapshot(_FIRST_DIGITS[dtype] + hashlib.sha256(ascii(contents).encode()).hexdigest()[:39], files)


def routes(registry: Registry, exports: ExportPlans, downloads: DownloadServer) -> APIRouter:
    router = APIRouter(prefix="/hub", responses=RESPONSES, tags=["hub"])
    repositories = _Repositories(registry, exports)

    @router.get("/api/models/{id}")
    def hub_model(id: Segment) -> dict[str, Any]:
        """The commit and the files of `main`."""
        return hub_revision(id, "main")

    @router.get("/api/models/{id}/revision/{revision}")
    def hub_revision(id: Segment, revision: Segment) -> dict[str, Any]:
        """The commit and the files of a branch or a commit."""
        snapshot = repositories.snapshot(id, revision)
        siblings = [{"rfilename": name, "size": download.file.size} for name, download in snapshot.files.items()]
        return {"id": id, "modelId": id, "sha": snapshot.commit, "tags": ["safetensors"], "siblings": siblings}

    @router.get("/api/models/{id}/refs")
    def hub_refs(id: Segment) -> dict[str, Any]:
        """The branches: `main` is fp32."""
        branches = [
            {"name": name, "ref": f"refs/heads/{name}", "targetCommit": repositories.snapshot(id, name).commit}
            for name in _BRANCHES
        ]
        return {"branches": branches, "converts": [], "tags": [], "pullRequests": []}

    @router.get("/api/models/{id}/tree/{revision}")
    def hub_tree(id: Segment, revision: Segment, recursive: bool = False) -> list[dict[str, Any]]:
        """The files, with their sizes."""
        return _tree(repositories.snapshot(id, revision), "", recursive)

    @router.get("/api/models/{id}/tree/{revision}/{folder:path}")
    def hub_folder(id: Segment, revision: Segment, folder: Segment, recursive: bool = False) -> list[dict[str, Any]]:
        """The files in one folder."""
        return _tree(repositories.snapshot(id, revision), folder.strip("/"), recursive)

    @get_and_head(router, "/{id}/resolve/{revision}/{file:path}")
    def hub_file(request: Request, id: Segment, revision: Segment, file: Segment) -> Response:
        """A file of a commit. A branch redirects there, so that a resumed download never mixes two versions."""
        snapshot = repositories.snapshot(id, revision)
        headers = {"X-Repo-Commit": snapshot.commit}
        if (download := snapshot.files.get(file)) is None:
            return problem(request, 404, "file_not_found", f"{id} has no file {file!r}.", headers)
        if revision == snapshot.commit:
            return downloads.respond(request, download, headers)
        headers |= {"X-Linked-Etag": f'"{download.etag}"', "X-Linked-Size": str(download.file.size)}
        return RedirectResponse(f"/hub/{id}/resolve/{snapshot.commit}/{quote(file)}", 307, headers)

    return router


def _tree(snapshot: _Snapshot, folder: str, recursive: bool) -> list[dict[str, Any]]:
    prefix = f"{folder}/" if folder else ""
    entries = {}
    for name, download in snapshot.files.items():
        if name.startswith(prefix):
            first, below, _ = name.removeprefix(prefix).partition("/")
            if below:
                entries[prefix + first] = {"type": "directory", "oid": snapshot.commit, "size": 0}
            if recursive or not below:
                entries[name] = {"type": "file", "oid": download.etag, "size": download.file.size}
    if not entries:
        raise NotFound(f"This model has no folder {folder!r}.", "file_not_found")
    return [{"path": path, **entry} for path, entry in entries.items()]
