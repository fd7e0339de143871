"""A request in answer or check mode, in flight. Each question has a `Decider`, and goes on when its own row ends."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from ..answer.candidate import Candidate
from ..answer.decider import Decider, Decision
from ..checking.head import Marked
from ..checking.reading import Reading
from ..core.errors import Cancelled
from ..engine.protocol import ByLayer
from ..model.reasoning import answer_of
from ..review.traffic import RecordedAnswer, new_answer_id
from ..upstream.client import Reply, Upstream
from .call import Call, Outlets
from .limits import CHECKED_AT_ONCE, token_state_bytes
from .planning import PlannedInput, RequestPlan
from .results import Delta, Row, Ruling
from .rows import EndedRow
from .run import EngineRun
from .terms import Terms

_DRAW_STRIDE = 0xD1B54A32D192ED03
# Reading rows and pooling answers are too slow for the engine's thread, and for the upstreams'.
_workers = ThreadPoolExecutor(thread_name_prefix="deciding")


@dataclass(frozen=True)
class _Drawn:
    row: Row
    states: ByLayer  # those that the verifier read
    within_cap: str  # the start of its text that the caller's cap allows
    spans: list[Marked] = field(default_factory=list)


class DecidingCall(Call):
    """A question's row is its best candidate, with the `decision` on it.

    `fallback` is asked after an abstention. In check mode `checked` writes the answers, and `replan` takes them in.
    """

    def __init__(
        self,
        plan: RequestPlan,
        outlets: Outlets,
        terms: Terms,
        fallback: Upstream | None = None,
        checked: tuple[Upstream, Callable[[list[str]], RequestPlan]] | None = None,
    ) -> None:
        super().__init__(plan, outlets)
        self._terms, self._fallback, self._checked = terms, fallback, checked
        # Under the caller's own names where it has them, since some models take only one of OpenAI's two.
        self._fallback_caps = plan.extras.upstream_options or ({} if terms.cap is None else {"max_tokens": terms.cap})
        self._deciders = [Decider(terms.policy, terms.threshold) for _ in terms.questions]
        self._drawn: list[list[_Drawn]] = [[] for _ in terms.questions]
        self._decided: dict[int, Row] = {}
        self._records: list[RecordedAnswer] = []
        self._written: dict[int, Reply] = {}  # by the checked upstream
        self._awaited: dict[int, Future[Reply]] = {}
        self._generated, self._sent = 0, False
        self._tasks: deque[Callable[[], None]] = deque()
        self._is_working = False
        self._wanting: deque[int] = deque()  # the questions that need another answer
        self._reading: dict[int, int] = {}  # the bytes of token states, for each answer that is being checked

    def start(self) -> None:
        self._later(self._begin)

    @property
    def generated_tokens(self) -> int:
        return self._generated

    def rows(self) -> list[Row]:
        self.done.result()
        decided = self._decided
        self._raise_failure()
        return [decided[item] for item in range(len(self._deciders))]

    def release(self) -> None:
        self.cancel()
        self._error = self._error or Cancelled("The request was cancelled.")
        self._decided, self._records, self._drawn = {}, [], [[] for _ in self._drawn]
        super().release()

    def deltas(self) -> list[Delta]:
        """Nothing until the end, since any sample may be outvoted."""
        if self._sent or not self.done.done():
            return []
        self._sent = True
        return [Delta(index, None, row.text, row) for index, row in enumerate(self.rows())]

    def finish(self, error: Exception | None = None) -> None:
        super().finish(error)
        for future in list(self._awaited.values()):
            future.cancel()

    def _later(self, task: Callable[[], None]) -> None:
        """A call's tasks run one at a time, so they share its state with no lock."""
        with self._lock:
            if self._is_over:
                return
            self._tasks.append(task)
            was_working, self._is_working = self._is_working, True
        if not was_working:
            _workers.submit(self._work)

    def _work(self) -> None:
        try:
            while True:
                with self._lock:
                    tasks, self._tasks = self._tasks, deque()
                    if self._is_over or not tasks:
                        self._is_working = False
                        return
                for task in tasks:
                    task()
                self._draw()
                if len(self._decided) == len(self._deciders) and not (self._awaited or self._is_over):
                    assert self._outlets.record
                    for record in self._records:
                        self._outlets.record(record)
                    self.finish()
        except Exception as error:
            self.finish(error)

    def _begin(self) -> None:
        items = range(len(self._deciders))
        if not self._checked:
            self._wanting += items
            return
        for item in items:
            self._ask(self._checked[0], item, self._take_written, self._plan.extras.upstream_options)

    def _draw(self) -> None:
        """Those that are ready together share a request to the engine, and each goes on when its own row ends."""
        inputs: list[PlannedInput] = []
        while self._wanting:
            own = self._plan.by_item[self._wanting[0]]
            if self._plan.reads_tokens:
                size = sum(token_state_bytes(planned, self._plan.facts.width) for planned in own)
                if self._reading and sum(self._reading.values()) + size > CHECKED_AT_ONCE:
                    break
                self._reading[self._wanting[0]] = size
            inputs += map(self._next_draw, own)
            self._wanting.popleft()
        if inputs:
            rivals = [self._deciders[planned.item].best_score for planned in inputs]
            self._launch(EngineRun(self._plan, inputs, self._outlets.engine, self._hear, rivals))

    def _next_draw(self, planned: PlannedInput) -> PlannedInput:
        """A seeded question gets the same answers whatever else is asked."""
        prompt, decider = planned.prompt, self._deciders[planned.item]
        if prompt.seed is not None:
            prompt = replace(prompt, seed=(prompt.seed + len(decider.candidates) * _DRAW_STRIDE) % 2**64)
        if decider.wants_greedy:
            prompt = replace(prompt, sampling=replace(prompt.sampling, temperature=0))
        return replace(planned, prompt=prompt)

    def _hear(self, run: EngineRun) -> None:
        self._first_token_at = self._first_token_at or run.first_token_at
        if run.error:
            self.finish(run.error)
        elif run.complete:
            self._later(partial(self._take_rows, run))

    def _take_rows(self, run: EngineRun) -> None:
        while run.complete and not self._is_over:
            item = run.complete.popleft()
            (index,) = run.indices(item)
            ended, decider = run.ended(index), self._deciders[item]
            candidate, drawn = self._read(item, ended, run.row(index))
            run.forget(item)
            self._reading.pop(item, None)
            self._generated += len(ended.tokens)
            self._drawn[item].append(drawn)
            if decision := decider.add(candidate):
                self._decide(item, decision)
            else:
                self._wanting.append(item)
        if run.is_over:
            with self._lock:
                self._runs.discard(run)

    def _read(self, item: int, ended: EndedRow, row: Row) -> tuple[Candidate, _Drawn]:
        plan, verifier, cap = self._plan, self._terms.verifier, self._terms.cap
        at_position = ended.states_at(verifier.position)
        states = {layer: at_position[plan.deciding_layers[layer]] for layer in verifier.layers}
        logprobs = ended.logprobs
        if plan.reads_tokens:
            assert row.token_ends is not None
            positions, layers = ended.positions(1), plan.deciding_layers
            along = {layer: ended.states_along(positions, layers[layer], plan.facts.width) for layer in verifier.layers}
            candidate, spans = verifier.checked(
                Reading(row.text, self._terms.questions[item], row.token_ends, logprobs, along)
            )
            row.score, row.unfamiliar = candidate.score, None if row.unfamiliar is None else int(candidate.unfamiliar)
            return candidate, _Drawn(row, states, row.text, spans)
        candidate = verifier.candidate(
            self._terms.questions[item],
            self._deciders[item].candidates,
            text=answer_of(row.text, row.answer_start),
            score=row.final_score,
            logprob=sum(logprobs),
            tokens=len(logprobs),
            states=states,
            prompt_state=ended.states_at("prompt")[plan.deciding_layers[-1]] if verifier.promise else None,
        )
        is_over_cap = cap is not None and len(ended.tokens) > cap
        return candidate, _Drawn(
            row, states, "".join(new.text for new in ended.tokens[:cap]) if is_over_cap else row.text
        )

    def _decide(self, item: int, decision: Decision) -> None:
        terms, drawn = self._terms, self._drawn[item]
        best = drawn[decision.leader]
        row, reason = best.row, decision.reason
        whole, answer = (answer_of(text, row.answer_start) for text in (row.text, best.within_cap))
        if item in self._written and self._written[item].cut_off:
            reason = "cut_off"
        elif not whole and (not reason or item in self._written):
            reason = "cut_off" if row.answer_start else "declined"
        row.answer_id = new_answer_id()
        self._records.append(self._record(item, replace(decision, reason=reason), row.answer_id, whole))
        reason = "withdrawn" if terms.is_withdrawn else reason or (None if answer else "cut_off")
        row.decision = Ruling(
            answer=None if reason else answer,
            accepted=int(not reason),
            confidence=decision.confidence,
            reason=reason,
            local_reason=reason,
            spans=best.spans,
            samples=decision.samples,
            tokens_spent=decision.tokens,
            answered_by=self._checked[0].name if self._checked else "local",
            answer_id=row.answer_id,
            cut=reason == "cut_off" or (not reason and answer != whole),
        )
        if answer != whole and not reason:
            row.finish_reason = "length"
        self._decided[item] = row
        drawn.clear()
        if reason and self._fallback:
            options = self._fallback_caps | {"response_format": self._plan.parameters.response_format}
            self._ask(self._fallback, item, self._take_fallback, options)

    def _record(self, item: int, decision: Decision, answer_id: str, answer: str) -> RecordedAnswer:
        terms, drawn, candidates = self._terms, self._drawn[item], self._deciders[item].candidates
        return RecordedAnswer(
            answer_id,
            self._plan.parameters.mode,
            terms.bare_inputs[item],
            None if decision.confidence is None else answer,
            verifier=self._plan.parameters.verifier,
            version=terms.verifier.version,
            digest=terms.verifier.digest,
            accuracy=self._plan.parameters.accuracy,
            confidence=decision.confidence,
            reason=decision.reason or ("withdrawn" if terms.is_withdrawn else None),
            unfamiliar=candidates[decision.leader].unfamiliar,
            as_calibrated=terms.as_calibrated,
            candidates=[
                {"text": own.row.text, "score": each.score, "logprob": each.logprob, "tokens": each.tokens}
                for own, each in zip(drawn, candidates, strict=True)
            ],
            states={layer: np.stack([each.states[layer] for each in drawn]) for layer in drawn[0].states},
        )

    def _ask(self, upstream: Upstream, item: int, take: Callable[[int], None], options: dict[str, Any]) -> None:
        if "json_schema" in (shape := options.get("response_format") or {}):  # OpenAI demands a name
            options = options | {"response_format": shape | {"json_schema": shape["json_schema"] | {"name": "answer"}}}
        future = self._awaited[item] = upstream.submit(self._terms.messages(item), **options)
        future.add_done_callback(lambda _: self._later(partial(take, item)))
        if self._is_over:
            future.cancel()

    def _take_written(self, item: int) -> None:
        assert self._checked
        self._written[item] = self._awaited.pop(item).result()
        self._plan.share.grow(4 * len(self._written[item].text))
        self._generated += self._written[item].completion_tokens
        if not self._awaited:
            items = range(len(self._deciders))
            self._plan = self._checked[1]([answer_of(self._written[each].text) for each in items])
            self._wanting += items

    def _take_fallback(self, item: int) -> None:
        future, row = self._awaited.pop(item), self._decided[item]
        assert self._fallback and row.decision
        if error := future.exception():
            self._plan.warn(f"{error}, so the abstention stands.")
            return
        reply = future.result()
        answer = answer_of(reply.text)
        if not answer or (reply.cut_off and not self._fallback_caps):
            self._plan.warn(f"The upstream {self._fallback.name} gave no whole answer, so the abstention stands.")
            return
        self._plan.share.grow(4 * len(answer))
        row.decision = replace(
            row.decision, answer=answer, reason=None, answered_by=self._fallback.name, cut=reply.cut_off
        )
