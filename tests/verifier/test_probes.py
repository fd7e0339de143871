"""Probes that users fit themselves, and probes for classes and numbers."""

import json

import numpy as np
import pytest
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression, Ridge, SGDClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import Normalizer, StandardScaler
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from lasttoken import StateStore, Verifier, train_verifier
from lasttoken.core.errors import InvalidInput
from tests.support.stores import ORIGIN, sample, write_store

RANDOM = np.random.default_rng(0)
NOISE = RANDOM.normal(size=(300, 8))
STATES = NOISE * np.geomspace(0.1, 50, 8) + 40
NUMBERS = 3 * NOISE[:, 0] - NOISE[:, 5] + RANDOM.normal(size=300) / 10
CLASSES = np.array(["low", "middle", "<high>"])[np.digitize(NUMBERS, [-1.5, 1.5])]


@pytest.mark.parametrize(
    ("steps", "labels"),
    [
        ([StandardScaler(), LogisticRegression()], NUMBERS > 0),
        ([StandardScaler(), PCA(6), LogisticRegression()], CLASSES),
        ([Ridge()], NUMBERS),
    ],
)
def test_a_saved_estimator_gives_scikit_learns_own_values(steps, labels, tmp_path):
    model = make_pipeline(*steps).fit(STATES, labels)
    Verifier.from_sklearn(model, like=ORIGIN, layer=-3).save(tmp_path)
    probe = Verifier.load(tmp_path)
    expected = model.predict(STATES) if labels is NUMBERS else model.predict_proba(STATES)
    assert probe.score(STATES) == pytest.approx(expected[:, 1] if labels.dtype == bool else expected, abs=1e-3)
    assert (probe.layer, probe.classes) == (2, sorted(set(CLASSES)) if labels is CLASSES else None)


@pytest.mark.parametrize(
    ("steps", "labels"),
    [
        ([DecisionTreeClassifier()], CLASSES),
        ([DecisionTreeRegressor()], NUMBERS),
        ([Normalizer(), LogisticRegression()], NUMBERS > 0),
        ([StandardScaler(), SGDClassifier(loss="log_loss", random_state=0)], CLASSES),
    ],
)
def test_an_estimator_that_would_score_differently_is_refused(steps, labels):
    with pytest.raises(InvalidInput, match="not a linear model"):
        Verifier.from_sklearn(make_pipeline(*steps).fit(STATES, labels), like=ORIGIN)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"weight": [1, np.nan]}, "weight is not finite"),
        ({"weight": np.ones((2, 4)), "bias": [1, 2, 3]}, r"not \[outputs, width\]"),
        ({"weight": np.ones((2, 4)), "classes": ["a", "a"]}, "a different name"),
        ({"weight": np.ones((2, 4)), "running": True}, "running needs"),
        ({"weight": [1], "layer": 5}, "outside this model's"),
        ({"weight": [1], "like": np.ones(3)}, "like must be"),
    ],
)
def test_weights_that_do_not_fit_are_refused(arguments, cause):
    with pytest.raises(InvalidInput, match=cause):
        Verifier.from_linear(**{"like": ORIGIN} | arguments)


@pytest.mark.parametrize("targets", [CLASSES, NUMBERS, np.where(NUMBERS > 0, "up", "down")])
def test_classes_and_numbers_are_learnt_from_the_layer_that_holds_them(targets, tmp_path):
    samples = [sample(row, str(row), None, target=target, hit_cap=row % 50 == 0) for row, target in enumerate(targets)]
    store = write_store(tmp_path / "store", samples, {2: STATES, 4: RANDOM.normal(size=(300, 8))})
    weights, report, page = train_verifier(store=store, name="probe", data_dir=tmp_path).outputs
    probe, report = Verifier.load(weights.parent), json.loads(report.read_text())
    scores = probe.score(StateStore(store))
    assert probe.layer == 2
    assert report["baselines"]["constant"]["lead_interval"][0] > 0
    assert "<high>" not in page.read_text()
    if targets is NUMBERS:
        assert np.abs(scores - NUMBERS).mean() < 0.15
    else:
        assert np.mean(np.array(probe.classes)[scores.argmax(1)] == targets) > 0.9
