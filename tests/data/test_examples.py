import json
import re

import pytest

from lasttoken.core.errors import InvalidInput
from lasttoken.data.dataset import Dataset
from lasttoken.data.examples import Findings, read_examples
from lasttoken.data.template import Template


@pytest.fixture
def read(tmp_path):
    def read(*rows, **settings):
        is_csv = isinstance(rows[0], str)
        path = tmp_path / ("rows.csv" if is_csv else "rows.jsonl")
        path.write_text("".join((row if is_csv else json.dumps(row)) + "\n" for row in rows))
        read.findings = Findings()
        return list(read_examples(Dataset(input_file=path, **settings), read.findings))

    read.prompt = lambda example: Template(read.findings.template).fill(example.question)
    return read


@pytest.mark.parametrize(
    "cell", [["Rome", "Roma"], '["Rome", "Roma"]', "['Rome', 'Roma']", "['Rome' 'Roma']", "Rome|Roma"]
)
def test_references_however_a_list_was_saved(read, cell):
    assert read({"question": "Q", "answers": cell})[0].references == ["Rome", "Roma"]


def test_label_spellings(read):
    labels = [1, 1.0, True, "TRUE", " Yes", "1E+00", "0", False, "false", "NO", "0.0"]
    assert [each.label for each in read(*({"text": "T", "label": label} for label in labels))] == [1] * 6 + [0] * 5


def test_a_row_is_read_by_its_columns(read):
    full = {"question": "Q", "answers": 18.0, "answer": "A", "label": 1}
    first, second, third = read(full, full | {"label": None}, {"text": "T", "label": 0, "id": 7, "group": 3.0})
    assert (first.kind, first.answer, first.id) == ("answer", "A", "0")
    assert (second.kind, second.references, second.group) == ("generate", ["18"], first.group)
    assert (third.kind, third.id, third.group) == ("text", "7", "3")
    assert read(full, mode="generate")[0].kind == "generate"


def test_mapped_columns_and_a_template_whose_other_braces_stay(read):
    (example,) = read(
        {"My Prompt": "What is {text}?", "answer": "#### 4"},
        columns={"question": "my prompt", "answers": "answer"},
        prompt_template='{question} Reply as {"a": 1}',
    )
    assert (read.prompt(example), example.references) == ('What is {text}? Reply as {"a": 1}', ["#### 4"])
    (example,) = read({"query": "Why?"}, columns={"question": "query"}, prompt_template="Q: {Query}")
    assert (read.findings.template, example.question.fields) == ("Q: {question}", {})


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
        ({"question": "Q", "answers": "Settings | Billing"}, {}, r'write \["Settings \| Billing"\] or'),
        ({"question": "Q", "answers": [], "unanswerable": False}, {}, "unanswerable is false"),
        ({"question": "Q", "Model solution": "4"}, {}, '"answers": "Model solution"'),
        ({"question": "Q", "context": "C"}, {"prompt_template": "{contxt} {question}"}, "{contxt}, which is none of"),
        ({"question": "Q", "context": "C"}, {"prompt_template": "Q: {question}"}, "leave out the column context"),
        ({"query": "Q", "context": "C"}, {"prompt_template": "{context}"}, "has no {question}"),
        ({"question": "Q", "answers": "x"}, {"prompt_template": "{question} {answers}"}, "give the answer"),
        ({"question": "Q", "answer": "abc", "spans": [[1, 4]]}, {}, "not inside the answer's 3"),
        ({"question": "Q", "answer": "😀bc", "spans": [{"start": 2, "end": 3, "text": "b"}]}, {}, "not its text"),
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
        ({"text": "T", "label": "1,5"}, {"label_kind": "number"}, "must be a number"),
    ],
)
def test_bad_rows_are_refused_with_the_cause(read, row, settings, message):
    with pytest.raises(InvalidInput, match=message):
        read(row, **settings)


def notes(read):
    return " ".join(read.findings.notes.sentences())


def test_any_column_fills_the_template_once(read):
    row = {"question": "Q {context}", "Context": "C {question}", "meta": {"tags": ["a", "b"]}, "answers": "x"}
    template = r"{context} {meta.tags} {Question} \boxed{{answers}}"
    first, second = read(row, row | {"Context": "other"}, prompt_template=template)
    assert read.prompt(first) == "C {question} a\nb Q {context} \\boxed{answers}"
    assert first.columns == {"Context": "C {question}", "meta": row["meta"]}
    assert first.group != second.group
    with pytest.raises(InvalidInput, match=r"line 2: prompt_template has \{context\}, which is none"):
        read(row, {"question": "Q", "answers": "x"}, prompt_template=template)


@pytest.mark.parametrize(("name", "columns"), [("context", {}), ("Passage", {}), ("body", {"context": "body"})])
def test_a_passage_reaches_the_prompt_with_no_template(read, name, columns):
    (example,) = read(f"question,{name},reference", "Who?,Ann did.,Ann", columns=columns)
    assert read.prompt(example).endswith("\n\nAnn did.\n\nQuestion: Who?")
    (example,) = read(f"question,{name},reference", "Who?,Ann did.,Ann", columns={"context": None})
    assert read.prompt(example) == "Who?"


@pytest.mark.parametrize("name", ["reference", "References", "Ground truth", "expected_answer", "Correct answer"])
def test_the_usual_names_of_references(read, name):
    assert read(f"question,{name}", "Capital?,Rome")[0].references == ["Rome"]


@pytest.mark.parametrize("cell", ["|x|", "P(A|B)", "a || b", "2|x|+|y|"])
def test_a_bar_inside_a_formula_parts_nothing(read, cell):
    assert read({"question": "Q", "answers": cell})[0].references == [cell]


def test_unanswerable_questions_are_ordinary_rows(read):
    rows = [{"references": []}, {"references": "[]"}, {"is_impossible": True}, {"answers": "", "unanswerable": "yes"}]
    assert [each.references for each in read(*({"question": "Q"} | row for row in rows))] == [[]] * 4
    for answers in ([], {"text": []}):
        assert read({"question": "Q", "answers": answers}, columns={"answers": "answers.text"})[0].references == []
    with pytest.raises(InvalidInput, match=r"line 3: the cell of references is empty.*write \[\]"):
        read("question,reference", "A,a", "B,", skip_bad_rows=True)
    assert read("question,reference,unanswerable", "A,,no")[0].references is None


def test_given_answers_with_their_spans(read):
    row = {"question": "Q", "context": "C", "answer": "Año 😀 1990", "references": []}
    marked, clean, judged = read(
        row | {"spans": [{"start": 6, "end": 10, "type": "conflict"}]}, row | {"spans": "[]"}, row | {"correct": 1}
    )
    assert [(each.kind, each.label) for each in (marked, clean, judged)] == [("answer", 0), *[("answer", 1)] * 2]
    assert judged.references is None
    assert (marked.answer[marked.spans[0].start : marked.spans[0].end], clean.spans, judged.spans) == ("1990", [], None)


def test_all_bad_rows_come_at_once(read):
    with pytest.raises(InvalidInput) as raised:
        read("text,label", "a,2", "b,1", "c,2", ",0")
    count, labels, text = str(raised.value).splitlines()
    assert (count, labels.endswith("The same in line 4")) == ("3 rows cannot be used.", True)
    assert "line 5: the text is empty" in text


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
    assert read.prompt(example) == "Peru?\nA. Rome\nB. Lima\nC. Oslo"


def test_numbers_among_the_choices_and_a_file_that_counts_from_one(read):
    assert read({"question": "Q", "choices": ["1", "2", "3"], "answer": 2})[0].references == ["3"]
    numbered = {"text": ["a", "b"], "label": ["1", "2"]}
    assert read({"question": "Q", "choices": numbered, "answerKey": "1"})[0].references == ["a"]
    with pytest.raises(InvalidInput, match="no answer is 0"):
        read(*({"question": "Q", "choices": ["a", "b"], "answer": key} for key in (1, 2)), skip_bad_rows=True)
    never_the_last = [{"question": "Q", "choices": list("abcd"), "answer": key} for key in (1, 2, 3) * 2]
    with pytest.raises(InvalidInput, match="no answer is 0"):
        read(*never_the_last)
    assert read(*never_the_last, choice_key="from_1")[0].references == ["a"]


def test_conversations_and_system_prompts(read):
    turns = [("system", "S"), ("user", "Hi"), ("assistant", "Hello"), ("user", "Q"), ("assistant", "a|b")]
    messages = [{"role": role, "content": text, "time": 3} for role, text in turns]
    sharegpt = [{"from": {"user": "human", "assistant": "gpt"}.get(role, role), "value": text} for role, text in turns]
    history = [{"role": role, "content": text} for role, text in turns[:3]]
    for row in ({"messages": messages}, {"conversations": sharegpt}, {"question": str(messages[1:]), "system": "S"}):
        (given,), (asked,) = read(row | {"label": 0}), read(row, mode="generate")
        assert (given.kind, given.question.history, given.question.text, given.answer, given.label) == (
            "answer",
            history,
            "Q",
            "a|b",
            0,
        )
        assert (asked.kind, asked.question.history, asked.references) == ("generate", history, ["a|b"])
        assert (read(row)[0].kind, read(row)[0].label) == ("answer", None)
    assert read({"question": "Q", "system": "S", "answers": "a"})[0].question.history == history[:1]


def test_rows_with_no_references_are_counted_and_bad_ones_listed(read):
    rows = [{"question": "A", "answers": [""]}, {"question": "B", "topic": "t"}, [5], {"question": "C", "answers": "c"}]
    second, last = read(*rows, skip_bad_rows=True)
    assert (second.id, second.references, second.columns, last.id) == ("1", None, {"topic": "t"}, "3")
    assert "line 2: no references" in notes(read)
    assert [each["row"].rpartition("jsonl, ")[2] for each in read.findings.skipped] == ["line 1", "line 3, item 1"]
    with pytest.raises(InvalidInput, match=r"no rows that can be used.*answers are empty"):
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
    settings = {"dataset": str(tmp_path / "quiz"), "columns": {"answers": "answers.text"}}
    (example,) = read_examples(Dataset(**settings, split="test"))
    assert (example.question.text, example.references) == ("test", ["a"])
    with pytest.raises(InvalidInput, match=r"split: .* choose among train, test"):
        list(read_examples(Dataset(**settings)))


@pytest.mark.parametrize(
    ("header", "options", "paths"),
    [("options", "x|y", "options"), ("A,B", "x,y", ["A", "B"]), ("Option 1,Option 2", "x,y", ["Option 1", "Option 2"])],
)
def test_a_letter_is_no_reference_while_its_options_are_left_out(read, header, options, paths):
    lines = f"question,{header},correct_answer", f"Which?,{options},B"
    with pytest.raises(InvalidInput, match=re.escape(json.dumps({"choices": paths}))):
        read(*lines, skip_bad_rows=True)
    assert read(*lines, columns={"choices": paths})[0].references == ["y"]
    assert read(*lines, columns={"choices": None})[0].references == ["B"]


def test_options_that_the_template_shows_need_no_mapping(read):
    (example,) = read("question,A,B,reference", "Which?,x,y,B", prompt_template="{question} A: {a} B: {b}")
    assert (read.prompt(example), example.references) == ("Which? A: x B: y", ["B"])


def test_a_spreadsheets_error_is_no_reference(read):
    with pytest.raises(InvalidInput, match=r"line 2: .*#N/A.*spreadsheet"):
        read("question,reference", "Who?,#N/A")
    assert read({"question": "What does a failed lookup show?", "answers": ["#N/A"]})[0].references == ["#N/A"]


def test_of_two_columns_for_one_part_the_one_that_is_read_is_named(read):
    lines = "question,reference,ground_truth", "Who?,page 4,Ann"
    assert read(*lines)[0].references == ["page 4"]
    assert 'reference is read, and not ground_truth. To choose, set columns to {"answers": ' in notes(read)
    assert (read(*lines, columns={"answers": "ground_truth"})[0].references, notes(read)) == (["Ann"], "")


def test_an_empty_passage_is_told(read):
    read("question,Passage,reference", "Who?,Ann did.,Ann", "Why?,,So")
    assert notes(read).endswith("line 3: the passage is empty, so the question is asked without it")


def test_a_frame_saved_by_columns_is_not_taken_for_one_row(read):
    with pytest.raises(InvalidInput, match='orient="records"'):
        read({"question": {"0": "Who?", "1": "Why?"}, "reference": {"0": "Ann", "1": "So"}})
