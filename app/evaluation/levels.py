"""What a promised level comes to on some questions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from ..answer.arrays import Array
from ..answer.replay import Outcomes
from ..verifier.fit.questions import Asked
from .metrics import Bootstrap, Figure

FEW_ANSWERS = 20


@dataclass(frozen=True)
class Served:
    state: Literal["holds", "unknown", "broken"]  # unknown is short by no more than noise, or from too few answers
    answered: int
    coverage: Figure
    right: Figure | None = None
    unanswerable: Figure | None = None  # the share of such questions that were answered
    with_fallback: Figure | None = None  # the whole system's accuracy, where the rest are sent on


class Trial:
    """Some judged questions. `fallback` says whether a stronger model is right on each; unset, it always is."""

    def __init__(self, questions: Sequence[Asked], seed: int, fallback: Array | None = None) -> None:
        self.bootstrap = Bootstrap([each.group for each in questions], seed)
        self.unanswerable = np.array([each.answers[0].unanswerable for each in questions], float)
        self.fallback = np.ones(len(questions)) if fallback is None else fallback

    def at(self, accuracy: float, threshold: float, outcomes: Outcomes) -> Served:
        share, given = self.bootstrap.share, (outcomes.confidence >= threshold).astype(float)
        right, count = share(outcomes.right, given) if given.any() else None, int(given.sum())
        holds = right and count >= FEW_ANSWERS and right.value >= accuracy
        return Served(
            "broken" if right and right.high < accuracy else "holds" if holds else "unknown",
            count,
            share(given),
            right,
            share(given, self.unanswerable) if self.unanswerable.any() else None,
            share(np.where(given, outcomes.right, self.fallback)),
        )
