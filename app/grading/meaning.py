"""`meaning`: rules where they are certain, and an entailment model for the rest."""

from collections.abc import Sequence
from typing import NamedTuple

import regex

from ..core.errors import InvalidInput
from ..data.question import Question
from .choices import choice_key, choice_label, meant
from .declining import declines
from .entailment import Entailment, Pair
from .labels import Attempt, Earlier, Label, by_rule, quoted
from .mentions import Said
from .spellings import asks_who, is_a_name, same_person, spellings
from .stated import stated, unwrapped, within_limit
from .words import MONTHS, NEGATIONS, Words, content, names, numerals, sentences, words

ENTAILS, MAY_ENTAIL, IS_ENTAILED = 0.8, 0.6, 0.9
POOLED_DRAWS = 8  # each of a question's first draws may be compared with one earlier answer

_ANSWER_CHARACTERS, _QUESTION_CHARACTERS = 400, 300
_POLAR = {"yes": True, "yeah": True, "yep": True, "true": True, "no": False, "nope": False, "false": False}
_OPENS_POLAR = regex.compile(
    rf"\W*({'|'.join(_POLAR)})\**(?:\s*$|\s*[-,.!:;\n\u2013\u2014]|\s+(?:it|there|you|they|he|she|we|i)\b)", regex.I
)
_ASKS_POLAR = regex.compile(
    r"\W*(?:is|are|was|were|do|does|did|can|could|will|would|should|has|have|may|must)\b", regex.I
)
_ROMAN = regex.compile(r"(?<=\p{L} )[IVX]+\b")
_HAS_PARTS = regex.compile(r"\b(?:and|then|but|if|unless|only|except)\b|[|>→/;&]")


class _Open(NamedTuple):
    """What the rules leave to the model."""

    reference: str
    forward: Pair
    backward: Pair | None  # where an answer that says less than the reference may do


class ByMeaning:
    needs_references = True

    def __init__(self, model: Entailment) -> None:
        self._model = model

    def label(self, batch: Sequence[Attempt]) -> list[Label]:
        verdicts = [self._by_rules(attempt) for attempt in batch]
        left = {at: each for at, each in enumerate(verdicts) if isinstance(each, _Open)}
        forward = dict(zip(left, self._model.chances([each.forward for each in left.values()]), strict=True))
        pairs = {at: each.backward for at, each in left.items() if each.backward and forward[at] < ENTAILS}
        backward = dict(zip(pairs, self._model.chances(list(pairs.values())), strict=True))
        return [
            _by_model(each.reference, forward[at], backward.get(at, 0)) if isinstance(each, _Open) else each
            for at, each in enumerate(verdicts)
        ]

    def key(self, answer: str, question: Question, earlier: Earlier) -> str:
        if question.choices and (choice := meant(answer, question.choices)):
            return choice_key(choice)
        if declines(answer):
            return "(declines)"
        said = Said(_result(answer), question)
        if _ASKS_POLAR.match(question.text) and (polarity := _polarity(said.text)) is not None:
            return "yes" if polarity else "no"
        own = set(said.words) if "or" in said.asked else said.own(said.words) | (NEGATIONS & set(said.words))
        kept = [word for word in dict.fromkeys(content(said.words)) if word in own]
        key = " ".join(sorted(kept) if own <= MONTHS | numerals(said.words) and own & MONTHS else kept)
        if any(key == each for _, each in earlier) or len(earlier) >= POOLED_DRAWS:
            return key
        return self._pool_of(said, tuple(kept), earlier) or key

    def read(self, reference: str) -> str:
        if not (form := " ".join(words(unwrapped(reference)))):
            raise InvalidInput(f"the reference {reference!r:.80} holds no word")
        return f"text: {form}"

    def _pool_of(self, said: Said, own: Words, earlier: Earlier) -> str | None:
        firsts = {key: _result(text) for text, key in reversed(earlier)}
        near = []
        for key, text in reversed(firsts.items()):
            other = tuple(key.split())
            if (
                asks_who(said)
                and max(len(own), len(other)) <= 3
                and (same_person(own, other) or same_person(other, own))
            ):
                return key
            shared = len(set(own) & set(other)) / max(1, len(own), len(other))
            if (
                shared >= 0.5
                and min(len(own), len(other)) >= 3
                and max(len(text), len(said.text)) <= _ANSWER_CHARACTERS
            ):
                facts = [(names(each) | numerals(words(each))) - set(said.asked) for each in (text, said.text)]
                if facts[0] <= set(said.words) and facts[1] <= set(words(text)):
                    near.append((shared, key, text))
        if not near:
            return None
        _, key, text = max(near, key=lambda each: each[0])
        pair = _after(said.question, text), _after(said.question, said.text)
        return key if all(self._model.chances([each])[0] >= ENTAILS for each in (pair, pair[::-1])) else None

    def _by_rules(self, attempt: Attempt) -> Label | _Open:
        if choices := attempt.question.choices:
            return choice_label(meant(attempt.answer, choices), attempt)
        said = Said(_result(attempt.answer), attempt.question)
        references = {
            text: form for each in attempt.references or () if (form := words(text := within_limit(unwrapped(each))))
        }
        if same := next((text for text, form in references.items() if form == said.words), None):
            return by_rule(True, f"equals {quoted(same)}")
        if not said.words or (declines(attempt.answer) and not any(map(declines, references))):
            return by_rule(False, "gives no answer")
        if (label := _by_polarity(said, references)) is not None:
            return label
        forms = list(references.values())
        stances = [
            label
            for text in references
            if _bare_polarity(text) is None
            for wanted in spellings(text, said)
            if (label := said.stance(text, wanted, forms))
        ]
        if stances:
            return next((label for label in stances if label.value), stances[0])
        if said.copies_its_passage(max(forms, key=len, default=())):
            return by_rule(False, "copies its passage")
        return _unmentioned(said, references)


def _result(answer: str) -> str:
    answer = within_limit(answer)
    part = stated(answer)
    is_short = part and len(sentences(part)) == 1 and len(words(part)) <= 12
    return unwrapped(part if part and is_short else answer)


def _polarity(text: str) -> bool | None:
    return _POLAR[found[1].lower()] if (found := _OPENS_POLAR.match(text)) else None


def _bare_polarity(reference: str) -> bool | None:
    return _POLAR.get(" ".join(words(reference)))


def _by_polarity(said: Said, references: dict[str, Words]) -> Label | None:
    if (given := _polarity(said.text)) is None:
        return None
    wanted = {_polarity(text) for text in references} - {None}
    if wanted and given not in wanted:
        return by_rule(False, f"says {'yes' if given else 'no'}")
    if wanted and (len(said.words) == 1 or given in map(_bare_polarity, references)):
        return by_rule(True, f"says {'yes' if given else 'no'}")
    return None


def _unmentioned(said: Said, references: dict[str, Words]) -> Label | _Open:
    opening = _opening(said, max(map(len, references), default=0))
    own = said.own(words(opening))

    def shared(text: str) -> float:
        wanted = {word[:5] for word in said.own(references[text])}
        return len(wanted & {word[:5] for word in own}) / len(wanted)

    verdicts = [
        _against(said, opening, text, shared(text), len(references))
        for text in sorted(references, key=shared, reverse=True)[:5]
    ]
    rights = [each for each in verdicts if isinstance(each, Label) and each.value]
    return next(
        iter([*rights, *(each for each in verdicts if isinstance(each, _Open)), *verdicts]),
        by_rule(False, "matches no reference"),
    )


def _against(said: Said, opening: str, reference: str, shared: float, count: int) -> Label | _Open:
    """Of a reference that the answer does not spell out."""
    form, shown, given = words(reference), quoted(reference), words(opening)
    wanted, own = said.own(form), said.own(given)
    if (polarity := _bare_polarity(reference)) is not None:
        if {"yes", "no"} <= set(given):
            return by_rule(False, "says both yes and no")
        return _Open(
            reference, (_after(said.question, opening), _after(said.question, "Yes." if polarity else "No.")), None
        )
    lacking, extra = numerals(form) - set(given) - set(said.asked), numerals(given) - set(form) - set(said.asked)
    if lacking and extra and _units(form, lacking) & _units(given, extra):
        return by_rule(False, f"has another number than {shown}")
    is_date = wanted <= MONTHS | numerals(form) and bool(wanted & MONTHS)
    if is_date:
        dated = own & (MONTHS | numerals(given))
        has_year = any(len(word) == 4 for word in dated & numerals(form))
        is_enough = has_year and dated <= wanted and not {"day", "date", "month", *NEGATIONS} & {*said.asked, *given}
        return by_rule(is_enough, f"gives the year of {shown}" if is_enough else f"gives another date than {shown}")
    if own <= numerals(given) and own == numerals(form) and len(wanted) <= len(own) + 2 and not wanted & NEGATIONS:
        return by_rule(True, f"gives the number of {shown}")
    is_name = is_a_name(reference)
    if is_name and asks_who(said) and same_person(tuple(word for word in dict.fromkeys(given) if word in own), form):
        return by_rule(True, f"gives the surname of {shown}")
    if (ours := set(_ROMAN.findall(opening))) and (theirs := set(_ROMAN.findall(reference))) and not ours & theirs:
        return by_rule(False, f"has another number than {shown}")
    may_be_synonym = len(content(form)) > 1 or (len(own) <= 2 and not names(f"so {opening}") - set(said.asked))
    if not own & wanted if is_name else not shared and (count > 3 or not may_be_synonym):
        return by_rule(False, "shares no word with a reference")
    is_part = own < wanted and (is_name or _HAS_PARTS.search(reference))
    if is_part and not (is_name and own >= said.own(words(reference.partition(",")[0]))):
        return by_rule(False, f"gives only a part of {shown}")
    pair = _after(said.question, opening), _after(said.question, reference)
    may_say_less = shared > 0 and not lacking and not _HAS_PARTS.search(reference) and len(own) <= 2 * len(wanted) + 2
    return _Open(reference, pair, pair[::-1] if may_say_less else None)


def _units(text: Words, numbers: set[str]) -> set[str]:
    """Spans of time may be equal in different numbers, as two weeks and 14 days are."""
    after = {"".join(text[at + 1 : at + 2]) for at, word in enumerate(text) if word in numbers}
    return {word if word in ("minute", "hour", "day", "week", "month", "year") else "" for word in after}


def _opening(said: Said, reference_length: int) -> str:
    """The sentences that the model reads."""
    room, kept = max(_ANSWER_CHARACTERS // 2, 2 * reference_length), []
    for sentence in said.sentences:
        kept.append(sentence)
        if (room := room - len(sentence)) < 0:
            break
    return " ".join(kept)[: max(_ANSWER_CHARACTERS, 3 * reference_length)]


def _after(question: Question, text: str) -> str:
    asked = question.text.strip()[-_QUESTION_CHARACTERS:]
    return f"{asked}{'?' if asked[-1:].isalnum() else ''} {text}".strip()


def _by_model(reference: str, forward: float, backward: float) -> Label:
    if backward >= IS_ENTAILED:
        return Label(1, "model", f"follows from {quoted(reference)}, at {backward:.2f}")
    reason = f"implies {quoted(reference)} at {forward:.2f}"
    return Label(1 if forward >= ENTAILS else None if forward >= MAY_ENTAIL else 0, "model", reason)
