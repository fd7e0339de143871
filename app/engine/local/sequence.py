"""One row of a request: its tokens, what it wants from the model, and what it has got."""

from collections.abc import Callable
from copy import copy
from functools import cached_property

import numpy as np

from ...model.detokenizer import Detokenizer
from ..protocol import ByLayer, EndReason, NewToken, Prompt, RowEnd, TokenLogprob
from .spans import SpanReader

Decode = Callable[[list[int]], str]


class Sequence:
    """The first answer to a prompt computes it for all, and the others fork from it."""

    def __init__(self, prompt: Prompt, row: int = 0, forks: int = 0, decode: Decode | None = None) -> None:
        self.prompt, self.sampling, self.wanted, self._seed = prompt.tokens, prompt.sampling, prompt.wanted, prompt.seed
        self.row = self._first_row = row
        self.forks = forks  # rows that will start from this one
        self._decode = decode if self.sampling.max_new_tokens else None
        self.output: list[int] = []
        self.num_tokens = len(self.prompt)
        self.finish_reason: EndReason | None = None

        self.prompt_logprobs: list[TokenLogprob] = []
        self.span = SpanReader(self.wanted.span, self.wanted.layers) if self.wanted.span else None
        self._states: dict[int, ByLayer] = {}  # by position
        self._missing = set(self.wanted.positions)

        # The scheduler's.
        self.num_computed_tokens = 0  # those that the stores hold
        self.counted_tokens = 0  # the most that they ever held
        self.block_keys: list[bytes] = []
        self.ticket = 0  # the lower, the older

        if self.wanted.text:
            self._missing.add(len(self.prompt) - 1)
        if self.sampling.max_new_tokens == 0:
            self._finish("length")

    def fork(self) -> list["Sequence"]:
        """The other answers, with all that the prompt has given. Call it before the first token is drawn."""
        count, self.forks = self.forks, 0
        twins = [copy(self) for _ in range(count)]
        for row, twin in enumerate(twins, self.row + 1):
            twin.row, twin.output, twin.block_keys = row, [], list(self.block_keys)
            twin.num_computed_tokens = twin.counted_tokens = 0
            twin._states, twin._missing, twin.span = dict(self._states), set(self._missing), copy(self.span)
        return twins

    @cached_property
    def random(self) -> np.random.Generator | None:
        return None if self._seed is None else np.random.default_rng((self.row - self._first_row, self._seed))

    @cached_property
    def _answer(self) -> Detokenizer | None:
        stop, min_tokens = self.sampling.stop, self.sampling.min_tokens
        return Detokenizer(self._decode, self.prompt, stop, min_tokens) if self._decode else None

    def tokens(self, start: int, end: int) -> list[int]:
        length = len(self.prompt)
        return [*self.prompt[start:end], *self.output[max(0, start - length) : max(0, end - length)]]

    @property
    def satisfied(self) -> bool:
        return self.finish_reason is not None and self._first_unread() == self.num_tokens

    def first_needed(self) -> int:
        """A prefix hit may skip only the positions before this one. The last token is always computed."""
        return min(self.num_tokens - 1, self._first_unread())

    def state_positions(self, start: int, end: int) -> list[int]:
        spanned = range(max(start, self.span.next), end) if self.span else ()
        return sorted({position for position in self._missing if start <= position < end}.union(spanned))

    def logit_positions(self, start: int, end: int) -> range:
        """Positions in a chunk whose logits score a token of the prompt, or choose the next."""
        unscored, last = self._unscored(), self.num_tokens - 1
        first = unscored.start if unscored else last
        return range(max(start, first), min(end, last if self.finish_reason else last + 1))

    def keeps(self, position: int) -> bool:
        return position in self._missing or bool(self.span and self.span.keeps(position))

    def keep_state(self, position: int, by_layer: ByLayer) -> None:
        self._states[position] = by_layer
        self._missing.discard(position)

    def append(self, token: int, logprob: TokenLogprob | None = None) -> NewToken:
        self.output.append(token)
        self.num_tokens += 1
        answer = self._answer
        shown = answer.released if answer else 0
        if token in self.sampling.end_tokens:
            self._finish("eos_token")
        elif answer and answer.push(token):
            self._finish("stop_sequence")
        elif len(self.output) == self.sampling.max_new_tokens:
            self._finish("length")
        elif self.wanted.text:
            self._follow_text()
        text = answer.text[shown : answer.released] if answer else ""
        return NewToken(self.row, token, text, logprob, self.finish_reason is not None)

    def prune(self) -> None:
        if self.output and self.finish_reason is None:
            self._finish("pruned")

    def end(self) -> RowEnd:
        assert self.finish_reason
        text, mean = self._answer.text if self._answer else "", self.span.mean() if self.span else None
        return RowEnd(self.row, self.finish_reason, text, self._text_position, self._states, mean, self.prompt_logprobs)

    @property
    def _text_position(self) -> int:
        return len(self.prompt) - 1 + (self._answer.tokens_inside if self._answer else 0)

    def _finish(self, reason: EndReason) -> None:
        self.finish_reason = reason
        if self._decode and self._answer:
            self._answer.close()
        if self.wanted.final or (self.span and self.span.keeps_last(self.num_tokens - 1)):
            self._missing.add(self.num_tokens - 1)
        if self.wanted.text:
            self._follow_text()

    def _follow_text(self) -> None:
        """A stop string can take tokens back, so each state is kept until a later token is safely inside the text."""
        last, text_position = self.num_tokens - 1, self._text_position
        if self.finish_reason is None or text_position == last:
            self._missing.add(last)
        for position in [p for p in self._states if p < text_position and p not in self.wanted.positions]:
            if not (self.span and self.span.keeps(position)):
                del self._states[position]

    def _first_unread(self) -> int:
        """The first position whose state or logits are still needed."""
        return min([self.span.next if self.span else self.num_tokens, *self._missing, *self._unscored()[:1]])

    def _unscored(self) -> range:
        """Positions whose logits are still needed to score the prompt's next token."""
        if self.wanted.logprobs_from is None:
            return range(0)
        return range(self.wanted.logprobs_from + len(self.prompt_logprobs) - 1, len(self.prompt) - 1)
