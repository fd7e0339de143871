"""The policy, the guarantee and their report, from a store of generated answers."""

import json

import numpy as np
import pytest

from lasttoken.evaluation.answer_mode import answering
from lasttoken.evaluation.verdict import findings, verdict
from lasttoken.pipelines.kinds import train_verifier
from lasttoken.store.states import GREEDY, StateStore
from lasttoken.training.config import TrainerConfig
from lasttoken.verifier.fit.dataset import LabelledStates
from lasttoken.verifier.fit.deciding import with_policy
from lasttoken.verifier.fit.selection import select
from lasttoken.verifier.verifier import Verifier
from tests.support.stores import sample, write_store

QUESTIONS, N = 500, 4
SETTINGS = {"prompt_template": "Q: {question}\nA:", "n": N, "stop": ["\n"], "chat": False, "max_new_tokens": 9}
TRAINING = {"num_epochs": 1, "batch_size": 256}


def write_answers(path, flipped=(), greedy=True, unjudged=lambda question, n: False):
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
                None if unjudged(question, n) else int(label != (question in flipped)),
                question=f"question {question}",
                generated=True,
                mean_logprob=-random.random(),
            )
            for (question, _), label in np.ndenumerate(labels)
        ]
        states = random.normal(size=(labels.size, 6)) + 2.5 * labels.reshape(-1, 1) * np.eye(6)[1]
        write_store(folder, samples, {4: states}, prompts, SETTINGS)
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


def test_the_report_opens_with_a_verdict_against_the_greedy_answer(folder):
    report, page = json.loads((folder / "report.json").read_text()), (folder / "report.html").read_text()
    picks = report["answering"]["picks"]
    assert report["verdict"].startswith("Answer mode beats the greedy answer")
    assert page.index(report["verdict"]) < page.index("<table>")
    assert 'alt="Accuracy against coverage"' in page
    assert 'alt="Accuracy against tokens spent"' in page
    assert picks["answer_mode"]["accuracy"] > max(picks[name]["accuracy"] for name in ("greedy", "logprob_policy"))
    assert picks["greedy"]["samples"] == 1 < picks["answer_mode"]["samples"] < 3 < picks["majority_vote"]["samples"]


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


def test_unjudged_questions_are_left_out_and_unjudged_greedy_answers_are_no_baseline(folder, tmp_path):
    write_answers(tmp_path, unjudged=lambda question, n: question >= 400 or (n == 1 and question % 2))
    data = LabelledStates([StateStore(tmp_path)], 0.15, 0.15, 42, 0.2)
    assert sum(map(len, data.questions)) == 400
    odd = sum(int(each.group) % 2 for each in data.questions.test)
    said = verdict({"answering": answering(data, Verifier.load(folder), 42)})
    assert f"cannot be compared with the greedy answer, which has no label for {odd} of" in said


@pytest.mark.parametrize(("right", "said"), [(0.8, "are right. "), (0.76, "but within"), (0.7, "by more than")])
def test_a_level_that_the_test_questions_miss_is_named(folder, right, said):
    report = json.loads((folder / "report.json").read_text())
    measured = {"coverage": 0.4, "right": right, "right_interval": [right - 0.06, right + 0.06]}
    report["answering"]["levels"] = [{"accuracy": 0.8, "answer_mode": measured, "logprob_policy": None}]
    assert said in verdict(report)
    assert any("fewer than promised" in each for each in findings(report)) == (right < 0.8)
