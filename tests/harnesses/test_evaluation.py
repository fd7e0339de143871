import json
import shutil

import pytest
from typer.testing import CliRunner

from lasttoken.cli import app
from lasttoken.core import errors
from lasttoken.store.states import StateStore
from tests.support.models import SMOL
from tests.support.stock import TOLERANCE, Stock, difference


@pytest.fixture
def lasttoken_eval(task_folder, tmp_path):
    """Runs the command. Gives what it printed, its store, its report and its samples."""

    def run(tasks, *flags):
        output = tmp_path / "out"
        command = ["eval", "--tasks", tasks, "--include-path", task_folder, "--output", output, *flags]
        result = CliRunner().invoke(app, list(map(str, command)), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        samples = [json.loads(line) for line in (output / "samples.jsonl").read_text().splitlines()]
        return result.output, StateStore(output), json.loads((output / "report.json").read_text()), samples

    return run


@pytest.fixture(scope="module")
def short_model(tiny_llama, tmp_path_factory):
    """Flags that load a model with a context of 16 tokens."""
    folder = shutil.copytree(tiny_llama, tmp_path_factory.mktemp("short") / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 16}))
    return "--model", folder, "--dtype", "float32"


def responses(records):
    return [response for record in records for (response,) in record["resps"]]


def three_ways(report, task, filter_name):
    (row,) = (row for row in report["metrics"] if (row["task"], row["filter"]) == (task, filter_name))
    return row["overall"], row["finished"], row["cut_off"]


def stock_states(text):
    stock = Stock.of(SMOL)
    return stock.states(stock.tokenizer.encode(text))


def test_generation_keeps_states_flags_and_three_accuracies(lasttoken_eval, smol_server, by_hf):
    printed, store, report, samples = lasttoken_eval("capitals", "--url", smol_server, "--layers", "15")
    assert responses(samples) == responses(by_hf("capitals")["samples"]["capitals"])
    # The cut-off answer starts with the right number, so it counts overall and gets no label.
    assert three_ways(report, "capitals", "word") == pytest.approx((3 / 4, 2 / 3, 1 / 4))
    assert ["capitals", "word", "exact_match", "4", "0.7500", "0.2500", "0.6667", "0.2500"] in [
        line.split() for line in printed.splitlines()
    ]
    assert [(row.group, row.label, row.hit_cap, row.vote) for row in store.samples] == [
        ("capitals/0", 1, 0, "Paris"),
        ("capitals/1", 1, 0, "Tokyo"),
        ("capitals/2", 0, 0, "Rome"),
        ("capitals/3", None, 1, "8"),
    ]
    assert [(record["rows"], record["hit_cap"]) for record in samples[2:4]] == [([2], [0]), ([3], [1])]
    assert store.manifest.complete
    for index, row in enumerate(store.samples):
        states = stock_states(row.question + row.text + ("" if row.hit_cap else "."))
        assert difference(store.hidden[index], states[-1][-1]) <= TOLERANCE
        assert difference(store.layer(15)[index], states[15][-1]) <= TOLERANCE
        assert difference(store.prompt_hidden[index], states[-1][-1 - row.n_tokens]) <= TOLERANCE


@pytest.mark.slow
def test_loglikelihood_tasks_equal_the_hf_back_end(lasttoken_eval, smol_server, by_hf):
    _, store, report, samples = lasttoken_eval("choices,cloze,prose", "--url", smol_server)
    for task in ("choices", "cloze", "prose"):
        ours = responses(record for record in samples if record["task"] == task)
        assert difference(ours, responses(by_hf(task)["samples"][task])) <= TOLERANCE
    for row in report["metrics"]:
        expected = by_hf(row["task"])["results"][row["task"]][f"{row['metric']},none"]
        assert (row["overall"], row["finished"], row["cut_off"]) == pytest.approx((expected, expected, 0), rel=1e-3)

    assert report["labelled_by"] == {"choices": "acc,none", "cloze": "acc,none", "prose": None}
    assert [row.label for row in store.samples] == [*(1, 0, 0), *(0, 1), *(0, 1, 0), *(1, 1, 0), None, None]
    assert [row.text for row in store.samples[:2]] == [" Paris", " a kind of café"]
    for index, row in enumerate(store.samples):
        text = (row.question or "<|im_start|>") + row.text
        assert difference(store.hidden[index], stock_states(text)[-1][-1]) <= TOLERANCE


@pytest.mark.slow
def test_chat_prompts_equal_the_hf_back_ends(lasttoken_eval, smol_server, by_hf):
    flags = ["--apply-chat-template", "--num-fewshot", 1, "--limit", 2]
    _, store, _, samples = lasttoken_eval("capitals", "--url", smol_server, *flags)
    expected = by_hf("capitals", apply_chat_template=True, num_fewshot=1, limit=2)["samples"]["capitals"]
    assert [row.question for row in store.samples] == [record["arguments"][0][0] for record in expected[:2]]
    assert responses(samples) == responses(expected)


def test_repeats_are_labelled_one_by_one_and_groups_are_reported(lasttoken_eval, smol_server, monkeypatch):
    monkeypatch.setattr("lm_eval.tasks.manager.__file__", __file__)  # spares indexing lm-eval's own tasks
    monkeypatch.setattr("lasttoken.harnesses.lm_eval_model._ROWS_PER_PART", 5)
    _, store, report, samples = lasttoken_eval("both", "--url", smol_server, "--label", "exact_match,raw")
    assert report["labelled_by"] == {"capitals": "exact_match,raw", "coins": "exact_match,word"}
    assert len({row.id for row in store.samples}) == 4 + 16
    labels = []
    for record in (record for record in samples if record["task"] == "coins"):
        rows = [store.samples[index] for index in record["rows"]]
        assert [[row.text for row in rows]] == record["resps"]
        assert [row.label for row in rows] == [None if row.hit_cap else row.vote == record["target"] for row in rows]
        labels.append({row.label for row in rows} - {None})
    assert {0, 1} in labels
    overall, finished, cut_off = three_ways(report, "coins", "word")
    whole = 2 * (1 - cut_off)
    pooled = (3 + 2 * overall) / 6, (2 + whole * (finished or 0)) / (3 + whole), (1 + 2 * cut_off) / 6
    assert three_ways(report, "both", "word") == pytest.approx(pooled)


def test_only_the_text_after_the_reasoning_is_graded(lasttoken_eval, smol_server):
    flags = ["--limit", 1, "--think-end-token", "Paris", "--gen-kwargs", '{"until": ["Paris"], "max_gen_toks": 2}']
    _, store, report, samples = lasttoken_eval("capitals", "--url", smol_server, *flags)
    assert (store.samples[0].text, responses(samples)[0]) == (" Paris.", ".")
    assert three_ways(report, "capitals", "word") == (0, None, 1)


@pytest.mark.slow
def test_with_no_server_a_long_prompt_is_cut_only_on_request(lasttoken_eval, short_model, task_folder, run_lm_eval):
    from lm_eval.models.huggingface import HFLM

    with pytest.raises(errors.ContextExceeded, match=r"305 tokens.*context of 16.*--truncate"):
        lasttoken_eval("long", *short_model)
    printed, store, report, samples = lasttoken_eval(f"{task_folder}/long.yaml,prose", *short_model, "--truncate")
    assert printed.count("lost their start") == 1
    assert report["truncated_prompts"] == 1

    def by_hf(task, max_length):
        model = HFLM(str(short_model[1]), dtype="float32", device="cpu", max_length=max_length)
        return responses(run_lm_eval(model, task)["samples"][task])

    assert responses(samples[:2]) == by_hf("long", 16)
    assert store.samples[1].n_tokens > 16
    assert responses(samples[2:]) == pytest.approx(by_hf("prose", 15), abs=1e-3)


@pytest.mark.parametrize(
    ("tasks", "flags", "message"),
    [
        ("capitols", [], "No task or task file is named 'capitols'; similar: capitals"),
        (",", [], "at least one task"),
        ("capitals", ["--gen-kwargs", '{"num_beams": 4}'], "unsupported generation options: num_beams"),
        ("capitals", ["--label", "f1"], "no task has 'f1'.*exact_match,word"),
        ("capitals", ["--layers", "99"], "99"),
        ("capitals", ["--num-fewshot", "50"], "prompts of capitals.*num_fewshot"),
        ("capitals", ["--model", "other"], "model cannot be set"),
        ("capitals", ["--include-path", "absent"], "absent does not exist"),
    ],
)
def test_bad_options_are_named(lasttoken_eval, smol_server, monkeypatch, tasks, flags, message):
    monkeypatch.setattr("lm_eval.tasks.manager.__file__", __file__)
    with pytest.raises(errors.InvalidInput, match=message):
        lasttoken_eval(tasks, "--url", smol_server, *flags)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("task: [", "not an lm-eval task file"),
        ("task: mine\ndataset_path: json\ndataset_kwargs: {data_files: absent.jsonl}", "absent.jsonl"),
    ],
)
def test_a_broken_task_file_is_named(lasttoken_eval, smol_server, tmp_path, content, message):
    (tmp_path / "mine.yaml").write_text(content)
    with pytest.raises(errors.InvalidInput, match=message):
        lasttoken_eval(tmp_path / "mine.yaml", "--url", smol_server)


def test_an_output_is_replaced_only_on_request_and_only_by_a_finished_run(lasttoken_eval, smol_server, tmp_path):
    lasttoken_eval("cloze", "--url", smol_server)
    with pytest.raises(errors.Conflict, match="overwrite"):
        lasttoken_eval("cloze", "--url", smol_server)
    with pytest.raises(errors.InvalidInput):
        lasttoken_eval("cloze", "--url", smol_server, "--overwrite", "--layers", "99")
    assert len(StateStore(tmp_path / "out").samples) == 3
    assert len(lasttoken_eval("cloze", "--url", smol_server, "--overwrite", "--limit", 1)[1]) == 1
