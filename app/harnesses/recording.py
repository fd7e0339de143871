"""What lm-eval would throw away, held until its scores are known."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from ..client.vectors import as_matrix
from ..core.errors import Conflict
from ..store.states import FLOAT, Origin
from ..store.writer import States


@dataclass(frozen=True)
class Answer:
    """A generated answer, or a scored continuation."""

    text: str
    n_tokens: int
    hit_cap: bool
    logprob: float  # of all its tokens
    greedy: bool
    slot: int  # where `Spool` has its states


class Spool:
    """States in a scratch file, so that memory does not grow with the number of samples."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._rows = 0
        self._shape = (0, 0)  # vectors per row, width
        self._layers: list[str] = []
        self.origin: Origin | None = None

    def add(self, reply: dict[str, Any]) -> range:
        """Takes a base64 reply with one row per input, and gives the rows' slots."""
        origin = Origin.model_validate(reply)
        if self.origin and (difference := self.origin.differs_from(origin)):
            raise Conflict(f"The server changed during the evaluation: {difference}")
        by_layer = reply.get("hidden_by_layer", {})
        columns = [reply["hidden"], reply["prompt_hidden"], *by_layer.values()]
        states = np.stack([as_matrix(column) for column in columns], axis=1)
        self._file.write(states.tobytes())
        self.origin, self._layers, self._shape = origin, list(by_layer), states.shape[1:]
        self._rows += len(states)
        return range(self._rows - len(states), self._rows)

    def states(self, slots: Sequence[int]) -> States:
        assert self.origin
        self._file.flush()
        states = np.memmap(self._file, FLOAT, "r", shape=(self._rows, *self._shape))[list(slots)]
        hidden, prompts, *others = states.swapaxes(0, 1)
        by_layer = {
            int(layer) % (self.origin.layer + 1): rows for layer, rows in zip(self._layers, others, strict=True)
        }
        return States(self.origin, by_layer | {self.origin.layer: hidden}, prompts)
