"""Every error as `application/problem+json`."""

from __future__ import annotations

from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from .. import errors
from ..descriptions import error_fields
from .routing import allowed_methods
from .schemas import Problem

MEDIA_TYPE = "application/problem+json"
_RETRY_SECONDS = {429: "10", 503: "1"}
# Hugging Face's clients choose their exception by this header, and show the message from another.
_HUB_CODES = {
    "checkpoint_not_found": "RepoNotFound",
    "revision_not_found": "RevisionNotFound",
    "file_not_found": "EntryNotFound",
}


class Busy(errors.CkptsvcError):
    code = "server_busy"


class QueueFull(errors.CkptsvcError):
    code = "queue_full"


# A checkpoint that is damaged is a state of the resource, and no fault of the server.
_STATUSES: dict[type[errors.CkptsvcError], int] = {
    errors.UsageError: 422,
    errors.NotFound: 404,
    errors.AccessDenied: 403,
    errors.DamagedCheckpoint: 409,
    errors.Unsupported: 409,
    errors.ExportRefused: 409,
    errors.OutputError: 409,
    QueueFull: 429,
}
RESPONSES: dict[int | str, dict[str, Any]] = {
    "4XX": {
        "description": "The request cannot be met.",
        "content": {MEDIA_TYPE: {"schema": Problem.model_json_schema()}},
    }
}


def problem(
    request: Request,
    status: int,
    code: str,
    detail: str,
    headers: Mapping[str, str] | None = None,
    kind: str | None = None,
    **fields: Any,
) -> Response:
    detail = detail.encode(errors="replace").decode()  # a path may not be valid Unicode
    headers = dict(headers or {})
    if status in _RETRY_SECONDS:
        headers["Retry-After"] = _RETRY_SECONDS[status]
    if _is_for_hub(request):
        status, hub_code = _for_hub_clients(status, code, kind)
        headers |= {"X-Error-Code": hub_code, "X-Error-Message": ascii(detail[:1000])[1:-1].strip()}
    body = Problem(
        title=HTTPStatus(status).phrase,
        status=status,
        detail=detail,
        instance=request.scope["path"],
        code=code,
        kind=kind,
        **fields,
    )
    return Response(body.model_dump_json(), status, headers, MEDIA_TYPE)


def _is_for_hub(request: Request) -> bool:
    return str(request.scope["path"]).startswith("/hub/")


def _for_hub_clients(status: int, code: str, kind: str | None) -> tuple[int, str]:
    if code == Busy.code:  # they retry a download after 429, and not after 503
        return 429, code
    if kind is not None and status in (403, 409):
        # They take any other refusal for an outage, and silently load whatever older version they have cached.
        return status, _HUB_CODES["revision_not_found"]
    return status, _HUB_CODES.get(code, code)


def _explained(fault: Mapping[str, Any]) -> str:
    if fault["type"] == "json_invalid":
        return f"The body is not valid JSON, from character {fault['loc'][-1]} on."
    if fault["loc"] == ("body",):
        return "Send a JSON object as the body, with `Content-Type: application/json`."
    return f"{'.'.join(map(str, fault['loc'][1:]))}: {fault['msg']}"


def install(app: FastAPI) -> None:
    @app.exception_handler(errors.CkptsvcError)
    async def ours(request: Request, error: errors.CkptsvcError) -> Response:
        kind = next((kind for kind in _STATUSES if isinstance(error, kind)), errors.CkptsvcError)
        return problem(request, _STATUSES.get(kind, 503), detail=str(error), kind=kind.__name__, **error_fields(error))

    @app.exception_handler(RequestValidationError)
    async def invalid(request: Request, error: RequestValidationError) -> Response:
        return await ours(request, errors.UsageError("; ".join(map(_explained, error.errors()[:10]))))

    @app.exception_handler(HTTPException)
    async def routing(request: Request, error: HTTPException) -> Response:
        code = HTTPStatus(error.status_code).name.lower()
        headers = {"Allow": ", ".join(allowed_methods(request.scope))} if error.status_code == 405 else error.headers
        cure = "/openapi.json lists the routes."
        if _is_for_hub(request):
            cure = "This is a ckptsvc server: a repository's name is a checkpoint's id, from /v1/checkpoints."
        return problem(request, error.status_code, code, f"{error.detail}. {cure}", headers)

    @app.exception_handler(Exception)
    async def unexpected(request: Request, error: Exception) -> Response:
        return problem(request, 500, "internal_error", "The server failed. Its log has the cause.")
