"""Reads a run of tokens as it is computed, in memory that does not grow with it."""

import numpy as np
from numpy.typing import NDArray

from ..protocol import ByLayer, Span


class SpanReader:
    """Each token is read once, though preemption computes it again. A copy goes on by itself."""

    def __init__(self, span: Span, layers: tuple[int, ...]) -> None:
        self._span = span
        self._summed = layers if span.mean else ()
        self._sums: dict[int, NDArray[np.float64]] = {}
        self.projection = span.projection
        self.next = span.start

    def keeps(self, position: int) -> bool:
        return self.keeps_last(position) and (position - self._span.start + 1) % self._span.every == 0

    def keeps_last(self, position: int) -> bool:
        return self._span.every > 0 and position >= self._span.start

    def read(self, states: ByLayer, rows: slice) -> None:
        self.next += rows.stop - rows.start
        self._sums = {n: states[n][rows].sum(0, np.float64) + self._sums.get(n, 0) for n in self._summed}

    def mean(self) -> ByLayer | None:
        count = self.next - self._span.start
        return {layer: (total / count).astype(np.float32) for layer, total in self._sums.items()} or None
