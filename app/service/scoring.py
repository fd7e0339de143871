"""A request's verifiers: what they want of the engine, and the scores that they make of its readings."""

import threading
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from ..answer.arrays import sigmoid
from ..api.options import Position
from ..api.reply import Score
from ..engine.protocol import ByLayer, Floats
from ..verifier.probes import Readout
from ..verifier.running import Doubles
from ..verifier.verifier import Verifier


@dataclass(frozen=True, eq=False)
class Seat:
    """A verifier in the engine's terms."""

    verifier: Verifier
    layer: int
    columns: slice  # of the readings, those of its running head


def seat_verifiers(
    verifiers: Mapping[str, Verifier], engine_layer: Callable[[str, int], int]
) -> tuple[dict[str, Seat], dict[int, Floats]]:
    """The seats by name, and one projection that holds all their running heads side by side."""
    seats: dict[str, Seat] = {}
    projection: dict[int, Floats] = {}
    end, total = 0, sum(each.running.bias.size for each in verifiers.values() if each.running)
    for name, verifier in verifiers.items():
        head = verifier.running
        columns = slice(end, end := end + (head.bias.size if head else 0))
        seats[name] = Seat(verifier, engine_layer(name, verifier.layer), columns)
        for layer, matrix in zip(head.layers, head.weight, strict=True) if head else ():
            # Column by column, since each reading is then a dot product over adjacent values.
            blank = np.zeros((len(matrix), total), np.float32, "F")
            projection.setdefault(engine_layer(name, layer), blank)[:, columns] = matrix
    return seats, projection


class RowScores:
    """One verifier on one row. The engine's thread only queues readings; whoever wants a score folds them in."""

    def __init__(self, seat: Seat) -> None:
        self.seat = seat
        self.heard = 0  # tokens
        self._waiting: deque[Floats] = deque()
        self._lock = threading.Lock()
        self._sums: Doubles | None = None
        self._pools = np.zeros(0)
        self._scores: list[float] = []

    def hear(self, readings: Floats) -> None:
        self._waiting.append(readings)
        self.heard += len(readings)

    def running(self) -> list[float]:
        """After each token so far, as if the answer went on."""
        with self._lock:
            if (head := self.seat.verifier.running) and self._waiting:
                readings = np.concatenate([self._waiting.popleft() for _ in range(len(self._waiting))])
                counts = len(self._scores) + 1 + np.arange(len(readings))
                pools, self._sums = head.pool(readings[:, self.seat.columns], counts, self._sums)
                self._pools = pools[-1]
                self._scores += sigmoid(head.logits(pools, counts)).tolist()
            return self._scores

    def final(self, states_at: Callable[[Position], ByLayer], finished: bool) -> Score:
        """Of a row that has ended. One that was cut off has a score only from a running head."""
        verifier, running = self.seat.verifier, self.running()
        if not finished:
            return running[-1] if running else None
        head, state = verifier.head, states_at(verifier.position)[self.seat.layer]
        if isinstance(head, Readout):
            return head.named(head.outputs(state))
        logit = float(head.logits(state[None])[0])
        return float(sigmoid(verifier.running.final_logit(self._pools, logit) if verifier.running else logit))
