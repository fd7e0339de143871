"""What reading every token costs: python -m bench.token_cost scores VERIFIER, or python -m bench.token_cost memory"""

import argparse
import time
import tracemalloc
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from scipy.stats import bootstrap

from lasttoken.core.settings import DEFAULT_MODEL, Settings
from lasttoken.service import Service

from .machine import describe_machine
from .questions import made_up_questions, read_questions
from .workloads import build_workloads

_LENGTHS, _CHUNK = (400, 4000), 128  # both lengths take several steps


def scores(options: argparse.Namespace) -> None:
    """The workload best-of-8 with and without token_scores, in turns. The seed makes the answers the same."""
    questions = read_questions(options.data) if options.data else made_up_questions()
    workload = build_workloads(questions, lambda text, chat: [])["best-of-8"].first(options.inputs)
    plain = {name: getattr(workload, name) for name in ("n", "temperature", "max_new_tokens")} | {"seed": 0}
    live = plain | {"verifier": options.verifier.name, "token_scores": True}
    with closing(Service(Settings(model=options.model, data_dir=options.verifier.parents[1]))) as service:

        def rate(parameters: dict[str, Any]) -> float:
            service.clear_prefix_cache()
            started = time.perf_counter()
            reply = service.predict({"inputs": workload.texts, "parameters": parameters})
            return sum(reply["n_tokens"]) / (time.perf_counter() - started)

        rate(live | {"max_new_tokens": 4})
        print("| Plain, tokens/s | With live scores | Cost |\n| --- | --- | --- |")
        costs = []
        for turn in range(options.pairs):
            rates = {scored: rate(live if scored else plain) for scored in (turn % 2, 1 - turn % 2)}
            costs.append(1 - rates[1] / rates[0])
            print(f"| {rates[0]:.1f} | {rates[1]:.1f} | {costs[-1]:+.1%} |", flush=True)
    low, high = bootstrap((costs,), np.median, method="percentile", rng=0).confidence_interval
    print(f"Median cost {np.median(costs):+.1%}; 95% interval {low:+.1%} to {high:+.1%}")


def memory(options: argparse.Namespace) -> None:
    """The peak of Python's and numpy's memory during a request. States are kept there, and the KV store is not."""
    with closing(Service(Settings(model=options.model, max_batch_tokens=_CHUNK))) as service:

        def peak(position: str, length: int) -> str:
            asked = {"mode": "embed", "max_length": length}
            if options.generate:
                asked = {"max_new_tokens": length, "ignore_eos": True}
            tokens = [10 + at % 200 for at in range(1 if options.generate else length)]
            service.clear_prefix_cache()
            tracemalloc.start()
            service.predict({"inputs": [tokens], "parameters": asked | {"position": position, "encoding": "base64"}})
            most = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            return f"{most / 1e6:.2f}"

        peak("mean", _CHUNK + 1)
        print(f"| position | {' | '.join(f'MB at {each} tokens' for each in _LENGTHS)} |\n| --- | --- | --- |")
        for position in ("mean", "all"):
            print(f"| {position} | {' | '.join(peak(position, each) for each in _LENGTHS)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    commands = parser.add_subparsers(required=True)
    (timing := commands.add_parser("scores")).set_defaults(run=scores)
    timing.add_argument("verifier", type=Path, help="DATA_DIR/verifiers/NAME, with a running head")
    timing.add_argument("--data", type=Path, help="GSM8K's test split; made-up questions without it")
    timing.add_argument("--inputs", type=int, default=8, help="the first so many of the workload's")
    timing.add_argument("--pairs", type=int, default=20)
    (sizing := commands.add_parser("memory")).set_defaults(run=memory)
    sizing.add_argument("--generate", action="store_true", help="an answer of that length, in place of a text")
    options = parser.parse_args()
    print(describe_machine())
    options.run(options)


if __name__ == "__main__":
    main()
