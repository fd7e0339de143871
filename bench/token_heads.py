"""Heads over tokens beside the last token's, on the stores of bench.subsets: python -m bench.token_heads WORK

A subset's test split is small, so each is split and trained several times. A figure is the mean over those runs, and
its interval resamples each group in all of them at once.
"""

import argparse
import json
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from lasttoken.answer.arrays import sigmoid
from lasttoken.evaluation.best_of_n import majority_pick, top_pick
from lasttoken.evaluation.metrics import (
    Array,
    Bootstrap,
    Figure,
    Statistic,
    auroc_of,
    share_of,
)
from lasttoken.pipelines.kinds import train_verifier
from lasttoken.store.states import StateStore
from lasttoken.verifier.fit.copies import merged_groups
from lasttoken.verifier.fit.dataset import LabelledStates
from lasttoken.verifier.fit.ranking import rows_by_group
from lasttoken.verifier.fit.tokens import scores_at
from lasttoken.verifier.heads import Head
from lasttoken.verifier.verifier import Verifier

from .verifier import DATASETS, cell

SPLITS = {"val_split": 0.2, "test_split": 0.25, "calibration_split": 0}
_LEADS = {
    "AUROC, all tokens": "AUROC, last token",
    "Best of n, all tokens": "Best of n, last token",
    "Weighted vote, all tokens": "Majority vote",
}


def trained(work: Path, name: str, seed: int, **splits: float) -> tuple[Verifier, dict[str, Any]]:
    folder = work / "verifiers" / f"{name}-{seed}"
    if not (folder / "report.json").exists():
        settings = {"store": work / "stores" / name, "name": folder.name, "seed": seed, **splits}
        train_verifier(data_dir=work, resume=True, **settings)
    return Verifier.load(folder), json.loads((folder / "report.json").read_bytes())


def mean_of(values: Array, questions: list[Array]) -> Statistic:
    """Of one value per question."""
    first_rows = [rows[0] for rows in questions]
    return lambda weights: share_of(values)(weights[first_rows])


def statistics(data: LabelledStates, verifier: Verifier) -> dict[str, Statistic]:
    """Of the test split. The last token's head is the verifier that a store without tokens would have given."""
    assert isinstance(verifier.head, Head)
    test, groups, random = data.test, rows_by_group(data.test.questions), np.random.default_rng(0)
    votes = np.unique([sample.vote or sample.text for sample in test.samples], return_inverse=True)[1]

    def voted(weights: Array) -> Statistic:
        picks = [majority_pick(votes[rows], test.labels[rows], len(rows), random, weights[rows]) for rows in groups]
        return mean_of(np.array(picks), groups)

    found = {"Majority vote": voted(np.ones(len(votes)))}
    last = sigmoid(verifier.head.logits(data.states(verifier.layer, test)))
    for name, scores in {"last token": last, "all tokens": scores_at(verifier, data, test.rows)}.items():
        picks = np.array([top_pick(scores[rows], test.labels[rows], len(rows)) for rows in groups])
        found[f"AUROC, {name}"] = auroc_of(scores, test.labels)
        found[f"Best of n, {name}"] = mean_of(picks, groups)
        found[f"Weighted vote, {name}"] = voted(scores)
    return found


def column(work: Path, name: str, runs: int) -> dict[str, str]:
    store = StateStore(work / "stores" / name)
    clusters = np.unique(merged_groups(store.samples), return_inverse=True)[1]
    bootstrap, measured, heads = Bootstrap(clusters, 0), defaultdict(list), []

    def among(statistic: Statistic, rows: Array) -> Callable[[Array], float]:
        return lambda weights: statistic(weights[rows])

    for seed in range(runs):
        verifier, report = trained(work, name, seed, **SPLITS)
        heads.append(f"`{report['tokens']['final']}`")
        data = LabelledStates([store], seed=seed, **SPLITS)
        for figure, statistic in statistics(data, verifier).items():
            measured[figure].append(bootstrap.measure(among(statistic, data.test.rows)))
    means = {figure: np.mean(each, 0) for figure, each in sorted(measured.items())}
    leads = {f"Lead: {own} on {rival}": means[own] - means[rival] for own, rival in _LEADS.items()}
    return {
        "Groups": str(clusters.max() + 1),
        "Chosen heads": ", ".join(heads),
        **{figure: cell(Figure.of(each).named("x"), "x") for figure, each in means.items()},
        **{figure: cell(Figure.of(each).named("x"), "x", "+.3f") for figure, each in leads.items()},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--only", nargs="+", choices=DATASETS, default=list(DATASETS))
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    columns = [column(options.work, name, options.runs) for name in options.only]
    print(f"| | {' | '.join(options.only)} |\n" + "| --- " * (len(columns) + 1) + "|")
    for row in columns[0]:
        print(f"| {row} | {' | '.join(each[row] for each in columns)} |")


if __name__ == "__main__":
    main()
