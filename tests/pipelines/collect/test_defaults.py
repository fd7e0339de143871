"""What `collect` does unasked, and where its rows and references come from besides a file."""

import json
import zlib

import pytest

from lasttoken.core.errors import InvalidInput, Unavailable
from lasttoken.core.settings import Settings
from lasttoken.pipelines.collect import filling
from lasttoken.pipelines.context import Context
from lasttoken.pipelines.kinds import collect
from lasttoken.pipelines.paths import Paths
from lasttoken.review.recorder import Recorder
from lasttoken.review.traffic import RecordedAnswer
from lasttoken.store.states import StateStore
from lasttoken.verifier.recipe import Recipe
from tests.support.models import save_tiny
from tests.support.upstreams import mock_upstream

YES_OR_NO = {"response_format": {"type": "json_schema", "schema": {"enum": [1, 2]}}, "grading": "exact"}


def questions(count, **cells):
    return [{"question": f"Question {number}?", **cells} for number in range(count)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("defaults")
    with Context(Settings(model=str(save_tiny(folder / "model", "llama")), dtype="float32", data_dir=folder)) as loaded:
        yield loaded


@pytest.fixture
def job(model, tmp_path):
    def job(rows=None, output="store", resume=False, operator=None, **values):
        if rows:
            values["input_file"] = tmp_path / "in.jsonl"
            values["input_file"].write_text("".join(json.dumps(row) + "\n" for row in rows))
        context = Context(model.settings.model_copy(update={"data_dir": tmp_path, **(operator or {})}), resume=resume)
        context.predictor = model.predictor
        settings = collect.parse({"output": tmp_path / output, **values}, Paths())
        collect.check(settings, context)
        job.report = collect.run(settings, context).report
        return None if values.get("preview") else StateStore(tmp_path / output)

    return job


def test_no_flags_keep_samples_and_inner_layers(job):
    store = job(questions(2, reference="1"), **YES_OR_NO)
    assert (len(store), len(store.greedy), job.report["questions"]) == (16, 2, 2)
    assert 0 < store.layers[0] < store.origin.layer
    assert {(each.item, each.label_source) for each in store.samples[:8]} == {("0", "rule")}
    plain = job(questions(2, reference="1"), "plain", temperature=0, layers=[], **YES_OR_NO)
    assert (len(plain), plain.layers) == (2, [plain.origin.layer])


@pytest.mark.parametrize(
    ("reference", "settings", "advice"),
    [
        ("1", {"max_new_tokens": 2}, "trial.*cut off.*max_new_tokens from 2 to 8"),
        ("3", YES_OR_NO, "trial of 60 rows.*120 of 120 graded answers are wrong.*references are .'3'."),
        ("1|2", YES_OR_NO, "needs wrong ones too"),
        ("1", YES_OR_NO | {"grading": lambda answer, references: None}, "could not tell"),
    ],
)
def test_a_hopeless_job_stops_after_a_trial_and_replaces_nothing(job, reference, settings, advice):
    before = job(questions(1, reference="1"), n=1, **YES_OR_NO).identity
    with pytest.raises(InvalidInput, match=advice):
        job(questions(60, reference=reference), overwrite=True, **settings)
    assert job(questions(1, reference="1"), n=1, resume=True, **YES_OR_NO).identity == before
    assert len(job(questions(60, reference=reference), overwrite=True, trial=False, n=1, **settings)) == 60
    assert len(job.report["findings"]) == 1


def test_the_trial_looks_past_the_start_of_an_ordered_file_and_needs_no_references(job):
    store = job(questions(40, references=[]) + questions(20, reference="1|2"), n=1, **YES_OR_NO)
    assert [(each.label, each.unanswerable) for each in store] == [(0, True)] * 40 + [(1, False)] * 20
    assert {each.label for each in job(questions(60), "unlabelled", n=1, **YES_OR_NO)} == {None}


def test_near_copies_share_a_group_and_passages_make_other_questions(job):
    rows = [
        {"question": text, "context": passage} for passage in ("Ann.", "Bob.") for text in ("Who is it?", "who is it")
    ]
    store = job(rows, n=2, **YES_OR_NO)
    assert (job.report["questions"], job.report["groups"]) == (4, 2)
    assert [each.question_key for each in store.samples[::2]] == [each.question_key for each in store.greedy]
    assert store.samples[-1].asked.fields == {"context": "Bob."}
    assert "{context}" in store.manifest.settings["prompt_template"]


def test_preview_shows_how_references_were_read(job):
    job(questions(1, references=["The Hague!", "."]) + questions(1, references=[]), preview=True, grading="contains")
    first, second = job.report["preview"]
    assert (first["understood_as"], second["unanswerable"]) == (["the hague"], True)


def test_a_teacher_is_paid_once_for_each_answer(job, tmp_path, monkeypatch):
    monkeypatch.setattr(filling, "COMMIT_SECONDS", 0)
    asked, failing = [], {"Question 7?"}

    def teach(body):
        if (question := body["messages"][-1]["content"]) in failing:
            return 401, {}, b"no"
        asked.append(question)
        return "I don't know." if question == "Question 3?" else "<think>Hm.\nWell.</think>1\nNext question"

    with mock_upstream(teach) as mock:
        rows = [*questions(10), {"question": "Own?", "reference": "2"}]
        settings = {"references_from": "big", "operator": {"upstream": [mock.entry("big")]}, "n": 2, "stop": ["\n"]}
        with pytest.raises(Unavailable):
            job(rows, **settings, **YES_OR_NO)
        failing.clear()
        store = job(rows, resume=True, **settings, **YES_OR_NO)
    assert sorted(asked) == [row["question"] for row in questions(10)]
    assert [each.references for each in store.greedy] == [["1"]] * 3 + [None] + [["1"]] * 6 + [["2"]]
    assert [each.label for each in store.samples[:6]] == [int(each.text == "1") for each in store.samples[:6]]
    assert not list(tmp_path.glob(".*receipts*"))


def test_recorded_questions_are_asked_once_each(job, tmp_path):
    with pytest.raises(InvalidInput, match="serve with --record"):
        job(traffic=True)
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}]
    recorder = Recorder(tmp_path, keep=True, max_mb=8, max_days=1)
    for number, given in enumerate(["Who?", chat, "Who?", [1, 2, 3], "x" * 300]):
        recorder.add(RecordedAnswer(f"a{number}", "generate", given, "So."))
    recorder.close()
    store = job(traffic=True, n=2, **YES_OR_NO)
    assert [(each.id, each.question, each.history, each.label) for each in store.greedy] == [
        ("a0", "Who?", None, None),
        ("a1", "Why?", chat[:1], None),
    ]
    assert job.report["skipped"] == 1 and not (store.path / ".traffic.json").exists()


def test_answers_with_spans_keep_every_token_and_are_never_cut(job):
    row = {"question": "Who?", "context": "Ann.", "answer": "Bob did.", "spans": [{"start": 0, "end": 3}]}
    store = job([row, row | {"spans": []}])
    assert [(each.label, len(each.spans), each.label_source) for each in store] == [
        (0, 1, "dataset"),
        (1, 0, "dataset"),
    ]
    assert len(store.tokens()) == sum(each.n_tokens for each in store)
    with pytest.raises(InvalidInput, match=r"line 2: .*(never cut|context of 256)"):
        job([row, row | {"context": "x" * 300}], "long")


def test_examples_are_made_from_passages(job):
    passages = [f"The shop in {town} opens at {hour} each day." for town, hour in (("Leeds", 9), ("York", 8))]
    store = job([{"question": "When?", "context": each} for each in passages], make_examples=True)
    assert {(each.label, bool(each.spans), each.label_source) for each in store} == {
        (1, False, "made"),
        (0, True, "made"),
    }
    assert len({each.group for each in store}) == 2 and len({each.id for each in store}) == len(store)
    assert all(len(each.token_ends) == len(each.token_logprobs) == each.n_tokens for each in store)


def test_a_verifier_gives_its_recipe_and_layers(job, model, monkeypatch):
    recipe = Recipe(prompt_template="Q: {question}", n=3, chat=False, **YES_OR_NO).model_dump(mode="json")
    monkeypatch.setattr(model.predictor, "verifier", {"quiz": {"recipe": recipe, "layer": 1, "position": "text"}}.get)
    store = job(questions(1, reference="1"), recipe_of="quiz", n=2)
    assert Recipe.among(store.manifest.settings) == Recipe.model_validate(recipe | {"n": 2})
    assert (store.layers, store.origin.position) == ([1, store.origin.layer], "text")


def test_a_store_that_an_earlier_release_left_unfinished_is_resumed_with_its_settings(job):
    store = job(questions(2, reference="1"), n=2, layers=[], **YES_OR_NO)
    manifest = json.loads((store.path / "manifest.json").read_text())
    rows = [each.model_dump(exclude={"item", "label_source", "label_reason"}, exclude_unset=True) for each in store]
    lines = "".join(json.dumps(row) + "\n" for row in rows).encode()
    (store.path / "rows.jsonl").write_bytes(lines)
    manifest["files"]["rows.jsonl"] = {"bytes": len(lines), "crc32": zlib.crc32(lines)}
    del manifest["identity"], manifest["settings"]["traffic"]
    old = {"version": 2, "complete": False, "cursor": {"examples": 2, "sha256": "0"}}
    (store.path / "manifest.json").write_text(json.dumps(manifest | old))
    resumed = job(questions(3, reference="1"), resume=True, response_format=YES_OR_NO["response_format"])
    assert [each.item for each in resumed] == list("001122")
