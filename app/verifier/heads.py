"""The functions of a state that a verifier is made of."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float32]


def misfit(tensors: Mapping[str, Floats], shapes: Sequence[tuple[int, ...]]) -> str | None:
    for (name, tensor), shape in zip(tensors.items(), shapes, strict=True):
        if tensor.shape != shape:
            return f"{name} has the shape {tensor.shape}, and not {shape}"
        if not np.isfinite(tensor).all():
            return f"{name} is not finite"
    return None


@dataclass(frozen=True, eq=False)
class Head:
    """Standardises a raw state, then adds a linear term to a ReLU layer's. A linear head has no hidden units."""

    mean: Floats  # [width]
    scale: Floats  # [width]
    weight: Floats  # [width]
    hidden_weight: Floats  # [width, units]
    hidden_bias: Floats  # [units]
    output_weight: Floats  # [units]
    bias: Floats  # [1]

    def standardised(self, states: ArrayLike) -> Floats:
        return (np.asarray(states, np.float32) - self.mean) / self.scale

    def logits(self, states: ArrayLike) -> Floats:
        standard = self.standardised(states)
        hidden = np.maximum(standard @ self.hidden_weight + self.hidden_bias, 0)
        return standard @ self.weight + hidden @ self.output_weight + self.bias

    def fault(self) -> str | None:
        width, units = self.mean.size, self.hidden_bias.size
        shapes = [(width,), (width,), (width,), (width, units), (units,), (units,), (1,)]
        return misfit(vars(self), shapes) or (None if (self.scale > 0).all() else "scale is not positive")


@dataclass(frozen=True, eq=False)
class Familiarity:
    """A Mahalanobis distance from the training states: in their leading components, and in all the rest as one."""

    components: Floats  # [width, k], orthonormal
    variances: Floats  # [k + 1]: along each component, then per remaining dimension
    limit: Floats  # [1]: a state that lies further out is unfamiliar

    def distances(self, standard: Floats) -> Floats:
        along = np.square(standard @ self.components)
        rest = np.square(standard).sum(-1) - along.sum(-1)
        return along @ (1 / self.variances[:-1]) + rest / self.variances[-1]

    def fault(self) -> str | None:
        return misfit(vars(self), [self.components.shape, (self.components.shape[-1] + 1,), (1,)])


@dataclass(frozen=True, eq=False)
class LayersHead:
    """One linear head over the raw states of several layers."""

    weight: Floats  # [layers, width]
    bias: Floats  # [1]
    layers: list[int]

    def logits(self, states: Mapping[int, ArrayLike]) -> Floats:
        each = zip(self.layers, self.weight, strict=True)
        return sum((np.asarray(states[layer], np.float32) @ weight for layer, weight in each), self.bias)

    def fault(self) -> str | None:
        return misfit({"weight": self.weight, "bias": self.bias}, [(len(self.layers), self.weight.shape[-1]), (1,)])
