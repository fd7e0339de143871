"""An answer that spells out no reference: what rules can still say of it, and what to ask the entailment model."""

from collections.abc import Sequence
from typing import NamedTuple

import regex

from ..data.question import Question
from .entailment import Pair
from .labels import Label, by_rule, quoted
from .mentions import ANOTHER_NAME, Said
from .polarity import bare_polarity
from .spellings import asks_who, is_a_name, same_person, without_remarks
from .words import FILLERS, MONTHS, NEGATIONS, Words, content, names, numerals, words

# Chosen on people's labels (bench/grading.py). The model is slow to say that an answer implies a few loose words.
ENTAILS, SURE = 0.3, 0.8
_SAME_THING = 0.1  # it gives "Napoleon, so Napoleon Bonaparte" about 0.4, and "Mexico, so Mexico City" next to nothing
ANSWER_CHARACTERS, _QUESTION_CHARACTERS = 400, 300
_NEAREST = 5  # references that the rules try; the model reads one
_ROMAN = regex.compile(r"(?<=\p{L} )[IVX]+\b")
_HAS_PARTS = regex.compile(r"\b(?:and|then|but|if|unless|only|except)\b|[|>→/;&]")
_PHRASE_END = regex.compile(r"[;:()\u2014]|,(?= \p{Ll})|\b(?:which|who|that|because)\b")
_NAME = regex.compile(r"\p{Lu}[\w.'\u2019-]*(?:,? (?:(?:of|the|de|van|von|da|la) )?\p{Lu}[\w.'\u2019-]*)*")


class Open(NamedTuple):
    """What the rules leave to the model."""

    reference: str
    forward: Pair
    backward: Pair | None = None  # where an answer that says less than the reference may do
    needed: float = ENTAILS
    claim: str = "implies"


def nearest(said: Said, references: Sequence[str]) -> Label | Open:
    opening = _opening(said, max(map(len, references), default=0))
    ranked = sorted(references, key=lambda each: -_shared(said, words(opening), each))[:_NEAREST]
    verdicts = [_against(said, opening, each, len(references)) for each in ranked]
    rights = [each for each in verdicts if isinstance(each, Label) and each.value]
    left = [each for each in verdicts if isinstance(each, Open)]
    return next(iter([*rights, *left, *verdicts]), by_rule(False, "matches no reference"))


def as_its_longer_name(said: Said, term: str, reference: str) -> Open:
    pair = after(said.question, without_remarks(reference)), after(said.question, term)
    return Open(reference, pair, needed=_SAME_THING, claim=f"has {quoted(term)}, and that stands for")


def after(question: Question, text: str) -> str:
    """A short answer means nothing without its question."""
    asked = question.text.strip()[-_QUESTION_CHARACTERS:]
    return f"{asked}{'?' if asked[-1:].isalnum() else ''} {text}".strip()


def _against(said: Said, opening: str, reference: str, count: int) -> Label | Open:
    form, given, question = words(reference), words(opening), said.question
    if (polarity := bare_polarity(reference)) is not None:
        if {"yes", "no"} <= set(given):
            return by_rule(False, "says both yes and no")
        return Open(reference, (after(question, opening), after(question, "Yes." if polarity else "No.")), needed=SURE)
    if label := _by_numbers(said, opening, reference):
        return label
    wanted, own, is_name = said.own(form), said.own(given), is_a_name(reference)
    may_be_synonym = len(content(form)) > 1 or (len(own) <= 2 and not names(f"so {opening}") - set(said.asked))
    if not own & wanted if is_name else not _shared(said, given, reference) and (count > 3 or not may_be_synonym):
        return by_rule(False, "shares no word with a reference")
    forward, phrase = (after(question, opening), after(question, reference)), _phrase(said, opening, reference)
    stance = phrase and said.stance(reference, words(phrase), [form])
    if not (phrase and stance and stance.value):
        return Open(reference, forward, needed=ENTAILS if _shared(said, given, reference) else SURE)
    if is_name and same_person(words(phrase), form) and (asks_who(said) or len(words(phrase)) > 1):
        return by_rule(True, f"gives {quoted(phrase)} for {quoted(reference)}")
    lacking = wanted - set(given)
    if (
        _HAS_PARTS.search(reference)
        or numerals(tuple(lacking))
        or (is_name and _is_another_name(said, phrase, reference))
    ):
        return by_rule(False, f"gives only a part of {quoted(reference)}") if own < wanted else Open(reference, forward)
    backward = after(question, reference), after(question, phrase)
    if is_name and lacking and set(words(phrase)) - set(form):  # as Emily Bronte is to Charlotte Bronte
        return Open(reference, forward, backward if words(phrase)[-1] == form[-1] else None, SURE)
    return Open(reference, forward, backward)


def _by_numbers(said: Said, opening: str, reference: str) -> Label | None:
    form, given, shown = words(reference), words(opening), quoted(reference)
    wanted, own = said.own(form), said.own(given)
    lacking, extra = numerals(form) - {*given, *said.asked}, numerals(given) - {*form, *said.asked}
    ours, theirs = set(_ROMAN.findall(opening)), set(_ROMAN.findall(reference))
    if _units(form, lacking) & _units(given, extra) or (ours and theirs and not ours & theirs):
        return by_rule(False, f"has another number than {shown}")
    if wanted <= MONTHS | numerals(form) and wanted & MONTHS:
        dated = own & (MONTHS | numerals(given))
        has_year = any(len(word) == 4 for word in dated & numerals(form))
        is_enough = has_year and dated <= wanted and not {"day", "date", "month", *NEGATIONS} & {*said.asked, *given}
        return by_rule(is_enough, f"gives the year of {shown}" if is_enough else f"gives another date than {shown}")
    if own <= numerals(given) and len(wanted) == 1 and not numerals(form):
        return by_rule(False, f"gives a number, and not {shown}")
    in_order = [word for word in given if word in own] == [word for word in form if word in own]
    if own == numerals(form) and in_order and len(wanted) <= len(own) + 2 and not wanted & NEGATIONS:
        return by_rule(True, f"gives the number of {shown}")
    return None


def _units(text: Words, numbers: set[str]) -> set[str]:
    """Spans of time may be equal in different numbers, as two weeks and 14 days are."""
    following = {"".join(text[at + 1 : at + 2]) for at, word in enumerate(text) if word in numbers}
    return {word if word in ("minute", "hour", "day", "week", "month", "year") else "" for word in following}


def _shared(said: Said, given: Words, reference: str) -> float:
    """Of the reference's words, by their first letters."""
    wanted = {word[:5] for word in said.own(words(reference))}
    return len(wanted & {word[:5] for word in said.own(given)}) / len(wanted)


def _opening(said: Said, reference_length: int) -> str:
    """The sentences that the model reads."""
    room, kept = max(ANSWER_CHARACTERS // 2, 2 * reference_length), []
    for sentence in said.sentences:
        kept.append(sentence)
        if (room := room - len(sentence)) < 0:
            break
    return " ".join(kept)[: max(ANSWER_CHARACTERS, 3 * reference_length)]


def _phrase(said: Said, opening: str, reference: str) -> str | None:
    """The answer proper: its stretch nearest to the reference, without the words that repeat the question."""
    repeated = set(content(said.asked)) - set(words(reference))
    phrases: list[list[tuple[str, bool]]] = []  # each word, and whether it says anything
    for sentence in Said(opening, said.question).sentences:
        for part in (
            _NAME.findall(sentence) if is_a_name(reference) and names(sentence) else _PHRASE_END.split(sentence)
        ):
            phrases.append([])
            for token in part.split():
                own = set(words(token)) - FILLERS - {"a", "an", "the"}
                if own and own <= repeated:
                    phrases.append([])
                elif own or phrases[-1]:
                    phrases[-1].append((token, bool(own)))
    texts = []
    for run in filter(None, phrases):
        end = max(at for at, (_, says) in enumerate(run) if says)
        texts.append(" ".join(token for token, _ in run[: end + 1]).strip(' .,"*'))
    best = max(texts, key=lambda text: _shared(said, words(text), reference), default=None)
    return best if best and _shared(said, words(best), reference) else None


def _is_another_name(said: Said, phrase: str, reference: str) -> bool:
    """York is not New York, Arizona not Tucson, Arizona, and George not George Washington."""
    form, own = words(reference), set(words(phrase))
    lacks_surname = asks_who(said) and len(form) == 2 and own == {form[0]}
    return (
        bool((set(form) - own) & {*ANOTHER_NAME, "city"})
        or lacks_surname
        or not own & set(words(reference.partition(",")[0]))
    )
