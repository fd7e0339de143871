"""A head that reads an answer token by token, and is calibrated by length. A server keeps two sums for each pool."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..answer.arrays import sigmoid
from .heads import Floats, misfit

Pooling = Literal["last", "mean", "gate", "attention"]
Doubles = NDArray[np.float64]

GATED: tuple[Pooling, ...] = ("gate", "attention")
GATE_LIMIT = 30  # so the sums cannot overflow, and attention needs no running maximum


@dataclass(frozen=True, eq=False)
class RunningHead:
    """A token's reading is linear in its states: a value for each pool, then a gate for each gated one.

    A pool is a weighted mean of its values so far. The weight is 1 for `mean`, the gate's sigmoid for `gate`, and its
    exponential for `attention`; `last` is the newest value alone. The logit is linear in the pools.
    """

    weight: Floats  # [layers, width, readings]
    bias: Floats  # [readings]
    lengths: Floats  # [knots], ascending
    by_length: Floats  # [knots, pools + 1]: each pool's factor and an offset, for an answer that has come so far
    at_end: Floats  # [pools + 2]: the same for a finished answer, with the last-token head's factor before the offset
    layers: list[int]
    poolings: list[Pooling]
    every: int = 1  # as in its training store, only each k-th token stays in the sums
    skipped: int = 0  # nor do so many first tokens: a text's first has a huge state that says nothing of it

    @property
    def decides(self) -> bool:
        """Whether a finished answer's score depends on it."""
        return bool(self.at_end[:-2].any())

    def read(self, states: Mapping[int, ArrayLike]) -> Floats:
        """`[tokens, width]` states by layer to `[tokens, readings]`, as an engine does it."""
        each = zip(self.layers, self.weight, strict=True)
        return np.sum([np.asarray(states[layer], np.float32) @ matrix for layer, matrix in each], 0)

    def pool(self, readings: Floats, counts: ArrayLike, sums: Doubles | None = None) -> tuple[Doubles, Doubles]:
        """The pools after each of these tokens, which `counts` numbers from 1, and the sums to go on from."""
        values, gates = np.split(readings.astype(np.float64) + self.bias, [len(self.poolings)], axis=1)
        weights, gates = np.ones_like(values), gates.clip(-GATE_LIMIT, GATE_LIMIT)
        for gate, (pool, pooling) in zip(gates.T, self._gated, strict=True):
            weights[:, pool] = sigmoid(gate) if pooling == "gate" else np.exp(gate)
        counts = np.asarray(counts)[:, None]
        stays = (counts % self.every == 0) & (counts > self.skipped) & self._remembers
        terms = np.stack([weights * values, weights])
        kept = (terms * stays).cumsum(1) + (0 if sums is None else sums)
        weighted, total = kept + terms * ~stays
        return weighted / total, kept[:, -1:]

    def logits(self, pools: Doubles, counts: ArrayLike) -> Doubles:
        """Of an answer that has not ended."""
        lines = np.stack([np.interp(np.asarray(counts), self.lengths, column) for column in self.by_length.T], 1)
        return (pools * lines[:, :-1]).sum(1) + lines[:, -1]

    def final_logit(self, pools: Doubles, last_token_logit: float) -> float:
        return float(self.at_end @ [*pools, last_token_logit, 1])

    def fault(self) -> str | None:
        if not (self.layers and self.poolings and set(self.poolings) <= set(get_args(Pooling)) and self.every > 0):
            return "its layers, poolings or every are not valid"
        pools, knots = len(self.poolings), self.lengths.size
        readings = pools + len(self._gated)
        tensors = {name: getattr(self, name) for name in ("weight", "bias", "lengths", "by_length", "at_end")}
        weight = (len(self.layers), *self.weight.shape[1:2], readings)
        return misfit(tensors, [weight, (readings,), (knots,), (knots, pools + 1), (pools + 2,)])

    @property
    def _gated(self) -> list[tuple[int, Pooling]]:
        return [(pool, pooling) for pool, pooling in enumerate(self.poolings) if pooling in GATED]

    @property
    def _remembers(self) -> NDArray[np.bool_]:
        return np.array([pooling != "last" for pooling in self.poolings])
