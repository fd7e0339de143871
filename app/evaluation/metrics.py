"""AUROC and its kin, with intervals from resampling whole groups."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..training.guardrails import BINS, tally

Array = NDArray[Any]
Statistic = Callable[[Array], float]
"""A figure, as a function of how many times each row counts."""

REPLICATES = 1000
COVERAGES = (1.0, 0.9, 0.75, 0.5, 0.25, 0.1)


def auroc(scores: Array, labels: Array) -> float:
    return auroc_of(scores, labels)(np.ones(len(labels)))


def auroc_of(scores: Array, labels: Array) -> Statistic:
    ranks = np.unique(scores, return_inverse=True)[1]

    def statistic(weights: Array) -> float:
        right, wrong = np.bincount(ranks, weights * labels), np.bincount(ranks, weights * (1 - labels))
        pairs = right.sum() * wrong.sum()
        return float(right @ (wrong.cumsum() - wrong / 2) / pairs) if pairs else np.nan

    return statistic


def calibration_error_of(scores: Array, labels: Array) -> Statistic:
    bins = np.digitize(scores, np.arange(1, BINS) / BINS)
    return lambda weights: float(np.abs(np.bincount(bins, weights * (scores - labels))).sum() / weights.sum())


def rows_by_group(groups: Array) -> list[Array]:
    return np.split(np.argsort(groups, kind="stable"), np.bincount(groups).cumsum()[:-1])


def mean_of(values: Array, groups: list[Array]) -> Statistic:
    """Of one value per group."""
    first_rows = [rows[0] for rows in groups]

    def statistic(weights: Array) -> float:
        counts = weights[first_rows]
        return float(counts @ values / counts.sum()) if counts.any() else np.nan

    return statistic


def auroc_within_of(scores: Array, labels: Array, mixed_groups: list[Array]) -> Statistic:
    """How often a right answer outscores a wrong one to the same question, which leaves out its difficulty."""
    return mean_of(np.array([auroc(scores[rows], labels[rows]) for rows in mixed_groups]), mixed_groups)


class Bootstrap:
    """Every statistic sees the same resamples, so the difference of two is a paired one."""

    def __init__(self, clusters: Array, seed: int) -> None:
        self._clusters, self._seed = clusters, seed

    def measure(self, *runs: Statistic) -> Array:
        """The value on the data itself, then on each resample. Several runs are averaged, and resampled too."""
        values = np.array([[run(weights) for run in runs] for weights in self._weights()])
        drawn = np.random.default_rng(self._seed).integers(len(runs), size=values.shape)
        drawn[0] = np.arange(len(runs))
        return np.take_along_axis(values, drawn, axis=1).mean(axis=1)

    def _weights(self) -> Iterator[Array]:
        random, count = np.random.default_rng(self._seed), self._clusters.max() + 1
        yield np.ones(len(self._clusters))
        for _ in range(REPLICATES):
            yield np.bincount(random.integers(count, size=count), minlength=count)[self._clusters]


def with_interval(name: str, measured: Array) -> dict[str, Any]:
    """`name`, and `name_interval` at 95%."""
    return {name: float(measured[0]), f"{name}_interval": np.nanpercentile(measured, [2.5, 97.5]).tolist()}


def reliability(scores: Array, labels: Array) -> list[dict[str, float]]:
    return [
        {"score": score / count, "accuracy": right / count, "samples": int(count)}
        for count, score, right in tally(scores, labels).T.tolist()
        if count
    ]


def accuracy_at_coverage(scores: Array, labels: Array) -> list[dict[str, float]]:
    """The share of right answers among those kept, when only the highest-scoring are."""
    order = np.argsort(-scores, kind="stable")
    kept = [order[: max(1, round(coverage * len(order)))] for coverage in COVERAGES]
    return [
        {"coverage": coverage, "threshold": float(scores[rows[-1]]), "accuracy": float(labels[rows].mean())}
        for coverage, rows in zip(COVERAGES, kept, strict=True)
    ]
