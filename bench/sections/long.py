"""Long work: an 8,000-token prompt, and the cost per token along a 4,000-token answer."""

import statistics
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention

from ..memory import peak_rss
from ..models import DEVICE, load_config, load_encoder
from ..plan import Inputs, Record
from ..servers import Server, lasttoken_server
from ..streams import stream_predict

_PROMPT_TOKENS, _TOKENS_AFTER_PROMPT = 8000, 32
_ANSWER_TOKENS, _WINDOWS = 4000, 8


def measure(inputs: Inputs) -> Iterator[Record]:
    plan = inputs.plan
    answer_tokens = int(_ANSWER_TOKENS * plan.share)
    text = "\n\n".join(f"{row.question}\n{row.answer}" for row in inputs.questions)
    prompt = load_encoder(plan)(text, False)[: int(_PROMPT_TOKENS * plan.share)]
    with lasttoken_server("--model", plan.model) as server:
        stream_predict(server, prompt[-64:], max_new_tokens=8)
        server.clear_prefix_cache()
        stream = stream_predict(server, prompt, max_new_tokens=_TOKENS_AFTER_PROMPT)
        yield {
            "kind": "long-prompt",
            "tokens": len(prompt),
            "first_token_seconds": stream.arrivals[0],
            "gap_seconds": statistics.mean(stream.gaps) if stream.gaps else None,
            "peak_rss": peak_rss(server.pid),
        }
        start = inputs.workloads["single"].prompts[0]
        gaps, requests = long_answer(server, start, answer_tokens)
    config = load_config(plan).get_text_config()
    dtype = getattr(torch, stream.last_event["dtype"])
    size = answer_tokens // _WINDOWS
    windows = []
    for first in range(len(start), len(start) + size * _WINDOWS, size):
        middle = first + size // 2
        cost = statistics.mean(gaps[place] for place in range(first, first + size) if place in gaps)
        windows.append({"context": middle, "seconds": cost, "attention": _attention_seconds(config, dtype, middle)})
    yield {"kind": "long-answer", "tokens": size * _WINDOWS, "requests": requests, "windows": windows}


def long_answer(server: Server, prompt: list[int], length: int) -> tuple[dict[int, float], int]:
    """Seconds per token by its place. Sampled, since a small model's greedy text falls into a loop.

    Where the model ends early, the end token is dropped and the text so far is sent again. The wait for a
    request's first token is not counted, nor is that for its last, which includes the state's step.
    """
    tokens, goal, requests = list(prompt), len(prompt) + length, 0
    gaps: dict[int, float] = {}
    while len(tokens) < goal:
        requests += 1
        stream = stream_predict(server, tokens, max_new_tokens=goal - len(tokens), temperature=1, seed=requests)
        gaps.update(enumerate(stream.gaps[:-1], start=len(tokens) + 1))
        tokens += stream.tokens if stream.last_event["hit_cap"][0] else stream.tokens[:-1]
    return gaps, requests


def _attention_seconds(config: Any, dtype: torch.dtype, context: int) -> float:
    """torch's attention for one new token in every layer, over contiguous keys and values."""
    heads = config.num_attention_heads
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    width = getattr(config, "head_dim", None) or config.hidden_size // heads
    query = torch.randn(1, kv_heads, heads // kv_heads, width, dtype=dtype, device=DEVICE)  # a group reads keys once
    store = torch.rand(config.num_hidden_layers, 2, 1, kv_heads, context, width, dtype=dtype, device=DEVICE)
    tries = []
    for _ in range(5):
        started = time.perf_counter()
        for keys, values in store:
            mixed = scaled_dot_product_attention(query, keys, values)
        mixed.sum().item()  # waits for a GPU
        tries.append(time.perf_counter() - started)
    return statistics.median(tries)
