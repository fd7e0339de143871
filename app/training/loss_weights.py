"""Dynamic loss weights: a term that stays above its threshold gains weight, and one below it loses some."""

from collections.abc import Mapping, Sequence
from statistics import fmean

from .config import PDConfig

Losses = dict[str, float]

_WELL_ABOVE = 1.5


def adjusted(weights: Losses, recent: Sequence[Losses], thresholds: Mapping[str, float], config: PDConfig) -> Losses:
    """The next weights. A term with no threshold, or switched off by a weight of 0, keeps its own."""
    moved = {}
    for term, weight in weights.items():
        if weight and term in thresholds:
            loss, threshold = fmean(losses[term] for losses in recent), thresholds[term]
            factor = 1.1 if loss > _WELL_ABOVE * threshold else 1.05 if loss > threshold else 0.975
            moved[term] = min(max(weight * factor, config.min_weight), config.max_weight)
    excess = sum((weights | moved).values()) - config.max_total
    slack = sum(weight - config.min_weight for weight in moved.values())
    if excess > 0 and slack > 0:
        kept = max(0, 1 - excess / slack)
        moved = {term: config.min_weight + (weight - config.min_weight) * kept for term, weight in moved.items()}
    return weights | moved
