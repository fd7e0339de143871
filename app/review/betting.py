"""The audit's tests. They are bets against a level, so they stay valid however often one looks (Ville's inequality)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from ..answer.guarantee import RISK

State = Literal["unknown", "holds", "broken"]

FALSE_ALARM = 0.05  # over any number of labels
_FALLS = np.array([1.7, 2.7, 6.0]), np.array([0.2, 0.6, 0.2])  # by how much the odds of a wrong answer grow; stakes
_RISES = np.array([0.7, 0.45, 0.15]), np.array([0.3, 0.4, 0.3])
_AT_ONCE = 0.5  # of the stake. The rest comes in label by label, so that a good past cannot hide a later fall
_HALF_SPENT = 300  # labels
_MOST_WEALTH = 10 / RISK  # which a few wrong answers can undo
_LEVELS = np.arange(1, 200) / 200


@dataclass(frozen=True)
class Finding:
    state: State
    labelled: int  # up to the one that broke it
    right: int


def audit(labels: Sequence[int | None], level: float) -> Finding:
    """`labels` are in the order of their draw. None is a skip, and counts against whichever claim is being tested."""
    (fall, fall_stakes), (rise, rise_stakes) = _FALLS, _RISES
    against, wealth, unspent = np.zeros(len(fall)), rise_stakes, 1.0
    for count, label in enumerate(labels, 1):
        left = (1 - _AT_ONCE) * _HALF_SPENT / (_HALF_SPENT + count - 1)
        against, unspent = (against + (unspent - left) * fall_stakes) * _ratio(label == 0, level, fall), left
        if against.sum() + unspent >= 1 / FALSE_ALARM:
            return Finding("broken", count, list(labels[:count]).count(1))
        wealth = wealth * _ratio(label != 1, level, rise)
        wealth = wealth * min(1, _MOST_WEALTH / wealth.sum())
    return Finding("holds" if wealth.sum() >= 1 / RISK else "unknown", len(labels), list(labels).count(1))


def fall_begins(labels: Sequence[int | None], level: float) -> int:
    """The place from which the labels look most like a fall."""
    gains = [np.log(_ratio(label == 0, level, _FALLS[0][1])) for label in labels]
    return int(np.cumsum(gains[::-1])[::-1].argmax())


def lower_bound(right: int, labelled: int) -> float:
    """On the accuracy so far, valid at all times together with 90% confidence."""
    rise, stakes = _RISES
    wrong, good = (np.log(_ratio(is_wrong, _LEVELS[:, None], rise)) for is_wrong in (True, False))
    wealth = np.logaddexp.reduce(np.log(stakes) + right * good + (labelled - right) * wrong, axis=1)
    return float(_LEVELS[wealth >= -np.log(RISK)].max(initial=0))


def _ratio(is_wrong: bool, level: Any, odds: NDArray[np.float64]) -> NDArray[np.float64]:
    """What a bet pays. Its mean is 1 where the accuracy is exactly `level`."""
    return np.asarray((odds if is_wrong else 1) / (level + (1 - level) * odds))
