import json

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from lasttoken import StateStore, Verifier, evaluate_verifier
from lasttoken.core.errors import InvalidInput
from lasttoken.evaluation import metrics
from lasttoken.store.states import Origin
from lasttoken.store.writer import States, StoreWriter
from tests.support.random_verifier import write_verifier
from tests.support.stores import ORIGIN, planted, sample, write_store

MARKUP = "<script>alert(1)</script>"


@pytest.fixture
def world(tmp_path, monkeypatch):
    """`good` and its twin read the planted signal, and `blind` reads noise."""
    monkeypatch.setattr(metrics, "REPLICATES", 100)
    samples, states, _ = planted(groups=60, width=1)
    for row, each in enumerate(samples):
        each.columns, each.text = {"Meta": {"topic": MARKUP if row < 80 else "plain"}}, f"{MARKUP} {row}"
    store = write_store(tmp_path / "store", samples, states)
    layers = {"good": 2, "twin": 2, "blind": 1}
    verifiers = {
        name: write_verifier(tmp_path / "verifiers" / name, ORIGIN | {"layer": layer, "hidden": [[100]]})
        for name, layer in layers.items()
    }
    return StateStore(store), {name: each.score(states[layers[name]]) for name, each in verifiers.items()}


def evaluate(store, **settings):
    result = evaluate_verifier(store=store.path, data_dir=store.path.parent, **settings)
    return result.report, {path.name: path.read_text() for path in result.outputs}


def test_the_figures_are_scikit_learns_and_the_intervals_paired(world):
    store, scores = world
    report, files = evaluate(store, verifiers=["blind,good", "twin"], by="meta.topic", worst=3)
    labels = store.labels
    known = ~np.isnan(labels)
    for name, own in scores.items():
        assert report["verifiers"][name]["auroc"] == pytest.approx(roc_auc_score(labels[known], own[known]))
    leads = {(pair["first"], pair["second"]): pair["lead_interval"] for pair in report["pairs"]}
    assert leads["good", "twin"] == [0, 0] and leads["good", "blind"][0] > 0.2
    assert report["verdict"].startswith("good has the highest") and "cannot tell it from twin" in report["verdict"]

    plain, marked = report["by"]["meta.topic"]
    part = known & (np.arange(len(store)) < 80)
    assert (plain["value"], marked["value"], marked["samples"]) == ("plain", MARKUP, part.sum())
    assert marked["verifiers"]["good"]["auroc"] == pytest.approx(roc_auc_score(labels[part], scores["good"][part]))

    rows = [json.loads(line) for line in files["scores.jsonl"].splitlines()]
    assert [row["scores"]["good"] for row in rows] == pytest.approx(np.where(known, scores["good"], None).tolist())
    worst = json.loads(files["report.json"])["worst"]["good"]
    assert [each["scores"]["good"] for each in worst["wrong_but_trusted"]] == sorted(scores["good"][labels == 0])[
        :-4:-1
    ]
    assert worst["right_but_doubted"][0]["scores"]["good"] == scores["good"][labels == 1].min()
    assert MARKUP not in files["report.html"] and "&lt;script&gt;" in files["report.html"]


def test_a_store_with_no_labels_is_scored_and_the_default_output_is_replaced(world, tmp_path):
    samples = [each.model_copy(update={"label": None}) for each in world[0]]
    store = StateStore(
        write_store(tmp_path / "bare", samples, {2: world[0].layer(2), 4: world[0].hidden}, dtype="float16")
    )
    for _ in range(2):
        report, files = evaluate(store, verifiers="good", by="question")
    assert "relabel adds labels" in report["next_step"] and "these are float16" in report["warnings"][0]
    assert json.loads(files["scores.jsonl"].splitlines()[0])["scores"] == {"good": pytest.approx(world[1]["good"][0])}


def test_a_running_head_is_scored_on_a_stores_tokens(tmp_path):
    tokens = [np.array([[5.0], [-1]]), np.array([[-5.0], [1]])]
    with StoreWriter(tmp_path / "store", {}, every=1) as writer:
        rows = [sample(row, "a", 1 - row, n_tokens=2) for row in range(2)]
        writer.append(rows, States(Origin(**ORIGIN), {4: tokens}))
        writer.commit(complete=True)
    store = StateStore(tmp_path / "store")
    for position in ("final", "mean"):
        like = ORIGIN | {"position": position}
        Verifier.from_linear([1], like=like, running=True).save(tmp_path / "verifiers" / position)
    figures = evaluate(store, verifiers="final,mean")[0]["verifiers"]
    assert (figures["final"]["auroc"], figures["mean"]["auroc"]) == (0, 1)


def test_what_cannot_be_compared_is_refused_by_name(world, tmp_path):
    store = world[0]
    other = write_store(tmp_path / "other", store.samples, {2: store.layer(2), 4: store.hidden}, fingerprint="f2")
    thin = write_store(tmp_path / "thin", store.samples, {4: store.hidden})
    Verifier.from_linear([1], like=store, regression=True).save(tmp_path / "verifiers/size")
    for path, settings, message in [
        (store.path, {"verifiers": "size"}, "size is a probe for classes or numbers"),
        (other, {}, "good: .* different models"),
        (thin, {}, "good: .* has no layer 2"),
        (store.path, {"verifiers": "absent"}, "there are: blind, good, size, twin"),
        (store.path, {"verifiers": "../good"}, "no verifier name"),
        (store.path, {"by": "topic"}, "no column 'topic', but Meta"),
        (store.path, {"output": tmp_path / "verifiers/good", "overwrite": True}, "is part of the verifier"),
    ]:
        with pytest.raises(InvalidInput, match=message):
            evaluate(StateStore(path), **{"verifiers": "good"} | settings)
