"""Figures with intervals, from resampling whole groups."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import Any, Self

import numpy as np

from ..answer.arrays import Array
from ..training.guardrails import BINS

Statistic = Callable[[Array], float]
"""A figure, as a function of how many times each row counts."""

REPLICATES = 1000
_TAIL = 0.025


@dataclass(frozen=True)
class Figure:
    """With its 95% interval, in which it always lies. The difference of two from one `Bootstrap` is a paired one."""

    value: float
    low: float
    high: float
    measured: Array = field(default_factory=lambda: np.zeros(1), repr=False, compare=False)

    @classmethod
    def of(cls, measured: Array) -> Self:
        value, (low, high) = float(measured[0]), np.nanquantile(measured, [_TAIL, 1 - _TAIL]).tolist()
        return cls(value, min(low, value), max(high, value), measured)

    def __sub__(self, other: "Figure") -> "Figure":
        return Figure.of(self.measured - other.measured)

    def from_few(self, groups: int) -> Self:
        """Of a share. Resampling cannot show what so few groups may have missed altogether: 8 of 8 is no certainty."""
        seen = _TAIL ** (1 / groups)
        return replace(self, low=min(self.low, seen), high=max(self.high, 1 - seen))

    def named(self, name: str) -> dict[str, Any]:
        return {name: self.value, f"{name}_interval": [self.low, self.high]}


class Bootstrap:
    """Every statistic sees the same resamples. `groups` has each row's, by any name."""

    def __init__(self, groups: Array | Sequence[str], seed: int) -> None:
        self._groups, self._seed = numbered(groups), seed

    def measure(self, *runs: Statistic) -> Array:
        """The value on the data itself, then on each resample. Several runs are averaged, and resampled too."""
        values = np.array([[run(weights) for run in runs] for weights in self._weights()])
        drawn = np.random.default_rng(self._seed).integers(len(runs), size=values.shape)
        drawn[0] = np.arange(len(runs))
        return np.take_along_axis(values, drawn, axis=1).mean(axis=1)

    def share(self, values: Array, among: Array | float = 1.0) -> Figure:
        """The mean of values from 0 to 1, over the rows that `among` marks."""
        return Figure.of(self.measure(share_of(values, among))).from_few(self._count(among))

    def auroc(self, labels: Array, *runs: Array) -> Figure:
        measured = self.measure(*(auroc_of(scores, labels) for scores in runs))
        return Figure.of(measured).from_few(min(self._count(labels), self._count(1 - labels)))

    def calibration_error(self, scores: Array, labels: Array, among: Array | float = 1.0) -> Figure:
        """Noise only adds to it, so resamples lie above it. It is at most that noise above the truth."""
        bins = np.digitize(scores, np.arange(1, BINS) / BINS)
        gaps = np.array([share_by_bin(bins, scores - labels, weights * among) for weights in self._weights()])
        errors, noise = np.abs(gaps).sum(1), np.quantile(np.abs(gaps - gaps[0]).sum(1), 1 - 2 * _TAIL)
        value = float(errors[0])
        return Figure(value, max(0, value - float(noise)), min(1, value + 2 * float(errors.std())), errors)

    def _count(self, among: Array | float) -> int:
        return len(np.unique(self._groups[np.broadcast_to(among, self._groups.shape) > 0]))

    def _weights(self) -> Iterator[Array]:
        random, count = np.random.default_rng(self._seed), self._groups.max() + 1
        yield np.ones(len(self._groups))
        for _ in range(REPLICATES):
            yield np.bincount(random.integers(count, size=count), minlength=count)[self._groups]


def numbered(names: Array | Sequence[str]) -> Array:
    return np.unique(names if isinstance(names, np.ndarray) else np.array(names, object), return_inverse=True)[1]


def has_both(labels: Array) -> bool:
    return len(labels) > 0 and bool(np.ptp(labels))


def share_of(values: Array, among: Array | float = 1.0) -> Statistic:
    def statistic(weights: Array) -> float:
        counts = weights * among
        return float(counts @ values / counts.sum()) if counts.any() else np.nan

    return statistic


def share_by_bin(bins: Array, values: Array, weights: Array) -> Array:
    return np.bincount(bins, weights * values, BINS) / max(1, weights.sum())


def auroc_of(scores: Array, labels: Array) -> Statistic:
    ranks = numbered(scores)

    def statistic(weights: Array) -> float:
        right, wrong = np.bincount(ranks, weights * labels), np.bincount(ranks, weights * (1 - labels))
        pairs = right.sum() * wrong.sum()
        return float(right @ (wrong.cumsum() - wrong / 2) / pairs) if pairs else np.nan

    return statistic


def plain(value: Any) -> Any:
    """A report as JSON values. A figure `x` becomes `x` and `x_interval`, and an optional field that is unset goes."""
    if is_dataclass(value):
        found: dict[str, Any] = {}
        for each in fields(value):
            if isinstance(own := getattr(value, each.name), Figure):
                found |= own.named(each.name)
            elif each.repr and not (own is None and each.default is None):
                found[each.name] = plain(own)
        return found
    if isinstance(value, Mapping):
        return {name: plain(each) for name, each in value.items()}
    return list(map(plain, value)) if isinstance(value, list | tuple) else value
