"""From what the engine reported of a row to what the request asked for."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from ..api.options import Position
from ..engine.protocol import ByLayer, Floats, NewToken, RowEnd, TokenLogprob
from ..model.detokenizer import Detokenizer
from ..model.reasoning import PROMPT_END_TOKENS
from ..model.text import TextCodec
from .planning import PlannedInput, RequestPlan
from .results import Row, Token
from .scoring import RowScores


@dataclass(frozen=True)
class EndedRow:
    planned: PlannedInput
    tokens: list[NewToken]
    end: RowEnd

    @property
    def length(self) -> int:
        return len(self.planned.prompt.tokens) + len(self.tokens)

    @property
    def logprobs(self) -> list[float]:
        """Of what was generated, or else of what was scored."""
        if self.planned.prompt.sampling.max_new_tokens or not self.end.prompt_logprobs:
            return [new.logprob.logprob for new in self.tokens if new.logprob]
        return [scored.logprob for scored in self.end.prompt_logprobs]

    def states_at(self, position: Position) -> ByLayer:
        if position == "mean" and position not in self.planned.known_positions:
            assert self.end.mean
            return self.end.mean
        found = self.length - 1 if position == "final" else self.end.text_position
        return self.end.states[self.planned.known_positions.get(position, found)]

    def positions(self, every: int) -> list[int]:
        """The k-th, 2k-th, ... token of its span, and the last."""
        span, last = self.planned.prompt.wanted.span, self.length - 1
        return [*range(span.start + every - 1, last, every), last] if span else []

    def states_along(self, positions: list[int], layer: int, width: int) -> Floats:
        return np.array([self.end.states[at][layer] for at in positions], np.float32).reshape(-1, width)


def read_row(plan: RequestPlan, ended: EndedRow, scores: Mapping[str, RowScores]) -> Row:
    parameters, planned, tokens, end = plan.parameters, ended.planned, ended.tokens, ended.end
    sent, states_at = planned.prompt.tokens, ended.states_at
    positions: list[int] = []
    if parameters.position != "all":
        states = states_at(parameters.position)
    else:
        positions, layers = ended.positions(parameters.every), {plan.last_layer, *plan.more_layers.values()}
        states = {layer: ended.states_along(positions, layer, plan.facts.width) for layer in layers}
    row = Row(
        text=end.text if parameters.generates else planned.answer,
        prompt_ids=planned.prompt_ids,
        token_ids=[*sent[len(planned.prompt_ids) :], *(new.id for new in tokens)],
        n_tokens=ended.length,
        finish_reason="length" if planned.cut else "eos_token",
        hidden=states[plan.last_layer],
        hidden_by_layer={asked: states[layer] for asked, layer in plan.more_layers.items()},
        positions=positions,
        token_ends=planned.token_ends,
    )
    if parameters.generates:
        row.n_tokens, row.finish_reason = len(tokens), end.reason
    if row.text:
        row.answer_start = _answer_start(plan, planned, row.text)
    if parameters.logprobs and parameters.generates:
        row.logprobs = [new.logprob.logprob for new in tokens if new.logprob]
    elif parameters.logprobs:
        row.logprobs = ended.logprobs
        row.greedy = all(scored.logprob == scored.top[0][1] for scored in end.prompt_logprobs)
    if parameters.return_prompt_state:
        row.prompt_hidden = states_at("prompt")[plan.last_layer]
    if plan.lists_tokens:
        row.tokens = TokenDescriber(plan, planned).describe(tokens, end)
    if plan.extras.prompt_logprobs:
        if not planned.described:
            each = zip(sent, _prompt_texts(plan, planned), (None, *end.prompt_logprobs), strict=True)
            planned.described = [_token(plan.codec, *token) for token in each]
        row.prompt_tokens = planned.described
    finals = {
        name: None if (name, planned.item) in plan.asked.unscored else each.final(states_at, not row.hit_cap)
        for name, each in scores.items()
    }
    row.scores_by_verifier = {name: finals[name] for name in parameters.verifiers}
    if (name := parameters.verifier) and (verifier := plan.verifier):
        read = states_at(verifier.position)[plan.seats[name].layer][None]
        row.score, row.is_scored = finals[name], (name, planned.item) not in plan.asked.unscored
        if parameters.token_scores and isinstance(row.score, float):
            row.token_scores = [*scores[name].running()[:-1], row.score]
        row.unfamiliar = None if (flags := verifier.unfamiliar(read)) is None else int(flags[0])
    return row


def _answer_start(plan: RequestPlan, planned: PlannedInput, text: str) -> int:
    codec, item = plan.codec, plan.request.items[planned.item]
    before, prefill = codec.decode_known(planned.prompt_ids[-PROMPT_END_TOKENS:]), ""
    if plan.parameters.continue_final_message:
        prefill = item[-1].for_template()["content"].rstrip()
        before = codec.decode_known(planned.prompt_ids).rpartition(prefill)[0] if prefill else before
    return codec.responses.markers.answer_start(before, text, prefill)


class TokenDescriber:
    """Gives each token of one row its share of the text. A token is held while a stop string may yet cut into it."""

    def __init__(self, plan: RequestPlan, planned: PlannedInput) -> None:
        self._codec = plan.codec
        prompt = planned.prompt
        self._text = Detokenizer(plan.codec.decode_known, prompt.tokens) if plan.lists_tokens else None
        self._may_be_cut = plan.lists_tokens and bool(prompt.sampling.stop)
        self._held: list[Token] = []
        self._released = 0  # characters of the answer
        self._characters = self._bytes = 0  # of those, what no token has claimed

    def describe(self, tokens: list[NewToken], end: RowEnd | None) -> list[Token]:
        """Takes the row's tokens that it has not returned yet. It returns the first of them, or at the end all."""
        fresh = tokens[len(self._held) :]
        self._held += map(self._whole, fresh)
        text = end.text[self._released :] if end else "".join(new.text for new in fresh)
        self._released += len(text)
        self._characters, self._bytes = self._characters + len(text), self._bytes + len(text.encode())
        count = len(tokens) - (not end and bool(tokens) and tokens[-1].last)  # the last comes with the row's end
        described = self._held[:count]
        if self._may_be_cut and (not end or end.reason == "stop_sequence"):
            described = list(self._inside_the_text(described, ended=bool(end)))
        del self._held[: len(described)]
        return described

    def _inside_the_text(self, tokens: list[Token], ended: bool) -> Iterator[Token]:
        for token in tokens:
            text, raw = token.text[: self._characters], token.raw[: self._bytes]
            if (text, raw) != (token.text, token.raw):
                if not ended:
                    return
                top = tuple(replace(other, text=text) if other.id == token.id else other for other in token.top)
                token = replace(token, text=text, raw=raw, top=top)
            self._characters, self._bytes = self._characters - len(text), self._bytes - len(raw)
            yield token

    def _whole(self, new: NewToken) -> Token:
        if self._text is None:  # a plain stream shows the text that the engine released
            logprob = new.logprob.logprob if new.logprob else None
            return Token(new.id, new.text, b"", new.id in self._codec.special_tokens, logprob)
        return _token(self._codec, new.id, self._text.spell(new.id, new.last), new.logprob)


def _prompt_texts(plan: RequestPlan, planned: PlannedInput) -> list[str]:
    codec, item, ids = plan.codec, plan.request.items[planned.item], planned.prompt_ids
    if isinstance(item, str) and codec.tokenizer.is_fast:  # decoding would lose what the tokenizer normalised
        return codec.split(item, ids, plan.parameters.add_special_tokens)
    text = Detokenizer(codec.decode_known, ())
    return [text.spell(token, count == len(ids)) for count, token in enumerate(ids, 1)]


def _token(codec: TextCodec, token: int, text: str | None, scored: TokenLogprob | None) -> Token:
    """With no `text` it is an alternative, in which part of a character shows as U+FFFD."""
    raw, special = codec.token_bytes(token), token in codec.special_tokens
    text = raw.decode(errors="replace") if text is None else text
    if scored is None:
        return Token(token, text, raw, special)
    top = (
        _token(codec, other, text if other == token else None, TokenLogprob(logprob)) for other, logprob in scored.top
    )
    return Token(token, text, raw, special, scored.logprob, tuple(top))
