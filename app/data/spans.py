"""The stretches of an answer that a dataset marks as wrong or unsupported."""

from typing import Any

from pydantic import BaseModel, ValidationError

from ..core.errors import InvalidInput
from .tables import column_key, nested


class MarkedSpan(BaseModel):
    """`answer[start:end]`, in Unicode code points."""

    start: int
    end: int


def read_spans(value: Any, answer: str) -> list[MarkedSpan]:
    """A list of `{start, end}`, or of pairs."""
    if not isinstance(marks := nested(value), list):
        raise InvalidInput(f"the spans must be a list of objects with start and end, not {value!r:.80}")
    return [_span(mark, answer) for mark in marks]


def _span(mark: Any, answer: str) -> MarkedSpan:
    if isinstance(mark, list) and len(mark) == 2:
        mark = {"start": mark[0], "end": mark[1]}
    given = {column_key(str(name)): each for name, each in mark.items()} if isinstance(mark, dict) else {}
    try:
        span = MarkedSpan.model_validate(given)
    except ValidationError:
        raise InvalidInput(f"a span needs whole numbers start and end, and this one is {mark!r:.80}") from None
    if not 0 <= span.start < span.end <= len(answer):
        raise InvalidInput(f"the span {span.start} to {span.end} is not inside the answer's {len(answer)} characters")
    marked = answer[span.start : span.end]
    if isinstance(given.get("text"), str) and given["text"].strip() != marked.strip():
        raise InvalidInput(f"the span {span.start} to {span.end} marks {marked!r:.60}, which is not its text")
    return span
