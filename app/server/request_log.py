"""Gives each request an id, a log line and its metrics. Nothing a caller wrote is logged, but for a plain id."""

import logging
import re
import time
import uuid

from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from . import failures
from .metrics import Metrics

logger = logging.getLogger(__name__)

_PLAIN_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)
_CALLER_LEFT = 499
_POLLED = ("/health", "/metrics")


class RequestLog:
    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started = time.perf_counter()
        given = Headers(scope=scope).get("x-request-id", "")
        request_id = given if _PLAIN_ID.fullmatch(given) else uuid.uuid4().hex
        status = _CALLER_LEFT

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                MutableHeaders(scope=message)["x-request-id"] = request_id
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        except ClientDisconnect:
            pass
        except Exception as error:
            response = await failures.respond(Request(scope), error)
            if status == _CALLER_LEFT:  # nothing is sent yet
                await response(scope, receive, send_with_id)
        finally:
            seconds = time.perf_counter() - started
            route = getattr(scope.get("route"), "path", "other")
            self._metrics.requests.labels(route, status).inc()
            self._metrics.request_seconds.labels(route).observe(seconds)
            if route not in _POLLED:
                logger.info("%s %s %d %.0f ms id=%s", scope["method"], route, status, seconds * 1000, request_id)
