"""Verifiers side by side on one store: each one's figures, the paired differences, the breakdowns and the mistakes."""

import json
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

import numpy as np

from ..answer.arrays import Array
from ..core.errors import InvalidInput
from ..data.tables import MISSING, Record
from ..store.sample import Sample
from ..verifier.fit.answered import AnsweredStates
from .best_of_n import top_pick
from .metrics import Bootstrap, Figure, has_both
from .ratings import Rater, Rating

MAX_VALUES = 50
BASELINE = "mean logprob"  # with a space, which no verifier's name has
_OTHERS, _NONE = "(all others)", "(none)"


@dataclass(frozen=True)
class Pair:
    first: str
    second: str
    lead: Figure


@dataclass(frozen=True)
class InPart:
    mean_score: float
    auroc: Figure | None = None


@dataclass(frozen=True)
class Breakdown:
    value: str
    samples: int
    right: int
    verifiers: dict[str, InPart]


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
    """Only labelled rows among `counted` make figures. Every verifier sees the same resamples."""

    def __init__(self, data: AnsweredStates, scores: Mapping[str, Array], counted: Array, seed: int) -> None:
        self._samples, self._scores, self._seed = data.samples, scores, seed
        self._labels = np.array([sample.label for sample in data.samples], dtype=float)
        self._rows = np.flatnonzero(counted & ~np.isnan(self._labels))
        self._groups = np.array(data.groups, object)
        # Texts answer no question: those of a group are rivals, as in a minimal pair.
        rivals = (
            each.group if each.question is None else key for each, key in zip(data.samples, data.keys, strict=True)
        )
        self._questions = np.array(list(rivals), object)

    def ratings(self) -> dict[str, Rating]:
        """Of each verifier, and of the baseline where the store has logprobs."""
        rows, labels = self._rows, self._labels[self._rows]
        if not has_both(labels):
            return {name: Rating() for name in self._scores}
        rater = Rater(labels, self._questions[rows], self._groups[rows], self._seed)
        rankers = {name: each[rows] for name, each in self._scores.items()}
        rated = {name: rater.rate_chances(each) for name, each in rankers.items()}
        if np.isfinite(logprobs := np.array([self._samples[row].mean_logprob for row in rows], float)).all():
            rankers[BASELINE], rated[BASELINE] = logprobs, rater.rate(logprobs)
        for name, scores in rankers.items() if rater.mixed else ():
            picks = [top_pick(scores[own], labels[own], len(own)) for own in rater.questions]
            rated[name] = replace(rated[name], best_of_n=rater.per_question(picks))
        return rated

    def by(self, values: Sequence[str]) -> list[Breakdown]:
        """The commonest values first."""
        common = dict(Counter(values[row] for row in self._rows.tolist()).most_common(MAX_VALUES))
        parts: dict[str, list[int]] = {value: [] for value in common}
        for row in self._rows.tolist():
            parts.setdefault(values[row] if values[row] in common else _OTHERS, []).append(row)
        return [self._part(value, np.array(rows)) for value, rows in parts.items()]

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

    def _part(self, value: str, rows: Array) -> Breakdown:
        labels, bootstrap = self._labels[rows], Bootstrap(self._groups[rows], self._seed)
        figures = {
            name: InPart(float(each[rows].mean()), bootstrap.auroc(labels, each[rows]) if has_both(labels) else None)
            for name, each in self._scores.items()
        }
        return Breakdown(value, len(rows), int(labels.sum()), figures)


def pairs_of(ratings: Mapping[str, Rating]) -> list[Pair]:
    """The highest AUROC first."""
    aurocs = {name: each.auroc for name, each in ratings.items() if each.auroc}
    ranked = sorted(aurocs, key=lambda name: -aurocs[name].value)
    return [Pair(first, second, aurocs[first] - aurocs[second]) for first, second in combinations(ranked, 2)]
