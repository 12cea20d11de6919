"""The web page: static files that use the same API as any other client."""

from pathlib import Path

from fastapi import APIRouter, Request, Response
from fastapi.staticfiles import StaticFiles

from . import declared_options

_HEADERS = {
    # Names come from checkpoints. If one were ever parsed as HTML, it still could not run scripts or fetch anything.
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


def routes() -> APIRouter:
    router = APIRouter(include_in_schema=False)
    # follow_symlink, because some installers link a package's files to their cache.
    files = StaticFiles(directory=Path(__file__).with_name("static"), follow_symlink=True)

    @router.get("/static/options.js")
    async def get_declared_options() -> Response:
        return Response(declared_options.module(), headers=_HEADERS, media_type="text/javascript")

    @router.get("/")
    @router.get("/static/{name:path}")
    async def get_page_file(request: Request) -> Response:
        response = await files.get_response(request.path_params.get("name", "index.html"), request.scope)
        response.headers.update(_HEADERS)
        return response

    return router
