"""The policy and the guarantee, from a store of generated answers."""

import shutil

import numpy as np
import pytest

from bench.calibration import RETYPED
from lasttoken.core.errors import InvalidInput
from lasttoken.pipelines.kinds import train_verifier
from lasttoken.review.desk import Desk
from lasttoken.store.states import GREEDY, StateStore
from lasttoken.training.config import TrainerConfig
from lasttoken.verifier.fit.dataset import LabelledStates
from lasttoken.verifier.fit.deciding import recalibrated, with_policy
from lasttoken.verifier.fit.ranking import auroc
from lasttoken.verifier.fit.selection import select
from lasttoken.verifier.verifier import Verifier
from tests.support.stores import planted, sample, write_store

QUESTIONS, N = 500, 4
SETTINGS = {"prompt_template": "Q: {question}\nA:", "n": N, "stop": ["\n"], "chat": False, "max_new_tokens": 9}
TRAINING = {"num_epochs": 1, "batch_size": 256, "learning_rate": 3e-3}


def write_answers(path, flipped=(), greedy=True, edit=lambda one, question: None, step=1, **origin):
    """Some questions are easy and some hopeless, which their prompt's state shows. Logprobs say nothing."""
    random = np.random.default_rng(0)
    ease = random.choice([0.02, 0.4, 0.95], QUESTIONS)
    prompts = random.normal(size=(QUESTIONS, 6)) + 3 * ease[:, None] * np.eye(6)[0]
    for folder, n in [(path, N), (path / GREEDY, 1)][: 1 + greedy]:
        labels = random.random((QUESTIONS, n)) < ease[:, None]
        samples = [
            sample(
                question,
                "Right" if label else f"wrong {random.integers(5)}",
                int(label != (question in flipped)),
                question=f"question {question}",
                generated=True,
                mean_logprob=-random.random(),
            )
            for (question, _), label in np.ndenumerate(labels)
        ]
        states = random.normal(size=(labels.size, 6)) + 2.5 * labels.reshape(-1, 1) * np.eye(6)[1]
        for row, one in enumerate(samples):
            edit(one, row // n)
        order = np.arange(labels.size).reshape(-1, n)[::step].ravel()
        write_store(folder, [samples[row] for row in order], {4: states[order]}, prompts[::step], SETTINGS, **origin)
    return path


def fitted(path):
    data = LabelledStates([StateStore(path)], 0.15, 0.15, 42, 0.2)
    return with_policy(select(data, TrainerConfig(**TRAINING)).verifier, data, 42)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return write_answers(tmp_path_factory.mktemp("answers"))


@pytest.fixture(scope="module")
def folder(store, tmp_path_factory):
    return (
        train_verifier(store=store, name="quiz", data_dir=tmp_path_factory.mktemp("data"), **TRAINING).outputs[0].parent
    )


def test_the_verifier_carries_its_recipe_and_its_levels(folder):
    described = Verifier.load(folder).describe()
    assert described["recipe"].items() >= (SETTINGS | {"temperature": 0.8}).items()
    assert described["trained_on"] == "generated answers"
    assert described["quality"]["auroc"] > 0.9
    assert next(each for each in described["accuracies"] if each["accuracy"] == 0.8)["coverage"] > 0.4


def test_only_states_unlike_the_training_ones_are_unfamiliar(store, folder):
    verifier = Verifier.load(folder)
    assert verifier.unfamiliar(StateStore(store)).mean() < 0.03
    assert verifier.unfamiliar(np.random.default_rng(1).normal(3, 1, (200, 6))).mean() > 0.9


def test_calibration_questions_choose_the_bounds_and_nothing_else(store, folder, tmp_path):
    served = Verifier.load(folder)
    questions = LabelledStates([StateStore(store)], 0.15, 0.15, 42, 0.2).questions
    held_out = {int(each.group) for each in questions.calibration + questions.test}
    verifier = fitted(write_answers(tmp_path, held_out))
    assert verifier.policy == served.policy
    assert np.array_equal(verifier.score(StateStore(store)), served.score(StateStore(store)))
    assert [cut.threshold for cut in verifier.guarantee.cuts] == [cut.threshold for cut in served.guarantee.cuts]
    assert verifier.guarantee.questions == 100
    assert verifier.guarantee.best < 0.3 < 0.8 < served.guarantee.best


def test_a_store_with_no_greedy_answers_gives_a_policy_that_only_samples(tmp_path):
    verifier = fitted(write_answers(tmp_path, greedy=False))
    assert not verifier.policy.greedy
    assert verifier.guarantee.best > 0.8


def dataset(*paths):
    return LabelledStates(list(map(StateStore, paths)), 0.15, 0.15, 42, 0.2)


def test_a_question_that_nobody_judged_is_left_out_and_one_that_no_grader_could_tell_is_wrong(tmp_path):
    def unjudged(one, question):
        if question >= 300:
            one.label, one.references = None, ["Right"] if question >= 400 else None

    data = dataset(write_answers(tmp_path, edit=unjudged))
    assert sum(map(len, data.questions)) == 400
    untold = [each for each in data.questions.calibration if int(each.group) >= 400]
    assert untold
    assert not any(one.label for each in untold for one in each.all_answers)


def test_retyped_copies_are_one_question(tmp_path):
    def retyped(one, question):
        one.references = [f"answer {question % 30}"]
        one.question = RETYPED[question // 30 % 6](f"What is written on card {question % 30}?")

    data = dataset(write_answers(tmp_path, edit=retyped))
    assert [len(each) for each in data.questions] == [16, 4, 4, 6]
    with pytest.raises(InvalidInput, match="6 calibration questions"):
        fitted(tmp_path).threshold(0.8)


def test_one_text_under_many_passages_is_many_questions_and_a_group_keeps_them_all(tmp_path):
    def under_a_passage(one, question):
        one.group, one.question, one.fields = str(question // 5), "Is it so?", {"context": f"passage {question}"}

    data = dataset(write_answers(tmp_path, edit=under_a_passage))
    assert all(each.greedy[1].fields == each.answers[0].fields for each in data.asked)
    assert np.bincount(data.test.questions).max() == N
    guarantee = fitted(tmp_path).guarantee
    assert (guarantee.questions, guarantee.groups) == (100, 20)


def test_the_order_of_a_file_changes_nothing(tmp_path):
    def grouped(one, question):
        one.group = str(question // 5)

    first, second = (fitted(write_answers(tmp_path / str(step), edit=grouped, step=step)) for step in (1, -1))
    assert first.digest == second.digest


def test_supplied_rows_and_thumbs_train_and_change_neither_the_mode_nor_what_is_held_out(store, tmp_path):
    rows = [sample(f"more {at}", "So", at % 2, question=f"more {at}", generated=False) for at in range(5)]
    more = write_store(tmp_path / "more", rows, {4: np.ones((5, 6))}, settings={"prompt_template": None})
    data, alone = dataset(more, store), dataset(store)
    assert (data.mode, data.recipe) == ("answer", alone.recipe)
    assert len(data.train.rows) == len(alone.train.rows) + 5
    assert [each.key for each in data.questions.calibration] == [each.key for each in alone.questions.calibration]

    def volunteered(one, question):
        one.label_source = "feedback" if question < 100 else "rule"

    thumbed = dataset(write_answers(tmp_path / "thumbs", edit=volunteered))
    assert min(int(each.group) for split in thumbed.questions for each in split) == 100
    assert {str(question) for question in range(100)} <= {each.group for each in thumbed.train.samples}


def no_label(one, question):
    one.label = None


def test_with_no_labels_it_learns_from_agreement_and_offers_no_level(store, tmp_path):
    verifier, truth = fitted(write_answers(tmp_path, edit=no_label)), StateStore(store)
    assert auroc(verifier.score(truth), truth.labels) > 0.9
    assert (verifier.mode, verifier.describe()["accuracies"]) == ("answer", [])
    with pytest.raises(InvalidInput, match="review"):
        verifier.threshold(0.5)


def test_a_few_rows_that_lacked_a_label_leave_a_verifier_for_checking(tmp_path):
    samples, states, _ = planted()
    for each in samples[:80]:
        each.generated, each.label = True, None
    data = dataset(write_store(tmp_path, samples, states))
    assert (data.mode, data.weak) == ("check", False)


def test_a_thumb_outranks_agreement(tmp_path):
    bare = write_answers(tmp_path / "bare", edit=no_label)
    rows = [sample(at, "Right", 0, question=f"question {at}", label_source="feedback") for at in range(100)]
    thumbs = write_store(tmp_path / "thumbs", rows, {4: np.ones((100, 6))}, settings={"prompt_template": None})
    data = dataset(bare, thumbs)
    agreed = [(int(each.group) < 100, each.label) for each in data.samples if each.text == "Right"]
    assert data.weak
    assert (False, 1) in agreed
    assert (True, 1) not in agreed


def test_a_new_version_goes_live_only_with_the_levels_in_use(store, folder, tmp_path, monkeypatch):
    shutil.copytree(folder, tmp_path / "verifiers/quiz")
    monkeypatch.setattr(Desk, "levels_in_use", lambda *_: [0.8])
    settings = {"name": "quiz", "data_dir": tmp_path, **TRAINING}
    report = train_verifier(store=write_answers(tmp_path / "bare", edit=no_label), **settings).report
    assert (report["version"], report["live"], Verifier.load(tmp_path / "verifiers/quiz").version) == (2, False, 1)
    assert "0.8, which it does not offer" in report["next_step"]
    assert train_verifier(store=store, recalibrate=True, budget=1.2, **settings).report["live"]
    live = Verifier.load(tmp_path / "verifiers/quiz")
    assert live.version == 3
    assert live.guarantee.samples < 1.4 < Verifier.load(folder).guarantee.samples


def test_calibrating_again_keeps_the_heads_and_uses_no_question_that_made_them(store, folder, tmp_path):
    old = Verifier.load(folder)

    def again(path):
        data = LabelledStates([StateStore(path)], 0.15, 0.15, 7, 0.2, old.seen)
        assert not old.seen.has(each.answers[0].likeness for each in data.questions.calibration).any()
        return recalibrated(old, data, 7)

    def renamed(one, question):
        one.question = f"new {one.question}"

    rounded = again(write_answers(tmp_path / "same", dtype="bfloat16"))
    assert (rounded.dtype, rounded.head, rounded.policy) == ("bfloat16", old.head, old.policy)
    assert rounded.guarantee.questions == 100
    assert again(write_answers(tmp_path / "new", edit=renamed)).guarantee.questions == 350
    assert again(write_answers(tmp_path / "worse", range(QUESTIONS), edit=renamed)).guarantee.best < 0.3
    with pytest.raises(InvalidInput, match="different models"):
        again(write_answers(tmp_path / "other", fingerprint="f2"))


def test_supplied_answers_give_a_verifier_that_checks_and_only_that_one_does(folder, tmp_path):
    verifier = fitted(write_store(tmp_path, *planted()))
    assert (verifier.mode, verifier.policy_for("check").n) == ("check", 1)
    assert 0 < verifier.threshold(0.7, "check") < 1
    assert verifier.guarantee.groups == 40 < verifier.guarantee.questions
    with pytest.raises(InvalidInput, match="not calibrated on answers that the model generated"):
        verifier.threshold(0.7, "answer")
    with pytest.raises(InvalidInput, match="cannot check another's"):
        Verifier.load(folder).policy_for("check")
