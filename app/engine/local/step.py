"""What the scheduler hands to a runner."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from .sequence import Sequence

BLOCK_TOKENS = 16

# By target, its source, or None for zeros. Every source is read before any target is written.
Copies = Mapping[int, int | None]


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


@dataclass
class Chunk:
    """The tokens `start` to `end` of one sequence, computed in one step."""

    sequence: Sequence
    start: int
    end: int
    blocks: list[int]  # of the KV store
    slot: int = 0  # of the recurrent states
    bulk: bool = False
    draft: list[int] = field(default_factory=list)  # its last tokens, if they are only guesses

    def __post_init__(self) -> None:
        self.state_positions = self.sequence.state_positions(self.start, self.end)
        self.logit_positions = self.sequence.logit_positions(self.start, self.end)
        if self.draft:  # the answer may end at any of them
            self.logit_positions = range(self.start, self.end)
            self.state_positions = list(self.logit_positions)

    @property
    def tokens(self) -> list[int]:
        return self.sequence.tokens(self.start, self.end) + self.draft


@dataclass
class Step:
    chunks: list[Chunk]
    # Made before anything is computed.
    block_copies: Copies = field(default_factory=dict)
    slot_copies: Copies = field(default_factory=dict)

    @property
    def tokens(self) -> int:
        return sum(chunk.end - chunk.start for chunk in self.chunks)

    @property
    def layers(self) -> list[int]:
        layers: set[int] = set()
        for sequence in (chunk.sequence for chunk in self.chunks if chunk.state_positions):
            layers.update(sequence.wanted.layers, sequence.span.projection if sequence.span else ())
        return sorted(layers)

    def state_places(self) -> Iterator[tuple[Sequence, int]]:
        return ((chunk.sequence, position) for chunk in self.chunks for position in chunk.state_positions)

    def logit_places(self) -> Iterator[tuple[Sequence, int]]:
        return ((chunk.sequence, position) for chunk in self.chunks for position in chunk.logit_positions)
