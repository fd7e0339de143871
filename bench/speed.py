"""Times one contender on the workloads."""

import statistics
import time
from collections.abc import Iterator
from contextlib import ExitStack

from .contenders import start_contender
from .contenders.base import Contender, Output
from .plan import CannotRun, Inputs, Record, failure
from .workloads import Workload

_REPEATS = 3
_OPENING_TOKENS = 8


def time_contender(name: str, inputs: Inputs) -> Iterator[Record]:
    if name == "lasttoken-float32" and any(
        record["part"] == "lasttoken" and record.get("precision") == "float32" for record in inputs.records
    ):
        raise CannotRun("float32 is the default here")
    with ExitStack() as cleanup:
        contender = start_contender(name, inputs.plan, cleanup)
        for workload in inputs.plan.workloads:
            try:
                yield _time_workload(contender, inputs.workloads[workload])
            except Exception as error:
                yield failure(error) | {"workload": workload}


def _time_workload(contender: Contender, workload: Workload) -> Record:
    contender.prepare(workload)
    contender.run(workload.warm_up or workload)
    runs: list[Record] = []
    while not runs or (len(runs) < _REPEATS and runs[0]["seconds"] < contender.plan.repeat_under):
        contender.clear_prefix_cache(workload)
        started = time.perf_counter()
        output = contender.run(workload)
        runs.append({"seconds": time.perf_counter() - started, "tokens": workload.counted_tokens(output.answers)})
        _check_work(workload, output)
    greedy = not (workload.embeds or workload.temperature)
    return {
        "kind": "speed",
        "workload": workload.name,
        "tokens_per_second": statistics.median(run["tokens"] / run["seconds"] for run in runs),
        "runs": runs,
        "precision": contender.precision,
        "version": contender.version,
        "settings": contender.settings,
        "startup_seconds": contender.startup_seconds,
        "peak_rss": contender.peak_rss(),
        "lengths": [len(answer) for answer in output.answers],
        "openings": [answer[:_OPENING_TOKENS] for answer in output.answers] if greedy else [],
        "samples": _samples(workload, output, contender.plan.checked_rows),
    }


def _check_work(workload: Workload, output: Output) -> None:
    rows, cap = len(workload.row_prompts), max(1, workload.max_new_tokens)
    if len(output.answers) != rows or max(map(len, output.answers)) > cap:
        lengths = [len(answer) for answer in output.answers]
        raise RuntimeError(f"Expected {rows} answers of at most {cap} tokens, and got the lengths {lengths}")


def _samples(workload: Workload, output: Output, count: int) -> list[Record]:
    """Evenly spaced rows, for the accuracy section."""
    if output.states is None:
        return []
    rows = list(zip(workload.row_prompts, output.answers, output.states, strict=True))
    chosen = rows[:: max(1, len(rows) // count)][:count]
    return [{"ids": prompt + answer, "state": state} for prompt, answer, state in chosen]
