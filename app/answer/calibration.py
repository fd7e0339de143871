"""Learn-then-Test: thresholds in an order that validation fixes, each with an exact binomial bound."""

import numpy as np
from scipy.stats import beta

from ..evaluation.metrics import Array
from .guarantee import RISK, Cut, Guarantee
from .replay import NEVER, Outcomes

_COVERAGES = np.arange(1, 50) / 50


def lower_bound(right: Array, answered: Array) -> Array:
    """Clopper and Pearson's, one-sided."""
    return np.nan_to_num(beta.ppf(RISK, right, answered - right + 1))


def calibrate(validation_confidence: Array, calibration: Outcomes, share: float) -> Guarantee:
    """A level is supported down to the first threshold that fails it, so one risk covers the whole sequence.

    Among very few answers even a flawless run fails. So the tests start where validation expects the highest bound.
    """
    known, questions = validation_confidence[validation_confidence > NEVER], len(calibration.right)
    quantiles: Array = np.quantile(known, 1 - _COVERAGES, method="lower") if len(known) else known
    # The margin keeps equal confidences on one side, however a server's batch rounds them.
    thresholds = np.unique(np.append(0.999 * quantiles, 0))[::-1]
    expected, scale = known >= thresholds[:, None], questions / len(validation_confidence)
    start = int(lower_bound(scale * (expected @ known), scale * expected.sum(1)).argmax())

    given = calibration.confidence >= thresholds[:, None]
    answered, right = given.sum(1), (given @ calibration.right).astype(int)
    bounds = np.append(np.zeros(start), np.minimum.accumulate(lower_bound(right, answered)[start:]))
    columns = zip(thresholds.tolist(), answered.tolist(), right.tolist(), bounds.tolist(), strict=True)
    return Guarantee(
        questions=questions,
        share=share,
        samples=float(calibration.samples.mean()) if questions else 0,
        cuts=[Cut(**dict(zip(Cut.model_fields, column, strict=True))) for column in columns],
    )
