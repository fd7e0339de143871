"""The one thread that owns the model."""

import logging
import threading
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from queue import SimpleQueue

import torch

from ...errors import Cancelled, StepFailed, Unavailable
from ..protocol import EngineFacts, EngineStats, Failure, Listener, Request
from .loop import Loop, News
from .step import Step

logger = logging.getLogger(__name__)
_STEPS_BEFORE_REGROWTH = 256  # after running out of memory, so many good steps earn a doubled budget


class LocalEngine:
    def __init__(self, loop: Loop, facts: EngineFacts) -> None:
        self.facts = facts
        self._loop = loop
        self._full_budget = loop.scheduler.max_tokens
        self._inbox: SimpleQueue[Callable[[], News | None] | None] = SimpleQueue()
        self._lock = threading.Lock()  # guards `_listeners` and `_stopped`
        self._listeners: dict[Request, Listener] = {}
        self._stopped: str | None = None
        self._thread = threading.Thread(target=self._run, name="lasttoken-engine", daemon=True)
        self._thread.start()

    def submit(self, request: Request, listener: Listener) -> None:
        with self._lock:
            self.check_health()
            self._listeners[request] = listener
            self._inbox.put(partial(self._loop.add, request))

    def cancel(self, request: Request) -> None:
        if request in self._listeners:
            self._inbox.put(partial(self._loop.fail, request, Cancelled("The request was cancelled.")))

    def prune(self, request: Request, rows: Collection[int]) -> None:
        self._inbox.put(partial(self._loop.prune, request, frozenset(rows)))

    def stats(self) -> EngineStats:
        return replace(self._loop.stats, open_requests=len(self._listeners))

    def check_health(self) -> None:
        if self._stopped:
            raise Unavailable(self._stopped)

    def clear_prefix_cache(self) -> None:
        self._inbox.put(self._loop.scheduler.forget_prefixes)

    def close(self) -> None:
        self._inbox.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _run(self) -> None:
        try:
            with torch.inference_mode():
                while self._read_inbox():
                    self._step()
        except Exception:
            logger.exception("The engine has stopped")
        finally:
            with self._lock:
                self._stopped = "The engine has stopped; restart the server"
            self._loop.groups.clear()
            self._tell({request: [Failure(Unavailable(self._stopped))] for request in self._listeners})

    def _read_inbox(self) -> bool:
        """Waits while there is nothing to compute. False once closed."""
        while not self._loop.groups or not self._inbox.empty():
            message = self._inbox.get()
            if message is None:
                return False
            self._tell(message() or {})
            del message  # or an idle engine would keep the last request alive
        return True

    def _step(self) -> None:
        loop, scheduler = self._loop, self._loop.scheduler
        step = scheduler.schedule()
        try:
            outcome = loop.run(step)
        except Exception as error:
            self._recover(step, error)
            return
        self._tell(loop.settle(step, outcome))
        if loop.stats.steps % _STEPS_BEFORE_REGROWTH == 0:
            scheduler.max_tokens = min(self._full_budget, 2 * scheduler.max_tokens)

    def _recover(self, step: Step, error: Exception) -> None:
        """Out of memory, the step is tried again at half the size. Any other fault fails the requests in it."""
        scheduler, requests = self._loop.scheduler, self._loop.requests_in(step)
        scheduler.take_back(step)
        tokens = sum(chunk.end - chunk.start for chunk in step.chunks)
        if isinstance(error, torch.OutOfMemoryError) and min(tokens, scheduler.max_tokens) > 1:
            scheduler.max_tokens = min(tokens, scheduler.max_tokens) // 2
            logger.warning("Out of memory; retrying with %d tokens a step", scheduler.max_tokens)
            return
        logger.error("A step failed", exc_info=error)
        for request in requests:
            failure = StepFailed(f"The model failed on this batch: {type(error).__name__}: {error}")
            self._tell(self._loop.fail(request, failure))

    def _tell(self, news: News) -> None:
        for request, events in news.items():
            with self._lock:
                listener = self._listeners[request] if request in self._loop.groups else self._listeners.pop(request)
            try:
                listener(events)
            except Exception:
                logger.exception("A listener failed")
