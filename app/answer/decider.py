"""One question's way to a decision. The server and the replay both drive it: what is calibrated is served."""

from dataclasses import dataclass, field
from typing import Literal

from .candidate import Candidate
from .policy import Policy, Standing
from .pruning import NONE_FINISHED
from .signals import Signals

Reason = Literal["unsure", "unfamiliar", "cut_off", "declined", "withdrawn"]


@dataclass(frozen=True)
class Decision:
    leader: int  # the best candidate's place, whether or not it is given
    confidence: float | None  # None where all were cut off
    reason: Reason | None  # why it is withheld
    samples: int
    tokens: int
    signals: Signals = field(default_factory=dict)  # what the confidence was made of


class Decider:
    """With no `threshold` it withholds only what is no answer at all."""

    def __init__(self, policy: Policy, threshold: float | None = None) -> None:
        self.policy, self.threshold = policy, threshold
        self.candidates: list[Candidate] = []

    @property
    def wants_greedy(self) -> bool:
        return self.policy.greedy and not self.candidates

    @property
    def best_score(self) -> float:
        """What pruning measures the next answer against."""
        return max((each.score for each in self.candidates if each.score is not None), default=NONE_FINISHED)

    def add(self, candidate: Candidate) -> Decision | None:
        """None asks for another."""
        self.candidates.append(candidate)
        standing = self.policy.standing(self.candidates)
        if self.policy.gain(standing) >= self.policy.price:
            return None
        confidence, tokens = self.policy.confidence(standing.signals), sum(each.tokens for each in self.candidates)
        reason = self._reason(standing, confidence)
        return Decision(standing.leader, confidence, reason, standing.drawn, tokens, standing.signals)

    def _reason(self, standing: Standing, confidence: float | None) -> Reason | None:
        if confidence is None:
            return "cut_off"
        if standing.declined:
            return "declined"
        if self.threshold is None:
            return None
        if self.candidates[standing.leader].unfamiliar:
            return "unfamiliar"
        return None if confidence >= self.threshold else "unsure"
