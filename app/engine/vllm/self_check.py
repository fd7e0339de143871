"""Shows that a vLLM gives each token its own state, however the token was computed."""

import uuid
from collections.abc import Awaitable, Callable

import numpy as np

from ...errors import LoadFailed
from ..protocol import BEFORE_NORM, ByLayer, Event, NewToken, Prompt, Request, RowEnd, Wanted
from ..sampling import Sampling
from .description import Description

Run = Callable[[Request, str], Awaitable[list[Event]]]  # with a cache salt

_FREE_TOKENS = 3
_FLOAT32_SHARE = 1e-3  # of a state's norm
_ROUNDED_SHARE = 0.5  # of the way to the state of the token before; rounding can send a token to other experts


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


async def _embed(run: Run, tokens: tuple[int, ...], wanted: Wanted, salt: str) -> dict[int, ByLayer]:
    return _states(await run(Request((Prompt(tokens, wanted=wanted),)), salt), 0)


def _states(events: list[Event], row: int) -> dict[int, ByLayer]:
    return next(dict(end.states) for end in events if isinstance(end, RowEnd) and end.row == row)


def _compare(name: str, found: ByLayer, expected: ByLayer, before: ByLayer, vllm: Description) -> None:
    for layer, state in expected.items():
        allowed = _ROUNDED_SHARE * np.linalg.norm(state - before[layer])
        if vllm.dtype == "float32" and not vllm.quantization:
            allowed = min(allowed, _FLOAT32_SHARE * np.linalg.norm(state))
        if not (distance := np.linalg.norm(found[layer] - state)) < allowed:
            where = "the last layer before its norm" if layer == BEFORE_NORM else f"layer {layer}"
            raise LoadFailed(
                f"vLLM failed the self-check: at {where}, a {name} state lies {distance:.3g} from the same token's "
                f"computed afresh, and may lie {allowed:.3g}"
            )
