"""How well scores put right answers above wrong ones."""

import numpy as np
from scipy.stats import rankdata

from ...answer.arrays import Array


def auroc(scores: Array, labels: Array) -> float:
    """NaN with one class only."""
    right, wrong = int((labels == 1).sum()), int((labels == 0).sum())
    ranks = rankdata(scores)[labels == 1]
    return float((ranks.sum() - right * (right + 1) / 2) / (right * wrong)) if right and wrong else np.nan


def rows_by_group(groups: Array) -> list[Array]:
    return np.split(np.argsort(groups, kind="stable"), np.bincount(groups).cumsum()[:-1])
