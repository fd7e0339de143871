"""Answers that look like a reference and name something else. An entailment model lets most of these pass."""

from itertools import dropwhile

import regex

from .mentions import Said
from .spellings import asks_who
from .words import FILLERS, MONTHS, Words, numerals, places, words

_RIVALS = [
    [regex.compile(each) for each in group]
    for group in [
        (r"(?i:celsius|centigrade)|[°º] ?C\b", r"(?i:fah?renheit)|[°º] ?F\b", r"(?i:kelvin)"),
        (r"(?i)\b(?:at least|minimum of)\b", r"(?i)\b(?:at most|up to|maximum of)\b"),
        (
            *(rf"(?i)\b{first}[- ]?{second}" for first in ("north", "south") for second in ("east", "west")),
            *(rf"(?i)\b{each}(?![- ]?(?:east|west))" for each in ("north", "south")),
            *(rf"(?i)(?<!(?:north|south)[- ])\b{each}(?:ern)?\b" for each in ("east", "west")),
        ),
        (r"(?i)\bmajor\b", r"(?i)\bminor\b"),
        (r"(?i)\bjr\b", r"(?i)\bsr\b"),
        (r"\b[A-Z]{1,2}\+(?![\w+])", r"\b[A-Z]{1,2}[-\u2212](?!\w)"),
    ]
]
_ROMAN = regex.compile(r"(\p{L}+) ([IVX]+)\b")
_APPLIED = regex.compile(r"\b(\p{L})\(([^()]{1,40})\)")  # as O(n) is
_ASKS_VERSION = regex.compile(r"\b(?:version|release|section|chapter|clause|verse)\b", regex.I)
_DOTTED = regex.compile(r"(?<![\d.])\d+\.\d+(?!\.?\d)")
_PART_OF_NAME = r"\p{Lu}[\w'\u2019]{0,40}"
_SEQUEL = r" \d\d?(?![\w%]|[.,:/]\d|\. \S| (?!is|was)\w)"  # and no count, date or item of a list
_TERM = regex.compile(
    rf"\b{_PART_OF_NAME}(?:[- ]{_PART_OF_NAME}){{0,7}}(?:-\p{{Ll}}+|{_SEQUEL})?(?![\w-])"
    r"|\b\w{1,40}(?:-\w{1,40}){1,7}"
)
_BARE = regex.compile(r"[\p{Latin}' -]{1,80}\.?")
_PARTICIPLE = regex.compile(r"\w{3,}ed|born|made|built")


def clash(said: Said, reference: str) -> str | None:
    """The detail in which the answer differs from the reference, where one detail makes another thing."""
    for group in _RIVALS:
        if wanted := [each for each in group if each.search(reference)]:
            found = {each: match[0] for each in group if (match := each.search(said.text))}
            if found and found.keys().isdisjoint(wanted):
                return next(iter(found.values()))
    for name, number in _ROMAN.findall(reference)[:9]:
        given = regex.findall(rf"\b{name} ([ivx]+)\b", said.text, regex.I)
        if given and number not in map(str.upper, given):
            return f"{name} {given[0]}"
    for name, inside in _APPLIED.findall(reference)[:9]:
        given = [each for own, each in _APPLIED.findall(said.text) if own.casefold() == name.casefold()]
        if given and "".join(words(inside)) not in ("".join(words(each)) for each in given):
            return f"{name}({given[0]})"
    if _ASKS_VERSION.search(said.question.text) and (versions := set(_DOTTED.findall(reference))):
        given = _DOTTED.findall(said.text)
        if versions.isdisjoint(given):  # 3.1 is not 3.10
            return next((each for each in given if float(each) in map(float, versions)), None)
    return None


def has_another_day(said: Said, references: list[str]) -> bool:
    """The year is right, and a reference that is more exact has another month or day in it."""
    given = _date(said.words) if len(said.words) <= 8 else set()
    if not (years := {part for part in numerals(tuple(given)) if len(part) == 4}):
        return False
    dates = [each for each in map(_date, map(words, references)) if each & years]
    return bool(dates) and not any(given <= each or each <= given for each in dates)


def longer_term(said: Said, wanted: Words, accepted: set[str]) -> str | None:
    """The name or compound, if the answer has `wanted` only as a part of such: Mexico City, or Objective-C."""
    if asks_who(said):  # a fuller name of the same person
        return None
    wanted = tuple(dropwhile(FILLERS.__contains__, wanted)) or wanted
    is_bare = _BARE.fullmatch(said.text) and said.words[:-1] == wanted and not numerals(wanted)
    known, longer = accepted | set(said.asked) | FILLERS | MONTHS, []
    for term in [said.text] if is_bare else _TERM.findall(" ".join(said.sentences)):
        for at in places(wanted, parts := words(term)):
            before, after = parts[:at][-1:], parts[at + len(wanted) :]
            is_joined = before and f"{before[0]}-{wanted[0]}" in term.casefold()
            if {word for word in (*after, *(before if is_joined else ())) if not _PARTICIPLE.fullmatch(word)} - known:
                longer.append(term)
    return longer[0] if longer and len(longer) >= len(places(wanted, said.words)) else None


def _date(text: Words) -> set[str]:
    return numerals(text) | (MONTHS & set(text)) if MONTHS & set(text) else set()
