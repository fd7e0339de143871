"""A request in flight."""

from concurrent.futures import Future
from typing import Any

from ..engine.local.core import Engine, Submission
from ..engine.local.sequence import TokenLogprob
from .planning import Plan, PlannedRow
from .reply import build_reply, verifier_warning
from .results import Delta, Row, Token


class Call:
    """Reads the sequences that the engine fills. All decoding and copying happens on the reader's thread."""

    def __init__(self, plan: Plan, submission: Submission, engine: Engine, identity: dict[str, str]) -> None:
        self._plan = plan
        self._submission = submission
        self._engine = engine
        self._identity = identity
        self._rows: dict[int, Row] = {}
        self._streamed = dict.fromkeys(range(len(plan.rows)), 0)  # tokens handed out, for each unfinished row

    @property
    def done(self) -> Future[None]:
        """Set when the request ends, fails or is cancelled."""
        return self._submission.done

    @property
    def first_token_seconds(self) -> float | None:
        return self._submission.first_token_seconds

    @property
    def prompts(self) -> list[list[int]]:
        """The token ids of each input."""
        return [row.sequence.tokens[: row.prompt_length] for row in self._plan.rows[:: self._plan.parameters.n]]

    @property
    def warning(self) -> str | None:
        return verifier_warning(self._plan)

    def cancel(self) -> None:
        self._engine.cancel(self._submission)

    def rows(self) -> list[Row]:
        self.done.result()
        self._raise_failure()
        return [self._row(index) for index in range(len(self._plan.rows))]

    def reply(self, arrays: bool = False) -> dict[str, Any]:
        """With `arrays`, float vectors stay numpy rows, for an encoder that takes them."""
        return build_reply(self._plan, self.rows(), arrays) | self._identity

    def deltas(self) -> list[Delta]:
        """What is new since the last call. Nothing is buffered in between, so a slow reader costs no memory."""
        self._raise_failure()
        deltas = []
        for index, streamed in list(self._streamed.items()):
            planned = self._plan.rows[index]
            sequence = planned.sequence
            ended, shown = sequence.ended, sequence.shown  # in this order: `shown` is final once it has ended
            if answer := sequence.answer:
                for count in range(streamed, shown):
                    text = answer.text[answer.released[count - 1] if count else 0 : answer.released[count]]
                    deltas.append(Delta(index, self._token(planned, planned.prompt_length + count), text))
            self._streamed[index] = shown
            if ended:
                row = self._row(index)
                last = self._token(planned, len(sequence.tokens) - 1) if row.token_ids else None
                deltas.append(
                    Delta(index, last, row.text[answer.released[shown - 1] if answer and shown else 0 :], row)
                )
                del self._streamed[index]
        return deltas

    def _raise_failure(self) -> None:
        if self._submission.error:
            raise self._submission.error

    def _row(self, index: int) -> Row:
        if index not in self._rows:
            self._rows[index] = self._read(self._plan.rows[index])
        return self._rows[index]

    def _read(self, planned: PlannedRow) -> Row:
        plan, sequence, parameters = self._plan, planned.sequence, self._plan.parameters
        prompt_length, length = planned.prompt_length, len(sequence.tokens)
        states = sequence.states[planned.index_of(parameters.position)]
        row = Row(
            text="",
            prompt_ids=sequence.tokens[:prompt_length],
            token_ids=sequence.tokens[prompt_length:],
            n_tokens=length,
            finish_reason="length" if planned.cut else "eos_token",
            hidden=states[plan.last_layer],
            hidden_by_layer={asked: states[layer] for asked, layer in plan.more_layers.items()},
        )
        scores = sequence.scores
        if sequence.answer and sequence.finish_reason:
            row.text, row.n_tokens, row.finish_reason = sequence.answer.text, len(row.token_ids), sequence.finish_reason
            scores = scores[len(scores) - row.n_tokens :]
        if parameters.return_prompt_state:
            row.prompt_hidden = sequence.states[planned.index_of("prompt")][plan.last_layer]
        if parameters.logprobs:
            row.logprobs = [score.logprob for score in scores]
            row.greedy = None if sequence.answer else all(score.logprob == score.top[0][1] for score in scores)
        if plan.lists_tokens:
            row.tokens = [self._token(planned, position) for position in range(prompt_length, length)]
        if plan.extras.prompt_logprobs:
            row.prompt_tokens = [self._token(planned, position) for position in range(prompt_length)]
        if plan.verifier and not row.hit_cap:
            state = sequence.states[planned.index_of(plan.verifier.position)][plan.verifier_layer]
            row.score = float(plan.verifier.score(state[None])[0])
        return row

    def _token(self, planned: PlannedRow, position: int) -> Token:
        sequence = planned.sequence
        first = sequence.wanted.logprobs_from
        score = None if first is None or position < first else sequence.scores[position - first]
        return self._described(sequence.tokens[position], score)

    def _described(self, token: int, score: TokenLogprob | None) -> Token:
        codec = self._plan.codec
        text, special = codec.decode_known([token]), token in codec.special_tokens
        if score is None:
            return Token(token, text, special)
        top = tuple(self._described(other, TokenLogprob(logprob)) for other, logprob in score.top)
        return Token(token, text, special, score.logprob, top)
