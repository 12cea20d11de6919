"""Error responses, as `application/problem+json`."""

from __future__ import annotations

from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from fastapi import Request, Response

from .. import errors
from .schemas import Problem

MEDIA_TYPE = "application/problem+json"
_RETRY_SECONDS = {429: "10", 503: "1"}
# Hugging Face's clients choose their exception by this header, and show the message from another.
_HUB_CODES = {
    "checkpoint_not_found": "RepoNotFound",
    "revision_not_found": "RevisionNotFound",
    "too_few_steps": "RevisionNotFound",
    "assets_not_found": "RevisionNotFound",
    "file_not_found": "EntryNotFound",
}


class Busy(errors.CkptsvcError):
    code = "server_busy"


class QueueFull(errors.CkptsvcError):
    code = "queue_full"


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
    if is_for_hub(request):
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


def is_for_hub(request: Request) -> bool:
    return str(request.scope["path"]).startswith("/hub/")


def _for_hub_clients(status: int, code: str, kind: str | None) -> tuple[int, str]:
    if code == Busy.code:  # huggingface_hub retries a download after 429, but not after 503
        return 429, code
    if kind is not None and status in (403, 409):
        # With any other code it assumes an outage, and silently loads an older version from its cache.
        return status, _HUB_CODES["revision_not_found"]
    return status, _HUB_CODES.get(code, code)
