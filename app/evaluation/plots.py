"""The plots of a verifier's report, as SVG, from its JSON."""

import base64
import io
from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

Report = dict[str, Any]
_GUIDE: dict[str, Any] = {"color": "0.6", "linestyle": ":", "linewidth": 1}
_OWN: dict[str, Any] = {"color": "black", "linewidth": 2.2, "zorder": 3}
_RULES: dict[str, dict[str, Any]] = {
    "answer_mode": _OWN,
    **{
        name: {"color": f"C{number}", "linewidth": 1, "zorder": 4}
        for number, name in enumerate(("logprob_policy", "majority_vote", "best_of_n", "greedy", "weighted_vote"))
    },
}


def plots(report: Report) -> dict[str, str]:
    """By title, in base64. One point is no curve, and the tables have it."""
    answering, best, choices = report["answering"], report["best_of_n"], report["validation"]
    runs = {head: run for head, run in report["training"].items() if head in report["verifier"]["served_heads"]}
    drawings: dict[str, Callable[[Axes, Report], None]] = {
        **({"Accuracy against coverage": _by_coverage} if answering else {}),
        **({"Accuracy against tokens spent": _by_tokens} if answering and answering["n"] > 1 else {}),
        **({"ROC on test": _roc, "Reliability on test": _reliability} if report["test"] else {}),
        **({"AUROC by layer on validation": _layers} if choices and len(choices["layers"]) > 1 else {}),
        **({"Best of n on test": _best_of_n} if best and len(best["curve"]) > 1 else {}),
        **{f"Losses of the {head} head": _losses_of(head) for head, run in runs.items() if len(run["losses"]) > 1},
    }
    images = {}
    for title, draw in drawings.items():
        figure = Figure(figsize=(5.2, 3.9), layout="tight")  # which makes room for labels of any width
        axes = figure.subplots()
        draw(axes, report)
        axes.set_title(title, loc="left", fontweight="bold")
        axes.spines[["top", "right"]].set_visible(False)
        image = io.BytesIO()
        figure.savefig(image, format="svg", metadata={"Date": None})
        images[title] = base64.b64encode(image.getvalue()).decode()
    return images


def _by_coverage(axes: Axes, report: Report) -> None:
    for name, curve in report["answering"]["by_coverage"].items():
        label = "greedy, kept by logprob" if name == "greedy" else name
        axes.plot(_column(curve, "coverage"), _column(curve, "accuracy"), ".-", label=label, **_RULES[name])
    axes.set(xlabel="Share answered, surest first, cut in hindsight", ylabel="Right among them")
    axes.set(xlim=(0, 1.02), ylim=(0, 1.02))
    axes.legend(fontsize=8, frameon=False)


def _by_tokens(axes: Axes, report: Report) -> None:
    for name, curve in report["answering"]["by_tokens"].items():
        style = "D" if name == "greedy" else ".-"
        axes.plot(_column(curve, "tokens"), _column(curve, "accuracy"), style, label=name, **_RULES[name])
    axes.set(xlabel="Tokens generated per test question, as n grows", ylabel="Right, with no abstention")
    axes.set_xlim(left=0)
    axes.legend(fontsize=8, frameon=False)


def _roc(axes: Axes, report: Report) -> None:
    for name, curve in report["roc"].items():
        style = _OWN if name == "verifier" else {"linewidth": 1}
        axes.plot([0, *np.linspace(0, 1, len(curve))], [0, *curve], label=name, **style)
    axes.plot([0, 1], [0, 1], **_GUIDE)
    axes.set(xlabel="Wrong answers let through", ylabel="Right answers let through")
    axes.legend(loc="lower right", fontsize=8, frameon=False)


def _reliability(axes: Axes, report: Report) -> None:
    bins = report["test"]["reliability"]
    axes.plot([0, 1], [0, 1], **_GUIDE)
    axes.plot(_column(bins, "score"), _column(bins, "accuracy"), marker="o", **_OWN)
    for each in bins:
        place = each["score"], each["accuracy"]
        axes.annotate(str(each["samples"]), place, xytext=(5, -11), textcoords="offset points", fontsize=8)
    axes.set(xlabel="Mean score of a bin, marked with its size", ylabel="Share that is right")


def _layers(axes: Axes, report: Report) -> None:
    layers = report["validation"]["layers"]
    axes.plot(_column(layers, "layer"), _column(layers, "auroc"), marker="o", label="tuned_logistic_regression")
    axes.plot(report["verifier"]["layer"], report["validation"]["auroc"], "k*", markersize=14, label="verifier")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set(xlabel="Layer", ylabel="AUROC")
    axes.legend(fontsize=8, frameon=False)


def _best_of_n(axes: Axes, report: Report) -> None:
    curve = report["best_of_n"]["curve"]
    for name in report["best_of_n"]["picks"]:
        style = _OWN if name == "verifier" else {"linewidth": 1}
        axes.plot(_column(curve, "n"), _column(curve, name), marker="o", markersize=4, label=name, **style)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(xlabel="Answers to pick from", ylabel="Accuracy")
    axes.legend(fontsize=8, frameon=False)


def _losses_of(head: str) -> Callable[[Axes, Report], None]:
    def draw(axes: Axes, report: Report) -> None:
        losses, validation = (report["training"][head][name] for name in ("losses", "validation"))
        for term in (term for term in losses[0] if term.startswith("l_")):
            (line,) = axes.plot(_column(losses, "step"), _column(losses, term), linewidth=1, label=term)
            steps = _column(validation, "step")
            axes.plot(steps, _column(validation, term), ".--", color=line.get_color(), linewidth=1)
        axes.set(xlabel="Step; solid is train, and dashed is validation", ylabel="Loss")
        axes.margins(y=0.2)
        axes.set_ylim(bottom=0)
        axes.legend(loc="upper center", ncols=3, fontsize=8, frameon=False)

    return draw


def _column(rows: list[dict[str, float]], name: str) -> list[float]:
    return [row[name] for row in rows]
