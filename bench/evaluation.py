"""GSM8K five-shot: `lasttoken eval` beside lm-eval's `hf` back end at its best batch size and precision.

    python -m bench.evaluation --data gsm8k_test.jsonl

Each is timed as a whole command, from launch to exit, with no server running.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from importlib.resources import files
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

from lasttoken.core.settings import DEFAULT_MODEL
from lasttoken.store.states import Sample, StateStore

from .machine import cores, describe_machine

_BATCH_SIZES = (1, 2, 4, 8, 16, 32, 64)
_TRIAL_STEPS = 6
_ACCURACY = "exact_match,flexible-extract"
# What `lm_eval --model hf` does, less the index of its own task files, which `lasttoken eval` is spared too.
_HF = """
import json, sys
from lm_eval import simple_evaluate
from lm_eval.tasks import TaskManager
results = simple_evaluate(task_manager=TaskManager(include_defaults=False), **json.loads(sys.argv[1]))
answers = {record["doc_id"]: record["resps"][0][0] for record in results["samples"]["gsm8k"]}
print(json.dumps({"scores": results["results"]["gsm8k"], "answers": list(answers.values())}))
"""


def write_task(folder: Path, data: Path | None, questions: int) -> Path:
    """lm-eval's own task. From a file, the first rows are the questions and the examples are drawn from the rest."""
    task: dict[str, Any] = {"include": str(files("lm_eval") / "tasks/gsm8k/gsm8k.yaml")}
    if data:
        rows = [row for row in data.read_text(encoding="utf-8-sig").split("\n") if row.strip()]
        splits = {"test": rows[:questions], "train": rows[questions:]}
        for name, part in splits.items():
            (folder / f"{name}.jsonl").write_text("\n".join(part), encoding="utf-8")
        source = {"data_files": {name: str(folder / f"{name}.jsonl") for name in splits}, "cache_dir": str(folder)}
        task |= {"dataset_path": "json", "dataset_name": None, "dataset_kwargs": source}
    (folder / "gsm8k.yaml").write_text(json.dumps(task))
    return folder / "gsm8k.yaml"


def timed(*arguments: object) -> tuple[float, str]:
    env = {name: value for name, value in os.environ.items() if not name.startswith("LASTTOKEN_")}
    env |= {"OMP_NUM_THREADS": str(cores()), "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
    started = time.perf_counter()
    done = subprocess.run([sys.executable, *map(str, arguments)], env=env, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr[-2000:])
    return time.perf_counter() - started, done.stdout


def estimate_hf_seconds(model: Any, tokenizer: Any, samples: list[Sample], batch_size: int) -> float:
    """Times one batch's prefill and a few steps, and scales them to the run: a batch lasts as its longest answer."""
    rows = sorted(((len(tokenizer.encode(row.question)), row.n_tokens, row.question) for row in samples), reverse=True)
    batches = [rows[start : start + batch_size] for start in range(0, len(rows), batch_size)]
    middle = (len(rows) - len(batches[0])) // 2
    prompts = [prompt for *_, prompt in rows[middle : middle + batch_size]]
    inputs = tokenizer(prompts, return_tensors="pt", padding=True, padding_side="left")
    moments = [time.perf_counter()]

    def note_the_time(_ids: Any, scores: Any) -> Any:
        moments.append(time.perf_counter())
        return scores

    model.generate(**inputs, min_new_tokens=_TRIAL_STEPS, max_new_tokens=_TRIAL_STEPS, logits_processor=[note_the_time])
    prefill, *steps = (after - before for before, after in pairwise(moments))
    tokens = sum(len(batch) * batch[0][0] for batch in batches)
    step_count = sum(max(n_tokens for _, n_tokens, _ in batch) for batch in batches)
    return prefill * tokens / inputs.input_ids.numel() + median(steps) * step_count


def settle_hf(name: str, samples: list[Sample]) -> tuple[str, int]:
    """The faster precision, then the batch size: doubled until it stops helping."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.set_num_threads(cores())
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    models = {dtype: AutoModelForCausalLM.from_pretrained(name, dtype=dtype) for dtype in ("float32", "bfloat16")}

    def trial(dtype: str, batch_size: int) -> float:
        seconds = estimate_hf_seconds(models[dtype], tokenizer, samples, batch_size)
        print(f"trial: hf, {dtype}, batch size {batch_size}: about {seconds:.0f} s", flush=True)
        return seconds

    for model in models.values():
        model.generate(**tokenizer("Warm up", return_tensors="pt"), max_new_tokens=2)
    best, dtype = min((trial(dtype, 1), dtype) for dtype in models)
    for smaller, batch_size in pairwise(_BATCH_SIZES):
        if (seconds := trial(dtype, batch_size)) >= best:
            return dtype, smaller
        best = seconds
    return dtype, _BATCH_SIZES[-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, help="JSONL with question and answer. Default: GSM8K from the Hub.")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--questions", type=int, default=64)
    parser.add_argument("--hf", nargs=2, metavar=("DTYPE", "BATCH_SIZE"), help="Use these, and skip the trials.")
    options = parser.parse_args()
    print(describe_machine(), flush=True)

    with tempfile.TemporaryDirectory() as scratch:
        task, output = write_task(Path(scratch), options.data, options.questions), Path(scratch, "out")
        flags = ["--tasks", task, "--limit", options.questions, "--model", options.model, "--output", output]
        seconds, _ = timed("-m", "lasttoken", "eval", *flags)
        samples, report = StateStore(output).samples, json.loads((output / "report.json").read_text())
        accuracy = report["lm_eval"]["results"]["gsm8k"][_ACCURACY]
        print(f"lasttoken eval, {report['model']['dtype']}: {seconds:.1f} s, accuracy {accuracy:.3f}")
        print(
            f"{sum(row.n_tokens for row in samples)} tokens, {sum(row.hit_cap for row in samples)} cut off", flush=True
        )

        dtype, batch_size = options.hf or settle_hf(options.model, samples)
        run = {"model": "hf", "model_args": {"pretrained": options.model, "dtype": dtype}, "device": "cpu"}
        run |= {"tasks": [str(task)], "limit": options.questions, "batch_size": batch_size}
        hf_seconds, printed = timed("-c", _HF, json.dumps(run))

    hf = json.loads(printed.splitlines()[-1])
    same = sum(row.text == answer for row, answer in zip(samples, hf["answers"], strict=True))
    print(f"hf, {dtype}, batch size {batch_size}: {hf_seconds:.1f} s, accuracy {hf['scores'][_ACCURACY]:.3f}")
    print(f"{same} of {len(samples)} answers are the same")
    print(f"lasttoken eval takes {seconds / hf_seconds:.3f} of the time ({hf_seconds / seconds:.1f} times as fast)")


if __name__ == "__main__":
    main()
