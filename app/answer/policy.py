"""Which of a question's answers leads, how sure that is, and whether another is worth its cost."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from pydantic import BaseModel, Field

from .candidate import Candidate, pools_of
from .lines import Line
from .pruning import Pruning
from .signals import Signals, signals_of

SETTLED = -1.0  # the gain of a question that no price reopens
_OF_THE_SCORE = Line(weights={"score": 1})


@dataclass(frozen=True)
class Standing:
    """After some of a question's answers."""

    drawn: int
    leader: int = 0  # the first answer, while all were cut off
    signals: Signals = field(default_factory=dict)  # the leader's; empty while all were cut off
    lead: float = 0  # of the heaviest pool over the next
    declined: bool = False  # the model says that it does not know


class Policy(BaseModel):
    """With nothing fitted it takes the weighted vote, trusts the leader's score, and samples until that is decided."""

    n: int = Field(ge=1, description="The most answers per question.")
    greedy: bool = Field(True, description="The first of them is the greedy one.")
    pick: Line | None = Field(None, description="The pool that it puts highest leads. Unset, the heaviest.")
    right: Line | None = Field(None, description="The chance that the leader is right.")
    rescue: Line | None = Field(None, description="The chance that a wrong leader gives way to a right one.")
    price: float = Field(0, description="Sampling goes on while the chance that it mends the answer is this high.")
    pruning: Pruning | None = Field(None, description="Ends a sample that falls behind the best answer before it.")
    by_words: bool = Field(False, description="As in version 2: answers vote by their words, and none declines.")

    def standing(self, drawn: Sequence[Candidate]) -> Standing:
        if not (pools := pools_of(drawn)):
            return Standing(len(drawn))
        rivals = [(pool, signals_of(pool)) for pool in (pools if self.pick else pools[:1])]
        pool, signals = max(rivals, key=lambda each: self.pick.logit(each[1]) if self.pick else 0)
        lead = pools[0].weight - sum(each.weight for each in pools[1:2])
        declined = pool.best.declined or 2 * sum(each.declined for each in drawn) > len(drawn)
        return Standing(len(drawn), pool.leader, signals, lead, declined)

    def confidence(self, signals: Signals) -> float | None:
        return (self.right or _OF_THE_SCORE).chance(signals) if signals else None

    def gain(self, standing: Standing) -> float:
        """Of sampling on. Low where the leader is safe, and where the model cannot answer the question."""
        left = self.n - standing.drawn  # each adds at most 1 to a pool
        if left <= 0 or standing.declined or (not self.pick and standing.lead >= left):
            return SETTLED
        if not (self.right and self.rescue and standing.signals):
            return 1
        return (1 - self.right.chance(standing.signals)) * self.rescue.chance(standing.signals)
