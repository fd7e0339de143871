import json

import pytest

from lasttoken.core.errors import InvalidInput
from lasttoken.data.examples import Findings, read_examples
from lasttoken.pipelines.collect.settings import CollectSettings


@pytest.fixture
def read(tmp_path):
    def read(*rows, **settings):
        path = tmp_path / "rows.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        read.findings = Findings()
        return list(read_examples(CollectSettings(input_file=path, output="out", **settings), read.findings))

    return read


@pytest.mark.parametrize(
    "cell", [["Rome", "Roma"], '["Rome", "Roma"]', "['Rome', 'Roma']", "['Rome' 'Roma']", "Rome | Roma"]
)
def test_references_however_a_list_was_saved(read, cell):
    assert read({"question": "Q", "answers": cell})[0].references == ["Rome", "Roma"]


def test_label_spellings(read):
    labels = [1, 1.0, True, "TRUE", " Yes", "1E+00", "0", False, "false", "NO", "0.0"]
    assert [each.label for each in read(*({"text": "T", "label": label} for label in labels))] == [1] * 6 + [0] * 5


def test_a_row_is_read_by_its_columns(read):
    full = {"question": "Q", "answers": 18.0, "answer": "A", "label": 1}
    first, second, third = read(full, full | {"label": None}, {"text": "T", "label": 0, "id": 7, "group": 3.0})
    assert (first.kind, first.text, first.id) == ("answer", "A", "0")
    assert (second.kind, second.references, second.group) == ("generate", ["18"], first.group)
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
    assert (example.references, example.forms) == (["#### 4"], ("4",))


@pytest.mark.parametrize(
    ("row", "settings", "message"),
    [
        ({"text": "T", "label": 2}, {}, "line 1: the label must be .* not 2"),
        ({"question": "Q", "answer": "A"}, {}, 'has answer . question.*"answers": "answer"'),
        ({"question": None, "answers": "A"}, {}, "question is empty"),
        ({"question": "Q", "answer": "A", "label": ""}, {}, "label is empty"),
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
        ({"question": "Q", "answers": "{'text': ['a']}"}, {}, 'is an object.*"answers": "answers.text"'),
        ({"question": "Q", "answers": "{'text': ['a', ..."}, {}, "no list"),
        ({"question": "Q", "answer": {"value": "a", "aliases": ["a"]}}, {}, '"answers": "answer.aliases"'),
        ({"question": "Q", "choices": ["a", "b"], "answer": 7}, {}, "none of the 2 choices"),
        ({"question": "Q", "choices": ["a", "b"], "answer": 2}, {}, "set choice_key to from_1"),
        ({"question": "Q", "choices": ["1", "2", "3"], "answer": "2"}, {}, "one choice's place and another's text"),
        ({"question": "Q", "choices": ["a"], "answer": 0}, {}, "2 to 26 choices"),
        ({"messages": [{"role": "assistant", "content": "Hi"}], "label": 1}, {}, "must end in a user's turn"),
        ({"messages": [{"role": "user"}]}, {}, "turn 1 of the messages: content"),
        ({"question": "Q", "system": "S"}, {"chat": False}, "needs chat"),
        ({"text": "T", "label": "1,5"}, {"label_kind": "number"}, "must be a number"),
    ],
)
def test_bad_rows_are_refused_with_the_cause(read, row, settings, message):
    with pytest.raises(InvalidInput, match=message):
        read(row, **settings)


def notes(read):
    return " ".join(read.findings.notes.sentences())


def test_any_column_fills_the_template_once_but_not_one_that_holds_the_answer(read):
    row = {"question": "Q {context}", "Context": "C {question}", "meta": {"tags": ["a", "b"]}, "answers": "x"}
    template = r"{context} {meta.tags} {question} {contxt} \boxed{answers}"
    first, second = read(row, row | {"Context": "other"}, prompt_template=template)
    assert first.prompt == "C {question} a\nb Q {context} {contxt} \\boxed{answers}"
    assert (first.question, first.columns) == ("Q {context}", {"Context": "C {question}", "meta": row["meta"]})
    assert first.group != second.group
    assert "line 1 and 1 more: {contxt} in prompt_template is no column" in notes(read)
    assert "{answers} in prompt_template is this row's answer" in notes(read)
    with pytest.raises(InvalidInput, match=r"line 2: prompt_template has \{context\}, which earlier rows have"):
        read(row, {"question": "Q", "answers": "x"}, prompt_template=template)


@pytest.mark.parametrize(
    ("row", "settings"),
    [
        ({"choices": ["Rome", "Lima", "Oslo"], "answer": 1}, {}),
        ({"choices": ["Rome", "Lima", "Oslo"], "answer": 1}, {"columns": {"answers": "answer"}}),
        ({"choices": "['Rome' 'Lima' 'Oslo']", "answer": "1"}, {}),
        ({"choices": "Rome|Lima|Oslo", "answer": "(b)"}, {}),
        ({"choices": ["Rome", "Lima", "Oslo"], "answer": "lima"}, {}),
        ({"choices": ["Rome", "Lima", "Oslo"], "answer": 2}, {"choice_key": "from_1"}),
        ({"choices": {"text": ["Rome", "Lima", "Oslo"], "label": ["A", "B", "C"]}, "answerKey": "B"}, {}),
        (
            {
                "choices": [{"label": a, "text": b} for a, b in zip("ABC", ["Rome", "Lima", "Oslo"], strict=True)],
                "answer": "B",
            },
            {},
        ),
        ({"options": {"A": "Rome", "B": "Lima", "C": "Oslo"}, "answer": "B"}, {"columns": {"choices": "options"}}),
        ({"A": "Rome", "B": "Lima", "C": "Oslo", "D": "", "answer": "B"}, {}),
        ({"x": "Rome", "y": "Lima", "z": "Oslo", "answer": 1}, {"columns": {"choices": ["x", "y", "z"]}}),
        ({"choices": ["Rome", "Lima", "Oslo"], "answer": 1}, {"prompt_template": "{question}\n{choices}"}),
    ],
)
def test_multiple_choice_in_each_shape(read, row, settings):
    (example,) = read({"question": "Peru?", **row}, **settings)
    assert (example.kind, example.references) == ("generate", ["Lima"])
    assert example.prompt == "Peru?\nA. Rome\nB. Lima\nC. Oslo"


def test_numbers_among_the_choices_and_a_file_that_counts_from_one(read):
    assert read({"question": "Q", "choices": ["1", "2", "3"], "answer": 2})[0].references == ["3"]
    numbered = {"text": ["a", "b"], "label": ["1", "2"]}
    assert read({"question": "Q", "choices": numbered, "answerKey": "1"})[0].references == ["a"]
    with pytest.raises(InvalidInput, match="no answer is 0"):
        read(*({"question": "Q", "choices": ["a", "b"], "answer": key} for key in (1, 2)), skip_bad_rows=True)


def test_conversations_and_system_prompts(read):
    turns = [("system", "S"), ("user", "Hi"), ("assistant", "Hello"), ("user", "Q"), ("assistant", "a|b")]
    messages = [{"role": role, "content": text, "time": 3} for role, text in turns]
    sharegpt = [{"from": {"user": "human", "assistant": "gpt"}.get(role, role), "value": text} for role, text in turns]
    history = [{"role": role, "content": text} for role, text in turns[:3]]
    for row in ({"messages": messages}, {"conversations": sharegpt}, {"question": str(messages[1:]), "system": "S"}):
        (given,), (asked,) = read(row | {"label": 0}), read(row, mode="generate")
        assert (given.kind, given.history, given.question, given.text, given.label) == (
            "answer",
            history,
            "Q",
            "a|b",
            0,
        )
        assert (asked.kind, asked.history, asked.references) == ("generate", history, ["a|b"])
        assert (read(row)[0].kind, read(row)[0].label) == ("answer", None)
    assert read({"question": "Q", "system": "S", "answers": "a"})[0].history == history[:1]


def test_rows_with_no_references_are_counted_and_bad_ones_listed(read):
    rows = [{"question": "A", "answers": "?"}, {"question": "B", "topic": "t"}, [5], {"question": "C", "answers": "c"}]
    second, last = read(*rows, skip_bad_rows=True)
    assert (second.id, second.references, second.columns, last.id) == ("1", None, {"topic": "t"}, "3")
    assert "line 2: no references" in notes(read)
    assert [each["row"].rpartition("jsonl, ")[2] for each in read.findings.skipped] == ["line 1", "line 3, item 1"]
    with pytest.raises(InvalidInput, match=r"no rows that can be used.*holds no word"):
        read(rows[0], skip_bad_rows=True)
    assert len(read(*rows[1:], limit=1)) == 1


def test_classes_and_numbers_are_targets(read):
    (named,), (measured,) = (read({"text": "T", "label": " 2.5"}, label_kind=kind) for kind in ("class", "number"))
    assert (named.label, named.target, measured.target) == (None, "2.5", 2.5)


def test_a_dataset_through_the_datasets_library(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    (tmp_path / "quiz").mkdir()
    for split in ("train", "test"):
        row = {"question": split, "answers": {"text": ["a"], "start": [0]}}
        (tmp_path / f"quiz/{split}.jsonl").write_text(json.dumps(row))
    settings = {"dataset": str(tmp_path / "quiz"), "output": "out", "columns": {"answers": "answers.text"}}
    (example,) = read_examples(CollectSettings(**settings, split="test"))
    assert (example.question, example.references) == ("test", ["a"])
    with pytest.raises(InvalidInput, match=r"split: .* choose among train, test"):
        list(read_examples(CollectSettings(**settings)))
