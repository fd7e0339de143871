"""Cheaper ways to score the test split. Each is fitted on train and tuned on validation, as the verifier is."""

from collections.abc import Callable

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer

from ..answer.arrays import Array
from ..verifier.fit.dataset import LabelledStates, Split
from ..verifier.fit.logistic import fit_path, logistic_heads, tuned_head
from ..verifier.fit.ranking import auroc
from ..verifier.fit.selection import Selection

PERMUTATIONS = 10
_TFIDF_CS = (0.1, 1.0, 10.0)
_TFIDF_FEATURES = 200_000


def baseline_scores(data: LabelledStates, selection: Selection, seed: int) -> dict[str, list[Array]]:
    """One run of each, but several of shuffled labels. A baseline whose input the store lacks is absent."""
    chosen, labels = selection.chosen, data.train.labels
    train, test = data.states(chosen.layer, data.train), data.states(chosen.layer, data.test)
    direction = (train[labels == 1].mean(0) - train[labels == 0].mean(0)) / chosen.head.scale**2
    scores = {
        "length": _oriented(data, lambda split: np.array([sample.n_tokens for sample in split.samples])),
        "tfidf": _tfidf(data),
        "mean_logprob": _mean_logprob(data),
        "vector_norm": _oriented(data, lambda split: np.linalg.norm(data.states(chosen.layer, split), axis=1)),
        "difference_of_means": test @ direction,
        "logistic_regression": selection.plain.head.logits(data.states(selection.plain.layer, data.test)),
        "question_only": _question_only(data) if data.has_prompts else None,
    }
    random = np.random.default_rng(seed)
    shuffled = [
        head.logits(test)
        for _ in range(PERMUTATIONS)
        for head in logistic_heads(train, random.permutation(labels), [chosen.c])
    ]
    return {name: [each] for name, each in scores.items() if each is not None} | {"shuffled_labels": shuffled}


def _oriented(data: LabelledStates, feature: Callable[[Split], Array]) -> Array:
    """Whether more is better is learnt from train."""
    return feature(data.test) * (1 if auroc(feature(data.train), data.train.labels) >= 0.5 else -1)


def _mean_logprob(data: LabelledStates) -> Array | None:
    known = [sample.mean_logprob for sample in data.train.samples if sample.mean_logprob is not None]
    if not known:
        return None
    usual = float(np.median(known))
    return _oriented(
        data, lambda split: np.nan_to_num(np.array([each.mean_logprob for each in split.samples], float), nan=usual)
    )


def _tfidf(data: LabelledStates) -> Array:
    def texts(split: Split) -> list[str]:
        return [f"{sample.question or ''} | {sample.text}" for sample in split.samples]

    words = TfidfVectorizer(
        token_pattern=r"\w+|[^\w\s]", ngram_range=(1, 2), sublinear_tf=True, max_features=_TFIDF_FEATURES
    )
    train = words.fit_transform(texts(data.train))
    validation, test = words.transform(texts(data.validation)), words.transform(texts(data.test))
    tried = [
        (auroc(model.decision_function(validation), data.validation.labels), model.decision_function(test))
        for model in fit_path(train, data.train.labels, _TFIDF_CS)
    ]
    return max(tried, key=lambda each: each[0])[1]


def _question_only(data: LabelledStates) -> Array:
    train, validation = data.states("prompt", data.train), data.states("prompt", data.validation)
    head, _, _ = tuned_head(train, data.train.labels, validation, data.validation.labels)
    # Rounding differs with a row's place in a batch, and must not rank the answers to one question.
    first = np.unique(data.test.questions, return_index=True)[1]
    return head.logits(data.states("prompt", data.test))[first][data.test.questions]
