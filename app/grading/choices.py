"""Which option of a multiple choice an answer picks."""

import regex

from ..data.choices import Choices
from ..data.question import Question
from .forms import Matching, normal_form
from .labels import Attempt, Label, by_rule, quoted
from .mentions import Said
from .stated import stated, unwrapped, within_limit
from .words import places, plain, words

# A bare letter counts only where nothing but punctuation follows it: "A cat" does not pick A.
_LABEL = r"[*\"\s]*(?:(?i:option|choice)\s+)?[(\[]?(\w{1,2})"
_ENDS = r"\**(?:[\")\]]|[.:,](?!\w)|[ \t]*(?:\n|$)|\s+[-\u2013\u2014]\s)"
_STATED = regex.compile(rf"(?:(?i:answer|option|choice)[*\"]*(?:\s+is:?|:)|\\boxed\{{){_LABEL}(?:\}}|{_ENDS})")
_OPENING = regex.compile(_LABEL + _ENDS)
_LETTER = r"[*\"(\s]*+(?:(?i:option|choice)\s+)?\(?([A-Z])(?![\p{Latin}\d'])[*\")]*+"
_LEADING = regex.compile(rf"{_LETTER}(?! (?!because|since|as\b|which|is\b)\p{{Ll}})")
_LEADING_A_CLAIM = regex.compile(rf"{_LETTER}\s+(?:because|since|is (?:the )?(?:correct|right|best|answer))")
_EITHER = regex.compile(rf"(?i:either )?{_LETTER}\s*(?:or|and|/|,){_LETTER}(?! (?:is|are)\b)")


def picked(answer: str, choices: Choices, matching: Matching) -> str | None:
    """The text of the option that an answer names by its label, or else the only one that it spells out."""
    by_label = {label.upper(): text for label, text in choices.items()}
    named = [*reversed(_STATED.findall(answer)), *(found[1] for found in [_OPENING.match(answer)] if found)]
    if label := next((each.upper() for each in named if each.upper() in by_label), None):
        return by_label[label]
    if same := [text for text in choices.values() if text.casefold() == answer.strip().casefold()]:
        return same[0]
    said = normal_form(answer, matching)
    forms = {text: form for text in choices.values() if (form := normal_form(text, matching))}
    if matching == "contains":
        inside = {text: f" {form} " for text, form in forms.items() if f" {form} " in f" {said} "}
        # "New York City" also holds the option "York".
        found = [text for text, form in inside.items() if not any(form in o and form != o for o in inside.values())]
    else:
        found = [text for text, form in forms.items() if form == said]
    return found[0] if len(found) == 1 else None


def meant(answer: str, choices: Choices) -> str | None:
    """`picked`, for an answer that is boxed, gives a reason, or names options in order to rule them out."""
    answer, by_label = within_limit(answer), {label.upper(): text for label, text in choices.items()}
    if same := [text for text in choices.values() if text.casefold() == answer.strip().casefold()]:
        return by_label.get(answer.strip().upper(), same[0])
    part = unwrapped(plain(stated(answer) or answer))
    if (either := _EITHER.match(part)) and {either[1], either[2]} <= by_label.keys():
        return None
    if (found := (_LEADING if stated(answer) else _LEADING_A_CLAIM).match(part)) and found[1] in by_label:
        return by_label[found[1]]
    if choice := picked(part, choices, "exact"):
        return choice
    said, forms = Said(part, Question("")), {text: words(text) for text in choices.values()}
    held = [text for text, form in forms.items() if (label := said.stance(text, form, [])) and label.value]
    # "New York City" also holds the option "York".
    held = [text for text in held if not any(text != other and places(forms[text], forms[other]) for other in held)]
    return held[0] if len(held) == 1 else None


def choice_key(choice: str) -> str:
    return normal_form(choice, "exact") or choice


def choice_label(choice: str | None, attempt: Attempt) -> Label:
    reason = "picks no one choice" if choice is None else f"picks {quoted(choice)}"
    return by_rule(choice in (attempt.references or ()), reason)
