"""What training and evaluate-verifier tell a person."""

import json
import shutil

import pytest

from lasttoken import Verifier, evaluate_verifier
from lasttoken.evaluation import metrics, report
from tests.server.console.conftest import QUIET
from tests.support.quizzes import train, write_quiz
from tests.support.upstreams import mock_upstream


@pytest.fixture(scope="module", autouse=True)
def fewer_resamples():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(metrics, "REPLICATES", 100)
        yield


@pytest.fixture(scope="module")
def data_dir(tmp_path_factory):
    """Each three questions share a group, and one in ten has no answer."""
    folder = tmp_path_factory.mktemp("data")
    train(write_quiz(folder / "store", range(900), per_group=3, unanswerable=10), folder)
    return folder


@pytest.fixture(scope="module")
def trained(data_dir):
    folder = data_dir / "verifiers/quiz"
    return json.loads((folder / "report.json").read_text()), (folder / "report.html").read_text()


def evaluate(data_dir, store):
    return evaluate_verifier(store=store, verifiers="quiz", data_dir=data_dir)


def figures(value):
    if isinstance(value, dict):
        yield from ((value[name], *value[f"{name}_interval"]) for name in value if f"{name}_interval" in value)
    for each in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from figures(each)


def test_it_opens_with_the_verdict_the_next_step_and_the_served_figure(trained):
    whole, page = trained
    served = whole["answering"]["confidence"]["answer_mode"]["auroc"]
    assert list(whole)[:3] == ["verdict", "next_step", "findings"]
    assert whole["verdict"].startswith("Answer mode beats the greedy answer") and f"{served:.3f}" in whole["verdict"]
    assert whole["verdict"].endswith("right if it agrees with a reference by the grading `contains`.")
    assert '"verifier": "quiz", "accuracy": 0.' in whole["next_step"]
    assert page.index("Answer mode beats") < page.index("Next:") < page.index("The confidence that is served")
    assert len(found := list(figures(whole))) > 50 and all(low <= value <= high for value, low, high in found)


def test_questions_and_groups_are_counted_apart_and_as_the_bound_counted(trained, data_dir):
    whole, page = trained
    guarantee, counts = Verifier.load(data_dir / "verifiers/quiz").guarantee, whole["data"]["splits"]["calibration"]
    assert (counts["questions"], counts["groups"]) == (guarantee.questions, guarantee.groups) == (180, 60)
    assert "180 calibration questions, in 60 groups" in page and "<td>calibration<td>60<td>180" in page
    assert (whole["best_of_n"]["n"], whole["best_of_n"]["questions"]) == (4, 135)


def test_a_level_has_one_coverage_everywhere(trained, data_dir):
    whole, _ = trained
    measured = {
        each["accuracy"]: own["coverage"] for each in whole["answering"]["levels"] if (own := each["answer_mode"])
    }
    for offers in (whole["verifier"], Verifier.load(data_dir / "verifiers/quiz").describe()):
        assert {each["accuracy"]: each["coverage"] for each in offers["accuracies"]} == measured


def test_unanswerable_questions_and_a_fallback_have_their_figures(trained):
    whole, _ = trained
    level = next(each["answer_mode"] for each in whole["answering"]["levels"] if each["accuracy"] == 0.7)
    assert level["unanswerable"] < level["coverage"] and "that have no answer" in whole["verdict"]
    assert level["with_fallback"] == pytest.approx(1 - level["coverage"] * (1 - level["right"]))


def test_only_served_heads_are_plotted(trained):
    whole, page = trained
    for head in whole["training"].keys() - {whole["verifier"]["head"]}:
        assert f"Losses of the {head}" not in page and not any(each.startswith(head) for each in whole["alerts"])


def test_it_says_when_no_useful_level_is_on_offer(tmp_path, monkeypatch):
    monkeypatch.setattr(report, "plots", lambda _: {})
    told = train(write_quiz(tmp_path / "store", range(200), signal=0, ease=[0.1]), tmp_path)
    assert "No useful level is on offer" in told["verdict"] and "Collect more questions" in told["next_step"]


def test_an_evaluation_says_whether_the_verifier_and_its_levels_carry_over(data_dir):
    alike = evaluate(data_dir, write_quiz(data_dir / "a/new", range(1000, 1300), seed=1))
    other = evaluate(data_dir, write_quiz(data_dir / "b/new", range(1000, 1300), seed=1, signal=0, ease=[0.2]))
    assert alike.report["verdict"].startswith("quiz carries over") and "broken" not in alike.report["verdict"]
    assert "promise is kept here at 0.5" in alike.report["verdict"]
    assert other.report["verdict"].startswith("quiz does not carry over")
    assert "promise is broken here at 0.5" in other.report["verdict"] and "Do not rely" in other.report["next_step"]
    kept = [json.loads(each.outputs[-1].read_text())["store"] for each in (alike, other)]
    assert kept == ["a/new", "b/new"]


def test_training_questions_are_known_under_another_name(data_dir, trained):
    told = evaluate(data_dir, shutil.copytree(data_dir / "store", data_dir / "copy")).report
    splits = trained[0]["data"]["splits"]
    assert told["seen"] == splits["train"]["samples"] + splits["validation"]["samples"]
    assert told["right"] == splits["test"]["right"] + splits["calibration"]["right"]
    assert "their questions trained a verifier" in told["findings"][0]


def test_a_fallback_is_asked_and_graded_for_the_whole_systems_accuracy(data_dir):
    store = write_quiz(data_dir / "routed", range(2000, 2100), seed=2)
    with mock_upstream(lambda body: "Right" if int(body["messages"][0]["content"][12:16]) % 2 else "no") as mock:
        told = evaluate_verifier(
            store=store, verifiers="quiz", data_dir=data_dir, fallback="big", upstream=[mock.entry("big")]
        )
    assert told.report["fallback"]["accuracy"] == 0.5 and len(mock.requests) == 100
    level = next(each for each in told.report["transfer"]["quiz"]["levels"] if each["accuracy"] == 0.7)
    own, rival = level["served"], level["logprobs"]
    assert own["coverage"] == rival["coverage"] and own["with_fallback"] > rival["with_fallback"] + 0.1
    assert own["with_fallback"] == pytest.approx(own["coverage"] * own["right"] + (1 - own["coverage"]) / 2, abs=0.08)
    assert "Sent on to big" in told.outputs[1].read_text()


def test_the_first_table_shows_its_numbers_on_a_phone(trained):
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("This needs chromium on PATH")
    with playwright.sync_playwright() as running:
        page = running.chromium.launch(executable_path=chromium, args=QUIET).new_page(
            viewport={"width": 360, "height": 700}
        )
        page.set_content(trained[1])
        for cell in page.locator("table").first.locator("tr.own td").all()[:3]:
            box = cell.bounding_box()
            assert box["x"] + box["width"] <= 360
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
