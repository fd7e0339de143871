"""One request to the engine, in flight."""

import logging
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import replace

from ..answer.pruning import NONE_FINISHED
from ..core.errors import Cancelled, LasttokenError
from ..engine.protocol import Engine, Event, Failure, NewToken, Readings, Request, RowEnd
from .limits import bytes_per_token
from .planning import PlannedInput, RequestPlan
from .referee import Referee
from .results import Row
from .rows import EndedRow, read_row
from .scoring import RowScores

logger = logging.getLogger(__name__)


class EngineRun:
    """Gathers the engine's events on the engine's thread. All decoding and copying happens on the reader's."""

    def __init__(
        self,
        plan: RequestPlan,
        inputs: Sequence[PlannedInput],
        engine: Engine,
        on_news: Callable[["EngineRun"], None],
        rivals: Sequence[float] = (),
    ) -> None:
        """`rivals` are for pruning: each input's best score before this run."""
        self.plan, self.inputs = plan, inputs
        self.n = n = 1 if plan.parameters.decides else plan.parameters.drawn
        self.tokens: list[list[NewToken]] = [[] for _ in range(len(inputs) * n)]
        self.ends: dict[int, RowEnd] = {}
        self.scores = [{name: RowScores(seat) for name, seat in plan.seats.items()} for _ in self.tokens]
        self.complete: deque[int] = deque()
        """The items whose rows have all ended, for the reader to take."""
        self.error: Exception | None = None
        self.first_token_at: float | None = None
        self._engine, self._on_news = engine, on_news
        prompts, request = tuple(planned.prompt for planned in inputs), plan.request
        self._request = Request(prompts, n, request.priority == "bulk", request.stream and not plan.parameters.decides)
        self._indices: dict[int, list[int]] = {}
        for index in range(len(self.tokens)):
            self._indices.setdefault(inputs[index // n].item, []).append(index)
        self._ended = Counter[int]()
        self._rows: dict[int, Row] = {}
        self._reading, self._is_released = threading.RLock(), False
        self._token_bytes = bytes_per_token(plan)
        self._referees = [
            Referee(
                plan.pruning,
                rivals[place] if rivals else NONE_FINISHED,
                {row: self.own_scores(row) for row in range(place * n, (place + 1) * n)},
                self.tokens,
                self.ends,
                self._end,
            )
            for place in range(len(inputs))
            if plan.pruning
        ]

    def start(self) -> None:
        self._engine.submit(self._request, self._hear)

    def cancel(self) -> None:
        self._engine.cancel(self._request)

    @property
    def is_over(self) -> bool:
        return self.error is not None or len(self.ends) == len(self.tokens)

    def indices(self, item: int) -> list[int]:
        """The rows of one of the request's inputs. Of a supplied answer's spellings, only the likeliest is one."""
        indices = self._indices[item]
        if self.plan.parameters.generates:
            return indices
        return [max(indices, key=lambda index: sum(each.logprob for each in self.ends[index].prompt_logprobs))]

    def ended(self, index: int) -> EndedRow:
        return EndedRow(self.inputs[index // self.n], self.tokens[index], self.ends[index])

    def row(self, index: int) -> Row:
        """Of one that has ended."""
        with self._reading:
            if self._is_released:
                raise Cancelled("The request was cancelled.")
            if index not in self._rows:
                self._rows[index] = read_row(self.plan, self.ended(index), self.scores[index])
                if not self.plan.parameters.decides:
                    self._drop_states(index)
            return self._rows[index]

    def release(self) -> None:
        """Frees what is large now, whoever still refers to this."""
        with self._reading:
            self._is_released, self._rows = True, {}
            for index, end in list(self.ends.items()):
                self.ends[index] = replace(end, states={}, mean=None, prompt_logprobs=())
            for planned in self.inputs:
                planned.described = []
            if self.is_over:
                self.tokens = [[] for _ in self.tokens]

    def forget(self, item: int) -> None:
        """Once a decision has taken what it needs of an item's rows."""
        for index in self._indices[item]:
            self._drop_states(index)
            self._rows.pop(index, None)

    def _drop_states(self, index: int) -> None:
        self.ends[index] = replace(self.ends[index], states={}, mean=None)

    def own_scores(self, index: int) -> RowScores:
        return self.scores[index][self.plan.parameters.verifier or ""]

    def _hear(self, events: Sequence[Event]) -> None:
        if self.error:
            return
        try:
            self._take(events)
        except Exception as error:
            if not isinstance(error, LasttokenError):
                logger.exception("A request failed while its rows were gathered")
            self.error = error
            self.cancel()
        self._on_news(self)
        if self.is_over:  # with no circle of references left, the states are freed with the call
            self._on_news, self._referees = lambda _: None, []

    def _take(self, events: Sequence[Event]) -> None:
        if new := sum(isinstance(event, NewToken) for event in events):
            self.plan.share.grow(new * self._token_bytes)
        for event in events:
            match event:
                case NewToken():
                    self.tokens[event.row].append(event)
                    self.first_token_at = self.first_token_at or time.monotonic()
                case Readings():
                    for scores in self.scores[event.row].values():
                        if scores.seat.verifier.running:
                            scores.hear(event.values)
                case RowEnd() if self._referees:
                    self._referees[event.row // self.n].hear(event)
                case RowEnd():
                    self._end(event)
                case Failure():
                    self.error = event.error
                    return
        places = {event.row // self.n for event in events if self._referees and not isinstance(event, Failure)}
        if rows := [row for place in places for row in self._referees[place].behind(self._final_score)]:
            self._engine.prune(self._request, rows)

    def _end(self, end: RowEnd) -> None:
        self.ends[end.row], item = end, self.inputs[end.row // self.n].item
        self._ended[item] += 1
        if self._ended[item] == len(self._indices[item]):
            self.complete.append(item)

    def _final_score(self, index: int) -> float:
        return self.row(index).final_score or 0.0
