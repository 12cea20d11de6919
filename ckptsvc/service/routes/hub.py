"""As much of the Hugging Face Hub's protocol as its clients need to download a model."""

from typing import Annotated, Any
from urllib.parse import parse_qs, quote

from fastapi import APIRouter, Depends, Request, Response
from fastapi.responses import RedirectResponse

from ...errors import CkptsvcError, NotFound
from ...options import DEFAULT_SHARD_SIZE, FLOAT_TYPES
from ..downloads import DownloadServer, get_and_head
from ..exports import ExportPlans
from ..hub_repositories import Repositories, Snapshot
from ..hub_revisions import KINDS
from ..middleware.routing import public_path
from ..parameters import Segment
from ..problems import RESPONSES, problem
from ..registry import Registry

_SHARD_SIZE = DEFAULT_SHARD_SIZE


async def _paths_in_form(request: Request) -> list[str]:
    return parse_qs((await request.body()).decode(errors="replace")).get("paths", [])


def routes(registry: Registry, exports: ExportPlans, downloads: DownloadServer) -> APIRouter:
    router = APIRouter(prefix="/hub", responses=RESPONSES, tags=["hub"])
    repositories = Repositories(registry, exports, _SHARD_SIZE)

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
        """The usual branches, as far as this checkpoint can give them. `main` is fp32."""
        branches, errors = [], []
        for kind in KINDS:
            try:
                for name in (kind or "main", *(f"{kind}-{dtype}".lstrip("-") for dtype in FLOAT_TYPES)):
                    commit = repositories.snapshot(id, name).commit
                    branches.append({"name": name, "ref": f"refs/heads/{name}", "targetCommit": commit})
            except CkptsvcError as error:
                errors.append(error)
        if not branches:
            raise errors[0]
        return {"branches": branches, "converts": [], "tags": [], "pullRequests": []}

    @router.get("/api/models/{id}/tree/{revision}")
    def hub_tree(id: Segment, revision: Segment, recursive: bool = False) -> list[dict[str, Any]]:
        """The files, with their sizes."""
        return _tree(repositories.snapshot(id, revision), "", recursive)

    @router.get("/api/models/{id}/tree/{revision}/{folder:path}")
    def hub_folder(id: Segment, revision: Segment, folder: Segment, recursive: bool = False) -> list[dict[str, Any]]:
        """The files in one folder."""
        return _tree(repositories.snapshot(id, revision), folder.strip("/"), recursive)

    @router.post("/api/models/{id}/paths-info/{revision}")
    def hub_paths(
        id: Segment, revision: Segment, paths: Annotated[list[str], Depends(_paths_in_form)]
    ) -> list[dict[str, Any]]:
        """The files and folders that exist among `paths`, a repeated field of a form. A read-only token may ask."""
        entries = {entry["path"]: entry for entry in _tree(repositories.snapshot(id, revision), "", recursive=True)}
        return [entries[path] for path in dict.fromkeys(path.strip("/") for path in paths) if path in entries]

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
        return RedirectResponse(
            public_path(request, f"/hub/{id}/resolve/{snapshot.commit}/{quote(file)}"), 307, headers
        )

    return router


def _tree(snapshot: Snapshot, folder: str, recursive: bool) -> list[dict[str, Any]]:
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
