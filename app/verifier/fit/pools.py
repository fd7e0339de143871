"""A running head's parts while they compete, and the linear ones among them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from ...answer.arrays import Array
from ..heads import Floats, Head
from ..running import Pooling, RunningHead
from .logistic import platt, tuned_head
from .ranking import auroc
from .tokens import TokenStates

_LAYER_COUNTS = (1, 3, 6)


@dataclass(frozen=True, eq=False)
class TokenPool:
    pooling: Pooling
    weights: dict[int, Floats]  # by layer, [width, 1] for the value, or [width, 2] with the gate
    bias: Floats

    @classmethod
    def averaging(cls, pooling: Pooling, heads: Mapping[int, tuple[Head, float]]) -> Self:
        """Of linear heads, each with its factor."""
        raw = {layer: head.weight / head.scale * factor / len(heads) for layer, (head, factor) in heads.items()}
        bias = sum(head.bias * factor / len(heads) - head.mean @ raw[n] for n, (head, factor) in heads.items())
        weights = {layer: each[:, None].astype(np.float32) for layer, each in raw.items()}
        return cls(pooling, weights, np.asarray(bias, np.float32))


def assemble(pools: Sequence[TokenPool], tokens: TokenStates) -> RunningHead:
    """Its calibration is left at zero."""
    layers = sorted({layer for pool in pools for layer in pool.weights})
    columns = [(pool, 0) for pool in pools] + [(pool, 1) for pool in pools if len(pool.bias) > 1]
    weight = np.zeros((len(layers), tokens.width, len(columns)), np.float32)
    for at, (pool, column) in enumerate(columns):
        for layer, matrix in pool.weights.items():
            weight[layers.index(layer), :, at] = matrix[:, column]
    return RunningHead(
        weight=weight,
        bias=np.array([pool.bias[column] for pool, column in columns], np.float32),
        lengths=np.ones(1, np.float32),
        by_length=np.zeros((1, len(pools) + 1), np.float32),
        at_end=np.zeros(len(pools) + 2, np.float32),
        layers=layers,
        poolings=[pool.pooling for pool in pools],
        every=tokens.every,
        skipped=tokens.skipped,
    )


def pooled(head: RunningHead, tokens: TokenStates, rows: Array) -> list[Array]:
    """`[tokens, pools]` for each row."""
    matrices = torch.from_numpy(head.weight)
    by_layer = zip(*(tokens.each(layer, rows) for layer in head.layers), strict=True)
    return [
        head.pool(torch.stack(list(map(torch.matmul, states, matrices))).sum(0).numpy(), tokens.counts(row))[0]
        for row, states in zip(rows, by_layer, strict=True)
    ]


def across_layers(pooling: Pooling, fitted: Mapping[int, tuple[Head, Array]], labels: Array) -> TokenPool:
    """Averages the calibrated logits of the few best layers. Each head comes with its logits on validation.

    That does about as well as one regression on all of them, and needs only one layer in memory.
    """
    ranked = sorted(fitted, key=lambda layer: -auroc(fitted[layer][1], labels))
    factors = {layer: platt(fitted[layer][1], labels)[0] for layer in ranked}
    choices = [ranked[:count] for count in _LAYER_COUNTS]
    best = max(choices, key=lambda some: auroc(np.sum([fitted[n][1] * factors[n] for n in some], 0), labels))
    return TokenPool.averaging(pooling, {layer: (fitted[layer][0], factors[layer]) for layer in best})


def fit_layers(
    layers: Sequence[int], features: Callable[[int], tuple[Array, Array]], labels: Array, held_labels: Array
) -> dict[int, tuple[Head, Array]]:
    """`features` gives a layer's for train and for validation."""
    fitted = {}
    for layer in layers:
        train, held = features(layer)
        head = tuned_head(train, labels, held, held_labels)[0]
        fitted[layer] = head, head.logits(held)
    return fitted
