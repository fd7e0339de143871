import numpy as np
import pytest
import torch

from lasttoken.inverter.network import NO_TOKEN, from_the_end
from lasttoken.inverter.report import BlockBootstrap, scores


def test_places_count_from_the_last_real_token():
    padding = torch.tensor([[False, False, True], [False, False, False]])
    assert from_the_end(torch.tensor([[5, 6, 0], [7, 8, 9]]), padding).tolist() == [[6, 5, NO_TOKEN], [9, 8, 7]]


def test_scores_of_a_worked_example_give_no_credit_for_padding():
    truth = torch.tensor([[1, 2, 3], [4, 5, NO_TOKEN], [6, NO_TOKEN, NO_TOKEN]])
    guess = torch.tensor([[1, 3, 2], [4, 5, NO_TOKEN], [6, 7, 8]])

    found = scores(guess, truth, BlockBootstrap(3, np.random.default_rng(0)))

    assert found["token_accuracy"] == pytest.approx(4 / 6)
    assert found["accuracy_from_end"] == [1, 0.5, 0]
    assert found["token_f1"] == pytest.approx((1 + 1 + 0.5) / 3)
    assert found["exact_match"] == pytest.approx(1 / 3)


def test_intervals_widen_when_neighbouring_chunks_agree():
    random = np.random.default_rng(0)
    scattered = random.permutation(in_runs := np.repeat([0.0, 1.0] * 25, 40))

    def width(hits):
        return np.ptp(BlockBootstrap(2000, random).ratio("rate", hits, np.ones(2000))["rate_interval"])

    assert width(scattered) == pytest.approx(2 * 1.96 * 0.5 / 2000**0.5, rel=0.25)
    assert width(in_runs) == pytest.approx(2 * 1.96 * 0.5 / 50**0.5, rel=0.25)
