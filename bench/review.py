"""Review and audit in simulation, where the truth is known: `python -m bench.review`."""

import argparse
import json
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.special import expit, ndtri

from lasttoken.answer.arrays import Array
from lasttoken.review.betting import audit
from lasttoken.review.sequence import PILOT_SHARE, Entry, ReviewProgress, progress

LEVEL = 0.8
Curve = Callable[[Array], Array]
"""The chance that an answer is right, by the share of answers that are surer than it."""

CURVES: dict[str, Curve] = {
    "just under the level everywhere": lambda rank: np.full_like(rank, 0.795),
    "under it, with a good stretch further down": lambda rank: np.where(
        rank < 0.15, 0.7, np.where(rank < 0.3, 0.89, 0.3)
    ),
    "slowly falling": lambda rank: 0.9 - 0.4 * rank,
    "a weak model": lambda rank: expit(-2.5 - 2 * ndtri(rank)),
    "a middling model": lambda rank: 0.98 * expit(-0.45 - 1.8 * ndtri(rank)),
    "a strong model": lambda rank: expit(1.8 - 1.5 * ndtri(rank)),
    "hopeless": lambda rank: 0.5 - 0.4 * rank,
}
_RANKS = (np.arange(10_000) + 0.5) / 10_000


def reviewed(confidence: Array, right: Array, random: np.random.Generator, level: float = LEVEL) -> ReviewProgress:
    """To the end. Every threshold that a person could have stopped at is stricter than the last."""
    is_pilot = random.random(len(right)) < PILOT_SHARE
    pool = [Entry(str(at), float(confidence[at]), bool(is_pilot[at])) for at in random.permutation(len(right))]
    labels: dict[str, bool] = {}
    while (state := progress(pool, level, labels)).wanted:
        labels |= {id: bool(right[int(id)]) for id in state.wanted}
    return state


def certificates(curve: Curve, questions: int, runs: int) -> dict[str, float]:
    """A run is false if any threshold that passed is, as the worst stopping rule would have it."""
    random, truth = np.random.default_rng(0), np.cumsum(curve(_RANKS)) / np.arange(1, len(_RANKS) + 1)
    false, coverages, labels = 0, [], []
    for _ in range(runs):
        ranks = random.random(questions).clip(1e-6, 1 - 1e-6)
        state = reviewed(1 - ranks, random.random(questions) < curve(ranks), random)
        coverage = 1 - state.passed.threshold if state.passed else 0
        false += bool(state.passed and truth[: max(1, round(coverage * len(truth)))].min() < LEVEL)
        coverages.append(coverage)
        labels.append(state.labelled)
    return {
        "false": false / runs,
        "certified": float(np.mean(np.array(coverages) > 0)),
        "median coverage": round(float(np.median(coverages)), 3),
        "coverage in hindsight": round(float(_RANKS[truth >= LEVEL].max(initial=0)), 3),
        "median labels": float(np.median(labels)),
        "most labels": max(labels),
    }


def false_withdrawals(runs: int, labels: int = 1000) -> float:
    """With the accuracy exactly at the level, and a look after each label."""
    drawn = np.random.default_rng(0).random((runs, labels)) < LEVEL
    return float(np.mean([audit(each, LEVEL).state == "broken" for each in drawn.astype(int).tolist()]))


def labels_to_catch(accuracy: float, runs: int, before: int = 0) -> float:
    """The median, after `before` labels at the level."""
    drawn = np.random.default_rng(1).random((runs, before + 1000)) < np.repeat([LEVEL, accuracy], [before, 1000])
    counts = np.array([audit(each, LEVEL).labelled for each in drawn.astype(int).tolist()]) - before
    return float(np.median(counts[counts > 0]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=400)
    parser.add_argument("--questions", type=int, nargs="+", default=[400, 3000])
    options = parser.parse_args()
    figures: dict[str, Any] = {
        f"{name}, {questions} questions": certificates(curve, questions, options.runs)
        for name, curve in CURVES.items()
        for questions in options.questions
    }
    figures["false withdrawals"] = false_withdrawals(options.runs)
    for accuracy, before in ((0.6, 0), (0.7, 0), (0.6, 200)):
        figures[f"labels to catch {accuracy}, after {before}"] = labels_to_catch(accuracy, options.runs, before)
    for name, values in figures.items():
        print(f"{name}: {json.dumps(values)}")


if __name__ == "__main__":
    main()
