"""`lasttoken.grade`: labels for answers that come with their references, and need no store."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal, get_args

from ..core.errors import InvalidInput
from ..core.settings import Settings
from ..data.cells import Column, Layout, as_label, as_references, as_text
from ..data.choices import AnswerKeys, ChoiceKey, lettered_columns, read_choices
from ..data.question import Question
from ..data.tables import Record, column_key, nested
from ..model.reasoning import answer_of
from .function import GradingFunction
from .grader import DEFAULT_GRADING, Grader, Grading
from .labels import Attempt, Label

_LAYOUT = Layout({})


def grade(
    rows: Iterable[Mapping[str, Any]],
    grading: Grading | GradingFunction = DEFAULT_GRADING,
    *,
    judge: str | None = None,
    choice_key: ChoiceKey = "auto",
    **settings: Any,
) -> list[Literal[0, 1] | None]:
    """1 or 0 for each row, or None where it has no reference that can be used, or the grader cannot tell.

    A row has `answer` and `answers`, and may have `question`, `choices` and `context`.
    `settings` are the server's, such as `upstream` and `entailment_model`.
    """
    if not callable(grading) and grading not in get_args(Grading):
        raise InvalidInput(f"must be a function or one of {', '.join(get_args(Grading))}", "grading")
    grader = Grader(grading, Settings(**settings) if settings else None, judge=judge)
    keys, attempts = AnswerKeys(choice_key), []
    for number, row in enumerate(rows):
        try:
            attempts.append(attempt_in(row, keys, grader))
        except InvalidInput as error:
            raise InvalidInput(f"rows[{number}]: {error}") from None
    keys.check_counting("rows")
    return [label.value if label else None for label in grader.label(attempts)]


def attempt_in(row: Mapping[str, Any], keys: AnswerKeys, grader: Grader) -> Attempt:
    if not isinstance(row, Mapping):
        raise InvalidInput(f"a row is a dict with answer and answers, not {type(row).__name__}")
    # pandas writes an empty cell as NaN, and a list as an array.
    given = {column_key(str(name)): _plain(value) for name, value in row.items()}
    cells = {name: value for name, value in given.items() if value is not None and value == value}

    def filled(*parts: Column) -> dict[str, Any]:
        return {key: cells[key] for key in map(column_key, _LAYOUT.paths(*parts)) if cells.get(key, "") != ""}

    def first(*parts: Column) -> Any:
        return next(iter(filled(*parts).values()), None)

    if "answer" not in given:
        raise InvalidInput(f"a row needs an answer to grade, and this one has {', '.join(given):.200}")
    asked = first("question", "messages")
    question = Question.of(asked if isinstance(asked, list) else as_text("question", cells.get("question", "")))
    listed = first("choices") or lettered_columns(Record("", list(given.items())))
    choices = read_choices(listed) if listed else None
    question = replace(
        question, choices=choices, fields={name: _passage(each) for name, each in filled("context").items()}
    )
    references: list[str] | None = None
    if as_label(first("unanswerable") or 0) or nested(first("answers")) == []:
        references = []
    elif (value := first("answers")) is not None:
        references = keys.right(value, choices) if choices else as_references(value)
        try:
            grader.understood(references, question)
        except InvalidInput:
            references = None
    return Attempt(answer_of(as_text("answer", cells.get("answer", ""))), references, question, lambda: dict(row))


def _passage(value: Any) -> str:
    return "\n".join(map(str, value)) if isinstance(value, list) else str(value)


def _plain(value: Any) -> Any:
    with suppress(AttributeError):
        return value.tolist()
    return list(value) if isinstance(value, tuple) else value


def agreement(labels: Sequence[Label | None], known: Sequence[int | None]) -> dict[str, Any]:
    """With the labels that a file has. Where the grader cannot tell, it does not agree."""
    pairs = [(label.value, truth) for label, truth in zip(labels, known, strict=True) if label and truth is not None]

    def share(hits: list[bool]) -> float | None:
        return sum(hits) / len(hits) if hits else None

    return {
        "compared": len(pairs),
        "agreement": share([ours == truth for ours, truth in pairs]),
        "rights_that_are_right": share([truth == 1 for ours, truth in pairs if ours == 1]),
        "right_answers_found": share([ours == 1 for ours, truth in pairs if truth == 1]),
    }
