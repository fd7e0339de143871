"""A served load: clients arrive one after another, and each sends its next request when the last has ended."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import numpy as np

from ..contenders.llama_cpp import LlamaCpp
from ..plan import Inputs, Record
from ..servers import lasttoken_server
from ..workloads import Workload
from .streams import Stream, read_stream, stream_predict

_REQUESTS_BY_CLIENTS = {1: 8, 8: 24, 32: 64}
_STAGGER_SECONDS = 0.1
_NEW_TOKENS = 64

Ask = Callable[[list[int]], Stream]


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
            body = peer.sampling(workload)
            yield from _levels(
                "llama.cpp",
                workload,
                lambda prompt: read_stream(peer.server, "/completion", body | {"prompt": prompt}),
                partial(peer.clear_prefix_cache, workload),
            )


def _levels(contender: str, workload: Workload, ask: Ask, clear_prefix_cache: Callable[[], None]) -> Iterator[Record]:
    ask((workload.warm_up or workload).prompts[0])
    for clients, requests in _REQUESTS_BY_CLIENTS.items():
        clear_prefix_cache()
        prompts = workload.prompts[:requests]
        yield {"kind": "load", "contender": contender} | serve_clients(ask, prompts, min(clients, len(prompts)))


def serve_clients(ask: Ask, prompts: list[list[int]], clients: int) -> Record:
    def client(number: int) -> list[Stream]:
        time.sleep(number * _STAGGER_SECONDS)
        return [ask(prompt) for prompt in prompts[number::clients]]

    started = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        streams = [stream for own in pool.map(client, range(clients)) for stream in own]
    seconds = time.perf_counter() - started
    return {
        "clients": clients,
        "requests": len(streams),
        "tokens_per_second": sum(len(stream.tokens) for stream in streams) / seconds,
        "first_token_seconds": np.percentile([stream.arrivals[0] for stream in streams], [50, 99]).tolist(),
        "gap_seconds": np.percentile([gap for stream in streams for gap in stream.gaps], [50, 99]).tolist(),
    }
