"""Review and audit of a verifier that was trained with no labels. An answer is right if it is "Right"."""

import csv
import itertools
import json
import shutil
import time
from dataclasses import replace

import numpy as np
import pytest
from typer.testing import CliRunner

from lasttoken import Verifier
from lasttoken.cli import app
from lasttoken.core.errors import Conflict, InvalidInput, NotFound
from lasttoken.data.question import Question
from lasttoken.evaluation import report
from lasttoken.evaluation.held_out import HeldOut, held_out_bytes, read_held_out
from lasttoken.review.certificates import Certificates
from lasttoken.review.desk import Desk
from lasttoken.review.sheets import read_marks
from lasttoken.review.traffic import RecordedAnswer, new_answer_id
from lasttoken.verifier.versions import Versions
from tests.support.quizzes import train, write_quiz
from tests.support.stores import planted, write_store

NUMBERS = itertools.count(10_000)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(report, "plots", lambda _: {})
        return folder, train(write_quiz(folder / "store", range(1500), labelled=False), folder)


@pytest.fixture
def data_dir(trained, tmp_path):
    shutil.copytree(trained[0] / "verifiers", tmp_path / "verifiers")
    return tmp_path


@pytest.fixture
def desk(data_dir):
    return Desk(data_dir)


def threshold(data_dir, accuracy=0.8):
    return Certificates(data_dir / "verifiers").threshold("quiz", Verifier.load(data_dir / "verifiers/quiz"), accuracy)


def truth(items):
    return {each.answer_id: int(each.answer == "Right") for each in items}


def label_all(desk, judge=truth, accuracy=0.8):
    given = {}
    while (now := desk.review("quiz", accuracy)).state == "labelling":
        desk.label("quiz", marks := judge(now.items))
        given |= marks
    return now, given


def serve(desk, count, right, answer="Right", **values):
    random, digest = np.random.default_rng(count), Verifier.load(desk.traffic.path.parents[1] / "verifiers/quiz").digest
    own = {"verifier": "quiz", "version": 1, "digest": digest, "accuracy": 0.8} | values
    records = [
        RecordedAnswer(
            new_answer_id(),
            "answer",
            f"question {next(NUMBERS)}",
            answer if luck < right else "no",
            confidence=sure,
            **own,
        )
        for luck, sure in random.random((count, 2))
    ]
    desk.traffic.write(records, [each.row() for each in records], None)
    return records


def test_few_labels_certify_a_level_and_taking_one_back_suspends_it(trained, desk, data_dir):
    assert "offers no level yet" in trained[1]["verdict"] and "test" not in trained[1]
    with pytest.raises(InvalidInput, match=r"offers no level yet. `lasttoken review quiz --accuracy 0.8`"):
        threshold(data_dir)
    now, given = label_all(desk)
    assert (now.state, now.items) == ("on_offer", []) and len(given) <= 200 and now.coverage > 0.3
    assert "as judged by a person" in now.message
    assert threshold(data_dir, 0.7) == (certified := threshold(data_dir))
    with pytest.raises(InvalidInput, match=r"at most 0.8"):
        threshold(data_dir, 0.9)
    undone = list(given)[50]
    desk.label("quiz", {undone: None})
    assert threshold(data_dir) is None and desk.review("quiz", 0.8).items[0].answer_id == undone
    desk.label("quiz", {undone: given[undone]})
    assert threshold(data_dir) == certified


def test_a_person_may_finish_once_some_coverage_is_supported(desk, data_dir):
    with pytest.raises(Conflict, match="go on labelling"):
        desk.finish("quiz", 0.8)
    while (now := desk.review("quiz", 0.8, limit=5)).coverage is None:
        assert now.needed > 0
        desk.label("quiz", truth(now.items))
    assert now.state == "labelling"
    desk.finish("quiz", 0.8)
    assert desk.review("quiz", 0.8).coverage == now.coverage and threshold(data_dir) > 0


def test_skipping_the_wrong_answers_gains_nothing(desk, data_dir, tmp_path_factory):
    other = tmp_path_factory.mktemp("other")
    shutil.copytree(data_dir / "verifiers", other / "verifiers")
    label_all(desk)
    label_all(Desk(other), lambda items: {id: mark or "skip" for id, mark in truth(items).items()})
    assert threshold(other) == threshold(data_dir)


def test_a_level_out_of_reach_is_said_early_and_bad_input_keeps_no_label(desk):
    first = desk.review("quiz", 0.8).items[0].answer_id
    with pytest.raises(NotFound, match="no answer with the id 'absent'"):
        desk.label("quiz", {first: 1, "absent": 1})
    with pytest.raises(InvalidInput, match=r"such as 0.8 for 80%"):
        desk.review("quiz", 80)
    assert desk.review("quiz", 0.8).labelled == 0
    now, given = label_all(desk, lambda items: dict.fromkeys(truth(items), 0))
    assert (now.state, now.items) == ("out_of_reach", []) and len(given) <= 32


def test_a_fall_withdraws_the_level_until_newer_traffic_certifies_it(desk, data_dir):
    label_all(desk)
    good = serve(desk, 300, right=1)
    serve(desk, 100, right=0, reason="unsure")
    items = desk.review("quiz", 0.8, limit=40).items
    assert {each.answer for each in items} == {"Right"}
    assert {each.answer_id for each in items} - {each.answer_id for each in good[:100] + good[-100:]}
    desk.label("quiz", truth(items[1:]))
    assert desk.audits("quiz")[0].labelled == 0  # nobody can choose which draws count
    desk.label("quiz", truth(items))
    for each in good:
        desk.traffic.set_feedback(each.answer_id, 0)
    assert [(each.state, each.labelled, each.right) for each in desk.audits("quiz")] == [("holds", 40, 40)]

    serve(desk, 60, right=0.1)
    desk.label("quiz", truth(desk.review("quiz", 0.8).items))
    assert desk.audits("quiz")[0].state == "broken" and threshold(data_dir) is threshold(data_dir, 0.7) is None
    assert ({"verifier": "quiz", "accuracy": "0.8", "state": "broken"}, 1) in [each[2:] for each in desk.gauges()]
    points = desk.history("quiz").levels[0.8]
    assert (sum(each.asked for each in points), sum(each.labelled for each in points)) == (460, 60)
    assert points[-1].bound < 0.7
    now = desk.review("quiz", 0.8)
    assert (now.state, now.withdrawn) == ("needs_questions", True)

    serve(desk, 300, right=0.97, reason="withdrawn")
    assert label_all(desk)[0].state == "on_offer" and threshold(data_dir) is not None
    assert [(each.state, each.labelled) for each in desk.audits("quiz")] == [("unknown", 0)]


def test_a_lower_level_is_not_certified_on_questions_from_before_a_fall(desk, data_dir):
    label_all(desk)
    serve(desk, 30, right=0)
    desk.label("quiz", truth(desk.review("quiz", 0.8).items))
    assert threshold(data_dir, 0.7) is None
    assert label_all(desk, accuracy=0.7)[0].state == "needs_questions" and threshold(data_dir, 0.7) is None
    serve(desk, 300, right=0.97, reason="withdrawn")
    assert label_all(desk, accuracy=0.7)[0].state == "on_offer"


def test_labels_that_were_given_for_another_level_can_certify_with_no_more(desk, data_dir):
    label_all(desk)
    with desk.traffic.opened() as database:
        (pool,) = database.execute("SELECT pool FROM reviews").fetchone()
    held = read_held_out(data_dir / "verifiers/quiz/versions/1")
    right = {each.confidence: int(each.answer == "Right") for each in held}
    desk.label("quiz", {id: right[confidence] for id, confidence, _ in json.loads(pool)})
    assert desk.review("quiz", 0.7, widen=True).state == "on_offer"
    assert threshold(data_dir, 0.7) < threshold(data_dir)


@pytest.mark.parametrize("labelled", [0, 10])
def test_new_traffic_does_not_replace_a_review_whose_labels_are_coming_in(desk, labelled):
    items = desk.review("quiz", 0.8, limit=30).items
    desk.label("quiz", truth(items[:labelled]))
    serve(desk, 2000, right=1)
    desk.review("quiz", 0.8, limit=0)  # as the command and the route do before they keep labels
    desk.label("quiz", truth(items))
    assert desk.review("quiz", 0.8).labelled == 30


def test_a_rise_in_unfamiliar_questions_shows_with_no_label(desk):
    serve(desk, 99, right=1)
    serve(desk, 1, right=1, unfamiliar=True, reason="unfamiliar")
    assert not desk.unfamiliar("quiz").rising
    serve(desk, 30, right=1, unfamiliar=True, reason="unfamiliar")
    assert desk.unfamiliar("quiz").rising


def test_a_version_that_lacks_a_level_in_use_abstains_there_until_it_is_reviewed(desk, data_dir):
    label_all(desk)
    serve(desk, 1, right=1)
    add_version(data_dir, read_held_out(data_dir / "verifiers/quiz/versions/1"))
    assert desk.promote("quiz", 2) == [0.8] and threshold(data_dir) is None
    assert label_all(desk)[0].version == 2 and threshold(data_dir) is not None
    assert desk.promote("quiz", 1) == []


def add_version(data_dir, held, **changes):
    first = Verifier.load(folder := data_dir / "verifiers/quiz")
    second = Verifier(
        **vars(Verifier.load(folder)) | {"policy": first.policy.model_copy(update={"price": 0.5})} | changes
    )
    Versions(folder).add(second, {"held_out.jsonl": held_out_bytes(held)})


def test_a_waiting_version_is_reviewed_on_the_questions_that_are_still_asked_after_a_fall(desk, data_dir):
    label_all(desk)
    before = serve(desk, 300, right=1, reason="unsure")
    serve(desk, 30, right=0)
    desk.label("quiz", truth(desk.review("quiz", 0.8).items))
    held = [HeldOut(item=one.answer_id, question=Question(one.input), answer="Right", confidence=0.9) for one in before]
    add_version(data_dir, held)
    now = desk.review("quiz", 0.8)
    assert (now.state, now.version) == ("needs_questions", 2) and "Version 2 is not live" in now.message
    again = [replace(each, answer_id=new_answer_id(), time=time.time()) for each in before[:200]]
    desk.traffic.write(again, [each.row() for each in again], None)
    shown = {each.question for each in desk.review("quiz", 0.8).items}
    assert shown and shown <= {each.input for each in again}


def test_a_training_question_is_not_reviewed_for_bringing_the_recipes_own_system_turn(desk, data_dir):
    first = Verifier.load(data_dir / "verifiers/quiz")
    add_version(data_dir, [], recipe=first.recipe.model_copy(update={"system_prompt": "Be brief.", "chat": None}))
    desk.promote("quiz", 2)
    trained = [text for at in range(200) if first.seen.has([Question(text := f"question {at}").likeness])[0]]
    (record,) = serve(desk, 1, right=1)
    inputs = [*({"question": text, "system": "Be brief."} for text in (*trained, record.input)), *trained]
    records = [replace(record, answer_id=new_answer_id(), input=each) for each in inputs]
    desk.traffic.write(records, [each.row() for each in records], None)
    assert len(trained) > 50 and "There are 1:" in desk.review("quiz", 0.8).message


def test_the_command_certifies_through_a_spreadsheet_that_keeps_text_as_text(desk, data_dir):
    sheet = data_dir / "review.csv"

    def command(*more):
        flags = ["review", "quiz", "--accuracy", "0.8", "--data-dir", data_dir, "--output", sheet, *more]
        return CliRunner().invoke(app, list(map(str, flags)))

    def rows():
        return list(csv.DictReader(sheet.read_text("utf-8-sig").splitlines()))

    said = command().output
    assert "may hold labels" in str(command().exception)
    while "is on offer" not in said:
        filled = "".join(f"{row['answer_id']};{'Yes' if row['answer'] == 'Right' else 'no'}\r\n" for row in rows())
        sheet.write_text(f"Answer ID;Label\r\n{filled}", "utf-8-sig")
        said = command("--labels", sheet).output
        assert "Took in" in said
    serve(desk, 3, right=1, answer="=1+1")
    command("--labels", sheet)
    assert [row["answer"] for row in rows()] == ["'=1+1"] * 3 and read_marks(sheet) == {}
    sheet.write_text("answer_id,label\na,1\nb,perhaps\n")
    with pytest.raises(InvalidInput, match=r"line 3.*perhaps"):
        read_marks(sheet)


def test_a_checker_of_made_examples_is_certified_on_real_answers_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(report, "plots", lambda _: {})
    samples, states, _ = planted(groups=400, n=1)
    store = write_store(
        tmp_path / "store", [each.model_copy(update={"label_source": "made"}) for each in samples], states
    )
    assert "learned from made examples" in train(store, tmp_path)["verdict"]
    desk = Desk(tmp_path)
    assert desk.review("quiz", 0.8).state == "needs_questions"
    serve(desk, 300, right=0.97, accuracy=None)
    assert label_all(desk)[0].state == "on_offer"
