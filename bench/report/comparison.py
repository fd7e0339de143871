"""The five workloads: rates, ratios and targets."""

from collections.abc import Iterable, Iterator

from ..contenders import PEERS
from ..plan import Record
from ..results import Results
from ..workloads import NAMES
from .markdown import Speeds, gigabytes, label, rate, speeds, table, timed_workloads, verdict

_OVER_BASELINE = dict(zip(NAMES, (5.5, 7, 15, 5, 2.5), strict=True))
_OVER_FASTEST_PEER = dict(zip(NAMES, (1.1, 1.1, 1.1, 1.0, 0.8), strict=True))
_OVER_VLLM = dict.fromkeys(NAMES, 0.9)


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
        "Tokens generated, or read for embed. Each is a median of three runs, or one run (†) where that took "
        f"{results.plan['repeat_under']:g} s or more. The peers return no state: they are timed on generation alone, "
        "and for embed on reading each text and generating one token."
    )


def _rate_cell(record: Record | None) -> str:
    return rate(record["tokens_per_second"]) + "†" * (len(record["runs"]) == 1) if record else "-"


def ratios(results: Results) -> Iterator[str]:
    found, workloads = speeds(results), timed_workloads(results)
    ours = found.get("lasttoken") or found.get("engine") or {}
    on_vllm = found.get("lasttoken-vllm", {})

    def cell(workload: str, rivals: Iterable[str], targets: dict[str, float], ours: dict[str, Record] = ours) -> str:
        rival = _fastest(found, rivals, workload)
        if not rival or workload not in ours:
            return "-"
        ratio = ours[workload]["tokens_per_second"] / rival["tokens_per_second"]
        name = f" {label(rival['part'])}" if rival["part"] in PEERS else ""
        target = targets.get(workload)
        return f"{ratio:.2f}{name}" + (f" (target {target:g}: {verdict(ratio >= target)})" if target else "")

    rows = [
        ["the baseline", *(cell(name, ["baseline"], _OVER_BASELINE) for name in workloads)],
        ["careful transformers", *(cell(name, ["careful"], {}) for name in workloads)],
        ["the fastest peer", *(cell(name, PEERS, _OVER_FASTEST_PEER) for name in workloads)],
        ["vLLM, when it runs on vLLM", *(cell(name, ["vllm"], _OVER_VLLM, on_vllm) for name in workloads)],
    ]
    yield table(["lasttoken's rate over", *workloads], (row for row in rows if set(row[1:]) - {"-"}))


def _fastest(found: Speeds, names: Iterable[str], workload: str) -> Record | None:
    records = [found[name][workload] for name in names if workload in found.get(name, {})]
    return max(records, key=lambda record: record["tokens_per_second"], default=None)


def work_done(results: Results) -> Iterator[str]:
    """Shows that every contender ran the same model on the same work."""
    found, workloads, rows = speeds(results), timed_workloads(results), []
    for name, records in found.items():
        counts = [f"{records[w]['runs'][-1]['tokens']:,}" if w in records else "-" for w in workloads]
        same = [
            own == stock
            for workload, baseline in found.get("baseline", {}).items()
            if workload in records
            for own, stock in zip(records[workload]["openings"], baseline["openings"], strict=True)
        ]
        first = next(iter(records.values()))
        agreement = f"{sum(same)} of {len(same)}" if same else "-"
        rows.append([label(name), first["precision"], *counts, agreement, first["version"]])
    header = ["Tokens counted", "Precision", *workloads, "Greedy rows that open as the baseline's", "Version"]
    yield table(header, rows)
