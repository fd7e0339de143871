"""One row of a request: its tokens, what it wants from the model, and what it has got."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from ...model.detokenizer import Detokenizer

# Layers are numbered as transformers' `hidden_states`. This one is the last layer before the final norm.
BEFORE_NORM = -1


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int = 0
    end_tokens: frozenset[int] = frozenset()
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    repetition_penalty: float = 1.0


@dataclass(frozen=True)
class Wanted:
    """States are kept for each of `layers` at each wanted position, and nowhere else."""

    layers: tuple[int, ...] = ()
    positions: frozenset[int] = frozenset()  # known up front
    final: bool = False  # the last token, wherever the answer ends
    text: bool = False  # the last token inside the answer's text
    logprobs_from: int | None = None  # the first position to score; at least 1
    top_logprobs: int = 0


@dataclass(frozen=True)
class TokenLogprob:
    logprob: float
    top: tuple[tuple[int, float], ...] = ()


@dataclass(eq=False)
class Sequence:
    tokens: list[int]
    sampling: Sampling = Sampling()
    wanted: Wanted = Wanted()
    seed: tuple[int, ...] | None = None
    answer: Detokenizer | None = None

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)
        self.states: dict[int, dict[int, NDArray[np.float32]]] = {}  # by position, then layer
        self.scores: list[TokenLogprob] = []  # from `wanted.logprobs_from` on
        self.finish_reason: Literal["eos_token", "stop_sequence", "length"] | None = None
        self.shown = 0  # generated tokens that another thread may read; the last one waits for `ended`
        self.ended = False
        self._missing = set(self.wanted.positions)

        # The scheduler's.
        self.num_computed_tokens = 0  # tokens whose keys and values are stored
        self.blocks: list[int] = []
        self.block_keys: list[bytes] = []
        self.ticket = 0

        if self.wanted.text:
            self._missing.add(self.prompt_length - 1)
        if self.sampling.max_new_tokens == 0:
            self._finish("length")

    @cached_property
    def random(self) -> np.random.Generator:
        return np.random.default_rng(self.seed)

    @property
    def text_position(self) -> int:
        """The last token known to lie wholly inside the answer's text, or else the last of the prompt."""
        return self.prompt_length - 1 + (self.answer.tokens_inside if self.answer else 0)

    @property
    def satisfied(self) -> bool:
        return self.finish_reason is not None and not self._missing and not self._unscored()

    def first_needed(self) -> int:
        """A prefix hit may skip only the positions before this one. The last token is always computed."""
        return min([len(self.tokens) - 1, *self._missing, *self._unscored()[:1]])

    def state_positions(self, start: int, end: int) -> list[int]:
        return sorted(position for position in self._missing if start <= position < end)

    def logit_positions(self, start: int, end: int) -> range:
        """Positions in a chunk whose logits score a known token or choose the next."""
        unscored, last = self._unscored(), len(self.tokens) - 1
        first = unscored.start if unscored else last
        return range(max(start, first), min(end, last if self.finish_reason else last + 1))

    def keep_state(self, position: int, by_layer: dict[int, NDArray[np.float32]]) -> None:
        self.states[position] = by_layer
        self._missing.discard(position)

    def append(self, token: int) -> None:
        self.tokens.append(token)
        generated = len(self.tokens) - self.prompt_length
        if token in self.sampling.end_tokens:
            self._finish("eos_token")
        elif self.answer and self.answer.push(token):
            self._finish("stop_sequence")
        elif generated == self.sampling.max_new_tokens:
            self._finish("length")
        else:
            self.shown = generated
        if self.wanted.text:
            self._follow_text()

    def _finish(self, reason: Literal["eos_token", "stop_sequence", "length"]) -> None:
        self.finish_reason = reason
        if self.answer:
            self.answer.close()
        if self.wanted.final:
            self._missing.add(len(self.tokens) - 1)

    def _follow_text(self) -> None:
        """A stop string can take tokens back, so each state is kept until a later token is safely inside the text."""
        last, text_position = len(self.tokens) - 1, self.text_position
        if self.finish_reason is None or text_position == last:
            self._missing.add(last)
        for position in [p for p in self.states if p < text_position and p not in self.wanted.positions]:
            del self.states[position]

    def _unscored(self) -> range:
        """Positions whose logits are still needed to score the known token after them."""
        if self.wanted.logprobs_from is None:
            return range(0)
        return range(self.wanted.logprobs_from + len(self.scores) - 1, len(self.tokens) - 1)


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
        return sorted({n for chunk in self.chunks if chunk.state_positions for n in chunk.sequence.wanted.layers})
