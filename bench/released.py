"""This checkout beside another, such as the last release: python -m bench.released CHECKOUT

The two take turns, so that a noisy minute hits both alike. The server whose turn it is not is suspended.
"""

import argparse
import os
import signal
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from .contenders.served import predict_body
from .machine import describe_machine
from .memory import peak_rss
from .models import load_encoder
from .plan import DEFAULT_MODEL, Plan
from .questions import made_up_questions, read_questions
from .sections.load import NEW_TOKENS, serve_clients
from .sections.streams import stream_predict
from .servers import Server, lasttoken_server
from .workloads import NAMES, Workload, build_workloads

_CALLERS = 32


def one_request(workload: Workload, server: Server) -> float:
    started = time.perf_counter()
    reply = server.post("/predict", predict_body(workload))
    return workload.counted_tokens(reply["token_ids"]) / (time.perf_counter() - started)


def staggered_callers(workload: Workload, server: Server) -> float:
    ask = partial(stream_predict, server, max_new_tokens=NEW_TOKENS)
    return serve_clients(ask, workload.prompts[:_CALLERS], _CALLERS)["tokens_per_second"]


def _rows_and_steps(server: Server) -> tuple[float, float]:
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    totals = {family.name: family.samples[0].value for family in families if family.samples}
    return totals["lasttoken_batch_rows"], totals["lasttoken_steps"]


@contextmanager
def _awake(server: Server) -> Iterator[None]:
    os.kill(server.pid, signal.SIGCONT)
    try:
        yield
    finally:
        os.kill(server.pid, signal.SIGSTOP)


def _compare(name: str, rate: Callable[[Server], float], servers: list[Server], rounds: int) -> str:
    rates: list[list[float]] = [[], []]
    batches = [0.0, 0.0]
    for turn in range(rounds):
        for side in (turn % 2, 1 - turn % 2):
            with _awake(server := servers[side]):
                server.clear_prefix_cache()
                before = _rows_and_steps(server)
                rates[side].append(rate(server))
                rows, steps = (now - then for now, then in zip(_rows_and_steps(server), before, strict=True))
                batches[side] = rows / steps
    ratios = sorted(ours / theirs for ours, theirs in zip(*rates, strict=True))
    sides = [f"{statistics.median(each):.1f} | {batch:.1f}" for each, batch in zip(rates, batches, strict=True)]
    return f"| {name} | {' | '.join(sides)} | {statistics.median(ratios):.3f} ({ratios[0]:.2f} to {ratios[-1]:.2f}) |"


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.released", description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--data", type=Path, help="as for python -m bench")
    parser.add_argument("--workloads", nargs="+", choices=[*NAMES, "callers"], default=NAMES)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    questions = read_questions(options.data) if options.data else made_up_questions()
    workloads = build_workloads(questions, load_encoder(Plan(options.model)))

    with ExitStack() as cleanup:
        path = cleanup.enter_context(tempfile.TemporaryDirectory())
        (Path(path) / "lasttoken").symlink_to(options.checkout.absolute() / "app")
        servers = []
        for variables in ({}, {"PYTHONPATH": path}):
            servers.append(server := cleanup.enter_context(lasttoken_server("--model", options.model, **variables)))
            cleanup.callback(os.kill, server.pid, signal.SIGCONT)
            with _awake(server):
                one_request(workloads["answers"].warm_up or workloads["answers"], server)
        print(f"{options.model} on {describe_machine()}; medians of {options.rounds} rounds\n")
        print(
            "| | Tokens/s | Rows a step | The other's tokens/s | Rows a step | Ratio (range) |\n" + "| --- " * 6 + "|"
        )
        for name in options.workloads:
            timed, workload = (staggered_callers, "answers") if name == "callers" else (one_request, name)
            print(_compare(name, partial(timed, workloads[workload]), servers, options.rounds), flush=True)
        print("\nPeak RSS:", " and ".join(f"{peak_rss(server.pid) / 1e9:.2f} GB" for server in servers))


if __name__ == "__main__":
    main()
