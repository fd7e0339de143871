"""Carries a request from its socket to the service and back. Routers only translate."""

import asyncio
import re
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

import orjson
from fastapi import APIRouter
from pydantic import BaseModel
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from ..api.request import PredictRequest
from ..core.errors import InvalidInput, Overloaded, Unavailable
from ..core.settings import Settings
from ..core.strict import parse
from ..service.budget import Share
from ..service.results import Delta, Extras
from . import failures
from .bodies import Bodies, Body
from .json_body import work_on
from .json_reply import event_chunks, in_threads, json_response
from .memory import Sweeper
from .metrics import Metrics
from .openapi import request_body

if TYPE_CHECKING:
    from ..service import Call, Service


_STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
# A request waits in its thread while its schema is compiled, and those without one must not wait behind it.
_with_schemas = ThreadPoolExecutor(16, thread_name_prefix="schema")


class Stream:
    user_agent = ""  # set before the first event

    def events(self, delta: Delta) -> Iterable[Any]:
        raise NotImplementedError

    def closing_events(self) -> Iterable[Any]:
        raise NotImplementedError

    def failure(self, body: dict[str, Any]) -> Any:
        """The last event of a stream that fails, from the body of the plain error."""
        return body


@dataclass(frozen=True)
class Exchange:
    """A protocol's request in the service's terms, and the way back. `stream` is used if the request asks for it."""

    request: PredictRequest
    reply: Callable[["Call"], Any]
    stream: Callable[["Call"], Stream] | None = None
    extras: Extras | None = None
    names: Mapping[str, str] = field(default_factory=dict)  # what this protocol calls our fields, for error messages
    reply_bytes: int = 0  # what the protocol's reply holds beyond the service's rows


Translate = Callable[[Any, "Service"], Exchange | dict[str, Any]]
_Route = TypeVar("_Route", bound=Translate)


def json_route(router: APIRouter, path: str, body: type[BaseModel], reply: Any) -> Callable[[_Route], _Route]:
    """Serves POST `path` by a function, run in a thread, from a valid body to an Exchange or straight to the reply."""

    def register(translate: _Route) -> _Route:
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
        self._sweeper = Sweeper(lambda: self._open_requests > 0)
        self.metrics.open_requests.set_function(lambda: self._open_requests)
        self.metrics.open_body_bytes.set_function(lambda: self.bodies.open_bytes)

    def load(self) -> "Service":
        from ..service import Service

        return Service(self.settings)

    def open(self, service: "Service") -> None:
        self.metrics.engine_stats = service.stats
        self.metrics.open_reply_bytes.set_function(lambda: service.budget.used)
        self._service = service

    def require_service(self) -> "Service":
        if self._service is None:
            raise Unavailable("The model is still loading")
        self._service.check_health()
        return self._service

    async def answer(self, request: Request, model: type[BaseModel], translate: Translate) -> Response:
        """All that a request holds is counted until its reply's last byte is sent, or its caller is gone."""
        service, progress = self.require_service(), asyncio.Event()
        loop, share = asyncio.get_running_loop(), Share(service.budget)

        def call_on_loop(function: Callable[[], None]) -> None:
            with suppress(RuntimeError):  # the engine can outlive the loop by a moment
                loop.call_soon_threadsafe(function)

        def wake() -> None:
            if not progress.is_set():
                call_on_loop(progress.set)

        def submit(exchange: Exchange) -> "Call":
            if body.left.is_set():
                raise ClientDisconnect
            with renaming(exchange.names):
                share.grow(exchange.reply_bytes)
                return service.submit(
                    exchange.request, exchange.extras, wake if exchange.request.stream else None, body.left
                )

        def begin(data: Any) -> Response | tuple[Exchange, "Call | None"]:
            exchange = translate(parse(model, data), service)
            if isinstance(exchange, Exchange):
                return exchange, submit(exchange) if exchange.request.parameters.answer_schema is None else None
            share.grow(len(content := orjson.dumps(exchange)))
            return json_response(Response(content, media_type="application/json"))

        async def watch() -> None:
            await request.receive()  # with the body read, only a disconnect is left to come
            body.left.set()
            progress.set()

        with ExitStack() as held:
            held.callback(share.close)
            in_queue = held.enter_context(ExitStack())
            body = await self._admit(request, held, in_queue)
            with ExitStack() as watching:
                watching.callback(asyncio.create_task(watch()).cancel)
                if isinstance(begun := await work_on(body, self.settings, begin, service.budget), Response):
                    return _Holding(begun, held.pop_all())
                exchange, call = begun[0], begun[1] or await loop.run_in_executor(_with_schemas, submit, begun[0])
                held.callback(self._release, call, body)
                in_queue.callback(progress.set)
                call.done.add_done_callback(lambda _: call_on_loop(in_queue.close))
                if not exchange.request.stream:
                    await progress.wait()
            if body.left.is_set():
                raise ClientDisconnect
            if exchange.request.stream:
                events = self._events(request, exchange, call, progress)
                response: Response = StreamingResponse(events, headers=_STREAM_HEADERS, media_type="text/event-stream")
            else:
                response = await asyncio.to_thread(self._reply, exchange, call)
            return _Holding(response, held.pop_all())

    async def _admit(self, request: Request, held: ExitStack, in_queue: ExitStack | None = None) -> Body:
        """Reads the body, which counts until `held` closes. `in_queue` may give up its place in the queue sooner."""
        self._check_room()
        body = await self.bodies.read(request, held)
        self._check_room()
        self._open_requests += 1
        self._sweeper.watch()

        @(in_queue or held).callback
        def leave_queue() -> None:
            self._open_requests -= 1

        return body

    def _release(self, call: "Call", body: Body) -> None:
        self._sweeper.released(body.counted + call.held_bytes)
        call.release()

    def _check_room(self) -> None:
        """Counts requests that still wait to be parsed too, which the service has not seen."""
        if self._open_requests >= self.settings.max_queue:
            raise Overloaded(f"The queue is full, at its limit of {self.settings.max_queue} requests (max_queue)")

    def _reply(self, exchange: Exchange, call: "Call") -> Response:
        with renaming(exchange.names):
            self._record(exchange, call)
        return json_response(exchange.reply(call))

    async def _events(
        self, request: Request, exchange: Exchange, call: "Call", progress: asyncio.Event
    ) -> AsyncIterator[bytes]:
        assert exchange.stream
        stream, ended = exchange.stream(call), False
        stream.user_agent = request.headers.get("user-agent", "")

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
                yield stream.failure(failures.render(request.scope["path"], error)[1])

        while True:
            progress.clear()
            ended = call.done.done()
            async for chunk in in_threads(event_chunks(new_events())):
                yield chunk
            if ended:
                return
            await progress.wait()

    def _record(self, exchange: Exchange, call: "Call") -> None:
        self.metrics.count_rows(exchange.request.parameters, call.rows())
        if call.first_token_seconds is not None:
            self.metrics.first_token_seconds.observe(call.first_token_seconds)


class _Holding(Response):
    """Lets go of what its request holds, however the reply ends. Starlette ends a stream when the caller leaves."""

    def __init__(self, response: Response, held: ExitStack) -> None:
        super().__init__()
        self._response = response
        self._held = held

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._held:
            await self._response(scope, receive, send)


@contextmanager
def renaming(names: Mapping[str, str]) -> Iterator[None]:
    """Gives an error's field the caller's name for it. `names` are patterns, applied in turn."""
    try:
        yield
    except InvalidInput as error:
        if error.field and names:
            error.field = error.field.removeprefix("parameters.")
            for ours, theirs in names.items():
                error.field = re.sub(f"^{ours}", theirs, error.field)
        raise
