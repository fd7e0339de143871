"""Logistic regression on states, and calibration."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits

from ...answer.arrays import Array
from ..heads import Head
from .ranking import auroc

PLAIN_C = 1.0
_STATE_CS = (1e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1, 1.0)
_LEAST_SLOPE = 1e-3


def fit_path(features: Any, labels: Array, cs: Sequence[float]) -> Iterator[LogisticRegression]:
    """One model, refitted for each inverse penalty from where the last fit ended."""
    model = LogisticRegression(max_iter=1000, warm_start=True)
    for c in cs:
        # numpy and scipy each bring a BLAS, and their threads fight over the cores: one is three times as fast.
        with threadpool_limits(1, "blas"), warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            model.set_params(C=c).fit(features, labels)
        yield model


def logistic_heads(states: Array, labels: Array, cs: Sequence[float]) -> Iterator[Head]:
    scaler = StandardScaler().fit(states)
    width = states.shape[1]
    no_units = np.zeros((width, 0)), np.zeros(0), np.zeros(0)
    for model in fit_path(scaler.transform(states), labels, cs):
        parts = scaler.mean_, scaler.scale_, model.coef_[0], *no_units, model.intercept_
        yield Head(*(part.astype(np.float32) for part in parts))


def tuned_head(states: Array, labels: Array, held_states: Array, held_labels: Array) -> tuple[Head, float, float]:
    """Weakens the penalty until the held-out AUROC falls. Returns the best head, its AUROC and its C."""
    tried: list[tuple[Head, float, float]] = []
    for c, head in zip(_STATE_CS, logistic_heads(states, labels, _STATE_CS), strict=True):
        tried.append((head, auroc(head.logits(held_states), held_labels), c))
        if len(tried) > 2 and tried[-1][1] <= tried[-2][1]:
            break
    return max(tried, key=lambda each: each[1])


def calibrated(head: Head, states: Array, labels: Array) -> Head:
    """Platt scaling, folded into the head."""
    factor, offset = platt(head.logits(states), labels)
    return replace(
        head,
        weight=head.weight * factor,
        output_weight=head.output_weight * factor,
        bias=(head.bias.astype(np.float64) * factor + offset).astype(np.float32),
    )


def platt(logits: Array, labels: Array) -> tuple[float, float]:
    """A factor and an offset. Platt's soft targets keep them finite where the classes separate."""
    logits = logits.astype(np.float64)
    centre, spread = logits.mean(), logits.std() or 1.0
    right, wrong = float(labels.sum()), float((1 - labels).sum())
    targets = np.where(labels == 1, (right + 1) / (right + 2), 1 / (wrong + 2))
    twice = np.tile((logits - centre) / spread, 2)[:, None]
    model = LogisticRegression(C=np.inf, tol=1e-6)
    model.fit(twice, np.repeat([1, 0], len(labels)), np.append(targets, 1 - targets))
    slope = max(float(model.coef_[0, 0]), _LEAST_SLOPE)  # a head is never turned round
    return float(slope / spread), float(model.intercept_[0] - centre * slope / spread)
