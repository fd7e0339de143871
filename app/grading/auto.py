"""`auto`: each reference is graded as what it is, a choice, a number, a formula or text."""

from collections.abc import Sequence
from dataclasses import replace

import regex

from ..data.question import Question
from .declining import declines
from .labels import Attempt, Earlier, Label, by_rule
from .meaning import ByMeaning
from .mentions import Said
from .stated import boxed, stated, within_limit
from .values import as_number, by_value, compact, formula_of, is_formula, offered, result_of

_MOST_VALUES = 8  # of a row's references; each may take a formula's time
_ASKS_NUMBER = regex.compile(r"\bhow (?:many|much)\b|\b(?:what|which) year\b|\b(?:compute|calculate)\b", regex.I)


class ByKind(ByMeaning):
    def _label(self, batch: Sequence[Attempt]) -> list[Label]:
        by_value_, texts = [], {}
        for at, attempt in enumerate(batch):
            references = attempt.references or ()
            values = {} if attempt.question.choices else {each: own for each in references if (own := _value(each))}
            by_value_.append(label := _by_values(attempt, list(dict.fromkeys(values.values()))) if values else None)
            if (rest := [each for each in references if each not in values]) and not (label and label.value):
                texts[at] = replace(attempt, references=rest)
        by_text = dict(zip(texts, super()._label(list(texts.values())), strict=True))
        return [_best([each for each in (label, by_text.get(at)) if each]) for at, label in enumerate(by_value_)]

    def key(self, answer: str, question: Question, earlier: Earlier) -> str:
        answer, asked = within_limit(answer), within_limit(question.text)
        if not question.choices and not declines(answer):
            part, is_worked = result_of(answer, asked)
            formula = formula_of(answer) if boxed(answer) or is_formula(part.strip(" .$")) else None
            if formula and is_formula(formula) and not as_number(formula.rpartition("=")[2]):
                return compact(formula)
            is_number = as_number(part) or _ASKS_NUMBER.search(asked) or (is_worked and regex.search(r"\d", asked))
            if is_number and len(numbers := offered(answer, asked)) == 1:
                return str(numbers[0].value)
        return super().key(answer, question, earlier)

    def read(self, reference: str) -> str:
        if not (value := _value(reference)):
            return super().read(reference)
        number = as_number(value)
        return f"number: {number.value}{'%' if number.is_share else ''}" if number else f"formula: {value}"


def _value(reference: str) -> str | None:
    """The number or formula that it is, or that a worked solution ends with."""
    reference = within_limit(reference)
    text = (stated(reference) or reference).strip()
    return text if len(text) <= 1000 and (as_number(text) or is_formula(text)) else None


def _by_values(attempt: Attempt, values: list[str]) -> Label:
    if declines(attempt.answer):
        return by_rule(False, "gives no answer")
    if not stated(attempt.answer) and Said(within_limit(attempt.answer), attempt.question).copies_its_passage(()):
        return by_rule(False, "copies its passage")
    answer, question = within_limit(attempt.answer), within_limit(attempt.question.text)
    return _best([by_value(answer, value, question) for value in values[:_MOST_VALUES]])


def _best(labels: list[Label]) -> Label:
    return max(labels, key=lambda label: 0.5 if label.value is None else label.value)
