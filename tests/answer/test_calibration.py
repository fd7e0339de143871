import numpy as np
import pytest
from scipy.stats import binom

from lasttoken.answer.calibration import calibrate, lower_bound
from lasttoken.answer.replay import NEVER, Outcomes
from lasttoken.core.errors import InvalidInput


def calibrated(random, questions, power):
    """Confidence is uniform, and an answer is right with its confidence to this power: above 1 it overstates."""
    confidence = random.random(questions)
    right = (random.random(questions) < confidence**power).astype(float)
    return calibrate(random.random(300), Outcomes(right, confidence, np.ones(questions), np.ones(questions)), 0.2)


def true_accuracy(threshold, power):
    return (1 - threshold ** (power + 1)) / (power + 1) / (1 - threshold)


@pytest.mark.parametrize(("power", "accuracy"), [(1, 0.8), (2, 0.7), (0.5, 0.9)])
def test_the_bound_fails_in_at_most_a_tenth_of_calibrations(power, accuracy):
    random = np.random.default_rng(0)
    offered = [each for _ in range(200) if (each := calibrated(random, 500, power)).best >= accuracy]
    failures = sum(true_accuracy(each.cut(accuracy).threshold, power) < accuracy for each in offered)
    assert len(offered) > 120
    assert 0 < failures <= binom.ppf(0.95, 200, 0.1)


def test_the_bound_is_the_exact_one():
    assert binom.sf(84, 100, lower_bound(np.array([85]), np.array([100]))) == pytest.approx(0.1)
    assert lower_bound(np.array([22, 0, 0]), np.array([22, 5, 0])) == pytest.approx([0.1 ** (1 / 22), 0, 0])


def test_a_level_past_the_data_is_refused_with_the_best_one_and_a_remedy():
    guarantee = calibrated(np.random.default_rng(1), 150, 1)
    assert guarantee.offers()[-1]["accuracy"] == guarantee.best
    coverages = [offer["coverage"] for offer in guarantee.offers()]
    assert coverages == sorted(coverages, reverse=True)
    with pytest.raises(
        InvalidInput, match=rf"150 calibration questions support at most {guarantee.best}\. .*\d more q"
    ):
        guarantee.cut(0.97)


def test_questions_that_are_never_answered_support_nothing():
    never = np.full(50, NEVER)
    guarantee = calibrate(never, Outcomes(np.ones(50), never, np.ones(50), np.ones(50)), 0.2)
    assert guarantee.offers() == []
    with pytest.raises(InvalidInput, match="support no level"):
        guarantee.cut(0.1)
