"""Learn-then-Test: thresholds in an order that validation fixes, each with a bound over whole groups."""

import numpy as np

from .arrays import Array
from .guarantee import TEST_RISK, Cut, Guarantee
from .replay import NEVER, Outcomes

_COVERAGES = np.arange(1, 50) / 50
_DRAWS, _DRAWS_AT_ONCE = 10_000, 250


def calibrate(validation: Outcomes, calibration: Outcomes, share: float) -> Guarantee:
    """A level is supported down to the first threshold that fails it, so one risk covers the whole sequence.

    Among very few answers even a flawless run fails. So the tests start where validation expects the highest bound.
    """
    known, questions = validation.confidence[validation.confidence > NEVER], len(calibration.right)
    quantiles: Array = np.quantile(known, 1 - _COVERAGES, method="lower") if len(known) else known
    # The margin keeps equal confidences on one side, however a server's batch rounds them.
    thresholds = np.unique(np.append(0.999 * quantiles, 0))[::-1]

    expected, hoped = _by_group(validation, thresholds, validation.confidence)
    scale = questions / max(1, len(validation.right)) / ((_usual_size(expected) + 1) / 2)
    start = int(lower_bound(scale * hoped.sum(0), scale * expected.sum(0)).argmax())

    answered, right = _by_group(calibration, thresholds, calibration.right)
    bounds = group_bound(right, answered, _usual_size(np.vstack([answered, expected])))
    bounds = np.append(np.zeros(start), np.minimum.accumulate(bounds[start:]))
    columns = zip(thresholds.tolist(), answered.sum(0).tolist(), right.sum(0).tolist(), bounds.tolist(), strict=True)
    return Guarantee(
        questions=questions,
        groups=len(answered),
        share=share,
        samples=float(calibration.samples.mean()) if questions else 0,
        cuts=[Cut(**dict(zip(Cut.model_fields, column, strict=True))) for column in columns],
    )


def lower_bound(right: Array, answered: Array) -> Array:
    """Clopper and Pearson's, one-sided."""
    from scipy.stats import beta  # too slow to import for a server's start

    return np.nan_to_num(beta.ppf(TEST_RISK, right, answered - right + 1))


def group_bound(right: Array, answered: Array, size: Array) -> Array:
    """From `[groups, thresholds]` counts: Gaffke's bound, on the share of right answers.

    Groups are weighted at random, beside one more of that `size` that is wholly wrong. Where each has a single
    answer that is Clopper and Pearson's bound, and groups whose answers fare alike count as about one answer each.
    """
    if (size <= 1).all():
        return lower_bound(right.sum(0), answered.sum(0))
    random, shares = np.random.default_rng(0), []
    for _ in range(_DRAWS // _DRAWS_AT_ONCE):
        weights = random.standard_exponential((_DRAWS_AT_ONCE, len(right) + 1))
        shares.append(weights[:, 1:] @ right / (weights[:, 1:] @ answered + weights[:, :1] * size))
    return np.quantile(np.concatenate(shares), TEST_RISK, axis=0)


def _usual_size(answered: Array) -> Array:
    """How many answers the group of a random answer has."""
    return np.maximum(1, np.square(answered).sum(0) / np.maximum(1, answered.sum(0)))


def _by_group(outcomes: Outcomes, thresholds: Array, values: Array) -> tuple[Array, Array]:
    """`[groups, thresholds]`, in the order of their names: how many are answered, and the sum of their values."""
    names, group = np.unique(
        np.arange(len(values)) if outcomes.groups is None else outcomes.groups, return_inverse=True
    )
    given = outcomes.confidence[:, None] >= thresholds
    answered, sums = np.zeros((2, len(names), len(thresholds)))
    np.add.at(answered, group, given)
    np.add.at(sums, group, given * values[:, None])
    return answered, sums
