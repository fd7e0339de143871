"""Times one contender, a run at a time."""

import statistics
import time
from contextlib import ExitStack

from .contenders import start_contender
from .contenders.base import Contender, Output
from .isolation import Records
from .plan import CannotRun, Inputs, Record, failure
from .workloads import Workload

_OPENING_TOKENS = 8


def time_contender(name: str, inputs: Inputs) -> Records:
    """Starts the contender. Then each workload name sent to it is timed once, and answered with its runs so far."""
    with ExitStack() as cleanup:
        contender = start_contender(name, inputs.plan, cleanup)
        record: Record = {"kind": "ready"}
        while asked := (yield record):
            earlier = record.get("runs", []) if record.get("workload") == asked else []
            try:
                record = _time_once(contender, inputs.workloads[asked], earlier)
            except Exception as error:
                record = failure(error) | {"workload": asked}


def _time_once(contender: Contender, workload: Workload, earlier: list[Record]) -> Record:
    if workload.staggered and not contender.streams:
        raise CannotRun("is not timed as a streaming server")
    if not earlier:
        contender.prepare(workload)
        contender.run(workload.warm_up or workload)
    contender.clear_prefix_cache(workload)
    started = time.perf_counter()
    output = contender.run(workload)
    runs = [*earlier, {"seconds": time.perf_counter() - started, "tokens": workload.counted_tokens(output.answers)}]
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
        "rows_per_step": contender.rows_per_step(),
        "lengths": [len(answer) for answer in output.answers],
        "openings": [answer[:_OPENING_TOKENS] for answer in output.answers] if greedy else [],
        "samples": _samples(workload, output, contender.plan.checked_rows),
    }


def _check_work(workload: Workload, output: Output) -> None:
    rows, cap = len(workload.row_prompts), max(1, workload.max_new_tokens)
    lengths, least = [len(answer) for answer in output.answers], cap if workload.ignore_eos else 0
    if len(lengths) != rows or not least <= min(lengths) <= max(lengths) <= cap:
        raise RuntimeError(f"Expected {rows} answers of {least} to {cap} tokens, and got the lengths {lengths}")


def _samples(workload: Workload, output: Output, count: int) -> list[Record]:
    """Evenly spaced rows, for the accuracy section."""
    if output.states is None:
        return []
    rows = list(zip(workload.row_prompts, output.answers, output.states, strict=True))
    chosen = rows[:: max(1, len(rows) // count)][:count]
    return [{"ids": prompt + answer, "state": state} for prompt, answer, state in chosen]
