"""Two servers on the same cores: the share of its solo rate that each keeps. `python -m bench.neighbours`"""

import argparse
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from .machine import describe_machine
from .servers import Server, lasttoken_server

_STORY = "Once upon a time, in village number {}, there lived"
_LOADS = {
    "one answer": (1, {"max_new_tokens": 32}),
    "16 answers": (16, {"max_new_tokens": 8}),
    "embed": (8, {"mode": "embed"}),
}


def _rate(load: str, seconds: float, server: Server) -> float:
    """Tokens a second, over requests that follow each other."""
    rows, parameters = _LOADS[load]
    started, tokens = time.perf_counter(), 0
    while (spent := time.perf_counter() - started) < seconds:
        inputs = [_STORY.format(time.perf_counter_ns() % 10**6 + row) for row in range(rows)]
        reply = server.post("/predict", {"inputs": inputs, "parameters": {"chat": False, **parameters}})
        tokens += sum(reply["n_tokens"])
    return tokens / spent


def compare(servers: Sequence[Server], seconds: float) -> None:
    print("| Load | Alone, tokens/s | Together | Kept |\n| --- | --- | --- | --- |")
    for load in _LOADS:
        alone = [_rate(load, seconds / 2, server) for server in servers]
        with ThreadPoolExecutor(len(servers)) as pool:
            together = list(pool.map(partial(_rate, load, seconds), servers))
        kept = ", ".join(f"{shared / solo:.0%}" for shared, solo in zip(together, alone, strict=True))
        solo, shared = (", ".join(f"{rate:,.0f}" for rate in rates) for rates in (alone, together))
        print(f"| {load} | {solo} | {shared} | {kept} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `lasttoken serve`.")
    parser.add_argument("--seconds", type=float, default=4, help="How long both work together on each load.")
    arguments, flags = parser.parse_known_args()
    with lasttoken_server(*flags) as first, lasttoken_server(*flags) as second:
        for server in (first, second):
            _rate("one answer", 0.1, server)
        print(describe_machine())
        compare([first, second], arguments.seconds)


if __name__ == "__main__":
    main()
