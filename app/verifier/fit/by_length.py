"""Calibrates a running value by how far the answer has come."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

from ...answer.arrays import Array

_KNOTS = 16


@dataclass(frozen=True)
class LengthLines:
    lengths: Array
    factors: Array
    offsets: Array
    loss: float


def fit_by_length(values: Sequence[Array], counts: Sequence[Array], labels: Array, skipped: int) -> LengthLines:
    """Platt scaling whose factor is linear, and whose offset is quadratic, in the logarithm of the length.

    The arguments have an entry per answer. Past the longest of them, the last line holds.
    """
    value, count = np.concatenate(values), np.concatenate(counts)
    label = np.repeat(labels, list(map(len, counts)))
    # Each doubling of the length counts the same. A weight by the answer's own length would leak its label.
    weight = (count > skipped) / count if count.max() > skipped else np.ones(len(count))
    weight *= len(labels) / weight.sum()
    centre = np.average(value, weights=weight)
    spread = np.sqrt(np.average(np.square(value - centre), weights=weight)) or 1.0
    middle = np.average(np.log(count), weights=weight)

    standard, far = (value - centre) / spread, np.log(count) - middle
    features = np.stack([standard, standard * far, far, far**2], 1)
    model = LogisticRegression(max_iter=1000).fit(features, label, weight)
    (slope, growth, drift, bend), intercept = model.coef_[0], model.intercept_[0]

    lengths = np.unique(np.append(np.geomspace(1, count.max(), _KNOTS).round(), skipped + 1))
    far = np.log(lengths) - middle
    factors = np.maximum(slope + growth * far, 0) / spread * (lengths > skipped)
    offsets = intercept + drift * far + bend * far**2 - factors * centre
    return LengthLines(lengths, factors, offsets, log_loss(label, model.predict_proba(features), sample_weight=weight))
