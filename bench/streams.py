"""Streamed requests, timed as the client sees them."""

import json
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from .servers import Server

_STAGGER_SECONDS = 0.1


@dataclass(frozen=True)
class Stream:
    tokens: list[int]
    arrivals: list[float]  # per token, in seconds since the request was sent
    last_event: dict[str, Any]

    @property
    def gaps(self) -> list[float]:
        return [after - before for before, after in pairwise(self.arrivals)]


Ask = Callable[[list[int]], Stream]


def read_stream(server: Server, route: str, body: dict[str, Any]) -> Stream:
    tokens: list[int] = []
    arrivals: list[float] = []
    event: dict[str, Any] = {}
    started = time.perf_counter()
    with server.http.stream("POST", route, json=body | {"stream": True}) as response:
        if response.is_error:
            raise RuntimeError(f"{route} answered {response.status_code}: {response.read().decode()[:500]}")
        for line in response.iter_lines():
            if line.startswith("data:") and "{" in line:
                event = json.loads(line.removeprefix("data:"))
                if "error" in event:
                    raise RuntimeError(f"{route} failed in its stream: {event['error']}")
                new = [event["token"]["id"]] if "token" in event else event["tokens"]  # lasttoken's, llama.cpp's
                tokens += new
                arrivals += [time.perf_counter() - started] * len(new)
    return Stream(tokens, arrivals, event)


def stream_predict(server: Server, prompt: list[int], **parameters: Any) -> Stream:
    return read_stream(server, "/predict", {"inputs": [prompt], "parameters": parameters})


def staggered(ask: Ask, prompts: list[list[int]], clients: int) -> list[Stream]:
    """Clients arrive one after another, and each sends its next prompt when its last answer has ended."""

    def client(number: int) -> list[Stream]:
        time.sleep(number * _STAGGER_SECONDS)
        return [ask(prompt) for prompt in prompts[number::clients]]

    with ThreadPoolExecutor(clients) as pool:
        return [stream for own in pool.map(client, range(clients)) for stream in own]
