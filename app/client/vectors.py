"""The vectors of a `/predict` reply, whichever way they came."""

import base64
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray


def as_matrix(rows: Sequence[Any]) -> NDArray[np.float32]:
    """Each row is a list, base64 or an array."""
    vectors = [np.frombuffer(base64.b64decode(row), "<f4") if isinstance(row, str) else row for row in rows]
    return np.array(vectors, np.float32) if vectors else np.empty((0, 0), np.float32)
