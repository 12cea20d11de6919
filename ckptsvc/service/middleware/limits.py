"""Limits on concurrent requests, and on the size and upload time of a request's body."""

from __future__ import annotations

import asyncio

import anyio
from fastapi import Request, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..problems import Busy, problem

LARGEST_BODY = 1 << 20


class RequestLimits:
    def __init__(self, app: ASGIApp, max_requests: int, body_seconds: float) -> None:
        self._app = app
        self._free_slots = max_requests
        self._body_seconds = body_seconds

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        if self._free_slots <= 0 and scope["path"] != "/healthz":
            busy = problem(Request(scope), 503, Busy.code, "The server is busy. Try again in a moment.")
            return await busy(scope, receive, send)
        answered = False

        async def tracking_send(message: Message) -> None:
            nonlocal answered
            answered = True
            await send(message)

        self._free_slots -= 1
        try:
            await self._with_bounded_body(scope, receive, tracking_send)
        except asyncio.CancelledError:  # uvicorn cancels requests at shutdown, and would log a traceback for each
            if not answered:
                stopping = problem(Request(scope), 503, "server_stopping", "The server is stopping. Try again.")
                await stopping(scope, receive, send)
        finally:
            self._free_slots += 1

    async def _with_bounded_body(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope)
        if (length := int(request.headers.get("content-length", 0))) > LARGEST_BODY:
            return await _too_large(request)(scope, receive, send)
        if not length and "transfer-encoding" not in request.headers:
            return await self._app(scope, receive, send)
        with anyio.move_on_after(self._body_seconds) as waiting:
            message = await _read_body(receive)
        if waiting.cancelled_caught:
            detail = f"The body did not arrive within {self._body_seconds} seconds. Send the request again."
            return await problem(request, 408, "body_timeout", detail, {"Connection": "close"})(scope, receive, send)
        if len(message.get("body", b"")) > LARGEST_BODY:
            return await _too_large(request)(scope, receive, send)
        held = [message]

        async def replay() -> Message:
            return held.pop() if held else await receive()

        await self._app(scope, replay, send)


async def _read_body(receive: Receive) -> Message:
    """The body as one message, cut off once it is too large. If the client disconnects, that message instead."""
    body = bytearray()
    while (message := await receive())["type"] == "http.request":
        body += message.get("body", b"")
        if len(body) > LARGEST_BODY or not message.get("more_body"):
            return {"type": "http.request", "body": bytes(body)}
    return message


def _too_large(request: Request) -> Response:
    detail = f"A body may have {LARGEST_BODY:,} bytes. Choose checkpoints by pattern, or split the job."
    return problem(request, 413, "body_too_large", detail)
