"""Fits a `Checker`. Labelled answers are scarce, so each step learns from the cross-validated output of the last.

1. For each layer, a ridge regression reads each token's state.
2. A logistic regression gives each token's chance of being unsupported. It reads those outputs, the token's logprob,
   and whether its word, pair and triple of words are in the prompt, each also averaged over the nearby tokens, the
   sentence and the answer. Tokens are marked above the chance with the best F1.
3. Another reads the worst token, the worst sentence and the amount of doubtful text, and gives the confidence.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold

from ..answer.arrays import sigmoid
from ..core.errors import InvalidInput
from ..data.spans import MarkedSpan
from .features import Floats, TokenLayout
from .head import Checked, Checker, linear, pooled
from .reading import Reading

FOLDS = 5
_FEWEST_OF_EACH = 5  # right answers, and wrong ones
_FEWEST_MARKED = 20  # wrong answers with spans, from which on those without teach no token
_RIDGES = (0.1, 0.3, 1, 3, 10, 30)  # for each token, on standardised states
_MOST_TOKENS = 400_000  # in the regression on tokens


class _Taught(NamedTuple):
    reading: Reading
    layout: TokenLayout
    fold: int
    unsupported: Floats | None  # by token


def fit_checker(
    readings: Sequence[Reading],
    labels: Sequence[int],
    spans: Sequence[Sequence[MarkedSpan] | None],
    groups: Sequence[str],
    seed: int = 0,
) -> tuple[Checker, list[Checked]]:
    """Also gives each answer as it is checked by probes that never saw its group."""
    right = np.asarray(labels, bool)
    if min(right.sum(), (~right).sum()) < _FEWEST_OF_EACH or len(set(groups)) < FOLDS:
        raise InvalidInput(
            f"Checking needs {_FEWEST_OF_EACH} right and {_FEWEST_OF_EACH} wrong answers to {FOLDS} questions to learn "
            f"from, and has {right.sum()} and {(~right).sum()} to {len(set(groups))}"
        )
    folds = np.zeros(len(right), int)
    for fold, (_, rows) in enumerate(
        GroupKFold(FOLDS, shuffle=True, random_state=seed % 2**32).split(right, groups=groups)
    ):
        folds[rows] = fold
    has_marks = sum(map(bool, spans)) >= _FEWEST_MARKED or all(
        own or is_right for own, is_right in zip(spans, right, strict=True)
    )
    answers = [
        _Taught(reading, TokenLayout(reading), fold, _targets(reading, is_right, own, has_marks))
        for reading, fold, is_right, own in zip(readings, folds, right, spans, strict=True)
    ]
    layers = sorted(set.intersection(*(set(reading.states) for reading in readings)))
    probes, probed = zip(*(_fit_probe(answers, layer) for layer in layers), strict=True)
    features = [
        answer.layout.in_context(np.column_stack([*(each[at] for each in probed), answer.layout.own]))
        for at, answer in enumerate(answers)
    ]
    taught = [at for at, answer in enumerate(answers) if answer.unsupported is not None]
    inputs, targets = (
        np.vstack([features[at] for at in taught]),
        np.concatenate([answers[at].unsupported for at in taught]),
    )
    kept = np.random.default_rng(seed).permutation(len(targets))[:_MOST_TOKENS]
    # An answer's tokens are far from independent, so the penalty goes by answers.
    tokens = _fit_line(inputs[kept], targets[kept], len(taught) / len(kept))
    pools = [pooled(linear(own, tokens), each.layout) for own, each in zip(features, answers, strict=True)]
    span_risk = _best_cut(sigmoid(linear(inputs, tokens)), targets)
    checker = Checker(layers, np.array(probes), tokens, _fit_line(np.array(pools), right, 0.3), span_risk)
    return checker, [checker.judge(each.reading, each.layout, own) for each, own in zip(answers, features, strict=True)]


def _targets(reading: Reading, is_right: bool, spans: Sequence[MarkedSpan] | None, has_marks: bool) -> Floats | None:
    """With too few spans to learn from, every token of an unmarked wrong answer counts as wrong."""
    starts, ends = reading.bounds.T
    if not spans:
        return None if has_marks and not is_right else np.full(len(ends), float(not is_right))
    return np.any([(starts < span.end) & (ends > span.start) for span in spans], axis=0).astype(float)


def _fit_probe(answers: Sequence[_Taught], layer: int) -> tuple[Floats, list[Floats]]:
    """A ridge regression. It needs only sums of products, so the states are read from the disk an answer at a time."""
    centre = np.asarray(answers[0].reading.states[layer], np.float32).mean(0)  # or float32 would lose the spread
    width = len(centre)
    sums = np.zeros((FOLDS, width + 2, width + 2))  # of [state, 1, target] with itself
    for answer in answers:
        if (target := answer.unsupported) is not None:
            rows = np.column_stack([answer.reading.states[layer] - centre, np.ones_like(target), target]).astype(
                np.float32
            )
            sums[answer.fold] += rows.T @ rows
    whole = sums.sum(0)
    by_fold = np.array([_ridges(whole - own) for own in sums])  # [folds, ridges, width + 1]
    residuals = np.concatenate([by_fold, -np.ones((*by_fold.shape[:2], 1))], 2)
    best = (residuals @ sums * residuals).sum((0, 2)).argmin()
    probed = [linear(answer.reading.states[layer] - centre, by_fold[answer.fold, best]) for answer in answers]
    # The folds' mean has the scale on which the next step learns, which a fit to everything would not.
    probe = by_fold[:, best].mean(0)
    probe[-1] -= centre @ probe[:-1]
    return probe, probed


def _ridges(sums: Floats) -> Floats:
    means = sums[-2] / max(sums[-2, -2], 1)
    covariance = sums / max(sums[-2, -2], 1) - np.outer(means, means)
    scale = np.sqrt(np.maximum(covariance.diagonal()[:-2], 1e-12))
    values, vectors = np.linalg.eigh(covariance[:-2, :-2] / np.outer(scale, scale))
    along = vectors.T @ (covariance[:-2, -1] / scale)
    weights = np.array([vectors @ (along / (values + ridge)) / scale for ridge in _RIDGES])
    return np.column_stack([weights, means[-1] - weights @ means[:-2]])


def _fit_line(inputs: Floats, targets: NDArray[np.generic], strength: float) -> Floats:
    mean, scale = inputs.mean(0), np.maximum(inputs.std(0), 1e-6)
    model = LogisticRegression(C=strength, max_iter=1000).fit((inputs - mean) / scale, targets)
    weights = model.coef_[0] / scale
    return np.append(weights, model.intercept_[0] - weights @ mean)


def _best_cut(risks: Floats, targets: Floats) -> float:
    """Of the highest F1."""
    order = np.argsort(-risks)
    f1 = 2 * targets[order].cumsum() / (np.arange(1, len(order) + 1) + targets.sum())
    return float(np.nextafter(risks[order[f1.argmax()]], 0))
