from itertools import combinations

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from lasttoken.evaluation.best_of_n import majority_pick, top_pick
from lasttoken.evaluation.metrics import Bootstrap, auroc_of
from lasttoken.evaluation.ratings import Rater


@pytest.mark.parametrize("seed", range(5))
def test_weights_count_as_repeated_rows(seed):
    random = np.random.default_rng(seed)
    scores, labels, weights = random.random(60).round(1), random.integers(2, size=60), random.integers(4, size=60)
    expected = roc_auc_score(labels.repeat(weights), scores.repeat(weights))
    assert auroc_of(scores, labels)(weights) == pytest.approx(expected)


def test_copies_within_a_group_do_not_narrow_the_interval():
    random = np.random.default_rng(0)
    scores, labels = random.random(80), random.integers(2, size=80)

    def interval(copies):
        figure = Bootstrap(np.arange(80).repeat(copies), 0).auroc(labels.repeat(copies), scores.repeat(copies))
        return figure.low, figure.high

    assert interval(8) == pytest.approx(interval(1))
    assert np.ptp(interval(1)) == pytest.approx(2 * 1.96 * (1 / (3 * 80)) ** 0.5, rel=0.15)


def test_a_few_flawless_answers_are_no_certainty():
    bootstrap, labels = Bootstrap(np.arange(8), 0), np.arange(8) % 2
    assert bootstrap.share(np.ones(8)).low == pytest.approx(0.63, abs=0.01)  # Clopper and Pearson's
    assert bootstrap.share(np.zeros(8)).high == pytest.approx(0.37, abs=0.01)
    assert bootstrap.auroc(labels, labels).low < 0.5


@pytest.mark.parametrize("bias", [0, 0.15])
def test_the_calibration_error_and_its_true_value_lie_within_the_interval(bias):
    covered = 0
    for seed in range(20):
        random = np.random.default_rng(seed)
        scores = random.uniform(0.15, 1, 400)
        error = Bootstrap(np.arange(400), 0).calibration_error(scores, random.random(400) < scores - bias)
        assert error.low <= error.value <= error.high < bias + 0.15
        covered += error.low <= bias <= error.high
    assert covered >= 18


def test_a_questions_difficulty_earns_nothing_within_questions():
    labels, questions = np.array([1, 1, 1, 0, 1, 0, 0, 0]), np.arange(2).repeat(4)
    rating = Rater(labels, questions, questions, 0).rate(1 - questions)
    assert (rating.auroc.value, rating.auroc_within_groups.value) == (0.75, 0.5)


@pytest.mark.parametrize("n", [1, 2, 4, 7])
def test_top_pick_is_the_mean_over_every_subset(n):
    scores, labels = np.array([3, 1, 3, 2, 0, 2, 5]), np.array([1, 1, 0, 1, 0, 1, 0])
    subsets = map(list, combinations(range(7), n))
    expected = np.mean([labels[rows][scores[rows] == scores[rows].max()].mean() for rows in subsets])
    assert top_pick(scores, labels, n) == pytest.approx(expected)


def test_majority_vote_shares_ties():
    random, labels = np.random.default_rng(0), np.array([1, 1, 0, 0, 0])
    assert majority_pick(np.array([0, 0, 1, 2, 3]), labels, 5, random) == 1
    assert majority_pick(np.array([0, 0, 1, 1, 2]), labels, 5, random) == 0.5
    for weight, right in ((0.5, 1), (0.7, 0)):
        assert majority_pick(np.array([0, 0, 1, 2, 3]), labels, 5, random, np.array([0.3, 0.3, weight, 0, 0])) == right
