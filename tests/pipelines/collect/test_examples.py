import json

import pytest

from lasttoken.errors import InvalidInput
from lasttoken.pipelines.collect.examples import read_examples
from lasttoken.pipelines.collect.settings import CollectSettings


@pytest.fixture
def read(tmp_path):
    def read(*rows, **settings):
        path = tmp_path / "rows.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return list(read_examples(CollectSettings(input_file=path, output=tmp_path / "out", **settings)))

    return read


@pytest.mark.parametrize(
    "cell", [["Rome", "Roma"], '["Rome", "Roma"]', "['Rome', 'Roma']", "['Rome' 'Roma']", "Rome | Roma"]
)
def test_references_however_a_list_was_saved(read, cell):
    assert read({"question": "Q", "answers": cell})[0].references == ("rome", "roma")


def test_label_spellings(read):
    labels = [1, 1.0, True, "TRUE", " Yes", "1", 0, False, "false", "NO", "0.0"]
    assert [each.label for each in read(*({"text": "T", "label": label} for label in labels))] == [1] * 6 + [0] * 5


def test_a_row_is_read_by_its_columns(read):
    full = {"question": "Q", "answers": 18.0, "answer": "A", "label": 1}
    first, second, third = read(full, full | {"label": None}, {"text": "T", "label": 0, "id": 7, "group": 3.0})
    assert (first.kind, first.text, first.id) == ("answer", "A", "0")
    assert (second.kind, second.references, second.group) == ("generate", ("18",), first.group)
    assert (third.kind, third.id, third.group) == ("text", "7", "3")
    assert read(full, mode="generate")[0].kind == "generate"


def test_mapped_columns_and_a_template_whose_other_braces_stay(read):
    (example,) = read(
        {"My Prompt": "What is {text}?", "answer": "#### 4"},
        columns={"question": "my prompt", "answers": "answer"},
        prompt_template='{question} Reply as {"a": 1}',
        grading="number",
    )
    assert (example.prompt, example.question) == ('What is {text}? Reply as {"a": 1}', "What is {text}?")
    assert example.references == ("4",)


@pytest.mark.parametrize(
    ("row", "settings", "message"),
    [
        ({"text": "T", "label": 2}, {}, "line 1: the label must be .* not 2"),
        ({"question": "Q", "answer": "A"}, {}, 'has answer . question.*"answers": "answer"'),
        ({"question": " ", "answers": "A"}, {}, "question is empty"),
        ({"question": ["Q"], "answers": "A"}, {}, "must be text or a number"),
        ({"question": "\ud800", "answers": "A"}, {}, "lone surrogate"),
        ({"question": "Q", "answers": [""]}, {}, "answers are empty"),
        ({"question": "Q", "answers": "[a, b]"}, {}, "no list"),
        ({"question": "Q", "answers": "?"}, {}, "holds no word"),
        ({"question": "Q", "answers": "four"}, {"grading": "number"}, "holds no number"),
        ({"question": "Q", "answers": "3,5"}, {"grading": "number"}, "decimals with a point"),
        ({"text": "T", "label": 1}, {"prompt_template": "{question}"}, "has no {text}"),
        ({"text": "T", "label": 1}, {"columns": {"group": "pair"}}, "columns names pair"),
        ({}, {}, "has no rows"),
    ],
)
def test_bad_rows_are_refused_with_the_cause(read, row, settings, message):
    with pytest.raises(InvalidInput, match=message):
        read(row, **settings)
