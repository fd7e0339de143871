"""Streamed requests, timed as the client sees them."""

import json
import time
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from ..servers import Server


@dataclass(frozen=True)
class Stream:
    tokens: list[int]
    arrivals: list[float]  # per token, in seconds since the request was sent
    last_event: dict[str, Any]

    @property
    def gaps(self) -> list[float]:
        return [after - before for before, after in pairwise(self.arrivals)]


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
