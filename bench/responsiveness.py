"""How long `/health` takes while the server is at its busiest: python -m bench.responsiveness"""

import argparse
import json
import multiprocessing
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import httpx
import numpy as np

from lasttoken.core.settings import DEFAULT_MODEL

from .machine import describe_machine
from .servers import Server, lasttoken_server

POLL_SECONDS = 0.02


@dataclass(frozen=True)
class Load:
    name: str
    body: dict[str, Any]
    status: int | None  # None: more work than fits in the time, so the callers leave
    callers: int = 1


def loads(layers: int, width: int, scale: float) -> list[Load]:
    """The ids and the reply are near the default limits. Both bodies are read whole, then refused for their end."""
    rng = random.Random(0)
    words = ["the", "river", "of", "quiet", "mountain", "seven", "and", "walked", "under", "café"]
    text = " ".join(rng.choices(words, k=1200))
    ids = [rng.randrange(10_000, 40_000) for _ in range(1100)]
    inputs = int(8000 * scale)
    rows = min(inputs, 2**25 // (width * (layers + 2)))
    embed = {"mode": "embed"}
    story = {"inputs": "Write a long story.", "parameters": {"temperature": 1, "max_new_tokens": 2000}}
    every_layer = embed | {"layers": list(range(layers + 1))}
    return [
        Load("64 callers generating", story, None, callers=64),
        Load("64 callers streaming", story | {"stream": True}, None, callers=64),
        Load("a body of token ids", {"inputs": [ids] * (inputs * 3700 // 8000) + [[10**9]], "parameters": embed}, 422),
        Load("a body of texts", {"inputs": [text] * (inputs // 4) + [[10**9]], "parameters": embed}, 422),
        Load("a reply of floats", {"inputs": [[5 + row] for row in range(rows)], "parameters": every_layer}, 200),
    ]


def call(url: str, load: Load, content: bytes, seconds: float, received: Any) -> None:
    """Runs in a process of its own, so that it cannot delay the timing one."""

    def one(_: int) -> None:
        deadline = time.perf_counter() + seconds
        with suppress(httpx.ReadTimeout), http.stream("POST", "/predict", content=content) as response:
            assert response.status_code == (load.status or 200), response.read()
            for piece in response.iter_raw():
                received.value += len(piece)
                if load.status is None and time.perf_counter() > deadline:
                    return

    timeout = None if load.status else seconds
    with httpx.Client(base_url=url, timeout=timeout, trust_env=False) as http, ThreadPoolExecutor(load.callers) as pool:
        list(pool.map(one, range(load.callers)))


def measure(server: Server, load: Load, seconds: float) -> str:
    content, received = json.dumps(load.body).encode(), multiprocessing.Value("q", 0)
    caller = multiprocessing.Process(target=call, args=(server.url, load, content, seconds, received))
    caller.start()
    waits = []
    while caller.is_alive():
        started = time.perf_counter()
        server.http.get("/health").raise_for_status()
        waits.append(time.perf_counter() - started)
        time.sleep(POLL_SECONDS)
    if caller.exitcode:
        raise SystemExit(f"The caller failed during {load.name}")
    figures = " | ".join(f"{1000 * each:.0f}" for each in np.percentile(waits, [50, 99, 100]))
    return f"| {load.name} | {len(content) / 1e6:.0f} | {received.value / 1e6:.0f} | {len(waits)} | {figures} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--seconds", type=float, default=5, help="for each load that has no end")
    parser.add_argument("--scale", type=float, default=1, help="shrinks the large bodies")
    options = parser.parse_args()
    print(describe_machine())
    with lasttoken_server("--model", options.model) as server:
        probe = server.http.post("/predict", json={"inputs": [[5]], "parameters": {"mode": "embed"}}).json()
        print("| Load | Sent, MB | Received, MB | Probes | Median, ms | 99%, ms | Worst, ms |\n" + "| --- " * 7 + "|")
        for load in loads(probe["layer"], len(probe["hidden"][0]), options.scale):
            print(measure(server, load, options.seconds), flush=True)


if __name__ == "__main__":
    main()
