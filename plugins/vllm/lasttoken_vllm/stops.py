"""Finds stop strings at the very token at which lasttoken's own detokenizer does."""

from collections.abc import Callable, Sequence

Decode = Callable[[list[int]], str]

CHARACTER_BYTES = 4
_BROKEN = "\ufffd"


class StopFinder:
    """Holds only the end of the text that may be the start of a stop string."""

    def __init__(self, decode: Decode, prompt: Sequence[int], stop: Sequence[str]) -> None:
        self._decode = decode
        self._stop = stop
        self._open_end = ""
        self._pending: list[int] = []  # tokens that do not end on a whole character yet
        self._pending_seen = 0  # their characters that are already counted
        tails = (list(prompt[-size:]) for size in range(1, CHARACTER_BYTES + 1))
        self._context = next((tail for tail in tails if _BROKEN not in decode(tail)), [])

    @property
    def in_doubt(self) -> bool:
        """Whether a stop string has taken the last token back, or still might."""
        return bool(self._open_end or self._pending)

    def push(self, token: int) -> bool:
        """True if this token completes a stop string."""
        self._pending.append(token)
        decoded = self._decode(self._context + self._pending)[len(self._decode(self._context)) :]
        whole = decoded.rstrip(_BROKEN)
        old, text = len(self._open_end), self._open_end + whole[self._pending_seen :]
        self._pending_seen = len(whole)
        if whole and whole == decoded:
            self._context, self._pending, self._pending_seen = self._pending, [], 0
        found = any(text.find(stop, max(0, old + 1 - len(stop))) >= 0 for stop in self._stop)
        ends = (text[start:] for start in range(len(text)))
        self._open_end = text if found else next(filter(self._opens_a_stop, ends), "")
        return found

    def _opens_a_stop(self, end: str) -> bool:
        return any(stop.startswith(end) for stop in self._stop)
