import json
import shutil

import numpy as np
import pytest

from lasttoken.core.errors import Conflict, InvalidInput
from lasttoken.pipelines.collect import filling
from lasttoken.pipelines.context import Watcher
from lasttoken.pipelines.kinds import collect, relabel
from lasttoken.store.states import StateStore
from lasttoken.verifier.recipe import Recipe
from tests.support.models import SMOL, save_tiny
from tests.support.stock import TOLERANCE, Stock, difference
from tests.support.stores import sample, write_store

QUESTIONS = [{"question": f"Question {number}?", "answers": "a"} for number in range(40)]


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def assert_same(found, expected):
    unrounded = {"mean_logprob": None}
    assert [each.model_copy(update=unrounded) for each in found] == [
        each.model_copy(update=unrounded) for each in expected
    ]
    assert difference(found.hidden, expected.hidden) < TOLERANCE
    assert difference(found.prompt_hidden, expected.prompt_hidden) < TOLERANCE


class StopAfter(Watcher):
    def __init__(self, samples=None):
        self.samples, self.seen = samples, []

    def progress(self, done, total, unit):
        self.seen.append(done)
        if done == self.samples:
            raise KeyboardInterrupt


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("tiny"), "llama")


@pytest.fixture
def job(tiny, tmp_path):
    def job(output="store", rows=QUESTIONS, **changes):
        settings = {"model": tiny, "dtype": "float32", "n": 4, "max_new_tokens": 6, "stop": list("aeiou")}
        settings |= {"grading": "contains", **changes}
        collect(input_file=write(tmp_path / "in.jsonl", rows), output=tmp_path / output, **settings)
        return StateStore(tmp_path / output)

    return job


def test_each_kind_of_row_holds_the_stock_models_states(smol_server, tmp_path):
    france, paris = "What is the capital of France?", "The capital of France is Paris."
    rows = [
        {"id": "right", "question": france, "answers": ["paris"]},
        {"id": "wrong", "question": france, "answers": ["Par"]},
        {"id": "cut", "question": "Write a long story.", "answers": ["Once"]},
        {"id": "given", "question": france, "answer": paris, "label": "no"},
        {"id": "text", "text": "A cat sat.", "label": "yes"},
    ]
    source = write(tmp_path / "in.jsonl", rows)
    settings = {"max_new_tokens": 9, "layers": [-16], "temperature": 0, "grading": "contains"}
    result = collect(input_file=source, output=tmp_path / "store", url=smol_server, **settings)
    assert [result.report[name] for name in ("samples", "groups", "right", "wrong", "cut_off")] == [5, 3, 2, 2, 1]
    store = StateStore(tmp_path / "store")
    assert [(each.id, each.label, each.hit_cap, each.n_tokens) for each in store] == [
        ("right", 1, 0, 8),
        ("wrong", 0, 0, 8),
        ("cut", None, 1, 9),
        ("given", 0, 0, 8),
        ("text", 1, 0, 4),
    ]
    stock = Stock.of(SMOL)
    prompt = stock.chat_ids(france)
    ids = prompt + stock.tokenizer.encode(paris + stock.tokenizer.eos_token)
    states, logprobs = stock.states(ids), stock.logprobs(ids)[-8:]
    for row in (0, 3):
        assert store.samples[row].text == paris
        assert difference(store.hidden[row], states[30][-1]) < TOLERANCE
        assert difference(store.layer(15)[row], states[15][-1]) < TOLERANCE
        assert difference(store.prompt_hidden[row], states[30][len(prompt) - 1]) < TOLERANCE
        assert store.samples[row].mean_logprob == pytest.approx(np.mean(logprobs), abs=TOLERANCE)
    assert difference(store.hidden[4], stock.states(stock.tokenizer.encode("A cat sat."))[30][-1]) < TOLERANCE


def test_the_template_position_and_norm_reach_the_model(job, tiny):
    settings = {"prompt_template": "Q: {question}", "position": "text", "final_norm": False, "layers": [1]}
    store = job(rows=[{"question": "Why?", "answer": "So.", "label": 1}], system_prompt="Be brief.", **settings)
    stock = Stock.of(tiny)
    turns = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Q: Why?"}]
    prompt = stock.tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=False)
    states = stock.states(prompt + stock.tokenizer.encode("So.", add_special_tokens=False))
    assert difference(store.layer(1)[0], states[1][-1]) < TOLERANCE
    assert (store.origin.position, store.origin.final_norm, store.samples[0].question) == ("text", False, "Why?")


def test_any_sampling_option_reaches_the_model_and_the_recipe(job):
    spelt = {"type": "json_schema", "json_schema": {"schema": {"enum": [1, 22]}}}
    options = {"response_format": spelt, "logit_bias": {"1": -5}, "min_p": 0.01, "temperature": 2}
    store = job(rows=QUESTIONS[:4], **options)
    assert {each.text for each in store} == {"1", "22"}
    assert Recipe.among(store.manifest.settings).logit_bias == {1: -5}


def test_a_resume_changes_nothing(job, monkeypatch):
    whole = job("whole")
    assert len({each.text for each in whole.samples[:4]}) > 1
    assert [each.text for each in whole] != [each.text for each in job("reseeded", seed=1)]
    monkeypatch.setattr(filling, "COMMIT_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        job(watcher=StopAfter(64))
    watcher = StopAfter()
    assert_same(job(resume=True, concurrency=1, watcher=watcher), whole)
    assert watcher.seen == [64, 96, 128, 160]
    assert_same(job(resume=True).greedy, whole.greedy)


def test_sampled_answers_come_with_the_greedy_one(job, tmp_path):
    rows = [{"text": "A cat sat.", "label": 1}, *QUESTIONS[:9]]
    plain = job("plain", rows=QUESTIONS[:9], n=1, system_prompt="Be brief.")
    sampled = job(rows=rows, system_prompt="Be brief.")
    assert (len(sampled), plain.greedy) == (37, None)
    assert [each.text for each in sampled.greedy] == [each.text for each in plain]
    assert difference(sampled.greedy.hidden, plain.hidden) < TOLERANCE

    shutil.rmtree(tmp_path / "store/greedy")
    manifest = json.loads((tmp_path / "store/manifest.json").read_text())
    del manifest["settings"]["top_p"]
    (tmp_path / "store/manifest.json").write_text(json.dumps(manifest))
    resumed = job(rows=rows, system_prompt="Be brief.", resume=True)
    assert (len(resumed), len(resumed.greedy), resumed.greedy.manifest.complete) == (37, 9, True)
    assert job(rows=rows, n=1, overwrite=True).greedy is None


def test_a_lone_sample_and_its_greedy_answer_can_be_judged_apart(job, tmp_path):
    store = job(rows=[{"question": "Why?"}], n=1, temperature=1, max_new_tokens=40)
    assert [(each.id, each.hit_cap) for each in (*store, *store.greedy)] == [("0", 0), ("0/greedy", 0)]

    def labels(**source):
        relabel(store=store.path, output=tmp_path / "judged", overwrite=True, **source)
        judged = StateStore(tmp_path / "judged")
        return [each.label for each in (*judged, *judged.greedy)]

    given = write(tmp_path / "labels.jsonl", [{"id": "0", "label": 0}, {"id": "0/greedy", "label": 1}])
    assert labels(labels_file=given) == [0, 1]
    references = write(tmp_path / "references.jsonl", [{"id": "0", "answers": "no such answer"}])
    assert labels(grading="exact", references_file=references) == [0, 0]


def test_a_row_that_the_model_refuses_is_named_and_can_be_corrected(job, tmp_path):
    too_long = [*QUESTIONS[:19], {"question": "x" * 300, "answers": "a"}, *QUESTIONS[20:]]
    with pytest.raises(InvalidInput, match=r"in\.jsonl, line 20: .*context of 256"):
        job(rows=too_long)
    assert len(StateStore(tmp_path / "store")) == 64
    assert_same(job(resume=True), job("whole"))


def test_a_store_is_replaced_only_when_asked(job, tmp_path):
    before = job(rows=QUESTIONS[:2]).manifest
    for changes, cause in [
        ({}, "exists already"),
        ({"resume": True, "seed": 1}, "another seed"),
        ({"resume": True, "rows": QUESTIONS[1:]}, "rows it holds have changed"),
        ({"resume": True, "model": save_tiny(tmp_path / "other", "qwen3")}, "different models"),
    ]:
        with pytest.raises(Conflict, match=cause):
            job(**changes)
    for changes, cause in [({"layers": [9]}, "layers: 9"), ({"rows": [*QUESTIONS, {"text": "?"}]}, "line 41")]:
        with pytest.raises(InvalidInput, match=cause):
            job(overwrite=True, **changes)
    assert StateStore(tmp_path / "store").manifest == before
    assert len(job(rows=QUESTIONS[:3], overwrite=True, resume=True, n=1)) == 3


def test_skipped_rows_are_listed_whether_the_file_or_the_model_is_the_cause(job, tiny, tmp_path):
    rows = [QUESTIONS[0], {"question": "x" * 300, "answers": "a"}, {"question": "Q", "answers": "?"}, QUESTIONS[1]]
    for resume in (False, True):
        store = job(rows=rows, n=2, skip_bad_rows=True, resume=resume)
        assert [each.id for each in (*store, *store.greedy)] == ["0/0", "0/1", "3/0", "3/1", "0", "3"]
        skipped = [json.loads(line) for line in (store.path / "skipped.jsonl").read_text().splitlines()]
        assert [each["row"] for each in skipped] == ["in.jsonl, line 3", "in.jsonl, line 2"]
    assert str(tmp_path) not in (store.path / "skipped.jsonl").read_text()


def test_a_conversation_is_previewed_and_stored_as_the_stock_template_renders_it(job, tiny, tmp_path):
    turns = [{"role": role, "content": text} for role, text in [("user", "Hi"), ("assistant", "Yo"), ("user", "Why?")]]
    row = {"messages": [*turns, {"role": "assistant", "content": "So."}], "system": "Own.", "label": 1}
    settings = {"system_prompt": "Unused.", "prompt_template": "{question}!", "position": "text"}
    stock = Stock.of(tiny)
    asked = [{"role": "system", "content": "Own."}, *turns[:2], {"role": "user", "content": "Why?!"}]
    prompt = stock.tokenizer.apply_chat_template(asked, add_generation_prompt=True, return_dict=False)

    result = collect(input_file=write(tmp_path / "in.jsonl", [row]), preview=True, model=tiny, **settings)
    (shown,) = result.report["preview"]
    assert (result.outputs, shown["prompt"], shown["answer"]) == ([], stock.tokenizer.decode(prompt), "So.")
    states = stock.states(prompt + stock.tokenizer.encode("So.", add_special_tokens=False))
    store = job(rows=[row], **settings)
    assert difference(store.hidden[0], states[store.origin.layer][-1]) < TOLERANCE


def test_a_grading_function_sees_the_answer_the_references_and_the_row(job):
    def grade(answer, references, row):
        assert (answer, references) == (row["text"], ["?"] if row["topic"] else [])
        return row["topic"] == "easy" if row["topic"] else None

    rows = [{"question": "Q", "answer": "A", "answers": "?", "topic": topic} for topic in ("easy", "hard")]
    store = job(rows=[*rows, {"question": "Q", "answer": "A", "topic": ""}], grading=grade, mode="embed")
    assert [each.label for each in store] == [1, 0, None]
    assert store.manifest.settings["grading_function"].endswith("grade")


@pytest.mark.parametrize("added", [{"group": "one passage"}, {"answers": "a"}])
def test_a_column_added_to_the_rows_that_are_done_is_not_ignored(job, added):
    rows = [{"question": "Why?"}]
    assert [each.hit_cap for each in job(rows=rows, n=1, temperature=1, max_new_tokens=40)] == [0]
    with pytest.raises(Conflict, match="rows it holds have changed"):
        job(rows=[row | added for row in rows], n=1, temperature=1, max_new_tokens=40, resume=True)


def test_a_replaced_evaluation_leaves_no_scores_behind(job, tmp_path):
    store = write_store(tmp_path / "store", [sample("q", "a", 1)], {4: np.ones((1, 2))}, settings={"tasks": ["t"]})
    names = ["report.json", "samples.jsonl", "mine.txt"]
    for name in names:
        (store / name).write_text("{}")
    job(rows=QUESTIONS[:1], overwrite=True)
    assert [name for name in names if (store / name).exists()] == ["mine.txt"]


def test_settings_that_do_not_fit_together_are_named_plainly(job):
    with pytest.raises(InvalidInput, match=r"^subset needs dataset$"):
        job(subset="anatomy")
