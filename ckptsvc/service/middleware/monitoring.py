"""Prometheus metrics and the request log. Neither records headers or queries, which could contain a token."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable

from fastapi import APIRouter, Response
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ...jobs.model import Item
from .routing import METHODS

_MEDIA_TYPE = "text/plain; version=0.0.4; charset=utf-8"
logger = logging.getLogger("ckptsvc")


class Monitor:
    def __init__(self) -> None:
        registry = self._registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        route = ("method", "route")
        self._requests = Counter("ckptsvc_http_requests", "Requests answered.", (*route, "status"), registry=registry)
        self._seconds = Histogram("ckptsvc_http_request_seconds", "Time to the last byte.", route, registry=registry)
        self._sent = Counter("ckptsvc_http_sent_bytes", "Bytes of response bodies.", registry=registry)
        self._aborted = Counter("ckptsvc_http_aborted_responses", "Responses that ended early.", registry=registry)
        self._items = Counter("ckptsvc_job_items", "Items that a worker finished.", ("state",), registry=registry)
        self._written = Counter("ckptsvc_job_written_bytes", "Bytes of finished exports.", registry=registry)
        self._success = Gauge(
            "ckptsvc_job_last_success_timestamp_seconds", "When an item last succeeded.", registry=registry
        )
        for state in ("succeeded", "failed"):
            self._items.labels(state)

    def gauge(self, name: str, about: str, value: Callable[[], float]) -> None:
        Gauge(f"ckptsvc_{name}", about, registry=self._registry).set_function(value)

    def item_ended(self, item: Item) -> None:
        self._items.labels(item.state).inc()
        if item.state == "succeeded":
            self._written.inc(sum(item.result.files.values()))
            self._success.set_to_current_time()
        logger.info("Converting %a %s: %a", item.name, item.state, item.result.message or item.output)

    def routes(self) -> APIRouter:
        router = APIRouter()

        @router.get("/metrics", response_class=Response, responses={200: {"content": {_MEDIA_TYPE: {}}}})
        def metrics() -> Response:
            """For Prometheus."""
            return Response(generate_latest(self._registry), media_type=_MEDIA_TYPE)

        return router

    def observe(self, app: ASGIApp) -> ASGIApp:
        async def observed(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["type"] != "http":
                return await app(scope, receive, send)
            method = scope["method"] if scope["method"] in METHODS else "other"
            began, status, size, completed = time.perf_counter(), 500, 0, False

            async def counting(message: Message) -> None:
                nonlocal status, size, completed
                if message["type"] == "http.response.start":
                    status = message["status"]
                elif method != "HEAD":
                    size += len(body := message.get("body", b""))
                    self._sent.inc(len(body))
                completed = message["type"] == "http.response.body" and not message.get("more_body")
                await send(message)

            try:
                await app(scope, receive, counting)
            finally:
                self._record(scope, method, status, size, completed or status == 500, time.perf_counter() - began)

        return observed

    def _record(self, scope: Scope, method: str, status: int, size: int, completed: bool, seconds: float) -> None:
        route = getattr(scope.get("route"), "path", "none")  # the path template, to limit the label values
        self._requests.labels(method, route, status).inc()
        self._seconds.labels(method, route).observe(seconds)
        self._aborted.inc(not completed)
        client = (scope.get("client") or ["-"])[0]
        ending = "" if completed else " aborted"
        logger.info("%s %s %a %d %dB %.1fms%s", client, method, scope["path"], status, size, seconds * 1000, ending)
