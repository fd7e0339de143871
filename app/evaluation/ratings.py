"""How well a score tells right answers from wrong ones. Training and `evaluate-verifier` both rate with this."""

from dataclasses import dataclass, replace

import numpy as np

from ..answer.arrays import Array
from ..training.guardrails import tally
from ..verifier.fit.ranking import auroc, rows_by_group
from .metrics import Bootstrap, Figure, numbered, share_of

COVERAGES = (1.0, 0.9, 0.75, 0.5, 0.25, 0.1)


@dataclass(frozen=True)
class Bin:
    score: float
    accuracy: float
    samples: int


@dataclass(frozen=True)
class Kept:
    """Where only the highest scores are, as cut in hindsight."""

    coverage: float
    accuracy: float
    threshold: float | None = None


@dataclass(frozen=True)
class Rating:
    auroc: Figure | None = None
    auroc_within_groups: Figure | None = (
        None  # a right and a wrong answer to one question: its difficulty plays no part
    )
    lead: Figure | None = None  # of the verifier over this
    best_of_n: Figure | None = None
    ece: Figure | None = None
    accuracy_at_coverage: list[Kept] | None = None
    reliability: list[Bin] | None = None
    mixed_groups: int | None = None  # questions with right and wrong answers
    unfamiliar: float | None = None


class Rater:
    """For labelled answers of both classes. Each belongs to a question, and each question to a group."""

    def __init__(self, labels: Array, questions: Array, groups: Array, seed: int) -> None:
        self.labels, self.bootstrap = labels, Bootstrap(groups, seed)
        self.questions = rows_by_group(numbered(questions))
        self.mixed = [rows for rows in self.questions if np.ptp(labels[rows])]

    def rate(self, *runs: Array) -> Rating:
        """Several runs are averaged."""
        within = None
        if self.mixed:
            values = [[auroc(scores[rows], self.labels[rows]) for rows in self.mixed] for scores in runs]
            shares = (share_of(*self._by_row(each, self.mixed)) for each in values)
            within = Figure.of(self.bootstrap.measure(*shares)).from_few(len(self.mixed))
        return Rating(self.bootstrap.auroc(self.labels, *runs), within)

    def rate_chances(self, scores: Array) -> Rating:
        """Of scores that are probabilities."""
        order = np.argsort(-scores, kind="stable")
        kept = {coverage: order[: max(1, round(coverage * len(order)))] for coverage in COVERAGES}
        return replace(
            self.rate(scores),
            ece=self.bootstrap.calibration_error(scores, self.labels),
            accuracy_at_coverage=[
                Kept(coverage, float(self.labels[rows].mean()), float(scores[rows[-1]]))
                for coverage, rows in kept.items()
            ],
            reliability=reliability(scores, self.labels),
            mixed_groups=len(self.mixed),
        )

    def per_question(self, values: list[float]) -> Figure:
        return self.bootstrap.share(*self._by_row(values, self.questions))

    def _by_row(self, values: list[float], questions: list[Array]) -> tuple[Array, Array]:
        """A question's value at its first row, and a mark there."""
        spread, marks = np.zeros((2, len(self.labels)))
        first = [rows[0] for rows in questions]
        spread[first], marks[first] = values, 1
        return spread, marks


def behind(own: Rating, rival: Rating) -> Rating:
    """The rival's rating, with the verifier's lead over it."""
    return replace(rival, lead=own.auroc - rival.auroc) if own.auroc and rival.auroc else rival


def reliability(scores: Array, labels: Array) -> list[Bin]:
    bins = tally(scores, labels).T.tolist()
    return [Bin(score / count, right / count, int(count)) for count, score, right in bins if count]
