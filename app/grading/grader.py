"""Is an answer right?"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, Self

import regex
from pydantic import ModelWrapValidatorHandler, PrivateAttr, model_validator

from ..api.schemas import Strict
from ..core.errors import InvalidInput
from ..data.choices import picked
from ..store.states import Sample
from .forms import THOUSANDS, Grading, after_reasoning, normal_form

GradingFunction = Callable[..., Any]
"""`function(answer, references)`, and `row=` if it takes that: true, false, or None for no label."""

_DECIMAL_COMMA = regex.compile(r"-?[\d. ]+,\d+")


def reference_form(reference: str, grading: Grading) -> str:
    if grading == "number" and _DECIMAL_COMMA.fullmatch(THOUSANDS.sub("", reference).strip()):
        raise InvalidInput(f"the reference {reference!r} is not one number: write decimals with a point")
    if not (form := normal_form(reference, grading)):
        raise InvalidInput(f"the reference {reference!r:.80} holds no {'number' if grading == 'number' else 'word'}")
    return form


def is_right(answer: str, references: Sequence[str], grading: Grading) -> bool:
    """Both sides are in their normal form."""
    if grading == "contains":
        return any(f" {reference} " in f" {answer} " for reference in references)
    return answer in references


class TakesGradingFunction(Strict):
    """From Python, `grading` may be a function. It is no field, since no request or flag can carry one."""

    _function: GradingFunction | None = PrivateAttr(None)

    @model_validator(mode="wrap")
    @classmethod
    def _set_the_function_aside(cls, values: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        if not (isinstance(values, dict) and callable(values.get("grading"))):
            return validate(values)
        settings = validate(values | {"grading": "contains"})  # by which equal answers are still told
        settings._function = values["grading"]
        return settings

    @property
    def grading_function(self) -> GradingFunction | None:
        return self._function

    @property
    def grading_function_name(self) -> str | None:
        return getattr(self._function, "__qualname__", type(self._function).__name__) if self._function else None


@dataclass(frozen=True)
class Grader:
    grading: Grading
    function: GradingFunction | None = None

    def vote(self, sample: Sample) -> str:
        """Answers that pick one option in different words are the same answer."""
        answer = after_reasoning(sample.text)
        if sample.choices and (choice := picked(answer, sample.choices, self.grading)):
            return normal_form(choice, "exact") or choice
        return normal_form(answer, self.grading)

    def can_judge(self, sample: Sample) -> bool:
        return not sample.hit_cap and bool(self.function or sample.references)

    def label(self, sample: Sample) -> Literal[0, 1] | None:
        if not self.can_judge(sample):
            return None
        answer, references = after_reasoning(sample.text), sample.references or []
        if self.function:
            return self._called(self.function, answer, references, sample)
        if sample.choices:
            return 1 if picked(answer, sample.choices, self.grading) in references else 0
        forms = [reference_form(reference, self.grading) for reference in references]
        return 1 if is_right(normal_form(answer, self.grading), forms, self.grading) else 0

    @cached_property
    def _takes_row(self) -> bool:
        return self.function is not None and "row" in inspect.signature(self.function).parameters

    def _called(
        self, function: GradingFunction, answer: str, references: list[str], sample: Sample
    ) -> Literal[0, 1] | None:
        try:
            verdict = function(answer, list(references), **({"row": sample.flat()} if self._takes_row else {}))
        except Exception as error:
            error.add_note(f"The grading function was called as function(answer, references) for the id {sample.id}")
            raise
        if verdict is not None and verdict not in (0, 1):
            raise InvalidInput(f"the grading function must return true, false or None, and gave {verdict!r:.80}")
        return None if verdict is None else 1 if verdict else 0
