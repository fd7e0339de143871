"""One answer to a question, as a policy sees it, and the answers that vote together."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

LEAST_SCORE = 1e-6


@dataclass(frozen=True)
class Candidate:
    key: str  # answers with one key are the same answer
    score: float | None  # None for one that was cut off
    logprob: float  # of all its tokens
    tokens: int
    unfamiliar: bool = False
    declined: bool = False  # it says that it does not know
    readings: Mapping[str, float] = field(default_factory=dict)  # the logits of a scorer's other heads
    text: str = ""


@dataclass(frozen=True)
class Pool:
    """The finished answers with one key."""

    leader: int  # its best answer's place among those drawn
    members: list[int]
    weight: float  # the sum of their scores
    drawn: Sequence[Candidate]  # all of the question's so far
    weights: Sequence[float]  # of every pool, this one included

    @property
    def best(self) -> Candidate:
        return self.drawn[self.leader]


def pools_of(drawn: Sequence[Candidate]) -> list[Pool]:
    """The heaviest first, and of equal ones the earliest."""
    scores = {at: max(each.score, LEAST_SCORE) for at, each in enumerate(drawn) if each.score is not None}
    by_key: dict[str, list[int]] = defaultdict(list)
    for at in scores:
        by_key[drawn[at].key].append(at)
    weights = [sum(scores[at] for at in members) for members in by_key.values()]
    pools = (
        Pool(max(members, key=scores.__getitem__), members, weight, drawn, weights)
        for members, weight in zip(by_key.values(), weights, strict=True)
    )
    return sorted(pools, key=lambda pool: -pool.weight)
