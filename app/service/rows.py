"""From what the engine reported of a row to what the request asked for."""

import numpy as np

from ..engine.protocol import ByLayer, NewToken, RowEnd, TokenLogprob
from ..model.detokenizer import Detokenizer
from ..model.text import TextCodec
from ..schemas import Position
from .planning import Plan
from .results import Row, Token


def read_row(plan: Plan, tokens: list[NewToken], end: RowEnd) -> Row:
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
        assert end.reason != "pruned"
        row.n_tokens, row.finish_reason = len(tokens), end.reason
        if parameters.logprobs:
            row.logprobs = [new.logprob.logprob for new in tokens if new.logprob]
    elif parameters.logprobs:
        row.logprobs = [scored.logprob for scored in end.prompt_logprobs]
        row.greedy = all(scored.logprob == scored.top[0][1] for scored in end.prompt_logprobs)
    if parameters.return_prompt_state:
        row.prompt_hidden = states_at("prompt")[plan.last_layer]
    if plan.lists_tokens:
        row.tokens = list(map(TokenDescriber(plan, end.row).describe, tokens))
    if plan.extras.prompt_logprobs:
        if not planned.described:
            each = zip(sent, _prompt_texts(plan, index), (None, *end.prompt_logprobs), strict=True)
            planned.described = [_token(plan.codec, *token) for token in each]
        row.prompt_tokens = planned.described
    if plan.verifier and not row.hit_cap:
        row.score = float(plan.verifier.score(states_at(plan.verifier.position)[plan.verifier_layer][None])[0])
    return row


class TokenDescriber:
    """Takes one row's tokens in order, and gives each its share of the text."""

    def __init__(self, plan: Plan, row: int) -> None:
        self._codec = plan.codec
        prompt = plan.inputs[row // plan.parameters.drawn].prompt.tokens
        self._text = Detokenizer(plan.codec.decode_known, prompt) if plan.lists_tokens else None

    def describe(self, new: NewToken) -> Token:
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
