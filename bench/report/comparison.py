"""The workloads: rates, and ratios with their intervals."""

from collections.abc import Iterable, Iterator

from ..contenders import PEERS
from ..plan import Record
from ..results import Results
from .markdown import Speeds, gigabytes, label, rate, speeds, table, timed_workloads

_RATIOS = {  # a row's name: ours, and the rivals whose fastest it is set against
    "over the baseline": ("lasttoken", ["baseline"]),
    "over careful transformers": ("lasttoken", ["careful"]),
    "over the fastest peer": ("lasttoken", list(PEERS)),
    "over the other checkout": ("lasttoken", ["released"]),
    "over itself with speculation off": ("lasttoken", ["lasttoken-no-speculation"]),
    "in int8, over its default": ("lasttoken-int8", ["lasttoken"]),
    "in int8, over llama.cpp's Q8_0": ("lasttoken-int8", ["libllama-q8"]),
    "on vLLM, over vLLM alone": ("lasttoken-vllm", ["vllm"]),
}


def throughput(results: Results) -> Iterator[str]:
    workloads, rows = timed_workloads(results), []
    for name, records in speeds(results).items():
        first = next(iter(records.values()))
        peak = max(record["peak_rss"] for record in records.values())
        rates = [_rate_cell(records.get(workload)) for workload in workloads]
        rows.append([label(name), first["precision"], *rates, gigabytes(peak), f"{first['startup_seconds']:.1f} s"])
    if not rows:
        return
    if limits := {record["workload"]: rate(record["tokens_per_second"]) for record in results.of("limit")}:
        rows.append(["torch's matrix products alone", "", *(limits.get(name, "-") for name in workloads), "", ""])
    yield table(["Tokens per second", "Precision", *workloads, "Peak RSS", "Start-up"], rows)
    yield (
        f"Tokens generated, or read for embed. Each is the median of up to {results.plan['rounds']} rounds; † marks a "
        "single one. The peers return no state: they are timed on generation alone, and for embed on reading each text "
        "and generating one token."
    )


def _rate_cell(record: Record | None) -> str:
    return rate(record["tokens_per_second"]) + "†" * (len(record["runs"]) == 1) if record else "-"


def ratios(results: Results) -> Iterator[str]:
    found, workloads = speeds(results), timed_workloads(results)
    found.setdefault("lasttoken", found.get("engine", {}))
    rows = [
        [
            name,
            *(
                _ratio(found.get(ours, {}).get(each), _fastest(found, rivals, each), len(rivals) > 1)
                for each in workloads
            ),
        ]
        for name, (ours, rivals) in _RATIOS.items()
    ]
    if rows := [row for row in rows if set(row[1:]) - {"-"}]:
        yield table(["lasttoken's rate", *workloads], rows)
        yield "In brackets: the lowest and highest ratio within a round, and the number of rounds."


def _ratio(ours: Record | None, rival: Record | None, named: bool) -> str:
    if not (ours and rival):
        return "-"
    rates = [[run["tokens"] / run["seconds"] for run in record["runs"]] for record in (ours, rival)]
    by_round = [own / other for own, other in zip(*rates, strict=False)]
    interval = f" ({min(by_round):.2f} to {max(by_round):.2f}, {len(by_round)})" if len(by_round) > 1 else "†"
    name = f" {label(rival['part'])}" if named else ""
    return f"{ours['tokens_per_second'] / rival['tokens_per_second']:.2f}{interval}{name}"


def batches(results: Results) -> Iterator[str]:
    workloads, rows = timed_workloads(results), []
    for name, records in speeds(results).items():
        means = [records.get(workload, {}).get("rows_per_step") for workload in workloads]
        if any(means):
            precision = next(iter(records.values()))["precision"]
            rows.append([label(name), precision, *(f"{mean:.1f}" if mean else "-" for mean in means)])
    yield table(["Rows per step", "Precision", *workloads], rows)


def _fastest(found: Speeds, names: Iterable[str], workload: str) -> Record | None:
    records = [found[name][workload] for name in names if workload in found.get(name, {})]
    return max(records, key=lambda record: record["tokens_per_second"], default=None)


def work_done(results: Results) -> Iterator[str]:
    """Shows that every contender ran the same model on the same work."""
    found, workloads, rows = speeds(results), timed_workloads(results), []
    reference = "baseline" if "baseline" in found else next(iter(found), "")
    for name, records in found.items():
        counts = [f"{records[w]['runs'][-1]['tokens']:,}" if w in records else "-" for w in workloads]
        same = [
            own == stock
            for workload, other in found[reference].items()
            if workload in records
            for own, stock in zip(records[workload]["openings"], other["openings"], strict=True)
        ]
        first = next(iter(records.values()))
        agreement = f"{sum(same)} of {len(same)}" if same else "-"
        rows.append([label(name), first["precision"], *counts, agreement, first["version"]])
    header = ["Tokens counted", "Precision", *workloads, f"Greedy rows that open as in {label(reference)}", "Version"]
    yield table(header, rows)
