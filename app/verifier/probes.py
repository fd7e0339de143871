"""Linear heads for classes and numbers, and heads that users fitted elsewhere."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..answer.arrays import sigmoid
from ..core.errors import InvalidInput, one_line
from .heads import Floats, Head, misfit
from .running import Pooling, RunningHead

_CHECKED_ROWS, _TOLERANCE = 64, 1e-3


@dataclass(frozen=True, eq=False)
class Readout:
    """A probability for each class or, with no classes, a number."""

    mean: Floats  # [width]
    scale: Floats  # [width]
    weight: Floats  # [width, outputs]
    bias: Floats  # [outputs]
    classes: list[str] | None = None

    def standardised(self, states: ArrayLike) -> Floats:
        return (np.asarray(states, np.float32) - self.mean) / self.scale

    def outputs(self, states: ArrayLike) -> NDArray[np.float64]:
        linear = self.standardised(states).astype(np.float64) @ self.weight + self.bias
        if self.classes is None:
            return linear[..., 0]
        return np.exp(linear - np.logaddexp.reduce(linear, -1, keepdims=True))

    def named(self, outputs: NDArray[np.float64]) -> float | dict[str, float]:
        """One row's, as a reply holds them."""
        return float(outputs) if self.classes is None else dict(zip(self.classes, outputs.tolist(), strict=True))

    def fault(self) -> str | None:
        width, count = self.mean.size, 1 if self.classes is None else len(set(self.classes))
        tensors = {name: value for name, value in vars(self).items() if name != "classes"}
        return misfit(tensors, [(width,), (width,), (width, count), (count,)])


def linear_head(weight: ArrayLike, bias: ArrayLike, classes: ArrayLike | None, regression: bool) -> Head | Readout:
    """`weight` is `[width]` or `[outputs, width]`, as in scikit-learn and torch."""
    try:
        matrix, offsets = np.atleast_2d(np.asarray(weight, np.float32)), np.asarray(bias, np.float32).ravel()
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidInput(f"weight and bias must be arrays of numbers: {one_line(error)}") from None
    if matrix.ndim > 2 or len(offsets) not in (1, len(matrix)):
        raise InvalidInput(f"weight {matrix.shape} and bias {offsets.shape} are not [outputs, width] and [outputs]")
    outputs, width = matrix.shape
    if regression and (outputs > 1 or classes is not None):
        raise InvalidInput(f"A regression has one row of weights and no classes, and weight is {matrix.shape}")
    unscaled = np.zeros(width, np.float32), np.ones(width, np.float32)
    head: Head | Readout
    if regression:
        head = Readout(*unscaled, matrix.T, offsets)
    elif outputs == 1 and classes is None:
        no_units = np.zeros((width, 0), np.float32), np.zeros(0, np.float32), np.zeros(0, np.float32)
        head = Head(*unscaled, matrix[0], *no_units, offsets)
    else:
        names = list(map(str, range(outputs) if classes is None else np.ravel(classes)))
        if len(set(names)) != outputs or outputs < 2:
            raise InvalidInput(f"classes needs a different name for each of 2 or more rows of weight {matrix.shape}")
        head = Readout(*unscaled, matrix.T, np.broadcast_to(offsets, outputs).copy(), names)
    if fault := head.fault():
        raise InvalidInput(f"The probe's {fault}")
    return head


def running_copy(head: Head | Readout, layer: int, position: str) -> RunningHead:
    """The probe on each token in turn, or on their mean so far."""
    if isinstance(head, Readout) or position not in ("final", "mean"):
        raise InvalidInput("running needs a probe for right and wrong, on the position final, all or mean")
    pooling: Pooling = "mean" if position == "mean" else "last"
    lengths, by_length, at_end = (np.array(each, np.float32) for each in ([1], [[1, 0]], [0, 1, 0]))
    return RunningHead(head.weight[None, :, None], head.bias, lengths, by_length, at_end, [layer], [pooling])


def linear_parts(estimator: Any) -> dict[str, Any]:
    """The arguments of `linear_head`, found from what the estimator gives for the origin and for each axis.

    That folds in any scaler or PCA before it. Random states then show whether it really is that linear function.
    """
    name, classes = type(estimator).__name__, getattr(estimator, "classes_", None)
    if not (width := getattr(estimator, "n_features_in_", None)):
        raise InvalidInput(f"This {name} is not a scikit-learn estimator that was fitted on states")
    not_linear = InvalidInput(
        f"This {name} is not a linear model, or its probabilities are no sigmoid or softmax of one. "
        "LogisticRegression and Ridge are, also behind a scaler or PCA"
    )
    if not (linear := getattr(estimator, "predict" if classes is None else "decision_function", None)):
        raise not_linear
    bias, *axes = np.reshape(linear(np.eye(width + 1, width, -1)), (width + 1, -1))
    weight = (np.array(axes) - bias).T
    random = np.random.default_rng(0)
    states = random.normal(size=(_CHECKED_ROWS, width)) * np.geomspace(0.01, 100, _CHECKED_ROWS)[:, None]
    expected = states @ weight.T + bias
    found = np.reshape(linear(states), expected.shape)
    if (np.abs(found - expected).max(1) > _TOLERANCE * (1 + np.abs(expected).max(1))).any():
        raise not_linear
    binary = classes is not None and len(weight) == 1
    if hasattr(estimator, "predict_proba"):
        # Moved to where no class is certain, since there every way to make probabilities would agree.
        states += (random.normal(size=expected.shape) - expected) @ np.linalg.pinv(weight.T, 1e-6)
        logits, given = states @ weight.T + bias, estimator.predict_proba(states)
        softmax = np.exp(logits - np.logaddexp.reduce(logits, 1, keepdims=True))
        if np.abs(given[:, 1:] - sigmoid(logits) if binary else given - softmax).max() > _TOLERANCE:
            raise not_linear
    return {"weight": weight, "bias": bias, "classes": None if binary else classes, "regression": classes is None}
