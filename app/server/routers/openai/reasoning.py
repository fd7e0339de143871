"""Tells a model's reasoning from its answer, in a whole text or as it streams."""

from collections.abc import Mapping

from ....model.responses import USUAL_MARKERS, awaited_marker


class ReasoningSplitter:
    """Reasoning runs from a marker that ends the prompt, or starts the text, to its closing marker or the text's end.

    Only the markers, the blank before the first and the line breaks after the second are dropped.
    """

    def __init__(self, prompt_end: str, markers: Mapping[str, str] = USUAL_MARKERS) -> None:
        self._markers = markers
        self._closing = awaited_marker(prompt_end, markers)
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
