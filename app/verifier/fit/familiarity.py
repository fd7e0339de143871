"""Learns what the training states look like."""

import numpy as np
from sklearn.utils.extmath import randomized_svd

from ..heads import Familiarity, Floats

COMPONENTS = 32
FAMILIAR_SHARE = 0.99
_LEAST_VARIANCE = 1e-4


def fit_familiarity(train: Floats, validation: Floats) -> Familiarity:
    """Both are standardised. The limit is set on validation, since train lies closer to its own components."""
    rows, width = train.shape
    count = max(1, min(COMPONENTS, width // 2, rows // 4))
    _, singular, components = randomized_svd(train, count, random_state=0)
    along = np.square(singular) / rows
    rest = (np.square(train).sum(1).mean() - along.sum()) / max(1, width - count)
    variances = np.maximum(np.append(along, rest), _LEAST_VARIANCE).astype(np.float32)
    distances = Familiarity(components.T, variances, np.zeros(1, np.float32)).distances(validation)
    # The margin keeps a state that only rounds differently on the side of its equal.
    limit = np.quantile(distances, [FAMILIAR_SHARE], method="higher") * 1.01 + _LEAST_VARIANCE
    return Familiarity(components.T, variances, limit.astype(np.float32))
