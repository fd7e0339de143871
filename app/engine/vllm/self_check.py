"""Shows that a vLLM gives each token its own state, however the token was computed."""

import uuid
from collections.abc import Awaitable, Callable

import numpy as np

from ...core.errors import LoadFailed
from ..protocol import BEFORE_NORM, ByLayer, Event, Floats, NewToken, Prompt, Request, RowEnd, Wanted
from ..sampling import Sampling
from .description import Description

Run = Callable[[Request, str], Awaitable[list[Event]]]  # with a cache salt

_FREE_TOKENS = 3
_FLOAT32_SHARE = 1e-3  # of a state's norm
_ROUNDED_SHARE = 0.5  # of the way to the state of the token before; rounding can send a token to other experts
_FITTED_TOKENS, _UNEXPLAINED_SHARE = 16, 0.05


async def self_check(run: Run, vllm: Description, text: list[int]) -> None:
    """Two answers are generated side by side, then embedded: from the prefix cache, and with none."""
    layers, room = tuple(vllm.layers), vllm.context - _FREE_TOKENS - 2
    long = tuple(np.resize(text, min(2 * vllm.block_tokens + 3, room)).tolist())
    end = text[-1]
    sampling = Sampling(
        max_new_tokens=_FREE_TOKENS + 2,
        end_tokens=frozenset([end]),
        min_tokens=_FREE_TOKENS,
        logit_bias={end: 1e4},
    )
    prompts = [Prompt(tokens, sampling, Wanted(layers, final=True)) for tokens in (long, long[1:6])]
    salt = uuid.uuid4().hex
    events = await run(Request(tuple(prompts)), salt)
    for row, prompt in enumerate(prompts):
        tokens = (*prompt.tokens, *(new.id for new in events if isinstance(new, NewToken) and new.row == row))
        last = len(tokens) - 1
        cold = await _embed(run, tokens, Wanted(layers, frozenset([last - 1, last])), uuid.uuid4().hex)
        cached = await _embed(run, tokens, Wanted(layers, frozenset([last])), salt)
        for name, states in (("generated", _states(events, row)), ("cached", cached)):
            _compare(name, states[last], cold[last], cold[last - 1], vllm)
    if BEFORE_NORM in layers:
        tokens = long[:_FITTED_TOKENS]
        read = await _embed(run, tokens, Wanted((BEFORE_NORM, layers[0]), frozenset(range(len(tokens)))), salt)
        check_inner_layers(*(np.array([each[layer] for each in read.values()]) for layer in (BEFORE_NORM, layers[0])))


def check_inner_layers(before_norm: Floats, last: Floats) -> None:
    """Each model's code chooses what it keeps for EAGLE 3. If that is its layers' output, a norm leads from the last
    of them to the final state: each token is scaled, perhaps centred, and each column gets a gain and a bias."""

    def unexplained(rows: Floats) -> float:
        x = rows / np.linalg.norm(rows, axis=1, keepdims=True)
        x, y = x - x.mean(0), last - last.mean(0)
        gains = (x * y).sum(0) / np.maximum(np.square(x).sum(0), np.finfo(x.dtype).tiny)
        return float(np.linalg.norm(y - gains * x) / np.linalg.norm(last))

    if not min(map(unexplained, (before_norm, before_norm - before_norm.mean(1, keepdims=True)))) < _UNEXPLAINED_SHARE:
        raise LoadFailed(
            "vLLM failed the self-check: the inner states that it returns for this model do not lead to the last "
            "layer's, so they are not those of transformers; start it without --layers"
        )


async def _embed(run: Run, tokens: tuple[int, ...], wanted: Wanted, salt: str) -> dict[int, ByLayer]:
    return _states(await run(Request((Prompt(tokens, wanted=wanted),)), salt), 0)


def _states(events: list[Event], row: int) -> dict[int, ByLayer]:
    return next(dict(end.states) for end in events if isinstance(end, RowEnd) and end.row == row)


def _compare(name: str, found: ByLayer, expected: ByLayer, before: ByLayer, vllm: Description) -> None:
    for layer, state in expected.items():
        allowed = _ROUNDED_SHARE * np.linalg.norm(state - before[layer])
        if vllm.precision == "float32" and not vllm.quantization:
            allowed = min(allowed, _FLOAT32_SHARE * np.linalg.norm(state))
        if not (distance := np.linalg.norm(found[layer] - state)) <= allowed:
            where = "the last layer before its norm" if layer == BEFORE_NORM else f"layer {layer}"
            raise LoadFailed(
                f"vLLM failed the self-check: at {where}, a {name} state lies {distance:.3g} from the same token's "
                f"computed afresh, and may lie {allowed:.3g}"
            )
