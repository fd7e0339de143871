import numpy as np
import pytest

from lasttoken.core.errors import InvalidInput
from lasttoken.verifier.fit.copies import merged_groups
from lasttoken.verifier.fit.splits import split_by_group
from tests.support.stores import sample


def test_groups_merge_through_shared_questions_only():
    chain = [sample("c", "x", 1), sample("c", "y", 0), sample("b", "y", 0), sample("b", "z", 1), sample("a", "z", 1)]
    same_answer = [sample("d", "Paris", 1, question="one"), sample("e", "Paris", 0, question="two")]
    assert merged_groups(chain + same_answer) == list("aaaaade")


@pytest.mark.parametrize("seed", range(10))
def test_splits_share_no_group_and_hold_both_classes(seed):
    random = np.random.default_rng(seed)
    groups = random.integers(random.integers(12, 60), size=200).astype(str)
    labels = random.choice([0, 1, np.nan], 200, p=[0.85, 0.05, 0.1])
    parts = split_by_group(groups, labels, 0.15, 0.15, seed, 0.2)
    assert sorted(np.concatenate(parts)) == list(range(200))
    assert sum(len(set(groups[rows])) for rows in parts) == len(set(groups))
    assert all(set(labels[rows]) >= {0, 1} for rows in parts[:3])


def test_a_class_in_two_groups_cannot_fill_three_splits():
    with pytest.raises(InvalidInput, match="right samples are in 2 of 20 groups"):
        split_by_group(np.arange(20).astype(str), (np.arange(20) < 2).astype(float), 0.15, 0.15, 0)
