"""From what the engine reported of a row to what the request asked for."""

from ..engine.protocol import ByLayer, NewToken, RowEnd, TokenLogprob
from ..model.text import TextCodec
from ..schemas import Position
from .planning import Plan
from .results import Row, Token


def read_row(plan: Plan, tokens: list[NewToken], end: RowEnd) -> Row:
    parameters, planned = plan.parameters, plan.inputs[end.row // plan.parameters.n]
    sent = planned.prompt.tokens
    length = len(sent) + len(tokens)

    def states_at(position: Position) -> ByLayer:
        found = length - 1 if position == "final" else end.text_position
        return end.states[planned.known_positions.get(position, found)]

    states = states_at(parameters.position)
    row = Row(
        text=end.text,
        prompt_ids=planned.prompt_ids,
        token_ids=[*sent[len(planned.prompt_ids) :], *(new.id for new in tokens)],
        n_tokens=length,
        finish_reason="length" if planned.cut else "eos_token",
        hidden=states[plan.last_layer],
        hidden_by_layer={asked: states[layer] for asked, layer in plan.more_layers.items()},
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
        row.tokens = [describe_token(plan.codec, new.id, new.logprob) for new in tokens]
    if plan.extras.prompt_logprobs:
        if not planned.described:
            pairs = zip(sent, (None, *end.prompt_logprobs), strict=True)
            planned.described = [describe_token(plan.codec, token, logprob) for token, logprob in pairs]
        row.prompt_tokens = planned.described
    if plan.verifier and not row.hit_cap:
        row.score = float(plan.verifier.score(states_at(plan.verifier.position)[plan.verifier_layer][None])[0])
    return row


def describe_token(codec: TextCodec, token: int, scored: TokenLogprob | None) -> Token:
    text, special = codec.decode_known([token]), token in codec.special_tokens
    if scored is None:
        return Token(token, text, special)
    top = tuple(describe_token(codec, other, TokenLogprob(logprob)) for other, logprob in scored.top)
    return Token(token, text, special, scored.logprob, top)
