"""A request in answer mode, in flight: rounds of one more sample for each question that is still open."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from ..answer.policy import Candidate, Standing, vote
from ..engine.protocol import Engine
from ..grading.forms import after_reasoning
from ..verifier.pruning import NONE_FINISHED
from .asking import Asking
from .call import Call
from .planning import Plan
from .results import Decision, Delta, Row

# Scoring a round and planning the next are too slow for the engine's thread.
_between_rounds = ThreadPoolExecutor(thread_name_prefix="answering")


class AnswerCall(Call):
    """It is its own first round. A question's row is its best candidate, with the `decision` on it."""

    def __init__(
        self,
        asking: Asking,
        plan: Callable[[int, list[int], tuple[float, ...]], Plan],
        engine: Engine,
        identity: dict[str, str],
        on_progress: Callable[[], None] | None,
    ) -> None:
        self._asking = asking
        self._plan_round = plan
        self._open = list(range(len(asking.whole.items)))
        self._drawn: list[list[tuple[Row, Candidate]]] = [[] for _ in self._open]
        self._decided: dict[int, Row] = {}
        self._round: Call | None = None  # the latest after the first
        self._later_tokens = 0
        self._cancelled = self._sent = False
        super().__init__(plan(0, self._open, ()), engine, identity, on_progress)

    @property
    def generated_tokens(self) -> int:
        return super().generated_tokens + self._later_tokens

    def cancel(self) -> None:
        self._cancelled = True
        super().cancel()
        if self._round:
            self._round.cancel()

    def rows(self) -> list[Row]:
        self.done.result()
        self._raise_failure()
        return [self._decided[question] for question in range(len(self._drawn))]

    def reply(self, arrays: bool = False) -> dict[str, Any]:
        decisions = [vars(row.decision) for row in self.rows()]
        reply = {name: [each[name] for each in decisions] for name in decisions[0]} | super().reply(arrays)
        if self._asking.is_one_string:  # a client that reads only this must not take a withheld candidate for an answer
            reply["generated_text"] = reply["answer"][0] or ""
        return reply

    def deltas(self) -> list[Delta]:
        """Nothing until the end, since any sample may be outvoted."""
        if self._sent or not self.done.done():
            return []
        self._sent = True
        return [Delta(index, None, row.text, row) for index, row in enumerate(self.rows())]

    def _engine_is_done(self) -> None:
        _between_rounds.submit(self._advance)

    def _advance(self) -> None:
        try:
            self._raise_failure()
            self._take(self._round.rows() if self._round else list(map(self._row, self._open)))
            if self._open:
                plan = self._plan_round(len(self._drawn[self._open[0]]), self._open, tuple(map(self._best, self._open)))
                self._round = started = Call(plan, self._engine, self._identity, None)
                if self._cancelled:
                    started.cancel()
                started.done.add_done_callback(lambda _: self._engine_is_done())
                return
        except Exception as error:
            self._error = error
        self.done.set_result(None)
        if self._on_progress:
            self._on_progress()

    def _best(self, question: int) -> float:
        return max((each.score for _, each in self._drawn[question] if each.score is not None), default=NONE_FINISHED)

    def _take(self, rows: list[Row]) -> None:
        self._later_tokens += self._round.generated_tokens if self._round else 0
        for question, row in zip(self._open, rows, strict=True):
            form, logprob = self._asking.recipe.form(row.text), sum(row.logprobs or ())
            drawn = self._drawn[question]
            drawn.append((row, Candidate(form, row.final_score, logprob, row.n_tokens, bool(row.unfamiliar))))
            standing = vote([candidate for _, candidate in drawn], row.promise)
            if self._asking.policy.is_done(standing):
                self._decided[question] = self._decide(drawn, standing)
                drawn.clear()
        self._open = [question for question in self._open if question not in self._decided]

    def _decide(self, drawn: list[tuple[Row, Candidate]], standing: Standing) -> Row:
        (best, candidate), threshold = drawn[standing.leader], self._asking.threshold
        confidence = self._asking.policy.confidence(standing)
        given = confidence is not None and (threshold is None or (confidence >= threshold and not candidate.unfamiliar))
        answer = after_reasoning(best.text).strip() if given else None
        return replace(best, decision=Decision(answer, confidence, len(drawn), sum(row.n_tokens for row, _ in drawn)))
