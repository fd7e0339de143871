"""Carries a request from its socket to the service and back. Routers only translate."""

import asyncio
import re
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from fastapi import APIRouter
from pydantic import BaseModel
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse

from ..api.schemas import PredictRequest, parse
from ..core.errors import InvalidInput, Overloaded, Unavailable
from ..core.settings import Settings
from ..service.results import Delta, Extras
from . import failures
from .bodies import Bodies
from .json_body import work_on
from .json_reply import event_chunks, in_threads, json_response
from .metrics import Metrics
from .openapi import request_body

if TYPE_CHECKING:
    from ..service import Call, Service


class Stream(Protocol):
    def events(self, delta: Delta) -> Iterable[Any]: ...

    def closing_events(self) -> Iterable[Any]: ...


@dataclass(frozen=True)
class Exchange:
    """A protocol's request in the service's terms, and the way back. `stream` is used if the request asks for it."""

    request: PredictRequest
    reply: Callable[["Call"], Any]
    stream: Callable[["Call"], Stream] | None = None
    extras: Extras | None = None
    inputs_name: str = "inputs"  # what this protocol calls them, for error messages


Translate = Callable[[Any, "Service"], Exchange | dict[str, Any]]


def json_route(router: APIRouter, path: str, body: type[BaseModel], reply: Any) -> Callable[[Translate], Translate]:
    """Serves POST `path` by a function, run in a thread, from a valid body to an Exchange or straight to the reply."""

    def register(translate: Translate) -> Translate:
        async def endpoint(request: Request) -> Response:
            return await gateway_of(request).answer(request, body, translate)

        responses: dict[int | str, Any] = {200: {"model": reply}}
        if "stream" in body.model_fields:
            responses[200]["content"] = {"text/event-stream": {}}
        router.post(
            path,
            name=translate.__name__,
            description=translate.__doc__,
            responses=responses,
            openapi_extra=request_body(body),
        )(endpoint)
        return translate

    return register


def gateway_of(request: Request) -> "Gateway":
    return request.app.state.gateway


class Gateway:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.metrics = Metrics()
        self.bodies = Bodies(settings)
        self._service: Service | None = None
        self._open_requests = 0
        self.metrics.open_requests.set_function(lambda: self._open_requests)
        self.metrics.open_body_bytes.set_function(lambda: self.bodies.open_bytes)

    def load(self) -> "Service":
        from ..service import Service

        return Service(self.settings)

    def open(self, service: "Service") -> None:
        self.metrics.engine_stats = service.stats
        self._service = service

    def require_service(self) -> "Service":
        if self._service is None:
            raise Unavailable("The model is still loading")
        self._service.check_health()
        return self._service

    async def answer(self, request: Request, model: type[BaseModel], translate: Translate) -> Response:
        service, loop, progress = self.require_service(), asyncio.get_running_loop(), asyncio.Event()

        def call_on_loop(function: Callable[[], None]) -> None:
            with suppress(RuntimeError):  # the engine can outlive the loop by a moment
                loop.call_soon_threadsafe(function)

        def wake() -> None:
            if not progress.is_set():
                call_on_loop(progress.set)

        def submit(data: Any) -> Response | tuple[Exchange, "Call"]:
            exchange = translate(parse(model, data), service)
            if not isinstance(exchange, Exchange):
                return json_response(exchange)
            with _naming_inputs(exchange.inputs_name):
                return exchange, service.submit(
                    exchange.request, exchange.extras, wake if exchange.request.stream else None
                )

        with ExitStack() as held:
            submitted = await work_on(await self._admit(request, held), self.settings, submit)
            if isinstance(submitted, Response):
                return submitted
            exchange, call = submitted
            held.callback(progress.set)
            release = held.pop_all().close
        call.done.add_done_callback(lambda _: call_on_loop(release))
        if exchange.request.stream:
            return _EventStream(self._events(request, exchange, call, progress), call)
        watcher = asyncio.create_task(_cancel_on_disconnect(request, call))
        await progress.wait()
        if not watcher.cancel():
            raise ClientDisconnect
        return await asyncio.to_thread(self._reply, exchange, call)

    async def _admit(self, request: Request, held: ExitStack) -> memoryview:
        """Reads the body. It has its bytes of the budget and a place in the queue until `held` closes."""
        self._check_room()
        body = await self.bodies.read(request, held)
        self._check_room()
        self._open_requests += 1

        @held.callback
        def leave_queue() -> None:
            self._open_requests -= 1

        return body

    def _check_room(self) -> None:
        """Counts requests that still wait to be parsed too, which the service has not seen."""
        if self._open_requests >= self.settings.max_queue:
            raise Overloaded(f"The queue is full, at its limit of {self.settings.max_queue} requests (max_queue)")

    def _reply(self, exchange: Exchange, call: "Call") -> Response:
        with _naming_inputs(exchange.inputs_name):
            self._record(exchange, call)
        return json_response(exchange.reply(call))

    async def _events(
        self, request: Request, exchange: Exchange, call: "Call", progress: asyncio.Event
    ) -> AsyncIterator[bytes]:
        assert exchange.stream
        stream, ended = exchange.stream(call), False

        def new_events() -> Iterator[Any]:
            nonlocal ended
            try:
                for delta in call.deltas():
                    yield from stream.events(delta)
                if ended:
                    self._record(exchange, call)
                    yield from stream.closing_events()
            except Exception as error:
                ended = True
                yield failures.render(request.scope["path"], error)[1]

        while True:
            progress.clear()
            ended = call.done.done()
            async for chunk in in_threads(event_chunks(new_events())):
                yield chunk
            if ended:
                return
            await progress.wait()

    def _record(self, exchange: Exchange, call: "Call") -> None:
        rows, mode = call.rows(), exchange.request.parameters.mode
        self.metrics.rows.labels(mode).inc(len(rows))
        self.metrics.capped_rows.labels(mode).inc(sum(row.hit_cap for row in rows))
        if call.first_token_seconds is not None:
            self.metrics.first_token_seconds.observe(call.first_token_seconds)


class _EventStream(StreamingResponse):
    """Cancels its call however it ends. Starlette ends it when the caller leaves."""

    def __init__(self, chunks: AsyncIterator[bytes], call: "Call") -> None:
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        super().__init__(chunks, headers=headers, media_type="text/event-stream")
        self._call = call

    async def __call__(self, *asgi: Any) -> None:
        try:
            await super().__call__(*asgi)
        finally:
            self._call.cancel()


async def _cancel_on_disconnect(request: Request, call: "Call") -> None:
    await request.receive()  # with the body read, only a disconnect is left to come
    call.cancel()


@contextmanager
def _naming_inputs(name: str) -> Iterator[None]:
    try:
        yield
    except InvalidInput as error:
        if error.field and name != "inputs":
            error.field = re.sub(r"^inputs", name, error.field.removeprefix("parameters."))
        raise
