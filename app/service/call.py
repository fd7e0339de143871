"""A request in flight."""

import threading
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import repeat
from statistics import fmean
from typing import Any

from ..core.errors import Cancelled
from ..engine.protocol import Engine
from ..model.reasoning import answer_of
from ..review.traffic import RecordedAnswer, new_answer_id
from .planning import RequestPlan
from .reply import build_reply
from .results import Delta, Row
from .rows import TokenDescriber
from .run import EngineRun


@dataclass(frozen=True)
class Outlets:
    """What a call works with."""

    engine: Engine
    identity: dict[str, str]  # the model's, for the reply
    record: Callable[[RecordedAnswer], None] | None  # the sink, which never blocks
    on_progress: Callable[[], None] | None


class Call(ABC):
    """It holds its share of the budget until `release`."""

    def __init__(self, plan: RequestPlan, outlets: Outlets) -> None:
        self.done: Future[None] = Future()
        """Set when the request ends, fails or is cancelled."""
        self.done.set_running_or_notify_cancel()  # a running future cannot be cancelled behind the engine's back
        self._plan, self._outlets = plan, outlets
        self._submitted_at = time.monotonic()
        self._lock = threading.Lock()
        self._runs: set[EngineRun] = set()
        self._first_token_at: float | None = None
        self._is_over = False
        self._error: Exception | None = None
        weakref.finalize(self, plan.share.abandon).atexit = False

    @abstractmethod
    def start(self) -> None:
        """Called once the budget has room. It does not block, and a failure becomes the call's."""

    @abstractmethod
    def rows(self) -> list[Row]:
        """Waits for the end, and raises what went wrong."""

    @abstractmethod
    def deltas(self) -> list[Delta]:
        """What is new since the last time."""

    @property
    @abstractmethod
    def generated_tokens(self) -> int:
        """In all rows, those that were not picked too."""

    @property
    def first_token_seconds(self) -> float | None:
        return self._first_token_at and self._first_token_at - self._submitted_at

    @property
    def held_bytes(self) -> int:
        return self._plan.share.size

    @property
    def prompts(self) -> list[list[int]]:
        """The token ids of each input."""
        return [planned[0].prompt_ids for planned in self._plan.by_item]

    @property
    def warning(self) -> str | None:
        return self._plan.warning

    @property
    def ranks(self) -> bool:
        """Whether a verifier's scores say which row is best."""
        return self._plan.ranks

    def reply(self, arrays: bool = False) -> dict[str, Any]:
        """With `arrays`, float vectors stay numpy rows, for an encoder that takes them."""
        rows = self.rows()
        return build_reply(self._plan, rows, arrays) | self._outlets.identity

    def cancel(self) -> None:
        """Does nothing to a call that has ended."""
        self.finish(Cancelled("The request was cancelled."))

    def release(self) -> None:
        """Once the reply has been read, or its caller has left."""
        self.cancel()
        self._plan.share.close()

    def finish(self, error: Exception | None = None) -> None:
        """The first time counts."""
        with self._lock:
            if self._is_over:
                return
            self._is_over, self._error = True, error
            runs, self._runs = self._runs, set()
        for run in runs if error else ():
            run.cancel()
        self.done.set_result(None)
        self._progress()

    def _launch(self, run: EngineRun) -> None:
        with self._lock:
            if self._is_over:
                return
            self._runs.add(run)
        try:
            run.start()
        except Exception as error:
            self.finish(error)
        if self._error:  # it may have been cancelled before the engine knew of this run
            run.cancel()

    def _progress(self) -> None:
        if self._outlets.on_progress:
            self._outlets.on_progress()

    def _raise_failure(self) -> None:
        if self._error:
            raise self._error


class PlainCall(Call):
    """In generate or embed mode: one run."""

    def __init__(self, plan: RequestPlan, outlets: Outlets) -> None:
        super().__init__(plan, outlets)
        self._run = EngineRun(plan, plan.inputs, outlets.engine, self._hear)
        self._streamed = dict.fromkeys(range(len(self._run.tokens)), 0)  # tokens handed out, for each open row
        self._describers: dict[int, TokenDescriber] = {}

    def start(self) -> None:
        self._launch(self._run)

    @property
    def generated_tokens(self) -> int:
        return sum(map(len, self._run.tokens))

    def release(self) -> None:
        self.cancel()
        self._run.release()
        super().release()

    def rows(self) -> list[Row]:
        self.done.result()
        self._raise_failure()
        parameters, rows = self._plan.parameters, list[Row]()
        for item in range(len(self._plan.request.items)):
            indices = self._run.indices(item)
            if parameters.drawn > parameters.n:
                indices = sorted(indices, key=self._merit, reverse=True)[: parameters.n]
            rows += map(self._given, indices)
        return rows

    def deltas(self) -> list[Delta]:
        """A row's last token waits for the row's end, and comes with it."""
        self._raise_failure()
        run, deltas = self._run, []
        for index, streamed in list(self._streamed.items()):
            end = run.ends.get(index)  # first: the tokens are complete once the row has ended
            if not (tokens := run.tokens[index][streamed : None if end else self._settled(index)]) and not end:
                continue
            if index not in self._describers:
                self._describers[index] = TokenDescriber(self._plan, run.inputs[index // run.n])
            described = self._describers[index].describe(tokens, end)
            last = described.pop() if end and tokens and (tokens[-1].last or end.reason == "pruned") else None
            scored = self._plan.parameters.token_scores
            scores = run.own_scores(index).running()[streamed:] if scored else repeat(None)
            each = zip(described, tokens, scores, strict=False)
            deltas += [Delta(index, token, new.text, score=score) for token, new, score in each]
            self._streamed[index] += len(described)
            if end:
                row = self._given(index)
                shown = sum(len(new.text) for new in run.tokens[index][: self._streamed.pop(index)])
                deltas.append(
                    Delta(index, last, row.text[shown:], row, row.token_scores[-1] if row.token_scores else None)
                )
        return deltas

    def _hear(self, run: EngineRun) -> None:
        self._first_token_at = run.first_token_at
        if run.is_over:
            self.finish(run.error)
        else:
            self._progress()

    def _given(self, index: int) -> Row:
        """A row that goes to the caller, and so to the sink."""
        row = self._run.row(index)
        if self._outlets.record and row.answer_id is None:
            row.answer_id = new_answer_id()
            if (asked := self._plan.asked.as_given(self._run.inputs[index // self._run.n].item)) is not None:
                answer = None if row.hit_cap else answer_of(row.text, row.answer_start)
                self._outlets.record(RecordedAnswer(row.answer_id, "generate", asked, answer))
        return row

    def _settled(self, index: int) -> int | None:
        """How many of an open row's tokens may go out. Each waits for its score, and any may be a pruned row's last."""
        if not (self._plan.parameters.token_scores or self._plan.pruning):
            return None
        return max(0, min(self._run.own_scores(index).heard, len(self._run.tokens[index]) - 1))

    def _merit(self, index: int) -> tuple[float, ...]:
        """By the verifier's score, or with none that ranks by the mean logprob."""
        if self._plan.ranks:
            return self._run.row(index).merit
        return (fmean([new.logprob.logprob for new in self._run.tokens[index] if new.logprob] or [0]),)
