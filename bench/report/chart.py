"""One panel of bars per workload."""

from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from lasttoken.core.errors import InvalidInput

from ..contenders import OURS, SCRIPTS
from ..results import Results
from .markdown import label, rate, speeds, timed_workloads

_OURS, _SCRIPT, _PEER = "#0b62c4", "#9aa0a6", "#e08a1e"


def draw_chart(results: Results, path: Path) -> None:
    found, workloads = speeds(results), timed_workloads(results)
    if not found:
        raise InvalidInput("The results hold no timed workload to draw")
    labels = [f"{label(name)} ({next(iter(records.values()))['precision']})" for name, records in found.items()]
    colors = [_OURS if name in OURS else _SCRIPT if name in SCRIPTS else _PEER for name in found]
    figure = Figure(figsize=(3.5 + 1.8 * len(workloads), 1.4 + 0.3 * len(found)), layout="constrained")
    for axes, workload in zip(
        figure.subplots(1, len(workloads), sharey=True, squeeze=False)[0], workloads, strict=True
    ):
        rates = [records.get(workload, {}).get("tokens_per_second", 0) for records in found.values()]
        bars = axes.barh(range(len(found)), rates, color=colors, tick_label=labels)
        axes.bar_label(bars, [rate(value) if value else "not run" for value in rates], padding=3, fontsize=9)
        axes.set(xlim=(0, 1.4 * max(rates)), ylim=(len(found) - 0.5, -0.5), xticks=[])
        axes.set_title(workload, loc="left")
        axes.tick_params(left=False)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel(f"Tokens per second. Peers (orange) return no state.\n{results.machine}", fontsize=9)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, dpi=150)
