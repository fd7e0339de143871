"""A logistic regression on named signals."""

import math
from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel, field_validator

from ..core.errors import InvalidInput
from .signals import NAMES, Signals

# The score is a calibrated chance already, so the penalty holds back what is added to it, and hardly the score itself.
_SCORE_FREEDOM = 10


class Line(BaseModel):
    weights: dict[str, float]
    bias: float = 0

    @field_validator("weights")
    @classmethod
    def _signals_are_known(cls, weights: dict[str, float]) -> dict[str, float]:
        if unknown := weights.keys() - set(NAMES):
            raise InvalidInput(f"The signal {min(unknown)} is new to this lasttoken: upgrade it")
        return weights

    def logit(self, signals: Signals) -> float:
        return sum(weight * signals[name] for name, weight in self.weights.items()) + self.bias

    def chance(self, signals: Signals) -> float:
        return 0.5 + 0.5 * math.tanh(self.logit(signals) / 2)


def fit_line(examples: Sequence[tuple[Signals, bool]], weight: float = 1, c: float = 0.1) -> Line:
    """Each example counts as `weight`, and `c` is the inverse penalty. It reads the signals that vary."""
    from sklearn.linear_model import LogisticRegression  # a server never fits

    names = list(examples[0][0])
    values = np.array([[signals[name] for name in names] for signals, _ in examples])
    mean, scale = values.mean(0), values.std(0)
    varies = scale > 1e-9
    scale[~varies] = np.inf
    scale /= [_SCORE_FREEDOM if name == "score" else 1 for name in names]
    # Half an example of each class at the mean keeps it defined where there is only one.
    standard = np.vstack([(values - mean) / scale, np.zeros((2, len(names)))])
    labels = [*(bool(label) for _, label in examples), False, True]
    model = LogisticRegression(C=c, max_iter=1000).fit(standard, labels, [weight] * len(examples) + [0.5, 0.5])
    weights = model.coef_[0] / scale
    read = {name: float(each) for name, each, kept in zip(names, weights, varies, strict=True) if kept}
    return Line(weights=read, bias=float(model.intercept_[0] - weights @ mean))
