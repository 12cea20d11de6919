"""Authentication and protection against cross-site requests.

If the server has tokens, every request needs one. If it has none, anyone who can reach the port has access. Then the
Origin header is checked against cross-site requests from a browser, and the Host header against DNS rebinding.
"""

import hashlib
import hmac
import ipaddress
import secrets
import socket
import time
from typing import Any, Literal
from urllib.parse import urlsplit

from fastapi import APIRouter, FastAPI, Request, Response
from pydantic import BaseModel, Field
from starlette.types import ASGIApp, Receive, Scope, Send

from ..problems import RESPONSES, problem
from ..settings import Settings

Access = Literal["read", "write"]
_OPEN_PATHS = ("/", "/healthz", "/favicon.ico", "/openapi.json")
_SESSION_PATH = "/v1/session"
_SESSION_SECONDS = 12 * 3600


class Session(BaseModel):
    access: Access
    tokens: bool = Field(description="Whether the server asks for a token at all.")


class AccessControl:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._tokens: list[tuple[bytes, Access]] = []
        self._tokens += [(_digest(token.get_secret_value()), "read") for token in settings.read_token]
        self._tokens += [(_digest(token.get_secret_value()), "write") for token in settings.token]
        self._hosts = {"localhost", *map(_host_of, settings.allowed_host)} - {None}
        if settings.allow_unauthenticated:
            self._hosts |= {socket.gethostname().lower(), settings.host.lower()}
        self._session_key = secrets.token_bytes(32)

    def guard(self, app: ASGIApp) -> ASGIApp:
        async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
            refusal = self._refusal(Request(scope)) if scope["type"] == "http" else None
            await (refusal or app)(scope, receive, send)

        return guarded

    def routes(self) -> APIRouter:
        router = APIRouter(prefix=_SESSION_PATH, responses=RESPONSES)

        @router.get("")
        async def get_session(request: Request, response: Response) -> Session:
            """What the caller may do. With a token, it also sets a 12-hour read-only cookie for download links."""
            if self._token_access(request):
                value = self._signed(str(int(time.time()) + _SESSION_SECONDS))
                secure = request.url.scheme == "https"
                response.set_cookie(_cookie_name(request), value, httponly=True, samesite="strict", secure=secure)
            response.headers["Cache-Control"] = "no-store"
            return Session(access=self._access(request) or "read", tokens=self._settings.has_tokens)

        @router.delete("", status_code=204)
        async def end_session(request: Request, response: Response) -> None:
            """Clears that cookie."""
            response.delete_cookie(_cookie_name(request))

        return router

    def describe(self, app: FastAPI) -> None:
        """Add the bearer token scheme to the OpenAPI document."""
        generate = app.openapi

        def openapi() -> dict[str, Any]:
            document = generate()
            document["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
            return document | {"security": [{"token": []}]}

        if self._settings.has_tokens:
            app.openapi = openapi  # type: ignore[method-assign]

    def _refusal(self, request: Request) -> Response | None:
        if not self._settings.has_tokens:
            return self._cross_site_refusal(request)
        path, reads = request.scope["path"], request.method in ("GET", "HEAD")
        reads = reads or (request.method == "POST" and path.startswith("/hub/"))  # paths-info; nothing there writes
        if reads and (path in _OPEN_PATHS or path.startswith("/static/")):
            return None
        if (request.method, path) == ("DELETE", _SESSION_PATH):
            return None
        if (access := self._access(request)) is None:
            detail = "Send one of this server's tokens as `Authorization: Bearer TOKEN`."
            offered = request.headers.get("authorization", "").lower().startswith("bearer ")
            return problem(request, 401, "unauthorized", detail, _challenge("invalid_token" if offered else None))
        if access == "read" and not reads:
            detail = "This token may only read. Use a read-write one."
            return problem(request, 403, "read_only_token", detail, _challenge("insufficient_scope"))
        return None

    def _access(self, request: Request) -> Access | None:
        if not self._settings.has_tokens:
            return "write"
        if "authorization" in request.headers:
            return self._token_access(request)
        cookie = request.cookies.get(_cookie_name(request), "")
        expiry = cookie.partition(".")[0]
        is_signed = hmac.compare_digest(_digest(cookie), _digest(self._signed(expiry)))
        return "read" if is_signed and int(expiry) > time.time() else None

    def _token_access(self, request: Request) -> Access | None:
        """Compares hashes, and with every token, so that the time taken reveals nothing about a token."""
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        given = _digest(token.strip())
        matches = [access for known, access in self._tokens if hmac.compare_digest(known, given)]
        return matches[-1] if matches and scheme.lower() == "bearer" else None

    def _signed(self, text: str) -> str:
        return f"{text}.{hmac.new(self._session_key, _digest(text), 'sha256').hexdigest()}"

    def _cross_site_refusal(self, request: Request) -> Response | None:
        host, origin = request.headers.get("host", "localhost"), request.headers.get("origin")
        advice = "Start the server with --token, or name the host with --allowed-host."
        if not self._is_own_host(_host_of(host)):
            return problem(request, 403, "foreign_host", f"This server does not answer to the host {host!r}. {advice}")
        site = (origin or "").partition("://")[2].lower()
        named = set(map(_host_of, self._settings.allowed_host)) - {None}  # a proxy may have rewritten Host
        # A browser sends Origin for the page's own scripts too. They are the same on every server.
        is_page_file = request.method in ("GET", "HEAD") and request.scope["path"].startswith("/static/")
        if origin is not None and not is_page_file and site != host.lower() and _host_of(site) not in named:
            return problem(request, 403, "foreign_origin", f"Pages of {origin!r} may not use this server. {advice}")
        return None

    def _is_own_host(self, host: str | None) -> bool:
        try:
            # DNS rebinding needs a name, so an IP address is safe.
            return ipaddress.ip_address(host or "").is_loopback or self._settings.allow_unauthenticated
        except ValueError:
            return host in self._hosts


def _challenge(error: str | None) -> dict[str, str]:
    """As in RFC 6750."""
    return {"WWW-Authenticate": 'Bearer realm="ckptsvc"' + (f', error="{error}"' if error else "")}


def _host_of(authority: str) -> str | None:
    try:
        return None if "@" in authority else urlsplit(f"//{authority}").hostname
    except ValueError:
        return None


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.encode(errors="replace")).digest()


def _cookie_name(request: Request) -> str:
    """Browsers share cookies among the ports of a host."""
    return f"ckptsvc_{(request.scope.get('server') or ('', 0))[1]}"
