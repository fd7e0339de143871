"""One run: each part in turn, with results saved as they come."""

import pkgutil
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from .contenders import CONTENDERS
from .isolation import run_isolated
from .machine import describe_machine
from .plan import CannotRun, Inputs, Plan, Record, failure
from .questions import made_up_questions, read_questions
from .results import Results
from .speed import time_contender
from .workloads import build_workloads

# The most telling first, in case a time limit ends the run. `accuracy` checks the contenders before it.
SERVED_PARTS = (
    *("lasttoken", "baseline", "openvino", "llama.cpp", "lasttoken-float32", "careful", "vllm", "lasttoken-vllm"),
    *("accuracy", "limit", "load", "long", "state-cost", "memory", "ctranslate2", "generate-batch"),
)
IN_PROCESS_PARTS = ("engine", "baseline", "careful", "accuracy", "limit", "generate-batch")
_USE_STOCK_DTYPE = {"baseline", "careful", "generate-batch"}


def run_benchmark(plan: Plan, parts: Sequence[str], out: Path, patience: float, time_limit: float) -> Results:
    started = time.monotonic()
    questions = read_questions(plan.data) if plan.data else made_up_questions()
    from .models import describe_gpu, load_encoder  # imports torch, which the peers' processes must not hold

    workloads = build_workloads(questions, load_encoder(plan), plan.quick)
    results = Results(describe_gpu() + describe_machine(), asdict(plan))
    results.save(out)
    print(f"{plan.model} on {results.machine}; {plan.data or 'made-up prompts'}", flush=True)
    if plan.stock_dtype is None and _USE_STOCK_DTYPE.intersection(parts):
        parts = ["dtype-trial", *parts]
    for name in parts:
        _say(started, f"{name} ...")
        part = partial(_measure, name, Inputs(plan, questions, workloads, results.records))
        for record in run_isolated(part, patience, started + time_limit):
            results.records.append({"part": name} | record)
            results.save(out)
            _say(started, f"{name}: {_summary(record)}")
            if record["kind"] == "dtype-trial":
                plan = replace(plan, stock_dtype=record["faster"])
    return results


def _measure(name: str, inputs: Inputs) -> Iterator[Record]:
    if inputs.plan.random_weights and name not in (*IN_PROCESS_PARTS, "dtype-trial", "one-answer"):
        yield failure(CannotRun("needs a real checkpoint"))
    elif name in CONTENDERS:
        yield from time_contender(name, inputs)
    else:
        yield from pkgutil.resolve_name(f"{__package__}.sections.{name.replace('-', '_')}:measure")(inputs)


def _summary(record: Record) -> str:
    if record["kind"] == "speed":
        seconds = ", ".join(f"{run['seconds']:.1f}" for run in record["runs"])
        return f"{record['workload']} {record['tokens_per_second']:.1f} tokens/s ({seconds} s)"
    shown = {name: value for name, value in record.items() if not isinstance(value, list | dict)}
    return " ".join(f"{name}={value:{'.4g' if isinstance(value, float) else ''}}" for name, value in shown.items())


def _say(started: float, text: str) -> None:
    minutes, seconds = divmod(int(time.monotonic() - started), 60)
    print(f"[{minutes:2}:{seconds:02}] {text}", flush=True)
