"""Which of a question's answers to give, how sure that is, and whether to sample another.

The server and the replay of stored answers both run this code, so what is calibrated is what is served.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import BaseModel, Field

from ..verifier.heads import sigmoid
from ..verifier.pruning import Pruning

_SUREST = 1e-6


@dataclass(frozen=True)
class Candidate:
    form: str  # answers of one form pool their scores
    score: float | None  # None for one that was cut off
    logprob: float  # of all its tokens
    tokens: int
    unfamiliar: bool = False


@dataclass(frozen=True)
class Standing:
    """The vote after some of a question's answers."""

    drawn: int
    leader: int  # the best answer of the largest pool; the first answer, while all were cut off
    score: float | None = None  # the leader's
    lead: float = 0  # of its pool over the next
    evidence: tuple[float, ...] = ()  # what a policy's weights apply to; empty while all were cut off


def vote(candidates: Sequence[Candidate], promise: float) -> Standing:
    """`promise` is the logit that the prompt's own state gives to any sample being right."""
    scores = {at: max(each.score, _SUREST) for at, each in enumerate(candidates) if each.score is not None}
    pools: dict[str, list[int]] = defaultdict(list)
    for at in scores:
        pools[candidates[at].form].append(at)
    if not pools:
        return Standing(len(candidates), 0)
    totals = {form: sum(scores[at] for at in pool) for form, pool in pools.items()}
    first, *others = sorted(totals, key=totals.__getitem__, reverse=True)
    leader = max(pools[first], key=scores.__getitem__)
    best, score = candidates[leader], min(scores[leader], 1 - _SUREST)
    evidence = (
        math.log(score / (1 - score)),
        *likelihoods(best),
        totals[first] / sum(totals.values()),
        len(pools[first]) / len(candidates),
        math.log(len(candidates)),
        promise,
    )
    return Standing(len(candidates), leader, score, totals[first] - (totals[others[0]] if others else 0), evidence)


def likelihoods(candidate: Candidate) -> tuple[float, ...]:
    """The model's own confidence, on scales that suit short answers and long ones."""
    logprob = min(candidate.logprob, 0)
    return math.exp(logprob), -math.log1p(-logprob), logprob / max(1, candidate.tokens)


class Line(BaseModel):
    """A logistic regression."""

    weights: list[float]
    bias: float

    def chance(self, values: Sequence[float]) -> float:
        return float(
            sigmoid(sum(weight * value for weight, value in zip(self.weights, values, strict=True)) + self.bias)
        )


class Policy(BaseModel):
    """With nothing fitted it trusts the leader's score, and samples until the vote is decided."""

    n: int = Field(ge=1, description="The most answers per question.")
    greedy: bool = Field(True, description="The first of them is the greedy one.")
    right: Line | None = Field(None, description="The chance that the leader is right.")
    rescue: Line | None = Field(None, description="The chance that a wrong leader gives way to a right one.")
    price: float = Field(0, description="Sampling goes on while the chance that it mends the answer is this high.")
    pruning: Pruning | None = Field(None, description="Ends a sample that falls behind the best answer before it.")

    def confidence(self, standing: Standing) -> float | None:
        return self.right.chance(standing.evidence) if self.right and standing.evidence else standing.score

    def gain(self, standing: Standing) -> float:
        """Low where the leader is safe, and where the model cannot answer the question."""
        confidence = self.confidence(standing)
        return (1 - confidence) * self.rescue.chance(standing.evidence) if self.rescue and confidence is not None else 1

    def is_done(self, standing: Standing) -> bool:
        left = self.n - standing.drawn  # each adds at most 1 to a pool
        return standing.lead >= left or self.gain(standing) < self.price
