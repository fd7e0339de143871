"""An answer's text, built token by token."""

from bisect import bisect_right
from collections.abc import Callable, Sequence

_BROKEN = "\ufffd"
_CHARACTER_BYTES = 4
_MOST_PENDING = 32


class Detokenizer:
    """Finds stop strings, and holds back text that may yet turn out to be one, or part of a character.

    A token's text depends on its neighbours, so each is decoded behind the tokens before it.
    """

    def __init__(
        self, decode: Callable[[list[int]], str], prompt: Sequence[int], stop: Sequence[str] = (), min_tokens: int = 0
    ) -> None:
        self.text = ""
        self.released = 0  # how much of `text` can no longer change
        self._decode = decode
        self._stop = stop
        self._min_tokens = min_tokens  # a stop string that so few tokens complete is plain text
        self._stopped = False
        self._settled = 0  # the length of `text` before the pending tokens
        self._token_ends: list[int] = []
        self._pending: list[int] = []
        tails = (list(prompt[-size:]) for size in range(1, _CHARACTER_BYTES + 1))
        self._behind = next((tail for tail in tails if _BROKEN not in decode(tail)), [])

    @property
    def tokens_inside(self) -> int:
        """How many tokens lie wholly inside the released text."""
        return bisect_right(self._token_ends, self.released)

    def push(self, token: int) -> bool:
        """True if this token completed a stop string."""
        self._pending.append(token)
        new, before = self._pending_text(), len(self.text)
        self.text = self.text[: self._settled] + new.rstrip(_BROKEN)
        incomplete = new.endswith(_BROKEN)
        self._token_ends.append(len(self.text) + incomplete)
        if new and not incomplete:
            self._behind, self._pending, self._settled = self._pending, [], len(self.text)
        elif len(self._pending) > _MOST_PENDING:
            self._settle_all_but_the_end(new)

        stops = self._stop if len(self._token_ends) > self._min_tokens else ()
        starts = (self.text.find(stop, max(self.released, before + 1 - len(stop))) for stop in stops)
        if found := [start for start in starts if start >= 0]:
            self.text, self._stopped = self.text[: min(found)], True
        while self.released < len(self.text) and not self._may_stop(self.text[self.released :]):
            self.released += 1
        return self._stopped

    def spell(self, token: int, last: bool) -> str:
        """What this token adds to the released text."""
        shown = self.released
        self.push(token)
        if last:
            self.close()
        return self.text[shown : self.released]

    def close(self) -> None:
        """Release what was held back."""
        if self._pending and not self._stopped:
            self.text = self.text[: self._settled] + self._pending_text()
        self.released = len(self.text)

    def _settle_all_but_the_end(self, new: str) -> None:
        """Or a run of bytes that never ends in a whole character would be decoded again for each token."""
        tail = self._pending[-_CHARACTER_BYTES:]
        if new.endswith(rest := self._decode(tail)):
            settled = self.text[: self._settled] + new.removesuffix(rest)
            self._behind, self._pending, self._settled = [], tail, len(settled)
            self.text = settled + rest.rstrip(_BROKEN)

    def _may_stop(self, tail: str) -> bool:
        return any(stop.startswith(tail) for stop in self._stop)

    def _pending_text(self) -> str:
        return self._decode(self._behind + self._pending)[len(self._decode(self._behind)) :]
