"""Turning every exception into a problem response."""

from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from ... import errors
from ...documents import error_fields
from ...wording import inert
from ..problems import QueueFull, is_for_hub, problem
from .routing import allowed_methods

# A damaged checkpoint gives 409 and not 500, because the server itself works.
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


def _validation_message(error: Mapping[str, Any]) -> str:
    if error["type"] == "json_invalid":
        return f"The body is not valid JSON, from character {error['loc'][-1]} on."
    if error["loc"] == ("body",):
        return "Send a JSON object as the body, with `Content-Type: application/json`."
    return f"{'.'.join(map(str, error['loc'][1:]))}: {error['msg']}"


def install(app: FastAPI) -> None:
    @app.exception_handler(errors.CkptsvcError)
    async def on_our_error(request: Request, error: errors.CkptsvcError) -> Response:
        kind = next((kind for kind in _STATUSES if isinstance(error, kind)), errors.CkptsvcError)
        return problem(request, _STATUSES.get(kind, 503), detail=str(error), kind=kind.__name__, **error_fields(error))

    @app.exception_handler(RequestValidationError)
    async def on_invalid_request(request: Request, error: RequestValidationError) -> Response:
        found = error.errors()[:10]
        option = next((part for part in reversed(found[0]["loc"][1:]) if isinstance(part, str)), None)
        return await on_our_error(
            request, errors.UsageError("; ".join(map(_validation_message, found)), option=option and inert(option))
        )

    @app.exception_handler(HTTPException)
    async def on_http_error(request: Request, error: HTTPException) -> Response:
        code = HTTPStatus(error.status_code).name.lower()
        headers = {"Allow": ", ".join(allowed_methods(request.scope))} if error.status_code == 405 else error.headers
        advice = "/openapi.json lists the routes."
        if is_for_hub(request):
            advice = (
                "This is a ckptsvc server: a repository's name is a checkpoint's id from /v1/checkpoints, "
                "checkpoints/ID, or latest/ID with a run's id from /v1/runs."
            )
        return problem(request, error.status_code, code, f"{error.detail}. {advice}", headers)

    @app.exception_handler(Exception)
    async def on_unexpected_error(request: Request, error: Exception) -> Response:
        return problem(request, 500, "internal_error", "The server failed. Its log has the cause.")
