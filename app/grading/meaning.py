"""`meaning`: rules where they are certain, and an entailment model for the rest."""

from collections.abc import Sequence
from dataclasses import replace

import regex

from ..core.errors import InvalidInput
from ..data.question import Question
from .choices import choice_key, choice_label, meant
from .declining import declines
from .entailment import Entailment
from .labels import Attempt, Earlier, Label, by_rule, quoted
from .mentions import Said
from .near_misses import clash, has_another_day, longer_term
from .paraphrases import ANSWER_CHARACTERS, SURE, Open, after, as_its_longer_name, nearest
from .polarity import ASKS_YES_OR_NO, bare_polarity, by_polarity, polarity
from .spellings import asks_who, is_a_name, same_person, spellings
from .stated import stated, unwrapped, within_limit
from .words import MONTHS, NEGATIONS, Words, content, names, numerals, sentences, words

POOLED_DRAWS = 8  # each of a question's first draws may be compared with one earlier answer

_ALTERNATIVE = regex.compile(r" \(?or | \(?(?:also )?[aA]ccept:? ")


class ByMeaning:
    needs_references = True

    def __init__(self, model: Entailment) -> None:
        self._model = model

    def label(self, batch: Sequence[Attempt]) -> list[Label]:
        sifted = list(map(_without_near_misses, batch))
        labels = iter(self._label([each for each in sifted if isinstance(each, Attempt)]))
        return [next(labels) if isinstance(each, Attempt) else each for each in sifted]

    def _label(self, batch: Sequence[Attempt]) -> list[Label]:
        verdicts = [self._by_rules(attempt) for attempt in batch]
        left = {at: each for at, each in enumerate(verdicts) if isinstance(each, Open)}
        forward = dict(zip(left, self._model.chances([each.forward for each in left.values()]), strict=True))
        pairs = {at: each.backward for at, each in left.items() if each.backward and forward[at] < each.needed}
        backward = dict(zip(pairs, self._model.chances(list(pairs.values())), strict=True))
        return [
            _by_model(each, forward[at], backward.get(at, 0)) if isinstance(each, Open) else each
            for at, each in enumerate(verdicts)
        ]

    def key(self, answer: str, question: Question, earlier: Earlier) -> str:
        if question.choices and (choice := meant(answer, question.choices)):
            return choice_key(choice)
        if declines(answer):
            return "(declines)"
        said = Said(_result(answer), question)
        if ASKS_YES_OR_NO.match(question.text) and (is_yes := polarity(said.text)) is not None:
            return "yes" if is_yes else "no"
        own = set(said.words) if "or" in said.asked else said.own(said.words) | (NEGATIONS & set(said.words))
        kept = [word for word in dict.fromkeys(content(said.words)) if word in own]
        key = " ".join(sorted(kept) if own <= MONTHS | numerals(said.words) and own & MONTHS else kept)
        if any(key == each for _, each in earlier) or len(earlier) >= POOLED_DRAWS:
            return key
        return self._pool_of(said, tuple(kept), earlier) or key

    def read(self, reference: str) -> str:
        if not words(text := unwrapped(reference)):
            raise InvalidInput(f"the reference {reference!r:.80} holds no word")
        return f"text: {text}"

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
            if shared >= 0.5 and min(len(own), len(other)) >= 3 and max(len(text), len(said.text)) <= ANSWER_CHARACTERS:
                facts = [(names(each) | numerals(words(each))) - set(said.asked) for each in (text, said.text)]
                if facts[0] <= set(said.words) and facts[1] <= set(words(text)):
                    near.append((shared, key, text))
        if not near:
            return None
        _, key, text = max(near, key=lambda each: each[0])
        pair = after(said.question, text), after(said.question, said.text)
        return key if all(self._model.chances([each])[0] >= SURE for each in (pair, pair[::-1])) else None

    def _by_rules(self, attempt: Attempt) -> Label | Open:
        if choices := attempt.question.choices:
            return choice_label(meant(attempt.answer, choices), attempt)
        said = Said(_result(attempt.answer), attempt.question)
        references = {
            text: form for each in attempt.references or () for text in _alternatives(each) if (form := words(text))
        }
        if same := next((text for text, form in references.items() if form == said.words), None):
            return by_rule(True, f"equals {quoted(same)}")
        if not said.words or (declines(attempt.answer) and not any(map(declines, references))):
            return by_rule(False, "gives no answer")
        if (label := by_polarity(said.text, references)) is not None:
            return label
        forms = list(references.values())
        stances = [
            (text, wanted, label)
            for text in references
            if bare_polarity(text) is None
            for wanted in spellings(text, said)
            if (label := said.stance(text, wanted, forms))
        ]
        accepted = {word for form in forms for word in form}
        rights = [
            as_its_longer_name(said, term, text) if (term := longer_term(said, wanted, accepted)) else label
            for text, wanted, label in stances
            if label.value
        ]
        if stances:
            return min(rights, key=lambda each: isinstance(each, Open), default=stances[0][2])
        if said.copies_its_passage(max(forms, key=len, default=())):
            return by_rule(False, "copies its passage")
        return nearest(said, list(references))


def _without_near_misses(attempt: Attempt) -> Attempt | Label:
    """Less the references that the answer is at odds with, or its label if that is all of them."""
    if attempt.question.choices or not attempt.references:
        return attempt
    said, references = Said(_result(attempt.answer), attempt.question), list(map(within_limit, attempt.references))
    if has_another_day(said, references):
        return by_rule(False, "gives another date in the reference's year")
    details = [clash(said, each) for each in references]
    if left := [each for each, detail in zip(attempt.references, details, strict=True) if not detail]:
        return replace(attempt, references=left)
    return by_rule(False, f"has {quoted(details[0] or '')}, unlike {quoted(references[0])}")


def _result(answer: str) -> str:
    answer = within_limit(answer)
    part = stated(answer)
    is_short = part and len(sentences(part)) == 1 and len(words(part)) <= 12
    return unwrapped(part if part and is_short else answer)


def _alternatives(reference: str) -> list[str]:
    """A quiz writes "Mumbai or Bombay", and "Ethiopia (accept Abyssinia)"."""
    text = within_limit(unwrapped(reference))
    parts = _ALTERNATIVE.split(text, maxsplit=3)
    return [text, *(parts if len(parts) > 1 and all(map(is_a_name, parts)) else ())]


def _by_model(case: Open, forward: float, backward: float) -> Label:
    reference, needed = case.reference, case.needed
    if backward >= SURE:
        return Label(1, "model", f"follows from {quoted(reference)}, at {backward:.2f}")
    reason = f"{case.claim} {quoted(reference)} at {forward:.2f}"
    return Label(1 if forward >= needed else None if forward >= needed / 2 else 0, "model", reason)
