"""A step's sampling beside transformers' logits processors, at two lengths of answer: python -m bench.sampler"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import torch
from torch import Tensor
from transformers import (
    LogitsProcessorList,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopPLogitsWarper,
)

from lasttoken.engine.local.sampler import choose, read
from lasttoken.engine.local.sequence import Sequence
from lasttoken.engine.local.steering import Steering
from lasttoken.engine.protocol import Prompt
from lasttoken.engine.sampling import Sampling

from .machine import describe_machine

LENGTHS = (16, 16_000)
CASES: list[dict[str, Any]] = [
    {"temperature": 0.8},
    {"temperature": 0.8, "top_p": 0.9},
    {"repetition_penalty": 1.1},
    {"temperature": 0.8, "top_p": 0.9, "repetition_penalty": 1.1},
]
PROCESSORS = {
    "repetition_penalty": RepetitionPenaltyLogitsProcessor,
    "temperature": TemperatureLogitsWarper,
    "top_p": TopPLogitsWarper,
}


def ours(logits: Tensor, answers: Tensor, options: dict[str, Any]) -> Callable[[], None]:
    steering = Steering()
    rows = [Sequence(Prompt((0,), Sampling(10**9, **options), seed=seed)) for seed in range(len(logits))]
    for row, answer in zip(rows, answers.tolist(), strict=True):
        row.output += answer

    def step() -> None:
        tokens = choose(steering.apply(logits, rows)[0], rows)
        for row, pick in zip(rows, read(logits, list(range(len(rows))), tokens, [None] * len(rows)), strict=True):
            row.output.append(pick.token)

    return step


def stock(logits: Tensor, answers: Tensor, options: dict[str, Any]) -> list[int]:
    processors = LogitsProcessorList(make(options[name]) for name, make in PROCESSORS.items() if name in options)
    scores = processors(answers, logits)
    return (scores.softmax(-1).multinomial(1)[:, 0] if "temperature" in options else scores.argmax(-1)).tolist()


def milliseconds(steps: list[Callable[[], Any]], repeats: int) -> list[float]:
    """They take turns, and the first turn is left out."""
    times: list[list[float]] = [[] for _ in steps]
    for _ in range(repeats + 1):
        for own, step in zip(times, steps, strict=True):
            start = time.perf_counter()
            step()
            own.append(time.perf_counter() - start)
    return [1000 * median(own[1:]) for own in times]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=64)
    parser.add_argument("--vocabulary", type=int, default=49_152)
    parser.add_argument("--repeats", type=int, default=15)
    parser.add_argument("--device", default="cpu")
    given = parser.parse_args()
    torch.manual_seed(0)
    logits = 3 * torch.randn(given.rows, given.vocabulary, device=given.device)
    answers = [torch.randint(given.vocabulary, (given.rows, length), device=given.device) for length in LENGTHS]
    print(describe_machine())
    heads = [f"{name}, {length:,} tokens" for name in ("lasttoken", "transformers") for length in LENGTHS]
    print("| Options |", " | ".join(heads), "|\n" + "| --- " * (1 + len(heads)) + "|")
    for options in CASES:
        steps = [ours(logits, each, options) for each in answers]
        times = milliseconds(steps + [partial(stock, logits, each, options) for each in answers], given.repeats)
        print("|", ", ".join(f"`{name}`" for name in options), "|", " | ".join(f"{each:.1f}" for each in times), "|")


if __name__ == "__main__":
    main()
