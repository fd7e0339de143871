"""The one look at the test split: the verifier beside its baselines, as plain JSON values."""

from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.metrics import roc_curve

from ..verifier.fit.dataset import LabelledStates
from ..verifier.fit.selection import Selection
from ..verifier.fit.tokens import scores_at
from .answer_mode import answering
from .baselines import baseline_scores
from .best_of_n import best_of_n
from .metrics import (
    Array,
    Bootstrap,
    accuracy_at_coverage,
    auroc_of,
    auroc_within_of,
    calibration_error_of,
    reliability,
    rows_by_group,
    with_interval,
)
from .verdict import findings, verdict

FORMAT, VERSION = "lasttoken verifier report", 2
_ROC_POINTS = np.linspace(0, 1, 101)


def evaluate(data: LabelledStates, selection: Selection, seed: int) -> dict[str, Any]:
    test, verifier = data.test, selection.verifier
    states = data.states(verifier.layer, test)
    scores = scores_at(verifier, data, test.rows)
    rivals = baseline_scores(data, selection, seed)
    bootstrap = Bootstrap(test.groups, seed)
    mixed = [rows for rows in rows_by_group(test.questions) if np.ptp(test.labels[rows])]

    def measure(runs: list[Array]) -> tuple[Array, dict[str, Any]]:
        overall = bootstrap.measure(*(auroc_of(run, test.labels) for run in runs))
        figures = with_interval("auroc", overall)
        if mixed:
            within = bootstrap.measure(*(auroc_within_of(run, test.labels, mixed) for run in runs))
            figures |= with_interval("auroc_within_groups", within)
        return overall, figures

    own, own_figures = measure([scores])
    baselines = {}
    for name, runs in rivals.items():
        theirs, figures = measure(runs)
        baselines[name] = figures | with_interval("lead", own - theirs)
    rankers = {"verifier": scores} | {name: runs[0] for name, runs in rivals.items() if name != "shuffled_labels"}
    report = {
        "format": FORMAT,
        "version": VERSION,
        "verifier": {
            **data.origin.model_dump(),
            "layer": verifier.layer,
            "head": selection.chosen.name,
            **{name: verifier.describe()[name] for name in ("recipe", "accuracies")},
        },
        "data": _describe(data),
        "test": {
            **own_figures,
            "mixed_groups": len(mixed),
            "unfamiliar": float(np.mean(np.asarray(verifier.unfamiliar(states)))),
            **with_interval("ece", bootstrap.measure(calibration_error_of(scores, test.labels))),
            "accuracy_at_coverage": accuracy_at_coverage(scores, test.labels),
            "reliability": reliability(scores, test.labels),
        },
        "answering": answering(data, verifier, seed),
        "baselines": baselines,
        "best_of_n": best_of_n(
            replace(test, groups=test.questions), _only(rankers, "verifier", "mean_logprob"), bootstrap
        ),
        "roc": {
            name: np.interp(_ROC_POINTS, *roc_curve(test.labels, each)[:2]).round(4).tolist()
            for name, each in rankers.items()
        },
        "validation": {
            "auroc": selection.chosen.auroc,
            "layers": [{"layer": layer, "auroc": auroc} for layer, auroc in selection.layer_aurocs.items()],
            "heads": {each.name: {"layer": each.layer, "auroc": each.auroc} for each in selection.candidates},
        },
        "training": {each.name: each.run for each in selection.candidates if each.run},
        "alerts": [f"{each.name}, {alert}" for each in selection.candidates for alert in each.run.get("alerts", ())],
    }
    return {"verdict": verdict(report), **report, "findings": findings(report)}


def quality(report: dict[str, Any]) -> dict[str, Any]:
    """What the verifier's own file keeps of the report."""
    figures = {name: value for name, value in report["test"].items() if name.startswith(("auroc", "ece"))}
    answers = report["answering"] and {
        name: report["answering"][name] for name in ("questions", "n", "picks", "levels")
    }
    return {"verdict": report["verdict"], **figures, "answering": answers}


def summary(report: dict[str, Any]) -> dict[str, Any]:
    """What fits a terminal, under the same keys as in the report."""
    short = {
        "verdict": report["verdict"],
        "verifier": {name: report["verifier"][name] for name in ("layer", "head")},
        "test": {name: report["test"][name] for name in ("auroc", "auroc_interval", "ece")},
        "baselines": {name: {"auroc": figures["auroc"]} for name, figures in report["baselines"].items()},
    }
    if best := report["best_of_n"]:
        picks = {name: {"accuracy": figures["accuracy"]} for name, figures in best["picks"].items()}
        short["best_of_n"] = {"n": best["n"], "picks": picks}
    if answers := report["answering"]:
        short["verifier"]["accuracies"] = report["verifier"]["accuracies"]
        picks = {name: {key: each[key] for key in ("accuracy", "samples")} for name, each in answers["picks"].items()}
        short["answering"] = {"picks": picks}
    return short | {name: report[name] for name in ("findings", "alerts")}


def _only(rankers: dict[str, Array], *names: str) -> dict[str, Array]:
    return {name: rankers[name] for name in names if name in rankers}


def _describe(data: LabelledStates) -> dict[str, Any]:
    splits = {"train": data.train, "validation": data.validation, "test": data.test}
    return {
        "samples": len(data.samples),
        "cut_off": sum(sample.hit_cap for sample in data.samples),
        "unlabelled": sum(sample.label is None and not sample.hit_cap for sample in data.samples),
        "splits": {
            name: {
                "samples": len(split.rows),
                "right": int(split.labels.sum()),
                "groups": int(split.groups.max()) + 1,
            }
            for name, split in splits.items()
        },
        "calibration_questions": len(data.questions.calibration),
        "stores": [{"name": store.path.name, "settings": store.manifest.settings} for store in data.stores],
    }
