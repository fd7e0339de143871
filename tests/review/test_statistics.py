"""The claims, in simulations with known truth. `python -m bench.review` runs them at length."""

import numpy as np
import pytest

from bench.review import CURVES, certificates, false_withdrawals, labels_to_catch
from lasttoken.review.betting import audit, lower_bound


def test_a_level_that_is_just_missed_is_rarely_certified():
    assert certificates(CURVES["just under the level everywhere"], 400, runs=60)["false"] <= 0.1


@pytest.mark.parametrize(("curve", "share"), [("a middling model", 0.5), ("a strong model", 0.7)])
def test_200_labels_get_much_of_the_coverage_that_hindsight_would(curve, share):
    found = certificates(CURVES[curve], 1200, runs=25)
    assert found["most labels"] <= 200 and found["false"] <= 0.1
    assert found["median coverage"] >= share * found["coverage in hindsight"]


def test_a_hopeless_level_is_given_up_early():
    found = certificates(CURVES["hopeless"], 1200, runs=15)
    assert found["certified"] == 0 and found["median labels"] <= 32


def test_the_audit_rarely_raises_a_false_alarm_and_soon_catches_a_fall():
    assert false_withdrawals(runs=100) <= 0.05
    assert labels_to_catch(0.6, runs=200) <= 40


def test_a_good_past_hides_no_fall_and_a_skip_supports_neither_claim():
    assert audit([1] * 500, 0.8).state == "holds"
    assert audit([1] * 500 + [0] * 12, 0.8).state == "broken"
    assert audit([None] * 100, 0.8).state == "unknown"


def test_the_bound_holds_at_all_times():
    runs = (np.random.default_rng(0).random((100, 300)) < 0.8).cumsum(1)
    assert np.mean([any(lower_bound(run[at], at + 1) > 0.8 for at in range(4, 300, 5)) for run in runs]) <= 0.1
    assert 0.8 < lower_bound(270, 300) < 0.9
