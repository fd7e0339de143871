"""The one thread that owns the model. Callers submit sequences and wait on a future."""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial
from queue import SimpleQueue

import torch

from ...errors import Cancelled, LasttokenError, NonFiniteOutput, StepFailed, Unavailable
from .outcome import record
from .runners.base import Runner
from .scheduling.scheduler import Scheduler, SequenceGroup
from .sequence import Sequence, Step

logger = logging.getLogger(__name__)
_STEPS_BEFORE_REGROWTH = 256  # after running out of memory, so many good steps earn a doubled budget


@dataclass
class EngineStats:
    waiting: int = 0
    running: int = 0
    kv_used_tokens: int = 0
    kv_capacity_tokens: int = 0
    steps: int = 0
    batch_rows: int = 0
    computed_tokens: int = 0
    generated_tokens: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    preemptions: int = 0


@dataclass(eq=False)
class Submission:
    """Sequences that succeed or fail together. `done` is set either way; `error` says which."""

    sequences: list[Sequence]
    bulk: bool = False
    on_progress: Callable[[], None] | None = None  # runs on the engine's thread
    done: Future[None] = field(default_factory=Future)
    error: LasttokenError | None = None
    submitted_at: float = field(default_factory=time.monotonic)
    first_token_seconds: float | None = None

    def __post_init__(self) -> None:
        # A running future cannot be cancelled behind the engine's back.
        self.done.set_running_or_notify_cancel()


class Engine:
    def __init__(self, scheduler: Scheduler, runner: Runner) -> None:
        self._scheduler = scheduler
        self._runner = runner
        self._full_budget = scheduler.max_tokens
        self._stats = EngineStats(kv_capacity_tokens=scheduler.capacity_tokens)
        self._inbox: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._lock = threading.Lock()  # guards `_open` and `_accepting`
        self._open: set[Submission] = set()
        self._accepting = True
        self._groups: dict[Submission, SequenceGroup] = {}
        self._submissions: dict[SequenceGroup, Submission] = {}
        self._thread = threading.Thread(target=self._run, name="lasttoken-engine", daemon=True)
        self._thread.start()

    @property
    def alive(self) -> bool:
        return self._accepting

    @property
    def open_requests(self) -> int:
        return len(self._open)

    def stats(self) -> EngineStats:
        return replace(self._stats)

    def submit(self, submission: Submission) -> None:
        with self._lock:
            if not self._accepting:
                raise Unavailable("The engine has stopped.")
            self._open.add(submission)
            self._inbox.put(partial(self._add, submission))

    def cancel(self, submission: Submission) -> None:
        if not submission.done.done():
            self._inbox.put(partial(self._end, submission, Cancelled("The request was cancelled.")))

    def forget_prefixes(self) -> None:
        """Takes effect before anything submitted after it."""
        self._inbox.put(self._scheduler.forget_prefixes)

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
                self._accepting = False
            for submission in list(self._open):
                self._resolve(submission, Unavailable("The engine has stopped."))

    def _read_inbox(self) -> bool:
        """Waits while there is nothing to compute. False once closed."""
        while not self._scheduler.groups or not self._inbox.empty():
            message = self._inbox.get()
            if message is None:
                return False
            message()
            del message  # or an idle engine would keep the last request alive
        return True

    def _add(self, submission: Submission) -> None:
        group = self._scheduler.add(submission.sequences, submission.bulk)
        self._groups[submission], self._submissions[group] = group, submission
        self._stats.prompt_tokens += sum(sequence.prompt_length for sequence in submission.sequences)
        self._update_gauges()

    def _step(self) -> None:
        step = self._scheduler.schedule()
        owners = {chunk.sequence: self._submissions[self._scheduler.running[chunk.sequence]] for chunk in step.chunks}
        known = sum(len(sequence.tokens) for sequence in owners)
        try:
            broken = record(step, self._runner.run(step))
        except Exception as error:
            self._recover(step, set(owners.values()), error)
            return
        self._count(step, sum(len(sequence.tokens) for sequence in owners) - known)

        for sequence, submission in owners.items():
            if submission.first_token_seconds is None and len(sequence.tokens) > sequence.prompt_length:
                submission.first_token_seconds = time.monotonic() - submission.submitted_at
            if sequence.satisfied and sequence not in broken:
                self._scheduler.finish(sequence)
                sequence.ended = True
        self._update_gauges()
        for sequence in broken:
            self._scheduler.forget_prefixes()
            self._end(owners[sequence], _non_finite(owners[sequence].sequences.index(sequence)))
        for submission in set(owners.values()) & self._groups.keys():
            if self._groups[submission].running or self._groups[submission].waiting:
                _notify(submission)
            else:
                self._end(submission, None)

    def _recover(self, step: Step, submissions: set[Submission], error: Exception) -> None:
        """Out of memory, the step is tried again at half the size. Any other fault fails the requests in it."""
        self._scheduler.take_back(step)
        tokens = sum(chunk.end - chunk.start for chunk in step.chunks)
        if isinstance(error, torch.OutOfMemoryError) and min(tokens, self._scheduler.max_tokens) > 1:
            self._scheduler.max_tokens = min(tokens, self._scheduler.max_tokens) // 2
            logger.warning("Out of memory; retrying with %d tokens a step", self._scheduler.max_tokens)
            return
        logger.error("A step failed", exc_info=error)
        for submission in submissions:
            self._end(submission, StepFailed(f"The model failed on this batch: {type(error).__name__}: {error}"))

    def _end(self, submission: Submission, error: LasttokenError | None) -> None:
        if group := self._groups.pop(submission, None):
            del self._submissions[group]
            self._scheduler.cancel(group)
            self._update_gauges()
            self._resolve(submission, error)

    def _resolve(self, submission: Submission, error: LasttokenError | None) -> None:
        with self._lock:
            self._open.discard(submission)
        submission.error = error
        submission.done.set_result(None)
        _notify(submission)

    def _count(self, step: Step, generated: int) -> None:
        stats = self._stats
        stats.steps += 1
        stats.batch_rows += len(step.chunks)
        stats.computed_tokens += sum(chunk.end - chunk.start for chunk in step.chunks)
        stats.generated_tokens += generated
        if stats.steps % _STEPS_BEFORE_REGROWTH == 0:
            self._scheduler.max_tokens = min(self._full_budget, 2 * self._scheduler.max_tokens)

    def _update_gauges(self) -> None:
        stats, scheduler = self._stats, self._scheduler
        stats.waiting = sum(len(group.waiting) for group in scheduler.groups)
        stats.running = len(scheduler.running)
        stats.kv_used_tokens = scheduler.used_tokens
        stats.cached_tokens = scheduler.cached_tokens
        stats.preemptions = scheduler.preemptions


def _non_finite(row: int) -> NonFiniteOutput:
    return NonFiniteOutput(f"inputs: the model gave a non-finite state or logits for row {row}; try a wider dtype")


def _notify(submission: Submission) -> None:
    if submission.on_progress:
        try:
            submission.on_progress()
        except Exception:
            logger.exception("A progress callback failed")
