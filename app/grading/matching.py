"""`contains`, `exact` and `number`: comparisons of normal forms."""

from collections.abc import Sequence
from contextlib import suppress

import regex

from ..core.errors import InvalidInput
from ..data.question import Question
from .choices import choice_key, choice_label, picked
from .forms import THOUSANDS, Matching, normal_form
from .labels import Attempt, Earlier, Label, by_rule, quoted

_DECIMAL_COMMA = regex.compile(r"-?[\d. ]+,\d+")


class ByMatching:
    needs_references = True

    def __init__(self, matching: Matching) -> None:
        self.matching = matching

    def label(self, batch: Sequence[Attempt]) -> list[Label]:
        return [self._label(attempt) for attempt in batch]

    def key(self, answer: str, question: Question, earlier: Earlier) -> str:
        if question.choices and (choice := picked(answer, question.choices, self.matching)):
            return choice_key(choice)
        return normal_form(answer, self.matching)

    def read(self, reference: str) -> str:
        is_number = self.matching == "number"
        if is_number and _DECIMAL_COMMA.fullmatch(THOUSANDS.sub("", reference).strip()):
            raise InvalidInput(f"the reference {reference!r:.80} is not one number: write decimals with a point")
        if not (form := normal_form(reference, self.matching)):
            raise InvalidInput(f"the reference {reference!r:.80} holds no {'number' if is_number else 'word'}")
        return form

    def _label(self, attempt: Attempt) -> Label:
        if choices := attempt.question.choices:
            return choice_label(picked(attempt.answer, choices, self.matching), attempt)
        said, verb = normal_form(attempt.answer, self.matching), "contains" if self.matching == "contains" else "equals"
        for reference in attempt.references or ():
            with suppress(InvalidInput):
                form = self.read(reference)
                if f" {form} " in f" {said} " if self.matching == "contains" else form == said:
                    return by_rule(True, f"{verb} {quoted(reference)}")
        return by_rule(False, f"{verb} no reference")
