import pytest

from lasttoken.training.config import PDConfig
from lasttoken.training.loss_weights import adjusted


def test_a_weight_follows_its_terms_distance_from_the_threshold():
    losses = {"far": 2.0, "near": 1.1, "below": 0.9, "free": 9.0, "off": 9.0}
    weights = dict.fromkeys(losses, 1.0) | {"off": 0.0}
    thresholds = dict.fromkeys(["far", "near", "below", "off"], 1.0)

    moved = adjusted(weights, [losses], thresholds, PDConfig())

    assert moved == pytest.approx({"far": 1.1, "near": 1.05, "below": 0.975, "free": 1, "off": 0})


def test_weights_stay_within_their_bounds_and_their_sum():
    losses = {"a": 9.0, "b": 9.0, "c": 9.0, "d": 9.0, "low": 0.0}
    weights = dict.fromkeys(losses, 1.0)
    for _ in range(400):
        weights = adjusted(weights, [losses], dict.fromkeys(losses, 1.0), PDConfig())
        assert sum(weights.values()) <= 8 + 1e-9
        assert all(0.01 <= weight <= 3 for weight in weights.values())
    assert weights["low"] == pytest.approx(0.01)
    assert sum(weights.values()) == pytest.approx(8)
