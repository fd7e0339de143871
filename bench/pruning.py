"""Pruned best-of-8 on questions that its verifier has not seen: python -m bench.pruning DATA WORK

It needs the store facts_chat of bench.subsets. The answers stay in WORK, and a second run adds to them.
"""

import argparse
import json
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from lasttoken.answer.horizon import Trace, best_of, rules_for, spent
from lasttoken.answer.pruning import Pruning
from lasttoken.core.settings import Settings
from lasttoken.evaluation.metrics import Array, Bootstrap, Figure
from lasttoken.grading.grader import Grader
from lasttoken.service import Service
from lasttoken.store.states import Sample

from .machine import describe_machine
from .subsets import SUBSETS, shuffled_groups
from .token_heads import trained
from .verifier import cell

NAME, _AT_ONCE = "facts_chat", 8
_SPLITS = {"val_split": 0.3, "test_split": 0.05, "calibration_split": 0}  # the new questions are the test
Row = dict[str, Any]


def ask(service: Service, questions: list[Row], **more: Any) -> dict[str, Any]:
    seeds = [int(each["id"].rpartition("-")[2]) for each in questions]
    parameters = SUBSETS[NAME][2] | {"temperature": 0.8, "seed": seeds, "verifier": f"{NAME}-0"} | more
    return service.predict({"inputs": [each["question"] for each in questions], "parameters": parameters})


def answered(service: Service, questions: list[Row]) -> list[list[Row]]:
    reply, n = ask(service, questions, token_scores=True, logprobs=True), SUBSETS[NAME][2]["n"]
    rows = []
    for row, (text, cut) in enumerate(zip(reply["generated"], reply["hit_cap"], strict=True)):
        references = questions[row // n]["answers"]
        sample = Sample(id="", group="", text=text, label=None, hit_cap=cut, n_tokens=1, references=references)
        own = {key: reply[key][row] for key in ("token_scores", "logprobs", "hit_cap")}
        Grader("contains").grade([sample])
        rows.append(own | {"right": sample.label == 1})
    return [rows[first : first + n] for first in range(0, len(rows), n)]


def traces(answers: list[list[Row]], scores: Callable[[Row], Array]) -> list[list[Trace]]:
    return [
        [Trace(np.arange(len(row["logprobs"])) + 1, scores(row), not row["hit_cap"], row["right"]) for row in rows]
        for rows in answers
    ]


def by_logprob(row: Row) -> Array:
    """The geometric mean of the tokens' probabilities so far."""
    return np.exp(np.cumsum(row["logprobs"]) / np.arange(1, len(row["logprobs"]) + 1))


def curve(answers: list[list[Row]], chosen: Pruning) -> None:
    scored, likely = traces(answers, lambda row: np.array(row["token_scores"])), traces(answers, by_logprob)
    bootstrap, (right, tokens) = Bootstrap(np.arange(len(answers)), 0), best_of(None, scored)
    rows = [row for each in answers for row in each]
    print(
        f"{len(answers)} questions, {tokens.sum() / len(rows):.1f} tokens an answer, "
        f"{np.mean([row['hit_cap'] for row in rows]):.1%} cut off. Right: a random answer "
        f"{np.mean([row['right'] for row in rows]):.3f}, the best by logprob {best_of(None, likely)[0].mean():.3f}, "
        f"by score {right.mean():.3f}, any {np.mean([any(row['right'] for row in each) for each in answers]):.3f}. "
        f"The verifier's horizon is {chosen.horizon}."
    )

    def cells(rule: Pruning, guides: list[list[Trace]]) -> str:
        """Whichever score prunes, the verifier picks among the answers that finish."""
        lengths = [spent(rule, each) for each in guides]
        left = [
            [trace for trace, got in zip(each, own, strict=True) if got == trace.length]
            for each, own in zip(scored, lengths, strict=True)
        ]
        change = best_of(None, left)[0] - right
        measured = Figure.of(bootstrap.measure(lambda weights: np.average(change, weights=weights))).named("x")
        return f"{sum(map(sum, lengths)) / tokens.sum():.0%} | {cell(measured, 'x', '+.3f')}"

    print("| Horizon | By score: tokens | Accuracy | By logprob: tokens | Accuracy |\n" + "| --- " * 5 + "|")
    rules = {rule.horizon: rule for rule in [*rules_for(scored, 1), chosen]}
    for horizon, rule in sorted(rules.items(), reverse=True):
        print(f"| {horizon} | {cells(rule, scored)} | {cells(rule, likely)} |")


def timed(service: Service, questions: list[Row], horizon: int) -> None:
    """One question to a request, with and without pruning in turns."""
    ask(service, questions[:1], max_new_tokens=8, prune=True)
    totals = np.zeros((2, 2))
    for turn, question in enumerate(questions):
        for pruned in (turn % 2, 1 - turn % 2):
            service.clear_prefix_cache()
            started = time.perf_counter()
            reply = ask(service, [question], **({"prune": True, "prune_horizon": horizon} if pruned else {}))
            totals[pruned] += time.perf_counter() - started, sum(reply["n_tokens"])
    print(describe_machine())
    for name, (seconds, tokens) in zip(("Unpruned", f"Horizon {horizon}"), totals, strict=True):
        print(f"{name}: {len(questions)} questions, {tokens:.0f} tokens, {seconds:.1f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--questions", type=int, default=200)
    parser.add_argument("--time", type=int, metavar="QUESTIONS", help="time so many, in place of the curve")
    options = parser.parse_args()
    verifier, _ = trained(options.work, NAME, 0, **_SPLITS)
    assert verifier.pruning
    # The subset is the start of this order.
    unseen = [json.loads(line) for (line,) in reversed(shuffled_groups(options.data / "facts.jsonl"))]
    kept = options.work / "pruning.jsonl"
    answers = list(map(json.loads, kept.read_text().splitlines())) if kept.exists() else []
    if options.time or len(answers) < options.questions:
        with closing(Service(Settings(model=verifier.model, data_dir=options.work))) as service:
            if options.time:
                return timed(service, unseen[: options.time], verifier.pruning.horizon)
            while more := unseen[len(answers) : options.questions][:_AT_ONCE]:
                answers += (new := answered(service, more))
                with kept.open("a") as file:
                    file.writelines(f"{json.dumps(each)}\n" for each in new)
    return curve(answers[: options.questions], verifier.pruning)


if __name__ == "__main__":
    main()
