"""What a scheduler hands to a runner."""

from dataclasses import dataclass, field
from typing import Any

from .sequence import Sequence


@dataclass
class Chunk:
    """The tokens `start` to `end` of one sequence, computed in one step."""

    sequence: Sequence
    start: int
    end: int

    def __post_init__(self) -> None:
        self.state_positions = self.sequence.state_positions(self.start, self.end)
        self.logit_positions = self.sequence.logit_positions(self.start, self.end)


@dataclass
class Step:
    chunks: list[Chunk]
    # The stock runner's, from one step of a cohort to the next.
    memory: dict[str, Any] = field(default_factory=dict)

    @property
    def layers(self) -> list[int]:
        layers: set[int] = set()
        for sequence in (chunk.sequence for chunk in self.chunks if chunk.state_positions):
            layers.update(sequence.wanted.layers, sequence.span.projection if sequence.span else ())
        return sorted(layers)
