"""Certifies a level with few labels: a pilot plans the test, and the test goes from the surest answers downwards.

The pilot's questions set the thresholds, the size of the sample and where testing starts, and take no part in the test.
So each threshold's count is fixed before its labels are seen, and an exact binomial test applies. Testing ends at the
first threshold that fails, so one risk covers them all. Stopping sooner only leaves later tests undone, and is safe.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from ..answer.arrays import Array
from ..answer.guarantee import RISK

PILOT_SHARE = 0.2  # of the pool
PILOT_LABELS = 32
LEAST_CHANCE = 0.05  # of success, for a person's time to be asked for
_STEP = 1.08  # from one threshold's coverage to the next
_CURVES, _TRIALS = 4000, 400


class Entry(NamedTuple):
    id: str
    confidence: float  # negative where no threshold would let the answer through
    is_pilot: bool


@dataclass(frozen=True)
class Passed:
    threshold: float
    coverage: float
    labelled: int
    right: int


@dataclass(frozen=True)
class ReviewProgress:
    wanted: list[str]  # the ids to label next, in order. Empty once it is over
    passed: Passed | None  # the most generous threshold so far
    labelled: int
    needed: int  # how many more labels are likely
    chance: float  # that it ends with a certificate
    pool_is_short: bool = False  # more questions would have helped
    is_planning: bool = False  # the pilot is not over, so `needed` is a guess


def flawless(level: float) -> int:
    """The fewest answers that can pass, if all are right."""
    return math.ceil(math.log(RISK) / math.log(level))


def most_labels(level: float) -> int:
    return max(200, 5 * flawless(level))


def fewest_questions(level: float) -> int:
    return max(50, 3 * flawless(level))


def progress(pool: Sequence[Entry], level: float, right: Mapping[str, bool]) -> ReviewProgress:
    """`pool` is in random order. An answer that was skipped must be in `right` as False."""
    pilot = sorted((each for each in pool if each.is_pilot), key=lambda each: -each.confidence)
    tested = [each for each in pool if not each.is_pilot]
    answerable = sum(each.confidence >= 0 for each in pilot)
    if not (answerable and tested):
        return ReviewProgress([], None, 0, 0, 0, pool_is_short=True)
    places = _spread(answerable)
    known = [place for place in places if pilot[place].id in right]
    wanted = [pilot[place].id for place in places if pilot[place].id not in right]
    curves = _likely_curves((np.array(known) + 0.5) / len(pilot), np.array([right[pilot[at].id] for at in known], bool))
    budget, thresholds = most_labels(level) - len(places), _thresholds(pilot[:answerable])
    coverages = (np.array([each.confidence for each in pilot]) >= thresholds[:, None]).mean(1)
    plan = _best_plan(curves, coverages, len(tested), level, budget)
    is_short = plan.size == len(tested)
    if plan.chance < (LEAST_CHANCE / 5 if wanted else LEAST_CHANCE):
        return ReviewProgress([], None, len(known), 0, plan.chance, is_short)
    if wanted:
        return ReviewProgress(wanted, None, len(known), len(wanted) + plan.labels, plan.chance, is_short, True)

    ranked = sorted(tested[: plan.size], key=lambda each: -each.confidence)
    confidences, everyone = (np.array([each.confidence for each in part]) for part in (ranked, pool))
    counts = (confidences >= thresholds[:, None]).sum(1)
    allowed, passed = _wrong_allowed(level, budget), None
    # A count that cannot pass is known before any label, so the start may move past it or back from it.
    fitting = np.flatnonzero((counts >= flawless(level)) & (counts <= budget))
    start = np.clip(plan.start, fitting[0], fitting[-1]) if len(fitting) else len(counts)
    wanted, seen = [], 0
    for at in fitting[fitting >= start]:
        marks = [right.get(each.id) for each in ranked[: counts[at]]]
        seen = len(marks) - marks.count(None)
        if marks.count(False) > allowed[len(marks)]:
            break
        if None in marks:
            wanted = [each.id for each in ranked[: counts[fitting[-1]]] if each.id not in right]
            break
        passed = Passed(
            float(thresholds[at]), float(np.mean(everyone >= thresholds[at])), len(marks), marks.count(True)
        )
    needed = min(len(wanted), max(plan.labels - seen, marks.count(None))) if wanted else 0
    chance = 1 if passed else plan.chance if wanted else 0
    return ReviewProgress(wanted, passed, len(known) + seen, needed, chance, is_short)


def _spread(count: int) -> list[int]:
    """The ranks that the pilot labels. They crowd towards the surest, where a threshold is likely to fall."""
    taken = min(PILOT_LABELS, max(1, count // 2))
    return [at + int((count - taken) * ((at + 0.5) / taken) ** 2) for at in range(taken)]


def _thresholds(pilot: Sequence[Entry]) -> Array:
    """Strictest first. The margin keeps equal confidences on one side, however a server's batch rounds them."""
    ranks = np.unique((_STEP ** np.arange(math.log(len(pilot), _STEP) + 1)).astype(int).clip(max=len(pilot)))
    return np.unique([0, *(0.999 * pilot[rank - 1].confidence for rank in ranks)])[::-1]


@cache
def _wrong_allowed(level: float, most: int) -> Array:
    """By count, the most wrong answers with which it passes; -1 where none can."""
    from scipy.stats import binom  # slow to import, and a server's start would wait

    counts = np.arange(most + 1)
    wrong = binom.ppf(RISK, counts, 1 - level)
    return np.where(binom.cdf(wrong, counts, 1 - level) <= RISK, wrong, wrong - 1).astype(int)


def _accuracy(curves: Array, ranks: Array) -> Array:
    """[curves, ranks]: the chance that an answer is right, by the share of answers that are surer than it."""
    from scipy.special import expit, ndtri

    middle, slope, ceiling = curves.T[:, :, None]
    return np.asarray(ceiling * expit(middle - slope * ndtri(ranks.clip(1e-4, 1 - 1e-4))))


def _likely_curves(ranks: Array, right: Array) -> Array:
    """Draws from the posterior. It only plans: a wrong curve costs labels or coverage, and never validity."""
    random = np.random.default_rng(0)
    curves = np.column_stack(
        [random.normal(0, 2, _CURVES), random.uniform(0, 3.5, _CURVES), 1 - random.beta(0.6, 14, _CURVES)]
    )
    chances = _accuracy(curves, ranks)
    likelihood = np.where(right, chances, 1 - chances).prod(1) + 1e-300
    return curves[random.choice(_CURVES, _TRIALS, p=likelihood / likelihood.sum())]


class _Plan(NamedTuple):
    worth: float
    size: int  # of the sample
    start: int  # the first threshold to test
    chance: float
    labels: int


def _best_plan(curves: Array, coverages: Array, available: int, level: float, budget: int) -> _Plan:
    """Plays the test out on each curve, for each size and start. Some coverage is worth far more than none."""
    allowed, least = _wrong_allowed(level, budget), flawless(level)
    luck, best = np.random.default_rng(0).random((len(curves), budget)), _Plan(-1, available, 0, 0, 0)
    for size in np.unique(np.minimum(available, budget * 1.3 ** np.arange(16)).astype(int)):
        counts = np.round(coverages * size).astype(int)
        if not len(usable := np.flatnonzero((counts >= least) & (counts <= budget))):
            continue
        counts = counts[usable]
        wrong = (luck > _accuracy(curves, (np.arange(budget) + 0.5) / size)).cumsum(1)[:, counts - 1]
        passes = wrong <= allowed[counts]
        # From each start, the first test that fails.
        failing = np.where(passes, len(counts), np.arange(len(counts)))
        ends = np.minimum.accumulate(failing[:, ::-1], axis=1)[:, ::-1]
        worth = (passes * coverages[usable][ends - 1] ** 0.25).mean(0)
        if worth[at := int(worth.argmax())] > best.worth:
            labels = int(np.median(counts[ends[:, at].clip(max=len(counts) - 1)]))
            best = _Plan(float(worth[at]), int(size), int(usable[at]), float(passes[:, at].mean()), labels)
    return best
