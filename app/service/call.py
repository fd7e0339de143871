"""A request in flight."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from itertools import groupby, repeat
from statistics import fmean
from typing import Any

from ..engine.protocol import Engine, Event, Failure, NewToken, Readings, RowEnd
from ..verifier.pruning import NONE_FINISHED
from .planning import Plan
from .pruning import Referee
from .reply import build_reply
from .results import Delta, Row
from .rows import TokenDescriber, read_row
from .scoring import RowScores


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
        self._scores = [{name: RowScores(judge) for name, judge in plan.judges.items()} for _ in self._tokens]
        self._referees = list(map(self._referee, range(len(plan.inputs)))) if plan.pruning else []
        engine.submit(plan.engine_request, self._hear)

    @property
    def prompts(self) -> list[list[int]]:
        """The token ids of each input."""
        return [planned.prompt_ids for planned in self._plan.inputs]

    @property
    def warning(self) -> str | None:
        return self._plan.warning

    @property
    def ranks(self) -> bool:
        """Whether a verifier's scores say which row is best."""
        return self._plan.ranks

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
            if not (tokens := self._tokens[index][streamed : None if end else self._settled(index)]) and not end:
                continue
            described = self._describer(index).describe(tokens, end)
            last = described.pop() if end and tokens and (tokens[-1].last or end.reason == "pruned") else None
            scored = self._plan.parameters.token_scores
            scores = self._own_scores(index).running()[streamed:] if scored else repeat(None)
            each = zip(described, tokens, scores, strict=False)
            deltas += [Delta(index, token, new.text, score=score) for token, new, score in each]
            self._streamed[index] += len(described)
            if end:
                row = self._row(index)
                shown = sum(len(new.text) for new in self._tokens[index][: self._streamed.pop(index)])
                deltas.append(
                    Delta(index, last, row.text[shown:], row, row.token_scores[-1] if row.token_scores else None)
                )
        return deltas

    def _hear(self, events: Sequence[Event]) -> None:
        for event in events:
            match event:
                case NewToken():
                    self._tokens[event.row].append(event)
                    if self.first_token_seconds is None:
                        self.first_token_seconds = time.monotonic() - self._submitted_at
                case Readings():
                    for scores in self._scores[event.row].values():
                        if scores.judge.verifier.running:
                            scores.hear(event.values)
                case RowEnd() if self._referees:
                    self._referees[event.row // self._plan.parameters.drawn].hear(event)
                case RowEnd():
                    self._ends[event.row] = event
                case Failure():
                    self._error = event.error
        if self._referees and not self._error:
            self._prune({event.row for event in events if not isinstance(event, Failure)})
        if self._error or len(self._ends) == len(self._tokens):
            self._engine_is_done()
        if self._on_progress:
            self._on_progress()

    def _engine_is_done(self) -> None:
        self.done.set_result(None)

    def _own_scores(self, index: int) -> RowScores:
        return self._scores[index][self._plan.parameters.verifier or ""]

    def _settled(self, index: int) -> int | None:
        """How many of an open row's tokens may go out. Each waits for its score, and any may be a pruned row's last."""
        if not (self._plan.parameters.token_scores or self._referees):
            return None
        return max(0, min(self._own_scores(index).heard, len(self._tokens[index]) - 1))

    def _referee(self, place: int) -> Referee:
        plan, drawn = self._plan, self._plan.parameters.drawn
        assert plan.pruning
        scores = {row: self._own_scores(row) for row in range(place * drawn, (place + 1) * drawn)}
        rival = plan.extras.rivals[place] if plan.extras.rivals else NONE_FINISHED
        return Referee(plan.pruning, rival, scores, self._tokens, self._ends)

    def _prune(self, moved: set[int]) -> None:
        def final(row: int) -> float:
            return self._row(row).final_score or 0.0

        places = {row // self._plan.parameters.drawn for row in moved}
        if rows := [row for place in places for row in self._referees[place].behind(final)]:
            self._engine.prune(self._plan.engine_request, rows)

    def _describer(self, index: int) -> TokenDescriber:
        if index not in self._describers:
            self._describers[index] = TokenDescriber(self._plan, index)
        return self._describers[index]

    def _merit(self, index: int) -> tuple[float, ...]:
        """By the verifier's score, or with none that ranks by the mean logprob."""
        if self._plan.ranks:
            return self._row(index).merit
        return (fmean([new.logprob.logprob for new in self._tokens[index] if new.logprob] or [0]),)

    def _likelihood(self, index: int) -> float:
        return sum(scored.logprob for scored in self._ends[index].prompt_logprobs)

    def _raise_failure(self) -> None:
        if self._error:
            raise self._error

    def _row(self, index: int) -> Row:
        if index not in self._rows:
            self._rows[index] = read_row(self._plan, self._tokens[index], self._ends[index], self._scores[index])
        return self._rows[index]
