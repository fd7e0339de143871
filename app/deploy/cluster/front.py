"""A gateway that hands each request to a replica, and its reply back.

Ray Serve's own proxy is not used. It answers 500 for a lost replica, holds uploads in memory, and would send admin
requests to every machine, when the job table can be written from only one.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from prometheus_client.core import Metric
from pydantic import BaseModel
from ray.serve.handle import DeploymentResponseGenerator
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from ...core.errors import Overloaded, Unavailable
from ...review.traffic import RecordedAnswer
from ...server import failures
from ...server.gateway import Gateway, Translate
from ...server.json_reply import event_chunks
from .deployment import CHECK_SECONDS, Deployment, losing_replicas

_COUNTED_HERE = (
    "lasttoken_requests",
    "lasttoken_request_seconds",
    "lasttoken_open_requests",
    "lasttoken_open_body_bytes",
)


class Front(Gateway):
    _deployment: Deployment | None = None
    _reply_bytes = 0

    def load(self) -> Any:
        return Deployment(self.settings)

    def open(self, service: Any) -> None:
        self._deployment = service
        self.metrics.merge = partial(_with_replicas, service)

    def require_service(self) -> Any:
        if self._deployment is None:
            raise Unavailable("The model is still loading")
        if not self._deployment.alive:
            raise Unavailable("No replica is running")
        return self._deployment

    async def answer(self, request: Request, model: type[BaseModel], translate: Translate) -> Response:
        self.require_service()
        with ExitStack() as held, await self._admit(request, held) as body:
            return _Relayed(partial(self._relay, bytes(body)), held.pop_all())

    async def _relay(self, body: bytes, scope: Scope, receive: Receive, send: Send) -> None:
        deployment, held = self.require_service(), 0

        def hold(size: int) -> None:
            """A replica lets go of a reply once it is here, so those that callers have yet to read count here."""
            nonlocal held
            held, self._reply_bytes = held + size, self._reply_bytes + size
            if self._reply_bytes > max(held, limit := self.settings.max_open_reply_bytes):
                raise Overloaded(f"Replies that are not yet read fill max_open_reply_bytes, {limit}; try again")

        reply = _Reply(deployment.answer(scope["path"], body), scope["path"], send, deployment.recorder.add, hold)
        passing, leaving = asyncio.create_task(reply.pass_on()), asyncio.ensure_future(receive())
        try:
            while not (passing.done() or leaving.done()):
                if not reply.has_begun:
                    self.require_service()  # Ray would hold the request until a replica is back, if ever
                await asyncio.wait([passing, leaving], timeout=CHECK_SECONDS, return_when=asyncio.FIRST_COMPLETED)
            if not passing.done():
                raise ClientDisconnect
            passing.result()
        finally:
            self._reply_bytes -= held
            leaving.cancel()
            if passing.cancel() or not reply.has_begun:
                reply.cancel()


class _Relayed(Response):
    def __init__(self, relay: Callable[[Scope, Receive, Send], Awaitable[None]], held: ExitStack) -> None:
        super().__init__()
        self._relay = relay
        self._held = held

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._held:
            await self._relay(scope, receive, send)


class _Reply:
    """Events go out as they come. Any other reply waits until it is whole, so that a lost replica is a clean 503."""

    def __init__(
        self,
        parts: DeploymentResponseGenerator,
        path: str,
        send: Send,
        record: Callable[[RecordedAnswer], None],
        hold: Callable[[int], None],
    ) -> None:
        self._record, self._hold = record, hold
        self._parts = parts
        self._path = path
        self._send = send
        self.cancel = parts.cancel
        self.has_begun = False

    async def pass_on(self) -> None:
        try:
            with losing_replicas():
                await self._pass_messages()
        except Unavailable as error:
            if not self.has_begun:
                raise
            event = b"".join(event_chunks([failures.render(self._path, error)[1]]))
            await self._send({"type": "http.response.body", "body": event})

    async def _pass_messages(self) -> None:
        held: list[Message] = []
        async for messages, records in self._parts:
            for record in records:
                self._record(record)
            if not self.has_begun:
                self._hold(sum(len(message.get("body", b"")) for message in messages))
            if not (held := held + messages):
                continue
            is_whole = held[-1]["type"] == "http.response.body" and not held[-1].get("more_body")
            if self.has_begun or is_whole or "text/event-stream" in Headers(scope=held[0]).get("content-type", ""):
                self.has_begun = True
                while held:
                    await self._send(held.pop(0))
            if is_whole:
                return
        raise Unavailable("A replica broke off its reply; send the request again")


def _with_replicas(deployment: Deployment, own: list[Metric]) -> list[Metric]:
    """HTTP is counted here. All else comes from the replicas, each under its `replica` label."""
    merged = {family.name: family for family in own if family.name.startswith((*_COUNTED_HERE, "process_"))}
    with suppress(Unavailable):
        for rank, families in deployment.ask_each("metrics"):
            for family in families:
                if family.name not in _COUNTED_HERE:
                    whole = merged.setdefault(family.name, Metric(family.name, family.documentation, family.type))
                    for sample in family.samples:
                        whole.add_sample(sample.name, sample.labels | {"replica": str(rank)}, sample.value)
    return list(merged.values())
