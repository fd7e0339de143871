"""From what the engine reported of a row to what the request asked for."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from ..api.options import Position
from ..engine.protocol import ByLayer, NewToken, RowEnd, TokenLogprob
from ..model.detokenizer import Detokenizer
from ..model.text import TextCodec
from .planning import Plan
from .results import Row, Token
from .scoring import RowScores


def read_row(plan: Plan, tokens: list[NewToken], end: RowEnd, scores: Mapping[str, RowScores]) -> Row:
    parameters, index = plan.parameters, end.row // plan.parameters.drawn
    planned = plan.inputs[index]
    sent = planned.prompt.tokens
    length = len(sent) + len(tokens)

    def states_at(position: Position) -> ByLayer:
        if position == "mean" and position not in planned.known_positions:
            assert end.mean
            return end.mean
        found = length - 1 if position == "final" else end.text_position
        return end.states[planned.known_positions.get(position, found)]

    positions: list[int] = []
    if parameters.position != "all":
        states = states_at(parameters.position)
    else:
        if span := planned.prompt.wanted.span:
            positions = [*range(span.start + span.every - 1, length - 1, span.every), length - 1]
        states = {
            layer: np.array([end.states[at][layer] for at in positions], np.float32).reshape(-1, plan.facts.width)
            for layer in {plan.last_layer, *plan.more_layers.values()}
        }
    row = Row(
        text=end.text,
        prompt_ids=planned.prompt_ids,
        token_ids=[*sent[len(planned.prompt_ids) :], *(new.id for new in tokens)],
        n_tokens=length,
        finish_reason="length" if planned.cut else "eos_token",
        hidden=states[plan.last_layer],
        hidden_by_layer={asked: states[layer] for asked, layer in plan.more_layers.items()},
        positions=positions,
    )
    if parameters.mode == "generate":
        row.n_tokens, row.finish_reason = len(tokens), end.reason
        if parameters.logprobs or plan.extras.voting:
            row.logprobs = [new.logprob.logprob for new in tokens if new.logprob]
    elif parameters.logprobs:
        row.logprobs = [scored.logprob for scored in end.prompt_logprobs]
        row.greedy = all(scored.logprob == scored.top[0][1] for scored in end.prompt_logprobs)
    if parameters.return_prompt_state:
        row.prompt_hidden = states_at("prompt")[plan.last_layer]
    if plan.lists_tokens:
        row.tokens = TokenDescriber(plan, end.row).describe(tokens, end)
    if plan.extras.prompt_logprobs:
        if not planned.described:
            each = zip(sent, _prompt_texts(plan, index), (None, *end.prompt_logprobs), strict=True)
            planned.described = [_token(plan.codec, *token) for token in each]
        row.prompt_tokens = planned.described
    finals = {name: each.final(states_at, not row.hit_cap) for name, each in scores.items()}
    row.scores_by_verifier = {name: finals[name] for name in parameters.verifiers}
    if (name := parameters.verifier) and (verifier := plan.verifier):
        read = states_at(verifier.position)[plan.judges[name].layer][None]
        row.score = finals[name]
        if parameters.token_scores and isinstance(row.score, float):
            row.token_scores = [*scores[name].running()[:-1], row.score]
        row.unfamiliar = None if (flags := verifier.unfamiliar(read)) is None else int(flags[0])
        if plan.extras.voting and verifier.promise:
            row.promise = float(verifier.promise.logits(states_at("prompt")[plan.promise_layer][None])[0])
    return row


class TokenDescriber:
    """Gives each token of one row its share of the text. A token is held while a stop string may yet cut into it."""

    def __init__(self, plan: Plan, row: int) -> None:
        self._codec = plan.codec
        prompt = plan.inputs[row // plan.parameters.drawn].prompt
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


def _prompt_texts(plan: Plan, index: int) -> list[str]:
    codec, item, ids = plan.codec, plan.request.items[index], plan.inputs[index].prompt_ids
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
