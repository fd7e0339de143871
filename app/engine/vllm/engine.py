"""An engine whose model runs in vLLM."""

import asyncio
import json
import logging
import threading
import uuid
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from ...core.errors import Cancelled, InvalidInput, LasttokenError, LoadFailed, StepFailed, Unavailable
from ...model.text import TextCodec
from ..protocol import EngineStats, Event, Failure, Listener, Request, listener_failure
from .body import request_body
from .description import Description
from .link import Link
from .rows import RowReader
from .self_check import self_check

logger = logging.getLogger(__name__)

_POLL_SECONDS = 1
_CHECK_TEXT = "Four quiet foxes count 17 stars, and then sleep"
_CLOSED = "The engine has stopped; restart the server"


class VllmEngine:
    """While vLLM is away, requests fail as `Unavailable`. Each new start of it is checked before it is used."""

    def __init__(self, link: Link, vllm: Description, codec: TextCodec) -> None:
        self.facts = vllm.facts()
        self._link, self._codec = link, codec
        self._first = self._vllm = vllm
        self._stats = EngineStats(kv_capacity_tokens=vllm.kv_capacity_tokens)
        self._cache_salt: str | None = None
        self._lock = threading.Lock()  # guards `_listeners` and `_closed`
        self._listeners: dict[Request, Listener] = {}
        self._tasks: dict[Request, asyncio.Task[None]] = {}  # each named as its request is in vLLM
        self._closed = False
        self._fault: str | None = None
        self._unfit: tuple[str, str] | None = None  # a start that was turned down, and why
        self._look_now = asyncio.Event()
        link.start(self._check(vllm)).result()
        self._watching = link.start(self._watch())

    def submit(self, request: Request, listener: Listener) -> None:
        self.check_health()
        body = _encoded(request, name := uuid.uuid4().hex, self._vllm, self._cache_salt)
        with self._lock:
            self.check_health()
            self._listeners[request] = listener
            self._link.loop.call_soon_threadsafe(self._begin, request, name, body)

    def cancel(self, request: Request) -> None:
        with self._lock:
            if request in self._listeners and not self._closed:
                self._link.loop.call_soon_threadsafe(self._fail, request, Cancelled("The request was cancelled."))

    def prune(self, request: Request, rows: Collection[int]) -> None:
        with self._lock:
            if request in self._listeners and not self._closed:
                self._link.start(self._prune(request, list(rows)))

    def stats(self) -> EngineStats:
        return replace(self._stats, open_requests=len(self._listeners))

    def check_health(self) -> None:
        if fault := _CLOSED if self._closed else self._fault:
            raise Unavailable(fault)

    def clear_prefix_cache(self) -> None:
        """No block computed under another salt is found again, and vLLM's other callers keep theirs."""
        self._cache_salt = uuid.uuid4().hex

    def close(self) -> None:
        with self._lock:
            if self._closed:
                return
            self._closed = True
            self._link.loop.call_soon_threadsafe(self._fail_all, _CLOSED)
        self._link.close()

    def _begin(self, request: Request, name: str, body: bytes) -> None:
        if request in self._listeners:
            self._stats.prompt_tokens += request.n * sum(len(prompt.tokens) for prompt in request.prompts)
            self._tasks[request] = asyncio.create_task(self._serve(request, body), name=name)

    async def _serve(self, request: Request, body: bytes) -> None:
        try:
            await self._run(request, body, partial(self._tell, request), self._stats)
        except (Unavailable, LoadFailed) as error:
            self._look_now.set()
            self._fail(request, Unavailable(str(error)))
        except LasttokenError as error:
            self._fail(request, error)
        except Exception as error:
            logger.exception("A reply of vLLM could not be read")
            self._fail(request, StepFailed(f"vLLM's reply could not be read: {error!r}"))
        finally:
            self._tasks.pop(request, None)

    async def _prune(self, request: Request, rows: list[int]) -> None:
        try:
            if task := self._tasks.get(request):
                await self._link.prune(task.get_name(), rows)
        except LasttokenError as error:
            self._fail(request, Unavailable(str(error)))

    async def _run(
        self, request: Request, body: bytes, tell: Callable[[list[Event], bool], None], stats: EngineStats
    ) -> None:
        """`tell` takes events, and whether they are the last."""
        readers: dict[int, RowReader] = {}
        open_rows = request.n * len(request.prompts)
        async with self._link.generate(body) as lines:
            async for updates in lines:
                events: list[Event] = []
                for update in updates:
                    row, prompt = update["row"], request.prompts[update["row"] // request.n]
                    if row not in readers:
                        readers[row] = RowReader(row, prompt, self._codec.decode_known, self.facts.width)
                    events += readers[row].read(update)
                    stats.generated_tokens += len(update["tokens"])
                    stats.computed_tokens += len(update["tokens"])
                    if end := update.get("end"):
                        del readers[row]
                        open_rows -= 1
                        stats.cached_tokens += end["cached"]
                        stats.computed_tokens += len(prompt.tokens) - end["cached"]
                        stats.preemptions += end["preemptions"]
                if events:
                    tell(events, not open_rows)
        if open_rows:
            raise Unavailable(f"{self._link.name} ended its reply early")

    def _tell(self, request: Request, events: Sequence[Event], last: bool) -> None:
        with self._lock:
            listener = self._listeners.pop(request, None) if last else self._listeners.get(request)
        if listener and (failure := listener_failure(listener, events)):
            with self._lock:
                self._listeners.pop(request, None)
            if task := self._tasks.pop(request, None):
                task.cancel()  # so that vLLM aborts its rows
            listener_failure(listener, [failure])

    def _fail(self, request: Request, error: LasttokenError) -> None:
        if (task := self._tasks.pop(request, None)) and task is not asyncio.current_task():
            task.cancel()
        self._tell(request, [Failure(error)], last=True)

    def _fail_all(self, cause: str) -> None:
        for request in list(self._listeners):
            self._fail(request, Unavailable(cause))

    async def _watch(self) -> None:
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._look_now.wait(), _POLL_SECONDS)
            self._look_now.clear()
            try:
                await self._look()
                self._set_fault(None)
            except Exception as error:
                self._stats.running = self._stats.waiting = self._stats.kv_used_tokens = 0
                self._set_fault(str(error) if isinstance(error, LasttokenError) else f"{self._link.name}: {error!r}")

    async def _look(self) -> None:
        status = await self._link.status()
        if status["instance"] != self._vllm.instance:
            if self._unfit and self._unfit[0] == status["instance"]:
                raise LoadFailed(self._unfit[1])
            self._set_fault(f"{self._link.name} has restarted, and is being checked")
            try:
                await self._check(vllm := await self._link.describe())
            except LoadFailed as error:
                self._unfit = status["instance"], str(error)
                raise
            self._vllm, self._stats.kv_capacity_tokens = vllm, vllm.kv_capacity_tokens
        for name, value in status["load"].items():
            setattr(self._stats, name, value)

    def _set_fault(self, fault: str | None) -> None:
        if fault != self._fault:
            logger.warning("%s", fault or f"{self._link.name} is back")
        self._fault = fault

    async def _check(self, vllm: Description) -> None:
        if lost := vllm.lost_since(self._first):
            raise LoadFailed(f"{self._link.name} came back with a change to {lost}; undo it, or restart lasttoken too")

        async def run(request: Request, salt: str) -> list[Event]:
            heard: list[Event] = []
            body = _encoded(request, uuid.uuid4().hex, vllm, salt)
            await self._run(request, body, lambda new, _: heard.extend(new), EngineStats())
            return heard

        try:
            await self_check(run, vllm, self._codec.encode(_CHECK_TEXT, add_special_tokens=False))
        except (InvalidInput, StepFailed) as error:
            raise LoadFailed(f"vLLM failed the self-check: {error}") from None


def _encoded(request: Request, name: str, vllm: Description, cache_salt: str | None) -> bytes:
    return json.dumps(request_body(request, name, vllm, cache_salt), separators=(",", ":")).encode()
