"""Grading by a function of the user's."""

import inspect
from collections.abc import Callable
from typing import Any

from ..core.errors import InvalidInput
from .labels import Attempt, Label
from .matching import ByMatching

GradingFunction = Callable[..., Any]
"""`function(answer, references)`, and `row=` if it takes that: true, false, or None where it cannot tell."""


def function_name(function: GradingFunction) -> str:
    return getattr(function, "__qualname__", type(function).__name__)


class ByFunction(ByMatching):
    """A server cannot run the function, so it votes by words."""

    needs_references = False

    def __init__(self, function: GradingFunction) -> None:
        super().__init__("contains")
        self._function, self._takes_row = function, "row" in inspect.signature(function).parameters

    def read(self, reference: str) -> str:
        return reference

    def _label(self, attempt: Attempt) -> Label:
        row = {"row": attempt.row()} if self._takes_row else {}
        try:
            verdict = self._function(attempt.answer, list(attempt.references or ()), **row)
        except Exception as error:
            where = f"the id {name}" if (name := attempt.row().get("id")) is not None else f"{attempt.answer!r:.80}"
            error.add_note(f"The grading function was called as function(answer, references) for {where}")
            raise
        if verdict is not None and verdict not in (0, 1):
            raise InvalidInput(f"the grading function must return true, false or None, and gave {verdict!r:.80}")
        value = None if verdict is None else 1 if verdict else 0
        return Label(value, "rule", f"{function_name(self._function)} gave {verdict!r:.20}")  # type: ignore[arg-type]
