"""Tells a model's reasoning from its answer, in a whole text or as it streams."""

from collections.abc import Iterable, Mapping
from typing import Any

import regex

PROMPT_END_TOKENS = 16  # more than any reasoning marker and the blank after it take
_TRAINED = {"<think>": "</think>", "[THINK]": "[/THINK]", "<seed:think>": "</seed:think>"}
# These hold no answer either. An application that asks for them also looks for them, so a chat's content keeps them.
_ASKED_FOR = {
    "<thinking>": "</thinking>",
    "<reasoning>": "</reasoning>",
    "<|channel|>analysis": "<|channel|>final<|message|>",
}


class Markers:
    """The usual marks around reasoning, and a model's own: the reasoning fields of its `response_template`."""

    def __init__(self, declared: Iterable[Mapping[str, Any]] = ()) -> None:
        fields = [field for field in declared if _pattern(field, "open") and _pattern(field, "close")]
        own = {
            opening: closing
            for field in fields
            for opening in _words(field, "open")
            for closing in _words(field, "close")[:1]
        }
        self.literal = _TRAINED | own
        fields += [{"open": opening, "close": closing} for opening, closing in (_TRAINED | _ASKED_FOR).items()]
        self._pairs = [
            (regex.compile(rf"(?:{_pattern(field, 'open')})\s*\Z"), regex.compile(_pattern(field, "close")))
            for field in fields
        ]
        self._any = regex.compile(
            "|".join(
                f"(?P<{side}_{at}>{_pattern(field, side)})"
                for side in ("open", "close")
                for at, field in enumerate(fields)
            )
        )

    def awaited(self, prompt_end: str) -> str | None:
        """The closing marker, where a prompt ends by opening the model's reasoning."""
        end = prompt_end.rstrip()
        return next((closing for opening, closing in self.literal.items() if end.endswith(opening)), None)

    def answer_start(self, prompt_end: str, text: str, prefill: str = "") -> int:
        """How many characters of `text` come before its answer: all, if its reasoning is never closed.

        `prefill` is the start of the reply, where the caller wrote it. It follows `prompt_end`.
        """
        text, start = prefill + text, 0
        closing = next((closing for opening, closing in self._pairs if opening.search(prompt_end)), None)
        while (found := (closing or self._any).search(text, start)) and found.end() > start:
            side, _, at = ("" if closing else str(found.lastgroup)).partition("_")
            # A closing marker alone shows that a prompt which is not known had opened the reasoning.
            start, closing = found.end(), self._pairs[int(at)][1] if side == "open" else None
        return max(0, (len(text) if closing else start) - len(prefill))


def _words(field: Mapping[str, Any], side: str) -> list[str]:
    given = field.get(side) or []
    return [word.strip() or word for word in ([given] if isinstance(given, str) else given)]


def _pattern(field: Mapping[str, Any], side: str) -> str:
    return field.get(f"{side}_pattern") or "|".join(map(regex.escape, _words(field, side)))


USUAL_MARKERS = Markers()


def answer_of(text: str, start: int = 0) -> str:
    """What is graded, voted on and served. `start` is `Markers.answer_start`, where the model and prompt are known."""
    rest = text[start:]
    return rest[USUAL_MARKERS.answer_start("", rest) :].strip()


class ReasoningSplitter:
    """Sorts a stream's text, which cannot be taken back once sent. So only reasoning that comes first is known.

    Only the markers, the blank before the first and the line breaks after the second are dropped.
    """

    def __init__(self, prompt_end: str, markers: Markers = USUAL_MARKERS) -> None:
        self._markers = markers.literal
        self._closing = markers.awaited(prompt_end)
        self._at_start = self._closing is None
        self._just_closed = False
        self._held = ""

    def feed(self, text: str, last: bool) -> tuple[str, str]:
        """The reasoning and the answer that `text` adds. What may be part of a marker waits for the next call."""
        text, self._held = self._held + text, ""
        if self._at_start:
            start = text.lstrip()
            if opening := next((mark for mark in self._markers if start.startswith(mark)), None):
                text, self._closing = start.removeprefix(opening), self._markers[opening]
            elif not last and any(mark.startswith(start) for mark in self._markers):
                self._held = text
                return "", ""
            self._at_start = False
        reasoning = ""
        if closing := self._closing:
            reasoning, closed, text = text.partition(closing)
            if closed:
                self._closing, self._just_closed = None, True
            elif not last:
                prefixes = (closing[:size] for size in range(len(closing) - 1, -1, -1))
                self._held = next(filter(reasoning.endswith, prefixes))
                reasoning = reasoning.removesuffix(self._held)
        if self._just_closed:
            text = text.lstrip("\n")
            self._just_closed = not text
        return reasoning, text
