"""A request in flight."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from itertools import groupby
from math import inf
from statistics import fmean
from typing import Any

from ..engine.protocol import Engine, Event, Failure, NewToken, RowEnd
from .planning import Plan
from .reply import build_reply
from .results import Delta, Row
from .rows import TokenDescriber, read_row


class Call:
    """Gathers the engine's events. All decoding and copying happens on the reader's thread."""

    def __init__(
        self, plan: Plan, engine: Engine, identity: dict[str, str], on_progress: Callable[[], None] | None
    ) -> None:
        self.done: Future[None] = Future()
        """Set when the request ends, fails or is cancelled."""
        self.done.set_running_or_notify_cancel()  # a running future cannot be cancelled behind the engine's back
        self.first_token_seconds: float | None = None
        self._plan = plan
        self._engine = engine
        self._identity = identity
        self._on_progress = on_progress
        self._submitted_at = time.monotonic()
        self._tokens: list[list[NewToken]] = [[] for _ in range(len(plan.inputs) * plan.parameters.drawn)]
        self._ends: dict[int, RowEnd] = {}
        self._error: Exception | None = None
        self._rows: dict[int, Row] = {}
        self._streamed = dict.fromkeys(range(len(self._tokens)), 0)  # tokens handed out, for each unfinished row
        self._describers: dict[int, TokenDescriber] = {}
        engine.submit(plan.engine_request, self._hear)

    @property
    def prompts(self) -> list[list[int]]:
        """The token ids of each input."""
        return [planned.prompt_ids for planned in self._plan.inputs]

    @property
    def warning(self) -> str | None:
        return self._plan.warning

    @property
    def generated_tokens(self) -> int:
        """In all rows, those that `best_of` left out too."""
        return sum(map(len, self._tokens))

    def cancel(self) -> None:
        self._engine.cancel(self._plan.engine_request)

    def rows(self) -> list[Row]:
        self.done.result()
        self._raise_failure()
        n, drawn, indices = self._plan.parameters.n, self._plan.parameters.drawn, range(len(self._tokens))
        if len(self._plan.inputs) > len(self._plan.request.items):
            spellings = groupby(indices, lambda index: self._plan.inputs[index].item)
            return [self._row(max(group, key=self._likelihood)) for _, group in spellings]
        if drawn == n:
            return list(map(self._row, indices))
        ranked = (sorted(indices[first : first + drawn], key=self._merit, reverse=True) for first in indices[::drawn])
        return [self._row(index) for group in ranked for index in group[:n]]

    def reply(self, arrays: bool = False) -> dict[str, Any]:
        """With `arrays`, float vectors stay numpy rows, for an encoder that takes them."""
        return build_reply(self._plan, self.rows(), arrays) | self._identity

    def deltas(self) -> list[Delta]:
        """What is new since the last call. A row's last token waits for the row's end, and comes with it."""
        self._raise_failure()
        deltas = []
        for index, streamed in list(self._streamed.items()):
            end = self._ends.get(index)  # first: the tokens are complete once the row has ended
            if not (tokens := self._tokens[index][streamed:]) and not end:
                continue
            described = self._describer(index).describe(tokens, end)
            last = described.pop() if end and tokens and tokens[-1].last else None
            deltas += [Delta(index, token, new.text) for token, new in zip(described, tokens, strict=False)]
            self._streamed[index] += len(described)
            if end:
                row = self._row(index)
                shown = sum(len(new.text) for new in self._tokens[index][: self._streamed.pop(index)])
                deltas.append(Delta(index, last, row.text[shown:], row))
        return deltas

    def _hear(self, events: Sequence[Event]) -> None:
        for event in events:
            match event:
                case NewToken():
                    self._tokens[event.row].append(event)
                    if self.first_token_seconds is None:
                        self.first_token_seconds = time.monotonic() - self._submitted_at
                case RowEnd():
                    self._ends[event.row] = event
                case Failure():
                    self._error = event.error
        if self._error or len(self._ends) == len(self._tokens):
            self._engine_is_done()
        if self._on_progress:
            self._on_progress()

    def _engine_is_done(self) -> None:
        self.done.set_result(None)

    def _describer(self, index: int) -> TokenDescriber:
        if index not in self._describers:
            self._describers[index] = TokenDescriber(self._plan, index)
        return self._describers[index]

    def _merit(self, index: int) -> float:
        """The verifier's score, which a cut-off row lacks, or with no verifier the mean logprob."""
        if self._plan.verifier:
            return -inf if (score := self._row(index).score) is None else score
        return fmean([new.logprob.logprob for new in self._tokens[index] if new.logprob] or [0])

    def _likelihood(self, index: int) -> float:
        return sum(scored.logprob for scored in self._ends[index].prompt_logprobs)

    def _raise_failure(self) -> None:
        if self._error:
            raise self._error

    def _row(self, index: int) -> Row:
        if index not in self._rows:
            self._rows[index] = read_row(self._plan, self._tokens[index], self._ends[index])
        return self._rows[index]
