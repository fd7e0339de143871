import numpy as np
import pytest
from scipy.stats import binom

from bench.calibration import WORLDS
from lasttoken.answer.calibration import calibrate, group_bound, lower_bound
from lasttoken.answer.guarantee import RISK, TEST_RISK
from lasttoken.answer.replay import NEVER, Outcomes
from lasttoken.core.errors import InvalidInput


def outcomes(confidence, right, groups=None):
    return Outcomes(np.asarray(right, float), confidence, *np.ones((2, len(confidence))), groups)


def drawn(world, random, questions):
    groups, confidence, chance = world.draw(random, questions)
    return outcomes(confidence, random.random(len(chance)) < chance, groups)


@pytest.mark.parametrize("world", [each for each in WORLDS.values() if each.copies == 1])
def test_at_most_a_tenth_of_calibrations_list_a_false_level(world):
    random = np.random.default_rng(0)
    guarantees = [calibrate(drawn(world, random, 300), drawn(world, random, 600), 0.2) for _ in range(60)]
    assert np.median([each.best for each in guarantees]) > 0.65
    assert sum(map(world.is_broken, guarantees)) <= binom.ppf(0.9, 60, RISK)


def test_near_copies_count_once():
    guarantee, _ = WORLDS["Each typed six ways"].calibrations(0, 600)
    assert (guarantee.questions, guarantee.groups) == (20, 20)


def test_groups_keep_most_of_their_questions_worth():
    ours, singles = WORLDS["Groups of 10, from hard to easy"].calibrations(0, 3000)
    assert (ours.questions, ours.groups, singles.questions) == (600, 60, 60)
    assert ours.best > max(0.8, singles.best)


def test_the_order_of_the_questions_changes_nothing():
    random, world = np.random.default_rng(0), WORLDS["Groups of 10, from hard to easy"]
    validation, given, order = drawn(world, random, 300), drawn(world, random, 400), random.permutation(400)
    shuffled = outcomes(given.confidence[order], given.right[order], given.groups[order])
    assert calibrate(validation, given, 0.2) == calibrate(validation, shuffled, 0.2)


def test_the_bound_is_the_exact_one_and_groups_that_fare_alike_count_as_one_answer():
    (exact,) = lower_bound(np.array([85]), np.array([100]))
    assert binom.sf(84, 100, exact) == pytest.approx(TEST_RISK)
    assert lower_bound(np.array([22, 0, 0]), np.array([22, 5, 0])) == pytest.approx([TEST_RISK ** (1 / 22), 0, 0])
    right = 7.0 * (np.arange(100) < 85)[:, None]
    assert group_bound(right, np.full((100, 1), 7.0), np.array([7])) == pytest.approx(exact, abs=0.004)


def test_a_level_past_the_data_is_refused_with_the_best_one_and_a_remedy():
    random, world = np.random.default_rng(1), WORLDS["Independent questions"]
    guarantee = calibrate(drawn(world, random, 300), drawn(world, random, 150), 0.2)
    assert guarantee.offers()[-1]["accuracy"] == guarantee.best
    coverages = [offer["coverage"] for offer in guarantee.offers()]
    assert coverages == sorted(coverages, reverse=True)
    with pytest.raises(
        InvalidInput, match=rf"150 calibration questions support at most {guarantee.best}\. .*\d more q"
    ):
        guarantee.cut(0.97)


def test_questions_that_are_never_answered_support_nothing():
    never = outcomes(np.full(50, NEVER), np.ones(50))
    guarantee = calibrate(never, never, 0.2)
    assert guarantee.offers() == []
    with pytest.raises(InvalidInput, match="support no level"):
        guarantee.cut(0.1)
