"""How often each way of picking one of a question's answers picks a right one."""

from math import comb
from typing import Any

import numpy as np

from ..verifier.fit.dataset import Split
from .metrics import Array, Bootstrap, mean_of, rows_by_group, with_interval

_VOTE_DRAWS = 20


def top_pick(scores: Array, labels: Array, n: int) -> float:
    """The chance that the top score among n of these answers, drawn at random, is a right one's."""
    ranks = np.unique(scores, return_inverse=True)[1]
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


def best_of_n(test: Split, rankers: dict[str, Array], bootstrap: Bootstrap) -> dict[str, Any] | None:
    """`rankers` holds the verifier's scores, and others. A group with fewer than n answers takes part with all."""
    groups = rows_by_group(test.groups)
    most = max(map(len, groups))
    if most == 1:
        return None
    names = np.array([sample.vote or sample.text for sample in test.samples], dtype=object)
    votes = [np.unique(names[rows], return_inverse=True)[1] for rows in groups]
    rankers = {**rankers, "random": np.zeros(len(names)), "oracle": test.labels}
    random = np.random.default_rng(0)

    def picks(n: int) -> dict[str, Array]:
        by_score = {
            name: np.array([top_pick(scores[rows], test.labels[rows], min(n, len(rows))) for rows in groups])
            for name, scores in rankers.items()
        }
        by_vote = {
            name: np.array(
                [
                    majority_pick(vote, test.labels[rows], n, random, weights[rows])
                    for vote, rows in zip(votes, groups, strict=True)
                ]
            )
            for name, weights in {"majority_vote": np.ones(len(names)), "weighted_vote": rankers["verifier"]}.items()
        }
        return by_score | by_vote

    curve = {n: picks(n) for n in sorted({min(2**power, most) for power in range(most.bit_length() + 1)})}
    measured = {name: bootstrap.measure(mean_of(values, groups)) for name, values in curve[most].items()}
    report: dict[str, Any] = {name: with_interval("accuracy", values) for name, values in measured.items()}
    for name in measured.keys() - {"verifier"}:
        report[name] |= with_interval("lead", measured["verifier"] - measured[name])
    report["weighted_vote"] |= with_interval("lead_on_majority", measured["weighted_vote"] - measured["majority_vote"])
    return {
        "n": most,
        "groups": len(groups),
        "picks": report,
        "curve": [{"n": n, **{name: float(each.mean()) for name, each in at_n.items()}} for n, at_n in curve.items()],
    }
