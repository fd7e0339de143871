"""Reads a run of tokens as it is computed, in memory that does not grow with it."""

import base64
from functools import lru_cache

import numpy as np

from .schemas import Span


def encoded(values: np.ndarray) -> str:
    return base64.b64encode(values.astype("<f4").tobytes()).decode()


@lru_cache(64)  # the rows of a request share their matrices
def _matrix(text: str, width: int) -> np.ndarray:
    return np.frombuffer(base64.b64decode(text), "<f4").reshape(width, -1)


class SpanReader:
    """Each token is read once, though preemption computes it again."""

    def __init__(self, span: Span, layers: list[int], width: int) -> None:
        self._span, self._summed = span, layers if span.mean else []
        self._matrices = {layer: _matrix(text, width) for layer, text in span.projection.items()}
        if len({matrix.shape for matrix in self._matrices.values()}) > 1:
            raise ValueError("the matrices of a projection differ in shape")
        self._sums = np.zeros((len(self._summed), width))
        self._readings: list[np.ndarray] = []
        self.next = span.start

    def keeps(self, position: int, last: bool) -> bool:
        span = self._span
        return span.every > 0 and position >= span.start and (last or (position - span.start + 1) % span.every == 0)

    def read(self, states: dict[int, np.ndarray], rows: slice) -> None:
        self.next += rows.stop - rows.start
        for total, layer in zip(self._sums, self._summed, strict=True):
            total += states[layer][rows].sum(0, np.float64)
        if self._matrices:  # einsum, since BLAS would wake threads of its own
            self._readings.append(sum(np.einsum("tw,wk->tk", states[n][rows], m) for n, m in self._matrices.items()))

    def take_readings(self) -> str | None:
        readings, self._readings = self._readings, []
        return encoded(np.concatenate(readings)) if readings else None

    def summary(self) -> dict[str, int | str]:
        count = self.next - self._span.start
        return {"spanned": count} | ({"mean": encoded(self._sums / count)} if count and self._summed else {})
