"""`lasttoken grade` and `lasttoken.grade` read a row as `collect` does."""

import json

import pytest
from typer.testing import CliRunner

from lasttoken import grade
from lasttoken.cli import app
from lasttoken.core.errors import InvalidInput

PASSAGE = (
    "Lima is the capital of Peru, and its largest city by far. It lies in the valleys of three rivers on the coast. "
    "The city was founded in 1535, and some ten million people live there today."
)


def by_command(folder, rows):
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return CliRunner().invoke(app, ["grade", str(folder / "rows.jsonl")], catch_exceptions=False)


@pytest.mark.parametrize("own_label", [{}, {"label": 1}])
@pytest.mark.parametrize(
    ("row", "label"),
    [
        ({"answer": "Lima", "Ground truth": "Lima"}, 1),
        ({"answer": "Quito", "expected": "Lima"}, 0),
        ({"answer": "", "reference": "Lima"}, 0),
        ({"answer": "Lima", "answers": []}, 0),
        ({"answer": "Lima", "answers": ["Lima"], "is_impossible": True}, 0),
        ({"answer": PASSAGE, "reference": "Lima", "retrieved_contexts": [PASSAGE]}, 0),
        ({"answer": "Lima", "gold": "B", "A": "Rome", "B": "Lima", "C": "Oslo"}, 1),
    ],
)
def test_both_give_the_same_label_whatever_the_rows_own(tmp_path, row, label, own_label):
    rows = [{"question": "What is the capital of Peru?", **row, **own_label}]
    assert (grade(rows), json.loads(by_command(tmp_path, rows).stdout)["label"]) == ([label], label)


def test_choices_that_count_from_one_are_not_graded_against_the_next():
    rows = [{"choices": list("wxyz"), "answer": "ABC"[key - 1], "answers": key} for key in (1, 2, 3) * 2]
    with pytest.raises(InvalidInput, match="no answer is 0"):
        grade(rows)
    assert grade(rows, choice_key="from_1") == [1] * 6


def test_the_command_tells_what_it_could_not_read(tmp_path):
    row = {"question": "Peru?", "answer": "Lima", "reference": "Lima", "label": 1}
    with pytest.raises(InvalidInput, match=r"line 2: the \| may be text"):
        by_command(tmp_path, [row, row | {"reference": "Lima | Callao"}])
    assert "reference is read, and not gold" in by_command(tmp_path, [row | {"gold": "Quito"}]).stderr
    assert "every answer is wrong: 1." in by_command(tmp_path, [row, row | {"reference": []}]).stderr
