import json
import shutil

import numpy as np
import pandas as pd
import pytest

from lasttoken import StateStore, relabel
from lasttoken.core.errors import Conflict, InvalidInput
from lasttoken.store.edits import correct_label
from lasttoken.store.writer import States, StoreWriter
from tests.support.stores import as_version_1, sample, write_store

TEXTS = ["Lima", "It is Lima.", "Quito", "Lima is"]
STATES = np.arange(8.0).reshape(4, 2)


@pytest.fixture
def store(tmp_path):
    own = {"question": "Peru?", "references": ["Lima"], "columns": {"Topic": "places", "text": {"a": 1}}}
    samples = [
        sample("q", text, int("Lima" in text), id=f"q/{row}", hit_cap=int(row == 3), **own)
        for row, text in enumerate(TEXTS)
    ]
    settings = {"prompt_template": None, "grading": "contains", "n": 4}
    write_store(tmp_path / "store", samples, {4: STATES}, settings=settings)
    write_store(tmp_path / "store/greedy", [sample("q", TEXTS[1], 1, id="q", **own)], {4: STATES[:1]})
    return tmp_path / "store"


def labels(path):
    store = StateStore(path)
    return [each.label for each in (*store, *store.greedy)]


def table(folder, text):
    (folder / "labels.csv").write_text(text)
    return folder / "labels.csv"


def test_another_grading_gives_a_new_store_and_leaves_the_old(store, tmp_path):
    report = relabel(store=store, output=tmp_path / "strict", grading="exact").report
    assert (labels(store), labels(tmp_path / "strict")) == ([1, 1, 0, None, 1], [1, 0, 0, None, 0])
    assert [report[name] for name in ("right", "wrong", "cut_off", "changed")] == [1, 2, 1, 1]
    shutil.rmtree(store)
    new = StateStore(tmp_path / "strict")
    assert (new.hidden.tolist(), new.manifest.settings["grading"], new.manifest.right) == (STATES.tolist(), "exact", 1)
    assert [path.name for path in tmp_path.iterdir()] == ["strict"]


def test_a_file_of_labels_in_place(store, tmp_path):
    (store / "notes.txt").write_text("mine")
    file = table(tmp_path, "Judged by a model\n\nID;Verdict\nq/0;\nq/1;no\nq/2;YES\nq/3;1\n")
    settings = {"store": store, "output": store, "labels_file": file, "columns": {"label": "verdict"}}
    with pytest.raises(Conflict, match="exists already"):
        relabel(**settings)
    warnings = " ".join(relabel(**settings, overwrite=True).report["warnings"])
    assert (labels(store), (store / "notes.txt").read_text()) == ([1, 0, 1, None, 0], "mine")
    assert "line 4: no label" in warnings and "line 7: that answer was cut off" in warnings


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,label\nq/0,0\nq/9,1\n", "line 3: .* no row with the id 'q/9'. Its ids are like 'q/0'"),
        ("id,label\nq/0,0\nq/0,1\n", "line 3: the id 'q/0' has another label in .*line 2"),
        ("id,label\nq/0,maybe\n", "line 2: the label must be"),
        ("row,label\n0,1\n", "needs an id"),
        ("id,label\n", "no row with both"),
    ],
)
def test_labels_that_do_not_fit_change_nothing(store, tmp_path, text, message):
    with pytest.raises(InvalidInput, match=message):
        relabel(store=store, output=store, overwrite=True, labels_file=table(tmp_path, text))
    assert labels(store) == [1, 1, 0, None, 1]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["labels.csv", "store"]


def test_a_function_grades_and_a_corrected_label_stays(store, tmp_path):
    correct_label(store, 0, "q/0", 0)
    relabel(store=store, output=tmp_path / "new", grading=lambda answer, references: len(answer) < 6)
    assert labels(tmp_path / "new") == [0, 0, 1, None, 0]


def test_a_store_of_version_1_takes_labels_or_references_from_a_file(store, tmp_path):
    as_version_1(store)
    with pytest.raises(InvalidInput, match="give references_file"):
        relabel(store=store, output=tmp_path / "a", grading="exact")
    relabel(store=store, output=tmp_path / "a", labels_file=table(tmp_path, "id,label\nq/0,0\n"))
    relabel(store=store, output=tmp_path / "b", grading="exact", references_file=table(tmp_path, "id,answers\nq,Quito"))
    assert (labels(tmp_path / "a"), labels(tmp_path / "b")) == ([0, 1, 0, None, 1], [0, 0, 1, None, 0])
    wrong = table(tmp_path, "id,question,answers\nq,Chile?,Santiago")
    with pytest.raises(InvalidInput, match="line 2: its question is not that"):
        relabel(store=store, output=tmp_path / "c", grading="exact", references_file=wrong)


def test_two_stores_that_share_states_can_each_grow(store, tmp_path):
    relabel(store=store, output=tmp_path / "new", grading="exact")
    for value, path in enumerate((store, tmp_path / "new")):
        with StoreWriter(path, {}, resume=True) as writer:
            writer.append([sample("r", "a", 1)], States(writer.manifest.origin, {4: np.full((1, 2), value)}))
            writer.commit()
    assert [StateStore(path).hidden[4, 0] for path in (store, tmp_path / "new")] == [0, 1]


def test_what_is_not_its_own_is_not_replaced(store, tmp_path):
    other = write_store(tmp_path / "other", [sample("r", "a", 1)], {4: STATES[:1]})
    for changes, message in [
        ({"output": tmp_path, "overwrite": True}, "not a state store"),
        ({"output": store / "greedy", "overwrite": True}, "part of the store"),
        ({"output": other, "resume": True}, "exists already"),
    ]:
        with pytest.raises(InvalidInput, match=message):
            relabel(store=store, grading="exact", **changes)
    with StoreWriter(store, {}, resume=True), pytest.raises(Conflict, match="Another run"):
        relabel(store=store, output=tmp_path / "new", grading="exact")


def test_a_frame_and_a_parquet_file_lead_back_to_relabel(store, tmp_path):
    frame = StateStore(store).to_pandas(layers=[-1])
    StateStore(store).to_parquet(tmp_path / "rows.parquet", layers=[4])
    saved = pd.read_parquet(tmp_path / "rows.parquet")
    for each in (frame, saved):
        assert (list(each["text"]), list(each["Topic"]), list(each["references"][0])) == (
            TEXTS,
            ["places"] * 4,
            ["Lima"],
        )
        assert (np.stack(each["layer_4"]).tolist(), each["label"].isna().tolist()) == (STATES.tolist(), [0, 0, 0, 1])
    assert frame["columns.text"][0] == json.loads(saved["columns.text"][0]) == {"a": 1}
    frame.assign(label=1 - frame["label"]).to_csv(tmp_path / "judged.csv")
    relabel(store=store, output=tmp_path / "new", labels_file=tmp_path / "judged.csv")
    assert labels(tmp_path / "new") == [0, 0, 1, None, 0]


def test_a_label_reaches_only_the_greedy_answer_to_its_own_question(tmp_path):
    def rows(ending):
        return [sample("passage", "Lima", 1, id=f"{name}{ending}", question=f"{name}?") for name in "ab"]

    write_store(tmp_path / "store", rows("/0"), {4: STATES[:2]})
    write_store(tmp_path / "store/greedy", rows(""), {4: STATES[:2]})
    file = table(tmp_path, "id,label\na/0,0\n")
    report = relabel(store=tmp_path / "store", output=tmp_path / "new", labels_file=file).report
    assert (labels(tmp_path / "new"), report["changed"], report["changed_greedy"]) == ([0, 1, 0, 1], 1, 1)
    assert StateStore(tmp_path / "new").samples[0].label_source == "dataset"


def test_labels_of_another_store_with_the_same_ids_are_refused(store, tmp_path):
    with pytest.raises(InvalidInput, match="line 2: its text is not that of the id 'q/0'"):
        relabel(store=store, output=tmp_path / "new", labels_file=table(tmp_path, "id,text,label\nq/0,Oslo,0\n"))


def test_a_users_file_among_the_greedy_answers_stays(store):
    (store / "greedy/notes.txt").write_text("mine")
    relabel(store=store, output=store, grading="exact", overwrite=True)
    assert ((store / "greedy/notes.txt").read_text(), labels(store)) == ("mine", [1, 0, 0, None, 0])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,answers\nq.0,Quito", "none of its ids.* like 'q'"),
        ("id,answers\n", "no row with references"),
        ("id,answer,reference\nq,Quito,", "no row with references"),
    ],
)
def test_references_that_reach_no_row_are_refused(store, tmp_path, text, message):
    with pytest.raises(InvalidInput, match=message):
        relabel(store=store, output=tmp_path / "new", grading="exact", references_file=table(tmp_path, text))


def test_a_file_of_references_says_what_is_unanswerable_and_what_it_missed(store, tmp_path):
    file = table(tmp_path, "id,answers,is_impossible\nq/0,Lima,yes\nq/2,Quito,no\nr,Oslo,no")
    report = relabel(store=store, output=tmp_path / "new", grading="contains", references_file=file).report
    assert labels(tmp_path / "new") == [0, 1, 1, None, 1]
    assert report["warnings"] == [
        "The row q/1 and 2 more: not in references_file, so its references are as they were",
        f"{file}, line 4: the store has no row with this id",
    ]


def test_ids_that_a_spreadsheet_took_for_dates_are_explained(store, tmp_path):
    with pytest.raises(InvalidInput, match="turns 7/1 into a date"):
        relabel(store=store, output=tmp_path / "new", labels_file=table(tmp_path, "id,label\n01-Jul,0\n"))
