"""What a grader is asked, what it says, and what a way of grading must provide."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from ..data.question import Question

Earlier = Sequence[tuple[str, str]]
"""A question's answers so far, each with its key."""


@dataclass(frozen=True)
class Attempt:
    """A finished answer, without its reasoning."""

    answer: str
    references: Sequence[str] | None  # empty where every answer is wrong, and None where nobody has said
    question: Question
    row: Callable[[], dict[str, Any]] = dict  # for a grading function that asks for it


@dataclass(frozen=True)
class Label:
    value: Literal[0, 1] | None  # None where the grader cannot tell, which a promise counts as wrong
    source: Literal["rule", "model", "judge"]
    reason: str


def by_rule(is_right: bool, reason: str) -> Label:
    return Label(1 if is_right else 0, "rule", reason)


def quoted(text: str) -> str:
    return f'"{text}"' if len(text) <= 60 else f'"{text[:59]}…"'


class Method(Protocol):
    """One way of grading."""

    needs_references: bool

    def label(self, batch: Sequence[Attempt]) -> list[Label]:
        """No attempt is at a question that has no answer."""

    def key(self, answer: str, question: Question, earlier: Earlier) -> str:
        """Equal for answers that are the same. It sees no references, since a server has none."""

    def read(self, reference: str) -> str:
        """How a reference is understood. Raises InvalidInput if no answer could match it."""
