"""Where the framework's routing is not what the API or RFC 9110 needs."""

from __future__ import annotations

from typing import Annotated
from urllib.parse import unquote

from fastapi import Path
from pydantic import AfterValidator
from starlette.routing import Match
from starlette.types import ASGIApp, Receive, Scope, Send

from ..wording import front_end

METHODS = ("GET", "HEAD", "POST", "DELETE")
# Routes match on the raw path, so that an encoded slash stays inside its segment. Each segment is decoded here, once.
Segment = Annotated[str, Path(), AfterValidator(lambda raw: unquote(raw))]


def match_on_raw_path(app: ASGIApp) -> ASGIApp:
    """A server decodes the path before routing, which would split a parameter's name at an encoded slash."""

    async def undecoded(scope: Scope, receive: Receive, send: Send) -> None:
        raw = scope.get("raw_path")
        path = {"path": raw.partition(b"?")[0].decode(errors="replace")} if raw else {}
        await app({**scope, **path}, receive, send)

    return undecoded


def head_as_get(app: ASGIApp) -> ASGIApp:
    """Whatever answers GET answers HEAD. The server leaves out the body, going by its own copy of the scope."""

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
    """The framework's own Allow header has only those of the first route with this path."""
    routed = [method for method in METHODS if _is_routed(scope, method)]
    return [method for method in METHODS if method in routed or (method == "HEAD" and "GET" in routed)]


def _is_routed(scope: Scope, method: str) -> bool:
    return any(route.matches({**scope, "method": method})[0] is Match.FULL for route in scope["app"].routes)
