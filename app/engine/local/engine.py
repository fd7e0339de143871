"""The one thread that owns the model."""

import logging
import re
import threading
import time
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from queue import SimpleQueue

import torch

from ...core.errors import Cancelled, StepFailed, Unavailable, one_line
from ..protocol import EngineFacts, EngineStats, Failure, Listener, Prompt, Request, listener_failure
from ..sampling import Sampling
from .loop import Loop, News, StepFault

logger = logging.getLogger(__name__)
# After running out of memory, so many good steps earn a doubled budget. Each attempt that fails makes the wait longer.
_FIRST_WAIT, _LONGEST_WAIT = 4, 4096
# On a CPU torch raises a plain RuntimeError, and so do some CUDA libraries.
_OUT_OF_MEMORY = re.compile(r"can't allocate memory|not enough memory|out of memory|ALLOC_FAILED|bad_alloc", re.I)
_DEVICE_LOST = re.compile(r"CUDA error|Triton Error \[CUDA\]")
_STALL_SECONDS, _STALL_SECONDS_PER_TOKEN = 120, 0.25  # a step that takes longer counts as hung, until it ends
_CLOSING_SECONDS = 10


class LocalEngine:
    def __init__(self, loop: Loop, facts: EngineFacts) -> None:
        self.facts = facts
        self._loop = loop
        self._full_budget = loop.scheduler.max_tokens
        self._wait, self._good_steps, self._regrown = _FIRST_WAIT, 0, False
        self._inbox: SimpleQueue[Callable[[], News | None] | None] = SimpleQueue()
        self._lock = threading.Lock()  # guards `_listeners` and `_stopped`
        self._listeners: dict[Request, Listener] = {}
        self._stopped: str | None = None
        self._busy_since: float | None = None
        self._probe: Request | None = None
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
        since, allowed = self._busy_since, _STALL_SECONDS + _STALL_SECONDS_PER_TOKEN * self._loop.step_tokens
        if since and (seconds := time.monotonic() - since) > allowed:
            raise Unavailable(f"The engine has been in one step for {seconds:.0f} s; restart the server")

    def clear_prefix_cache(self) -> None:
        self._inbox.put(self._loop.scheduler.memory.forget_prefixes)

    def close(self) -> None:
        self._inbox.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join(_CLOSING_SECONDS)

    def _run(self) -> None:
        cause = ""
        try:
            with torch.inference_mode():
                while self._read_inbox():
                    self._step()
        except Exception as error:
            logger.exception("The engine has stopped")
            cause = f" ({one_line(error)})"
        finally:
            with self._lock:
                self._stopped = f"The engine has stopped{cause}; restart the server"
            self._loop.groups.clear()
            self._tell({request: [Failure(Unavailable(self._stopped))] for request in self._listeners})

    def _read_inbox(self) -> bool:
        """Waits while there is nothing to compute. False once closed."""
        while not self._loop.groups or not self._inbox.empty():
            self._busy_since = None
            message = self._inbox.get()
            self._busy_since = time.monotonic()
            if message is None:
                return False
            self._tell(message() or {})
            del message  # or an idle engine would keep the last request alive
        return True

    def _step(self) -> None:
        scheduler, self._busy_since = self._loop.scheduler, time.monotonic()
        try:
            self._tell(self._loop.step())
        except StepFault as fault:
            self._recover(fault)
            return
        self._good_steps += 1
        if self._good_steps >= self._wait:
            self._good_steps, self._regrown = 0, scheduler.max_tokens < self._full_budget
            self._wait = self._wait if self._regrown else _FIRST_WAIT
            scheduler.max_tokens = min(self._full_budget, 2 * scheduler.max_tokens)

    def _recover(self, fault: StepFault) -> None:
        """Out of memory halves the steps, and a lost device stops the engine. Any other fault is tried again
        with each request apart, and fails those that meet it alone. If even one token fails, the engine stops."""
        error, scheduler = fault.cause, self._loop.scheduler
        self._tell(fault.news)
        if isinstance(error, torch.OutOfMemoryError | MemoryError) or _OUT_OF_MEMORY.search(str(error)):
            if half := min(fault.tokens, scheduler.max_tokens) // 2:
                logger.warning("Out of memory; retrying with %d tokens a step", half)
                self._wait = min(_LONGEST_WAIT, 4 * self._wait) if self._regrown else self._wait
                scheduler.max_tokens, self._good_steps, self._regrown = half, 0, False
                return
        elif isinstance(error, torch.AcceleratorError) or _DEVICE_LOST.search(str(error)):
            raise error  # every later call on that device would fail too
        if len(fault.requests) > 1:
            logger.warning("A step failed, and its requests are tried apart: %s", one_line(error))
            return
        (request,) = fault.requests
        if request is self._probe:
            raise error
        logger.error("A request's step failed", exc_info=error)
        if self._probe not in self._loop.groups:
            self._probe = Request((Prompt((0,), Sampling(max_new_tokens=1)),))
            self._loop.add(self._probe)
        failure = StepFailed(f"The model failed on this request: {type(error).__name__}: {error}")
        self._tell(self._loop.fail(request, failure))

    def _tell(self, news: News) -> None:
        for request, events in news.items():
            with self._lock:
                listener = self._listeners.get(request)
                if request not in self._loop.groups:
                    self._listeners.pop(request, None)
            if listener and (failure := listener_failure(listener, events)):
                self._loop.fail(request, failure.error)
                with self._lock:
                    self._listeners.pop(request, None)
                listener_failure(listener, [failure])
