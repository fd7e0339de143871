"""How often each way of picking one of a question's answers picks a right one."""

from dataclasses import dataclass, replace
from math import comb

import numpy as np

from ..answer.arrays import Array
from .metrics import Figure, numbered
from .ratings import Rater

_VOTE_DRAWS = 20


@dataclass(frozen=True)
class PickFigures:
    """One way to answer every question."""

    accuracy: Figure
    lead: Figure | None = None  # of the verifier's way over this
    lead_on_majority: Figure | None = None
    samples: float | None = None
    tokens: float | None = None


@dataclass(frozen=True)
class BestOfN:
    n: int
    questions: int
    picks: dict[str, PickFigures]
    curve: list[dict[str, float]]


def top_pick(scores: Array, labels: Array, n: int) -> float:
    """The chance that the top score among n of these answers, drawn at random, is a right one's."""
    ranks = numbered(scores)
    counts = np.bincount(ranks)
    none_above = [comb(count, n) / comb(len(scores), n) for count in counts.cumsum().tolist()]
    return float(np.diff(none_above, prepend=0) @ (np.bincount(ranks, labels) / counts))


def majority_pick(
    votes: Array, labels: Array, n: int, random: np.random.Generator, weights: Array | None = None
) -> float:
    """Tied answers share the credit. With fewer than all the answers, this averages over random draws."""
    shares = []
    for _ in range(_VOTE_DRAWS if n < len(votes) else 1):
        drawn = random.permutation(len(votes))[:n]
        support = np.bincount(votes[drawn], None if weights is None else weights[drawn])[votes[drawn]]
        shares.append(labels[drawn][support == support.max()].mean(dtype=float))
    return float(np.mean(shares))


def best_of_n(rater: Rater, answers: list[str], rankers: dict[str, Array]) -> BestOfN | None:
    """`rankers` holds the verifier's scores, and others. A question with fewer than n answers takes part with all."""
    questions, labels = rater.questions, rater.labels
    if (most := max(map(len, questions))) == 1:
        return None
    votes = [numbered([answers[row] for row in rows]) for rows in questions]
    rankers = {**rankers, "random": np.zeros(len(labels)), "oracle": labels}
    voters = {"majority_vote": np.ones(len(labels)), "weighted_vote": rankers["verifier"]}
    random = np.random.default_rng(0)

    def credits(n: int) -> dict[str, list[float]]:
        return {
            name: [top_pick(scores[rows], labels[rows], min(n, len(rows))) for rows in questions]
            for name, scores in rankers.items()
        } | {
            name: [
                majority_pick(vote, labels[rows], n, random, weights[rows])
                for vote, rows in zip(votes, questions, strict=True)
            ]
            for name, weights in voters.items()
        }

    curve = {n: credits(n) for n in sorted({min(2**power, most) for power in range(most.bit_length() + 1)})}
    right = {name: rater.per_question(values) for name, values in curve[most].items()}
    picks = {
        name: PickFigures(each, None if name == "verifier" else right["verifier"] - each)
        for name, each in right.items()
    }
    on_majority = right["weighted_vote"] - right["majority_vote"]
    picks["weighted_vote"] = replace(picks["weighted_vote"], lead_on_majority=on_majority)
    means = [{"n": n, **{name: float(np.mean(each)) for name, each in at_n.items()}} for n, at_n in curve.items()]
    return BestOfN(most, len(questions), picks, means)
