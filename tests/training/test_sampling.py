import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from lasttoken.core.errors import InvalidInput
from lasttoken.training.data import TensorRows
from lasttoken.training.sampling import BalancedPairSampler, ShuffledSampler, evaluation_batches

labelled = st.lists(st.tuples(st.integers(0, 1), st.integers(-3, 8)), max_size=60).map(lambda r: [*r, (0, 0), (1, 9)])


@settings(derandomize=True, deadline=None, max_examples=60)
@given(labelled, st.integers(1, 17))
def test_every_possible_pair_shares_a_balanced_batch_and_no_example_is_left_out(rows, batch_size):
    labels, groups = np.array(rows).T
    sampler = BalancedPairSampler(labels, groups, batch_size, lengths=np.arange(len(rows)))
    batches = sampler.batches(0)

    assert len(batches) == len(sampler)
    assert all(labels[batch].mean() == 0.5 and len(batch) <= max(2, batch_size) for batch in batches)
    right, wrong = np.concatenate(batches).reshape(-1, 2).T
    assert {*right, *wrong} == set(range(len(rows)))
    for group in set(groups):
        possible = min(np.bincount(labels[groups == group], minlength=2))
        assert ((groups[right] == group) & (groups[wrong] == group)).sum() >= possible


def test_without_groups_the_rare_class_is_drawn_again():
    labels = np.array([1] * 4 + [0] * 20)
    drawn = np.concatenate(BalancedPairSampler(labels, batch_size=8).batches(0))
    assert np.bincount(drawn).tolist() == [5] * 4 + [1] * 20


def test_each_epoch_has_its_own_order_and_the_seed_fixes_it():
    rows = TensorRows(index=torch.arange(40))

    def two_epochs(seed):
        loader = DataLoader(rows, batch_sampler=BalancedPairSampler([0, 1] * 20, np.arange(40) // 2, 8, seed))
        return [[batch["index"].tolist() for batch in loader] for _ in range(2)]

    first, second = two_epochs(1)
    assert first != second
    assert two_epochs(1) == [first, second] != two_epochs(2)


@pytest.mark.parametrize("labels", [[1, 1, 1], [0, 0], [0, 1, 2]])
def test_labels_must_be_both_of_zero_and_one(labels):
    with pytest.raises(InvalidInput, match="both labels"):
        BalancedPairSampler(labels)


@pytest.mark.parametrize(("shortest", "first_lengths"), [(1, range(1, 11)), (100, range(100, 125))])
def test_the_curriculum_starts_under_the_boundary_or_else_with_the_shortest_quarter(shortest, first_lengths):
    lengths = np.arange(100) + shortest
    sampler = ShuffledSampler(100, 5, lengths=lengths, boundary=10)
    first, second = (lengths[np.concatenate(sampler.batches(epoch))] for epoch in (0, 1))

    assert sorted(first[: len(first_lengths)]) == list(first_lengths)
    assert sorted(second[: len(first_lengths)]) != list(first_lengths)
    assert sorted(first) == sorted(second) == list(lengths)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.lists(st.integers(0, 9), min_size=1, max_size=50), st.integers(1, 9))
def test_evaluation_sees_each_example_once_and_never_parts_a_group(groups, batch_size):
    groups = np.array(groups)
    batches = evaluation_batches(len(groups), batch_size, groups)

    assert all(len(batch) for batch in batches)
    assert sorted(np.concatenate(batches)) == list(range(len(groups)))
    assert sum(len(set(groups[batch])) for batch in batches) == len(set(groups))
