from itertools import combinations

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from lasttoken.evaluation import metrics
from lasttoken.evaluation.best_of_n import majority_pick, top_pick
from lasttoken.training.guardrails import tally


@pytest.mark.parametrize("seed", range(5))
def test_weights_count_as_repeated_rows(seed):
    random = np.random.default_rng(seed)
    scores, labels, weights = random.random(60).round(1), random.integers(2, size=60), random.integers(4, size=60)
    repeated = scores.repeat(weights), labels.repeat(weights)
    assert metrics.auroc_of(scores, labels)(weights) == pytest.approx(roc_auc_score(*repeated[::-1]))
    counts, promised, delivered = tally(*repeated)
    error = np.abs(promised - delivered).sum() / counts.sum()
    assert metrics.calibration_error_of(scores, labels)(weights) == pytest.approx(error)


def test_copies_within_a_group_do_not_narrow_the_interval():
    random = np.random.default_rng(0)
    scores, labels = random.random(80), random.integers(2, size=80)

    def interval(copies):
        statistic = metrics.auroc_of(scores.repeat(copies), labels.repeat(copies))
        measured = metrics.Bootstrap(np.arange(80).repeat(copies), 0).measure(statistic)
        return metrics.with_interval("auroc", measured)["auroc_interval"]

    assert interval(8) == pytest.approx(interval(1))
    assert np.ptp(interval(1)) == pytest.approx(2 * 1.96 * (1 / (3 * 80)) ** 0.5, rel=0.15)


def test_a_questions_difficulty_earns_nothing_within_groups():
    labels, groups = np.array([1, 1, 1, 0, 1, 0, 0, 0]), np.arange(2).repeat(4)
    difficulty = 1 - groups
    assert metrics.auroc(difficulty, labels) == 0.75
    assert metrics.auroc_within_of(difficulty, labels, metrics.rows_by_group(groups))(np.ones(8)) == 0.5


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


def test_accuracy_at_coverage_keeps_the_highest_scores():
    rows = metrics.accuracy_at_coverage(np.arange(20) / 20, np.arange(20) >= 15)
    assert [row["accuracy"] for row in rows if row["coverage"] in (1, 0.5, 0.25)] == [0.25, 0.5, 1]
