"""Which option of a multiple choice an answer picks."""

import regex

from ..data.choices import Choices
from .forms import Matching, normal_form
from .labels import Attempt, Label, by_rule, quoted

# A bare letter counts only where nothing but punctuation follows it: "A cat" does not pick A.
_LABEL = r"[*\"\s]*(?:(?i:option|choice)\s+)?[(\[]?(\w{1,2})"
_ENDS = r"\**(?:[\")\]]|[.:,](?!\w)|[ \t]*(?:\n|$)|\s+[-\u2013\u2014]\s)"
_STATED = regex.compile(rf"(?:(?i:answer|option|choice)[*\"]*(?:\s+is:?|:)|\\boxed\{{){_LABEL}(?:\}}|{_ENDS})")
_OPENING = regex.compile(_LABEL + _ENDS)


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


def choice_key(choice: str) -> str:
    return normal_form(choice, "exact") or choice


def choice_label(choice: str | None, attempt: Attempt) -> Label:
    reason = "picks no one choice" if choice is None else f"picks {quoted(choice)}"
    return by_rule(choice in (attempt.references or ()), reason)
