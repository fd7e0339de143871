"""A served load: clients arrive one after another, and each sends its next request when the last has ended."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import numpy as np

from ..contenders.llama_cpp import LlamaCpp
from ..plan import Inputs, Record
from ..servers import lasttoken_server
from ..streams import Ask, staggered, stream_predict
from ..workloads import Workload

_REQUESTS_BY_CLIENTS = {1: 8, 8: 24, 32: 64}
_NEW_TOKENS = 64


def measure(inputs: Inputs) -> Iterator[Record]:
    plan = inputs.plan
    workload = replace(inputs.workloads["answers"], name="load", max_new_tokens=_NEW_TOKENS)
    with lasttoken_server("--model", plan.model) as server:
        ask = partial(stream_predict, server, max_new_tokens=_NEW_TOKENS)
        yield from _levels("lasttoken", workload, ask, server.clear_prefix_cache)
    if plan.llama_server:
        with ExitStack() as cleanup:
            peer = LlamaCpp(plan, cleanup)
            peer.prepare(workload)
            clear = partial(peer.clear_prefix_cache, workload)
            yield from _levels("llama.cpp", workload, partial(peer.stream, workload), clear)


def _levels(contender: str, workload: Workload, ask: Ask, clear_prefix_cache: Callable[[], None]) -> Iterator[Record]:
    ask((workload.warm_up or workload).prompts[0])
    for clients, requests in _REQUESTS_BY_CLIENTS.items():
        clear_prefix_cache()
        prompts = workload.prompts[:requests]
        yield {"kind": "load", "contender": contender} | serve_clients(ask, prompts, min(clients, len(prompts)))


def serve_clients(ask: Ask, prompts: list[list[int]], clients: int) -> Record:
    started = time.perf_counter()
    streams = staggered(ask, prompts, clients)
    seconds = time.perf_counter() - started
    return {
        "clients": clients,
        "requests": len(streams),
        "tokens_per_second": sum(len(stream.tokens) for stream in streams) / seconds,
        "first_token_seconds": np.percentile([stream.arrivals[0] for stream in streams], [50, 99]).tolist(),
        "gap_seconds": np.percentile([gap for stream in streams for gap in stream.gaps], [50, 99]).tolist(),
    }
