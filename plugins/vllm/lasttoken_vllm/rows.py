"""Follows one row through the steps: where it ends, and which of its states to keep. It touches no tensor."""

from collections import deque
from collections.abc import Sequence
from typing import Any

from .schemas import Wanted
from .spans import SpanReader
from .stops import CHARACTER_BYTES, Decode, StopFinder


class Row:
    def __init__(self, wanted: Wanted, prompt: Sequence[int], decode: Decode, width: int) -> None:
        self.wanted, self.layers_read = wanted, wanted.layers_read
        self.prompt_length = len(prompt)
        self.final = len(prompt) - 1 + wanted.max_new_tokens  # its last token's position, until it ends sooner
        self.answer: list[int] = []
        self.states: dict[int, str] = {}  # by position
        self.span = wanted.span and SpanReader(wanted.span, wanted.layers, width)
        self._positions, self._end_tokens = frozenset(wanted.positions), frozenset(wanted.end_tokens)
        self._stops = StopFinder(decode, prompt, wanted.stop) if wanted.stop else None
        self._text_ends: deque[int] = deque()  # positions that may turn out to be the text's last
        self._most_text_ends = CHARACTER_BYTES * (1 + max(map(len, wanted.stop), default=0))
        self._to_prune = self._pruned = False

    def candidates(self, start: int, end: int) -> list[int]:
        """The positions of a chunk whose states may be used. Which are depends on a token that is not yet drawn."""
        chunk = range(start, end)
        tail = max(start, min(self.span.next if self.span else end, end - (end >= self.prompt_length)))
        named = sorted(self._positions.intersection(chunk[: tail - start])) if self._positions else []
        return [*named, *chunk[tail - start :]]

    def prune(self) -> None:
        """It ends at its newest token, when that is fed."""
        self._to_prune = bool(self.answer)

    def keeps(self, position: int, drawn: int | None) -> bool:
        """Takes in a computed position, and the token drawn from it. After a preemption, positions come again."""
        is_newest = drawn is not None and position == self.prompt_length - 1 + len(self.answer)
        if is_newest and self._to_prune and position < self.final:
            self.final, self._pruned = position, True
        if position == self.final:
            return self.wanted.final or self.wanted.text or self._is_asked(position)
        may_end_text = is_newest and self._append(drawn, position)
        return may_end_text or self._is_asked(position)

    def news(self, drawn_at: int, ends_sooner: bool) -> dict[str, Any]:
        """What goes out with the token that was drawn at this position."""
        news: dict[str, Any] = {"length": len(self.answer)} if ends_sooner else {}
        if self.span and (readings := self.span.take_readings()):
            news["readings"] = self.wanted.name, readings
        if drawn_at == self.final:
            end = {"tokens": self.answer, "states": self.states, "pruned": self._pruned}
            news["end"] = end | (self.span.summary() if self.span else {})
        return news

    def _is_asked(self, position: int) -> bool:
        return position in self._positions or bool(self.span and self.span.keeps(position, position == self.final))

    def _append(self, token: int, drawn_at: int) -> bool:
        self.answer.append(token)
        if token in self._end_tokens:
            self.final = drawn_at + 1
            return self.wanted.text
        if self._stops is None:
            return False
        if self._stops.push(token) and len(self.answer) > self.wanted.min_tokens:
            self.final = drawn_at + 1
        in_doubt = self._stops.in_doubt
        while len(self._text_ends) > (self._most_text_ends if in_doubt else 0):
            del self.states[self._text_ends.popleft()]
        if in_doubt and self.wanted.text and not self._is_asked(drawn_at):
            self._text_ends.append(drawn_at)
            return True
        return False
