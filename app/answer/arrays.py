"""The one alias for a numpy array of any kind, and the one sigmoid."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[Any]


def sigmoid(logits: ArrayLike) -> NDArray[np.float64]:
    return np.exp(-np.logaddexp(0, -np.asarray(logits, np.float64)))
