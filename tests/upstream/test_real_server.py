"""Another lasttoken as the upstream."""

import json

from lasttoken import StateStore, collect
from lasttoken.core.settings import DEFAULT_MODEL, Settings
from lasttoken.data.question import Question
from lasttoken.grading.grader import Grader
from lasttoken.grading.labels import Attempt


def test_a_model_agrees_with_itself_as_its_teacher(smol_server, tmp_path):
    questions = [{"question": f"What is the capital of {country}?"} for country in ("France", "Japan")]
    (tmp_path / "questions.json").write_text(json.dumps(questions))
    collect(
        input_file=tmp_path / "questions.json",
        output=tmp_path / "store",
        temperature=0,
        stop=["."],
        references_from="big",
        upstream=[f"big={DEFAULT_MODEL}@{smol_server}/v1"],
        url=smol_server,
        data_dir=tmp_path / "data",
    )
    store = StateStore(tmp_path / "store")
    assert [(each.references, each.label) for each in store] == [([each.answer], 1) for each in store]
    assert "Paris" in store.samples[0].references[0] and store.manifest.settings["references_from"] == "big"


def test_a_model_too_small_to_judge_calls_no_wrong_answer_right(smol_server):
    grader = Grader("judge", Settings(upstream=[f"small={DEFAULT_MODEL}@{smol_server}/v1"]), judge="small")
    (label,) = grader.label([Attempt("Quito", ["Lima"], Question("What is the capital of Peru?"))])
    assert label.source == "judge" and label.value != 1 and "refused" not in label.reason
