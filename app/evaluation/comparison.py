"""The figures: each verifier's, the paired differences, the breakdowns and the mistakes."""

import json
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any

import numpy as np

from ..core.errors import InvalidInput
from ..data.tables import MISSING, Record
from ..store.states import Sample
from ..verifier.fit.splits import merged_groups
from .metrics import (
    Array,
    Bootstrap,
    accuracy_at_coverage,
    auroc_of,
    auroc_within_of,
    calibration_error_of,
    mean_of,
    rows_by_group,
    with_interval,
)

MAX_VALUES = 50
BASELINE = "mean logprob"  # with a space, which no verifier's name has
_OTHERS, _NONE = "(all others)", "(none)"


def column_values(samples: Sequence[Sample], path: str) -> list[str]:
    """Of a dataset's column, by name or dotted path, or else of one of the store's own."""
    for tables in ([sample.columns or {} for sample in samples], map(vars, samples)):
        values = [Record("", list(cells.items())).get(path) for cells in tables]
        if any(value is not MISSING for value in values):
            return list(map(_shown, values))
    names = dict.fromkeys(name for sample in samples for name in sample.columns or {})
    raise InvalidInput(
        f"the store has no column {path!r:.80}, but {', '.join([*names, 'group', 'question']):.300}", "by"
    )


def _shown(value: Any) -> str:
    if value is MISSING or value is None:
        return _NONE
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return unicodedata.normalize("NFC", text.strip()) or _NONE


class Comparison:
    """Only rows with a label count. Intervals resample whole groups, the same ones for every verifier."""

    def __init__(self, samples: Sequence[Sample], scores: Mapping[str, Array], seed: int) -> None:
        self._samples, self._scores, self._seed = samples, scores, seed
        self._labels = np.array([sample.label for sample in samples], dtype=float)
        self._labelled = np.flatnonzero(~np.isnan(self._labels))
        self._groups = np.array([sample.group for sample in samples], dtype=object)
        self._clusters = np.array(merged_groups(samples), dtype=object)

    def overall(self, unfamiliar: Mapping[str, Array | None]) -> dict[str, Any]:
        rows, rankers = self._labelled, dict(self._scores)
        labels, standings = self._labels[rows], Counter(sample.standing for sample in self._samples)
        logprobs = np.array([sample.mean_logprob for sample in self._samples], dtype=float)
        if len(rows) and np.isfinite(logprobs[rows]).all():
            rankers[BASELINE] = logprobs
        figures: dict[str, dict[str, Any]] = {name: {} for name in rankers}
        pairs = []
        if has_both := len(set(labels)) == 2:
            bootstrap = self._bootstrap(rows)
            aurocs = {name: bootstrap.measure(auroc_of(each[rows], labels)) for name, each in rankers.items()}
            for name, each in rankers.items():
                figures[name] = with_interval("auroc", aurocs[name]) | self._within_groups(each[rows], bootstrap)
            for name, each in self._scores.items():
                figures[name] |= with_interval("ece", bootstrap.measure(calibration_error_of(each[rows], labels)))
                figures[name]["accuracy_at_coverage"] = accuracy_at_coverage(each[rows], labels)
            ranked = sorted(rankers, key=lambda name: -aurocs[name][0])
            pairs = [
                {"first": first, "second": second, **with_interval("lead", aurocs[first] - aurocs[second])}
                for first, second in combinations(ranked, 2)
            ]
        finished = np.array([not sample.hit_cap for sample in self._samples])
        for name, flags in unfamiliar.items():
            if flags is not None and finished.any():
                figures[name]["unfamiliar"] = float(flags[finished].mean())
        return {
            "verdict": _verdict(figures, pairs) if has_both else _no_verdict(standings),
            "samples": len(self._samples),
            **{name: standings[name] for name in ("right", "wrong", "unlabelled", "cut_off")},
            "verifiers": {name: figures[name] for name in self._scores},
            "baselines": {name: figures[name] for name in rankers if name == BASELINE},
            "pairs": pairs,
        }

    def by(self, values: Sequence[str]) -> list[dict[str, Any]]:
        """The commonest values first."""
        common = dict(Counter(values[row] for row in self._labelled.tolist()).most_common(MAX_VALUES))
        parts: dict[str, list[int]] = {value: [] for value in common}
        for row in self._labelled.tolist():
            parts.setdefault(values[row] if values[row] in common else _OTHERS, []).append(row)
        return [{"value": value, **self._part(np.array(rows))} for value, rows in parts.items()]

    def worst(self, count: int) -> dict[str, dict[str, list[dict[str, Any]]]]:
        """For each verifier, the wrong answers that it trusts most, and the right ones that it trusts least."""

        def surest(scores: Array, label: int) -> list[dict[str, Any]]:
            rows = np.flatnonzero(self._labels == label)
            ordered = rows[np.argsort(scores[rows] if label else -scores[rows], kind="stable")[:count]]
            shown = {"question", "text", "references"}
            return [self.row(row) | self._samples[row].model_dump(include=shown) for row in ordered.tolist()]

        return {
            name: {"wrong_but_trusted": surest(scores, 0), "right_but_doubted": surest(scores, 1)}
            for name, scores in self._scores.items()
        }

    def row(self, row: int) -> dict[str, Any]:
        """A cut-off answer has no score, as on the server."""
        sample = self._samples[row]
        scores = {name: None if sample.hit_cap else float(each[row]) for name, each in self._scores.items()}
        return {"row": row, **sample.model_dump(include={"id", "group", "label", "hit_cap"}), "scores": scores}

    def _bootstrap(self, rows: Array) -> Bootstrap:
        return Bootstrap(_numbered(self._clusters[rows]), self._seed)

    def _within_groups(self, scores: Array, bootstrap: Bootstrap) -> dict[str, Any]:
        """How well it tells the answers to one question apart, and how often the one that it picks is right."""
        labels, groups = self._labels[self._labelled], rows_by_group(_numbered(self._groups[self._labelled]))
        if not (mixed := [rows for rows in groups if np.ptp(labels[rows])]):
            return {}
        picks = np.array([labels[rows][scores[rows] == scores[rows].max()].mean() for rows in groups])
        within = with_interval("auroc_within_groups", bootstrap.measure(auroc_within_of(scores, labels, mixed)))
        return within | with_interval("best_of_n", bootstrap.measure(mean_of(picks, groups)))

    def _part(self, rows: Array) -> dict[str, Any]:
        labels, bootstrap = self._labels[rows], self._bootstrap(rows)
        figures = {name: {"mean_score": float(each[rows].mean())} for name, each in self._scores.items()}
        for name, each in self._scores.items() if np.ptp(labels) else ():
            figures[name] |= with_interval("auroc", bootstrap.measure(auroc_of(each[rows], labels)))
        return {"samples": len(rows), "right": int(labels.sum()), "verifiers": figures}


def _numbered(names: Array) -> Array:
    return np.unique(names, return_inverse=True)[1]


def _verdict(figures: Mapping[str, dict[str, Any]], pairs: list[dict[str, Any]]) -> str:
    best = pairs[0]["first"] if pairs else next(iter(figures))
    low, high = figures[best]["auroc_interval"]
    figure = f"{figures[best]['auroc']:.3f} ({low:.3f} to {high:.3f})"
    sentences = [f"{best} has the highest AUROC, {figure}." if pairs else f"{best} has an AUROC of {figure}."]
    if low <= 0.5:
        sentences.append("That is not clearly better than chance.")
    rivals = [pair for pair in pairs if pair["first"] == best]
    for is_clear, wording in [(True, "It is clearly ahead of"), (False, "These rows cannot tell it from")]:
        if names := [pair["second"] for pair in rivals if (pair["lead_interval"][0] > 0) == is_clear]:
            sentences.append(f"{wording} {', '.join(names)}.")
    return " ".join(sentences)


def _no_verdict(standings: Counter[str]) -> str:
    return (
        f"Each row is scored, but a comparison needs right and wrong answers, and the store has {standings['right']} "
        f"and {standings['wrong']}. relabel adds labels."
    )
