"""Probes for classes and for numbers: a linear head on the layer that does best on validation."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.linear_model import Ridge
from sklearn.preprocessing import StandardScaler

from ...answer.arrays import Array
from ...core.errors import InvalidInput
from ...store.states import StateStore, common_layers
from ..probes import Readout
from ..verifier import Verifier
from .answered import check_states, main_recipe, subject_of
from .copies import merged_groups
from .familiarity import fit_familiarity
from .logistic import fit_path
from .splits import split_by_group

MOST_CLASSES = 1000
_CS = (1e-4, 1e-3, 1e-2, 1e-1, 1.0)
_ALPHAS = (1e5, 1e4, 1e3, 1e2, 10, 1, 0.1)
_LEAST_CHANCE = 1e-9


@dataclass(frozen=True)
class _Fit:
    head: Readout
    layer: int
    loss: float  # on validation


class Targets:
    """The rows that have a class or a number, split by group."""

    def __init__(self, stores: Sequence[StateStore], val_split: float, test_split: float, seed: int) -> None:
        self.stores, self.layers = stores, common_layers(stores)
        self.samples = [sample for store in stores for sample in store]
        given = [sample.target for sample in self.samples if sample.target is not None]
        if len({type(each) for each in given}) > 1 or any(sample.label is not None for sample in self.samples):
            raise InvalidInput("The stores mix kinds of label: collect or relabel them all with one label_kind")
        if not (kinds := len(set(given))) > 1:
            raise InvalidInput(f"A probe needs labels that differ, and all {len(given)} are {given[0]!r:.80}")
        self.is_classes = isinstance(given[0], str)
        if self.is_classes and kinds > MOST_CLASSES:
            raise InvalidInput(f"{kinds} classes are over the limit of {MOST_CLASSES}; is label_kind number meant?")
        self.values = np.array([sample.target for sample in self.samples], object)
        self.clusters = merged_groups(self.samples)
        # Each split then has the commonest label and another one.
        usual = Counter(given).most_common(1)[0][0]
        low = self.values == usual if self.is_classes or given.count(usual) > len(given) / 4 else self._lower(given)
        sides = np.where([each is None for each in self.values], np.nan, low).astype(np.float32)
        parts = split_by_group(self.clusters, sides, val_split, test_split, seed)[:3]
        self.train, self.validation, self.test = (part[~np.isnan(sides[part])] for part in parts)
        for store in stores:
            for layer in self.layers:
                check_states(store, layer)

    def states(self, layer: int) -> Array:
        return np.concatenate([store.layer(layer) for store in self.stores], dtype=np.float32)

    def _lower(self, given: list[Any]) -> Array:
        middle = np.median(given)
        return np.array([each is not None and each < middle for each in self.values])


def train_probe(data: Targets, on_layer: Callable[[int], object]) -> tuple[Verifier, dict[int, float]]:
    """The verifier, and each layer's loss on validation."""
    fits: list[_Fit] = []
    for layer in data.layers:
        on_layer(len(fits))
        states = data.states(layer)
        held = states[data.validation], data.values[data.validation]
        tried = (_Fit(head, layer, row_losses(head, *held).mean()) for head in _heads(data, states[data.train]))
        fits.append(min(tried, key=lambda fit: fit.loss))
    best = min(fits, key=lambda fit: fit.loss)
    states, recipe = data.states(best.layer), main_recipe(data.stores, [store.samples for store in data.stores])[0]
    verifier = Verifier(
        best.head,
        best.layer,
        **data.stores[0].origin.model_dump(exclude={"layer"}),
        recipe=recipe,
        trained_on=subject_of(data.samples, generated=False) if recipe else None,
        familiarity=fit_familiarity(*(best.head.standardised(states[rows]) for rows in (data.train, data.validation))),
    )
    return verifier, {fit.layer: float(fit.loss) for fit in fits}


def _heads(data: Targets, states: Array) -> Iterator[Readout]:
    """From the strongest penalty to the weakest."""
    scaler, targets = StandardScaler().fit(states), data.values[data.train]
    standard, scaling = scaler.transform(states), (scaler.mean_, scaler.scale_)
    if not data.is_classes:
        for alpha in _ALPHAS:
            ridge = Ridge(alpha).fit(standard, targets.astype(float))
            yield Readout(*_floats(*scaling, ridge.coef_[:, None], [ridge.intercept_]))
        return
    for model in fit_path(standard, targets, _CS):
        weight, bias = model.coef_.T, model.intercept_
        if len(bias) == 1:  # two classes have one logit
            weight, bias = weight * [-0.5, 0.5], bias * [-0.5, 0.5]
        yield Readout(*_floats(*scaling, weight, bias), classes=model.classes_.tolist())


def _floats(mean: Any, scale: Any, weight: Any, bias: Any) -> tuple[Array, Array, Array, Array]:
    first, second, third, fourth = (np.array(each, np.float32) for each in (mean, scale, weight, bias))
    return first, second, third, fourth


def row_losses(head: Readout, states: Array, targets: Array) -> Array:
    """The squared error, or the log loss. A class that train lacks has no chance."""
    outputs = head.outputs(states)
    if head.classes is None:
        return np.square(outputs - targets.astype(float))
    chances = (outputs * (targets[:, None] == np.array(head.classes, object))).sum(1)
    return -np.log(np.maximum(chances, _LEAST_CHANCE))
