"""One run: the contenders, then the sections, with results saved as they come."""

import os
import pkgutil
import time
from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from .contenders import CONTENDERS
from .isolation import Records, run_isolated
from .machine import AVX2_ONLY, describe_machine
from .plan import CannotRun, Inputs, Plan, Record, failure
from .questions import made_up_questions, read_questions
from .results import Results
from .speed import time_contender
from .turns import take_turns
from .workloads import build_workloads

SECTIONS = ("accuracy", "limit", "load", "long", "state-cost", "memory")
QUICK_PARTS = ("lasttoken", "openvino", "libllama", "accuracy")
SERVED_PARTS = (
    *("lasttoken", "lasttoken-no-speculation", "lasttoken-int8", "released", "baseline", "careful"),
    *("openvino", "llama.cpp", "libllama", "libllama-q8", "vllm", "lasttoken-vllm", *SECTIONS),
)
IN_PROCESS_PARTS = ("engine", "baseline", "careful", "accuracy", "limit")
_USE_STOCK_DTYPE = {"baseline", "careful"}
_ROUNDS_SHARE = 0.9  # of a time limit, when sections follow


def run_benchmark(plan: Plan, parts: Sequence[str], out: Path, patience: float, time_limit: float) -> Results:
    started = time.monotonic()
    questions = read_questions(plan.data) if plan.data else made_up_questions()
    if plan.avx2:
        os.environ.update(AVX2_ONLY)  # every part's process inherits it
    from .models import describe_gpu, load_encoder  # imports torch, which the peers' processes must not hold

    workloads = build_workloads(questions, load_encoder(plan), plan.share, plan.max_new_tokens)
    results = Results(describe_gpu() + describe_machine(), asdict(plan))
    results.save(out)
    print(f"{plan.model} on {results.machine}; {plan.data or 'made-up prompts'}", flush=True)
    deadline = started + time_limit

    def isolated(name: str) -> Records:
        part = partial(_measure, name, Inputs(plan, questions, workloads, results.records))
        return run_isolated(part, patience, deadline)

    def keep(records: Iterable[Record], **fields: str) -> None:
        for record in records:
            results.add(record := fields | record)
            results.save(out)
            _say(started, f"{record['part']}: {_summary(record)}")

    if plan.stock_dtype is None and _USE_STOCK_DTYPE.intersection(parts):
        keep(isolated("dtype-trial"), part="dtype-trial")
        plan = replace(plan, stock_dtype=next((trial["faster"] for trial in results.of("dtype-trial")), None))
    contenders, sections = (
        [name for name in parts if name in CONTENDERS],
        [name for name in parts if name not in CONTENDERS],
    )
    rounds_end = started + time_limit * (_ROUNDS_SHARE if sections else 1)
    for group in [[name] for name in contenders] if plan.one_at_a_time else [contenders]:
        keep(take_turns({name: isolated(name) for name in group}, plan, rounds_end))
    for name in sections:
        keep(isolated(name), part=name)
    return results


def _measure(name: str, inputs: Inputs) -> Records:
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
    shown = {name: value for name, value in record.items() if name != "part" and not isinstance(value, list | dict)}
    return " ".join(f"{name}={value:{'.4g' if isinstance(value, float) else ''}}" for name, value in shown.items())


def _say(started: float, text: str) -> None:
    minutes, seconds = divmod(int(time.monotonic() - started), 60)
    print(f"[{minutes:2}:{seconds:02}] {text}", flush=True)
