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
from ...service.budget import SMALL_BYTES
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
            limit = self.settings.max_open_reply_bytes
            if size > 0 and held > SMALL_BYTES and self._reply_bytes > max(held, limit):
                raise Overloaded(f"Replies that are not yet read fill max_open_reply_bytes, {limit}; try again")

        parts = deployment.answer(scope["path"], body, Headers(scope=scope).get("user-agent", ""))
        reply = _Reply(parts, scope["path"], send, deployment.recorder.add, hold)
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
    """An event goes out once it is whole, and so does any other reply, so that a lost replica is a clean error.

    Ray buffers without limit what is not taken from it. So all is taken at once, and counts here until it is sent.
    """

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
        self._partial: list[Message] = []
        self._whole: asyncio.Queue[Message] = asyncio.Queue()

    async def pass_on(self) -> None:
        sending = asyncio.create_task(self._send_all())
        try:
            try:
                with losing_replicas():
                    await self._take_all()
            except (Unavailable, Overloaded) as error:
                if not self.has_begun:
                    raise
                self.cancel()
                self._hold(-_size(self._partial))
                self._partial.clear()
                event = b"".join(event_chunks([failures.render(self._path, error)[1]]))
                self._whole.put_nowait({"type": "http.response.body", "body": event})
            await sending
        finally:
            sending.cancel()

    async def _take_all(self) -> None:
        is_stream = False
        async for messages, records in self._parts:
            for record in records:
                self._record(record)
            for message in messages:
                self._partial.append(message)
                self._hold(_size([message]))
                if message["type"] == "http.response.start":
                    is_stream = "text/event-stream" in Headers(scope=message).get("content-type", "")
                if _is_last(message) or (is_stream and message.get("body", b"\n\n").endswith(b"\n\n")):
                    self.has_begun = True
                    while self._partial:
                        self._whole.put_nowait(self._partial.pop(0))
                if _is_last(message):
                    return
        raise Unavailable("A replica broke off its reply; send the request again")

    async def _send_all(self) -> None:
        while not _is_last(message := await self._whole.get()):
            await self._send(message)
            self._hold(-_size([message]))
        await self._send(message)


def _is_last(message: Message) -> bool:
    return message["type"] == "http.response.body" and not message.get("more_body")


def _size(messages: list[Message]) -> int:
    return sum(len(message.get("body", b"")) for message in messages)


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
