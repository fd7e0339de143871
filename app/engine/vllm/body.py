"""A request, in the plugin's terms."""

import base64
from dataclasses import fields, replace
from typing import Any

import numpy as np

from ...api.sampling import Options
from ...core.errors import InvalidInput
from ..protocol import ByLayer, Prompt, Request
from ..sampling import Sampling
from .description import Description

_OFF = Options()
_NOT_PASSED_ON = {"stop", "logit_bias"}  # the plugin takes these itself
_IDLE_IF_GREEDY = {"typical_p"}


def request_body(request: Request, name: str, vllm: Description, cache_salt: str | None) -> dict[str, Any]:
    samplings: list[Sampling] = []  # few differ, and a grammar can be long
    projections: dict[int, tuple[int, ByLayer]] = {}  # likewise, by identity
    prompts = []
    for prompt in request.prompts:
        if (sampling := replace(prompt.sampling, max_new_tokens=0)) not in samplings:
            samplings.append(sampling)
        prompts.append(_prompt(prompt, request.n) | {"sampling": samplings.index(sampling)})
        if (span := prompt.wanted.span) and span.projection:
            index, _ = projections.setdefault(id(span.projection), (len(projections), span.projection))
            prompts[-1]["projection"] = index
    return {
        "instance": vllm.instance,
        "name": name,
        "prompts": prompts,
        "samplings": [_sampling(sampling, vllm) for sampling in samplings],
        "projections": [_matrices(projection) for _, projection in projections.values()],
        "bulk": request.bulk,
        "streamed": request.streamed,
        "cache_salt": cache_salt,
    }


def _prompt(prompt: Prompt, n: int) -> dict[str, Any]:
    wanted, span = prompt.wanted, prompt.wanted.span
    seeds = [None] * n
    if prompt.seed is not None:  # vLLM's are signed, and nearby seeds must not share answers
        seeds = (np.random.SeedSequence(prompt.seed).generate_state(n, np.uint64) >> 1).tolist()
    return {
        "tokens": prompt.tokens,
        "seeds": seeds,
        "max_new_tokens": prompt.sampling.max_new_tokens,
        "layers": wanted.layers,
        "positions": sorted(wanted.positions),
        "final": wanted.final,
        "text": wanted.text,
        "span": span and {"start": span.start, "mean": span.mean, "every": span.every},
        "logprobs_from": wanted.logprobs_from,
        "top_logprobs": wanted.top_logprobs,
    }


def _matrices(projection: ByLayer) -> dict[int, str]:
    return {layer: base64.b64encode(matrix.astype("<f4").tobytes()).decode() for layer, matrix in projection.items()}


def _sampling(sampling: Sampling, vllm: Description) -> dict[str, Any]:
    """Each option goes by its own name, so a new one needs nothing here."""
    options = {each.name: getattr(sampling, each.name) for each in fields(Options) if each.name not in _NOT_PASSED_ON}
    for name in options.keys() - vllm.options:
        if options.pop(name) != getattr(_OFF, name) and (sampling.temperature or name not in _IDLE_IF_GREEDY):
            raise InvalidInput("the vLLM engine has no such option", f"parameters.{name}")
    return {
        "options": options,
        "logit_bias": dict(sampling.logit_bias),
        "grammar": sampling.grammar and sampling.grammar.lark,
        "end_tokens": sorted(sampling.end_tokens),
        "stop": sampling.stop,
    }
