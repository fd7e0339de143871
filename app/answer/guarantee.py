"""What a policy's calibration lets it promise: from a wanted accuracy to a confidence threshold, or to a refusal."""

import math
from statistics import NormalDist

from pydantic import BaseModel, Field

from ..core.errors import InvalidInput

RISK = 0.1  # of a calibration that promises more than is true, at any of its levels
TEST_RISK = 0.05  # of one level. The levels share their questions, so together they fail about as often as RISK
LEVELS = (0.5, 0.6, 0.7, 0.75, 0.8, 0.85, 0.9, 0.95, 0.98, 0.99)


class Cut(BaseModel):
    """The calibration questions that are answered at one threshold."""

    threshold: float
    answered: int
    right: int
    bound: float = Field(description="The accuracy that this cut supports, with every cut that was tested before it.")


class Guarantee(BaseModel):
    questions: int
    groups: int | None = Field(None, description="That those questions are in. Unset, each is its own.")
    share: float = Field(description="Of the store's questions, those that were kept for calibration.")
    samples: float = Field(description="Per question, on average.")
    cuts: list[Cut] = Field(description="Strictest first. Those before the first that was tested have a bound of 0.")

    @property
    def best(self) -> float:
        """Rounded down, so that it can be asked for as it is printed."""
        return math.floor(1000 * max((cut.bound for cut in self.cuts), default=0)) / 1000

    def cut(self, accuracy: float) -> Cut:
        """The most generous one that supports this accuracy."""
        if supporting := [cut for cut in self.cuts if cut.bound >= accuracy]:
            return supporting[-1]
        best = f"at most {self.best:g}" if self.best else "no level"
        groups = f", in {self.groups} groups," if self.groups and self.groups < self.questions else ""
        raise InvalidInput(
            f"{accuracy:g} cannot be promised: the verifier's {self.questions} calibration questions{groups} support "
            f"{best}. {self._remedy(accuracy)}",
            "parameters.accuracy",
        )

    def threshold(self, accuracy: float) -> float:
        return self.cut(accuracy).threshold

    def offers(self) -> list[dict[str, float]]:
        """The round levels, and the best one. Any level between them can be asked for too."""
        levels = [level for level in LEVELS if level < self.best] + [self.best] * bool(self.best)
        return [
            {"accuracy": level, "coverage": self.cut(level).answered / self.questions, "samples": self.samples}
            for level in levels
        ]

    def _remedy(self, accuracy: float) -> str:
        if accuracy >= 1:
            return "No number of questions can show that every answer is right"
        flawless = math.log(TEST_RISK) / math.log(accuracy)  # the fewest answers that can pass, if all are right
        spread = NormalDist().inv_cdf(1 - TEST_RISK) ** 2 * accuracy * (1 - accuracy)
        # At worst a group counts as one question.
        share = (self.groups or self.questions) / max(1, self.questions)
        growth = [
            max(flawless / share, spread / (cut.right / cut.answered - accuracy) ** 2) / cut.answered
            for cut in self.cuts
            if cut.right > accuracy * cut.answered
        ]
        if growth:
            return f"About {self._more(min(growth))} more questions in the store would help"
        surest = next((cut.answered for cut in self.cuts if cut.answered), 1)
        return (
            f"At least {self._more(flawless / surest)} more questions would be needed, and they help only if they "
            "make the verifier better: even its surest answers were right less often than that"
        )

    def _more(self, growth: float) -> str:
        """At least half as many again: fewer would not outweigh the luck of another split."""
        more = max(0.5, growth - 1) * max(1, self.questions) / self.share
        return f"{float(f'{more:.2g}'):,.0f}"
