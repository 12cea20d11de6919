"""How each download with a `download_id` in its query ended.

An error after the first block can only drop the connection, and a browser shows no reason for a refused download
either. So a client names its download, and asks for the reason separately.
"""

from __future__ import annotations

from typing import Literal

from pydantic import BaseModel, Field
from starlette.datastructures import QueryParams
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..documents import error_fields
from ..errors import CkptsvcError, NotFound
from .schemas import Fault

_KEPT = 1000
_LONGEST_ID = 64
_IN_SCOPE = "ckptsvc.download_outcome"


class DownloadOutcome(BaseModel):
    state: Literal["sending", "sent", "failed", "interrupted"] = Field(description="`interrupted`: the client left.")
    problem: Fault | None = None


class DownloadOutcomes:
    """Used only on the event loop."""

    def __init__(self) -> None:
        self._by_id: dict[str, DownloadOutcome] = {}

    def get(self, id: str) -> DownloadOutcome:
        if (outcome := self._by_id.get(id[:_LONGEST_ID])) is None:
            raise NotFound(f"No recent download has the download_id {id!r}.", "download_not_found")
        return outcome

    def record(self, app: ASGIApp) -> ASGIApp:
        async def recording(scope: Scope, receive: Receive, send: Send) -> None:
            id = QueryParams(scope.get("query_string", b"")).get("download_id", "")[:_LONGEST_ID]
            # A browser may try a failed download again under the same id. The first reason is kept.
            if not id or (id in self._by_id and self._by_id[id].problem):
                return await app(scope, receive, send)
            outcome = scope[_IN_SCOPE] = self._by_id[id] = DownloadOutcome(state="sending")
            if len(self._by_id) > _KEPT:
                del self._by_id[next(iter(self._by_id))]
            is_refused = False

            async def watching(message: Message) -> None:
                nonlocal is_refused
                if message["type"] == "http.response.start":
                    is_refused = message["status"] >= 400
                elif is_refused:
                    outcome.state, outcome.problem = "failed", Fault.model_validate_json(message["body"])
                elif not message.get("more_body"):
                    outcome.state = "sent"
                await send(message)

            try:
                await app(scope, receive, watching)
            except Exception:
                record_failure(scope, CkptsvcError("The server failed. Its log has the cause.", "internal_error"))
                raise
            finally:
                outcome.state = "interrupted" if outcome.state == "sending" else outcome.state

        return recording


def record_failure(scope: Scope, error: CkptsvcError) -> None:
    if (outcome := scope.get(_IN_SCOPE)) is not None:
        outcome.state, outcome.problem = "failed", Fault(detail=str(error), **error_fields(error))
