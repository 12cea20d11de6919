"""Adjustments to FastAPI's routing, for the API and for RFC 9110."""

from __future__ import annotations

import re

from starlette.requests import Request
from starlette.routing import Match
from starlette.types import ASGIApp, Receive, Scope, Send

from ...wording import front_end

METHODS = ("GET", "HEAD", "POST", "DELETE")
_NAMESPACE = re.compile(r"^(/hub/(?:api/models/)?(?:checkpoints|latest))/")
_PREFIX = re.compile(r"(/[\w.~%@:+=-]+)+", re.ASCII)  # never the `//host` of another site


def public_path(request: Request, path: str) -> str:
    """`path` as the client must ask for it, behind a proxy that names its prefix in X-Forwarded-Prefix."""
    prefix = request.headers.get("x-forwarded-prefix", "").rstrip("/")
    return prefix + path if _PREFIX.fullmatch(prefix) else path


def match_on_raw_path(app: ASGIApp) -> ASGIApp:
    """A server decodes the path before routing, which would split a parameter's name at an encoded slash.

    The slash after a namespace under /hub is encoded here, so that the same routes take `ID` and `NAMESPACE/ID`.
    """

    async def undecoded(scope: Scope, receive: Receive, send: Send) -> None:
        raw = scope.get("raw_path")
        path = raw.partition(b"?")[0].decode(errors="replace") if raw else scope.get("path", "")
        await app({**scope, "path": _NAMESPACE.sub(r"\1%2F", path)}, receive, send)

    return undecoded


def head_as_get(app: ASGIApp) -> ASGIApp:
    """Every GET route also answers HEAD. uvicorn still sees HEAD in its own copy of the scope, and omits the body."""

    async def either(scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") == "HEAD" and not _is_routed(scope, "HEAD"):
            scope["method"] = "GET"
        await app(scope, receive, send)

    return either


def with_http_wording(app: ASGIApp) -> ASGIApp:
    """Messages that are made during a request spell options as query parameters."""

    async def worded(scope: Scope, receive: Receive, send: Send) -> None:
        with front_end("http"):
            await app(scope, receive, send)

    return worded


def allowed_methods(scope: Scope) -> list[str]:
    """For the Allow header. FastAPI itself lists only the methods of the first route with this path."""
    routed = [method for method in METHODS if _is_routed(scope, method)]
    return [method for method in METHODS if method in routed or (method == "HEAD" and "GET" in routed)]


def _is_routed(scope: Scope, method: str) -> bool:
    return any(route.matches({**scope, "method": method})[0] is Match.FULL for route in scope["app"].routes)
