"""Small lm-eval tasks in local files, and what lm-eval's own `hf` back end makes of them."""

import json
from functools import cache

import pytest

from tests.support.models import SMOL

# Two that the model knows, one whose reference is wrong, and one whose answer runs past the cap.
CAPITALS = [
    {"text": "Q: What is the capital of France?\nA: The capital of France is", "answer": "Paris"},
    {"text": "Q: What is the capital of Japan?\nA: The capital of Japan is", "answer": "Tokyo"},
    {"text": "Q: What is the capital of Italy?\nA: The capital of Italy is", "answer": "Milan"},
    {"text": "1, 2, 3, 4, 5, 6, 7,", "answer": "8"},
]
CHOICES = [
    {"text": "The capital of France is", "choices": ["Paris", "a kind of café", "Rome"], "gold": 0},
    {"text": "Snow is ", "choices": ["bright green", "white"], "gold": 1},
    {"text": "", "choices": ["Hello there", "Ankara", "日本"], "gold": 1},
]
EXACT = {"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}
WORD = {"function": "regex", "regex_pattern": r"(\w+)"}
GENERATION = {
    "output_type": "generate_until",
    "doc_to_target": "answer",
    "generation_kwargs": {"until": [".", "\n"], "max_gen_toks": 6, "do_sample": False},
    "metric_list": [EXACT],
    "filter_list": [
        {"name": "word", "filter": [WORD, {"function": "take_first"}]},
        {"name": "raw", "filter": [{"function": "take_first"}]},
    ],
}
TASKS = {
    "capitals": (CAPITALS, GENERATION),
    "coins": (
        [{"text": "heads, tails, tails, heads, tails, heads, heads, tails,", "answer": "heads"}] * 2,
        GENERATION
        | {
            "repeats": 8,
            "generation_kwargs": {"until": [",", ".", "\n"], "max_gen_toks": 3, "temperature": 1.0, "top_k": 2},
            "filter_list": [
                {"name": "word", "filter": [WORD, {"function": "majority_vote"}, {"function": "take_first"}]}
            ],
        },
    ),
    "choices": (
        CHOICES,
        {
            "output_type": "multiple_choice",
            "doc_to_choice": "choices",
            "doc_to_target": "gold",
            "metric_list": [{"metric": "acc"}, {"metric": "acc_mutual_info"}],
        },
    ),
    "cloze": (
        CAPITALS[:3],
        {
            "output_type": "loglikelihood",
            "doc_to_target": " {{answer}}",
            "metric_list": [{"metric": "perplexity"}, {"metric": "acc"}],
        },
    ),
    "prose": (
        CAPITALS[:2],
        {"output_type": "loglikelihood_rolling", "doc_to_target": "text", "metric_list": [{"metric": "bits_per_byte"}]},
    ),
    "long": (
        [{"text": "word " * 300 + "The capital of France is", "answer": "Paris"}],
        GENERATION,
    ),
}


@pytest.fixture(scope="session")
def task_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    for name, (documents, config) in TASKS.items():
        data = folder / f"{name}.jsonl"
        data.write_text("".join(json.dumps(document) + "\n" for document in documents))
        source = {"data_files": {"test": str(data)}, "cache_dir": str(folder / "cache")}
        common = {"task": name, "dataset_path": "json", "dataset_kwargs": source, "test_split": "test"}
        (folder / f"{name}.yaml").write_text(json.dumps(common | {"doc_to_text": "{{text}}"} | config))
    group = {"group": "both", "task": ["capitals", "coins"], "aggregate_metric_list": [{"metric": "exact_match"}]}
    (folder / "both.yaml").write_text(json.dumps(group))
    return folder


@pytest.fixture(autouse=True)
def _quick_and_offline(monkeypatch):
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setenv("HF_UPDATE_DOWNLOAD_COUNTS", "0")
    monkeypatch.setattr("torch.utils.collect_env.get_pretty_env_info", str)  # seconds of `pip list` in every run


@pytest.fixture(scope="session")
def run_lm_eval(task_folder):
    """Stock lm-eval on the local tasks."""
    from lm_eval.evaluator import simple_evaluate
    from lm_eval.tasks import TaskManager

    def run(model, *tasks, **options):
        manager = TaskManager(include_path=task_folder, include_defaults=False)
        return simple_evaluate(model=model, tasks=list(tasks), task_manager=manager, bootstrap_iters=0, **options)

    return run


@pytest.fixture(scope="session")
def by_hf(run_lm_eval):
    from lm_eval.models.huggingface import HFLM

    model = HFLM(SMOL, dtype="float32", device="cpu")
    return cache(lambda task, **options: run_lm_eval(model, task, **options))
