import json
import re
from dataclasses import replace

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from lasttoken.core.errors import InvalidInput, NonFiniteOutput
from lasttoken.pipelines.context import Watcher
from lasttoken.pipelines.kinds import train_verifier
from lasttoken.store.states import StateStore
from lasttoken.store.writer import StoreWriter
from lasttoken.training.config import TrainerConfig
from lasttoken.verifier.fit.dataset import LabelledStates
from lasttoken.verifier.fit.selection import select
from lasttoken.verifier.verifier import Verifier
from tests.support.stores import planted, sample, write_store

TRAINING = {"num_epochs": 2, "batch_size": 16, "learning_rate": 1e-3}
QUICK = {"name": "demo", **TRAINING, "save_every_n_steps": 20}


class Statuses(Watcher):
    def __init__(self, stop_at=None):
        self.seen, self.stop_at = [], stop_at

    def status(self, values):
        self.seen.append(values)
        if values["step"] == self.stop_at:
            raise KeyboardInterrupt


def dataset(*paths):
    return LabelledStates([StateStore(path) for path in paths], 0.15, 0.15, 42, 0.2)


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return write_store(tmp_path_factory.mktemp("store"), *planted())


@pytest.fixture(scope="module")
def folder(store, tmp_path_factory):
    result = train_verifier(store=store, data_dir=tmp_path_factory.mktemp("data"), **QUICK)
    return result.outputs[0].parent


@pytest.fixture
def report(folder):
    return json.loads((folder / "report.json").read_text())


def test_it_finds_the_planted_signal_and_no_other(report):
    assert report["verifier"]["layer"] == 2
    assert report["verifier"]["fingerprint"] == "f1"
    low, high = report["test"]["auroc_interval"]
    assert 0.85 < low < report["test"]["auroc"] < high
    assert report["baselines"]["logistic_regression"]["lead_interval"][0] > 0
    for name in ("length", "tfidf", "mean_logprob", "question_only", "shuffled_labels"):
        assert report["baselines"][name]["auroc"] == pytest.approx(0.5, abs=0.15)
    assert report["baselines"]["question_only"]["auroc_within_groups"] == 0.5
    picks = {name: each["accuracy"] for name, each in report["best_of_n"]["picks"].items()}
    assert picks["oracle"] >= picks["verifier"] > picks["random"] + 0.2
    assert report["data"]["cut_off"] == 32


def test_the_report_is_of_the_saved_verifier(store, folder, report):
    data = dataset(store)
    scores = Verifier.load(folder).score(StateStore(store).layer(2)[data.test.rows])
    assert report["test"]["auroc"] == pytest.approx(roc_auc_score(data.test.labels, scores))
    plain = make_pipeline(StandardScaler(), LogisticRegression()).fit(data.states(4, data.train), data.train.labels)
    expected = roc_auc_score(data.test.labels, plain.decision_function(data.states(4, data.test)))
    assert report["baselines"]["logistic_regression"]["auroc"] == pytest.approx(expected, abs=1e-3)


def test_the_page_stands_alone_and_keeps_text_as_text(folder):
    page = (folder / "report.html").read_text()
    sources = re.findall(r'(?:src|href)="([^"]*)', page)
    assert len(sources) == 6
    assert all(source.startswith("data:image/svg+xml") for source in sources)
    assert "&lt;b&gt;{question}" in page


def test_no_choice_depends_on_the_test_split(store, folder, tmp_path):
    samples, states, prompt = planted()
    for row in dataset(store).test.rows:
        samples[row].label = 1 - samples[row].label
        states[2][row] *= 3
    flipped = dataset(write_store(tmp_path, samples, states, prompt))
    served = replace(Verifier.load(folder), quality=None, policy=None, seen=None, promise=None, guarantee=None)
    assert select(flipped, TrainerConfig(**TRAINING)).verifier.to_bytes() == served.to_bytes()


def test_a_baseline_that_wins_is_named_and_plain_regression_keeps_a_tie(tmp_path):
    random = np.random.default_rng(0)
    samples = [sample(row, f"text {row}", row % 2, n_tokens=9 - row % 2) for row in range(200)]
    write_store(tmp_path / "noise", samples, {4: random.normal(size=(200, 6))})
    report = train_verifier(store=tmp_path / "noise", data_dir=tmp_path, **QUICK).report
    assert report["baselines"]["length"]["auroc"] == 1
    assert any(finding.startswith("The verifier loses to length on AUROC: -") for finding in report["findings"])
    assert not {"mean_logprob", "question_only"} & report["baselines"].keys()

    write_store(tmp_path / "easy", samples, {4: random.normal(size=(200, 6)) + np.arange(200)[:, None] % 2 * 9})
    assert select(dataset(tmp_path / "easy"), TrainerConfig(num_epochs=1)).chosen.name == "logistic_regression"


def test_a_stopped_run_resumes_to_the_same_verifier(store, folder, tmp_path):
    settings = {"store": store, "data_dir": tmp_path, "log_every_n_steps": 10, **QUICK}
    with pytest.raises(KeyboardInterrupt):
        train_verifier(watcher=Statuses(stop_at=50), **settings)
    assert files(tmp_path / "verifiers/demo") == {}
    watcher = Statuses()
    train_verifier(resume=True, watcher=watcher, **settings)
    assert watcher.seen[0]["step"] == 41
    assert {"l_binary", "l_margin", "l_hard_neg", "l_consist", "l_confidence"} < watcher.seen[0]["losses"].keys()
    assert files(tmp_path / "verifiers/demo")["verifier.safetensors"] == files(folder)["verifier.safetensors"]


def test_a_failed_run_leaves_the_served_verifier(store, folder):
    before, settings = files(folder), {"store": store, "data_dir": folder.parents[1], **QUICK}
    with pytest.raises(NonFiniteOutput):
        train_verifier(**settings | {"learning_rate": 1e30}, resume=True)
    assert files(folder) == before


def test_two_stores_read_as_one(store, tmp_path):
    samples, states, _ = planted()
    halves = [
        write_store(tmp_path / str(half.start), samples[half], {layer: states[layer][half] for layer in layers})
        for half, layers in ((slice(0, 402), (1, 2, 4)), (slice(402, None), (2, 4)))
    ]
    whole, joined = dataset(store), dataset(*halves)
    assert joined.layers == [2, 4]
    assert np.array_equal(joined.states(2, joined.test), whole.states(2, whole.test))


def test_bad_stores_are_refused_before_training(store, tmp_path):
    samples, states, _ = planted()
    with_nan = states | {1: np.where(np.arange(800)[:, None] == 7, np.nan, states[1])}
    all_wrong = [each.model_copy(update={"label": each.label and 0}) for each in samples]
    unfinished = write_store(tmp_path / "unfinished", samples, states)
    with StoreWriter(unfinished, {}, resume=True) as writer:
        writer.commit()
    for stores, cause in [
        (write_store(tmp_path / "one-class", all_wrong, states), "0 right and 7\\d\\d wrong"),
        (write_store(tmp_path / "few", *planted(groups=9)), "Too few groups to split: 9"),
        (write_store(tmp_path / "nan", samples, with_nan), r"layer_1\.f32 has non-finite states .* row 7"),
        ([store, write_store(tmp_path / "other", samples, states, fingerprint="f2")], "different models"),
        (unfinished, "not finished"),
        (tmp_path, "No lasttoken state store here"),
    ]:
        with pytest.raises(InvalidInput, match=cause):
            train_verifier(store=stores, data_dir=tmp_path / "data", **QUICK)
    assert not (tmp_path / "data").exists()
