"""An answer that holds a reference's words may still deny it, offer it among others, or only repeat its prompt."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import regex

from ..data.question import Question
from .declining import declines
from .labels import Label, by_rule, quoted
from .words import NEGATIONS, Words, content, names, numerals, places, sentences, words

_CLAUSE_END = regex.compile(
    r"[;:()\u2014]|,(?! ?\d)| [-\u2013] |(?<!thing )\b(?:but|however|although|though|whereas|while|because)\b", regex.I
)
_AGAINST = NEGATIONS | {"than", "unlike", "instead", "except", "but", "compared", "nicht", "kein", "keine", "pas"}
_NO_DENIAL = regex.compile(r"not only|none other than|(?:no|without) (?:doubt|question)")
_COMPARATIVE = regex.compile(r"\p{L}{3,}er|more|less|before|worse")
_DENIAL = regex.compile(
    r"(?:is|was|are|were|does|did|do|would be|can) (?:not|never|no longer|wrong|incorrect)\b(?! only| just)"
    r"|[이가]? ?아[니닙닌]|で は (?:な|あ り ま せ)|不 是"
)
_SUPPOSED = regex.compile(
    r"\b(?:(?:many|some|most|people|you|often|commonly)\b[\w ]{0,20}\b(?:think|thought|believe|assume|say|guess)"
    r"|mistake|misconception|used to be|formerly)",
    regex.I,
)
_TURN = regex.compile(r"\b(?:but|however|actually|in fact|now)\b", regex.I)
_TAKEN_BACK = regex.compile(
    r"\b(?:wait|i mean|correction|on second thought|scratch that|just kidding)\b|\bno[,.]|\bactually,", regex.I
)
_LAST_OF_SEVERAL = regex.compile(r", \p{Lu}[\w ]{1,30},? or (\p{Lu}\w+)")
_CONCLUDES = regex.compile(r"\W*(?:so|therefore|thus|hence|in (?:short|conclusion|summary))\b", regex.I)
ANOTHER_NAME = {"new", "north", "south", "east", "west", "northern", "equatorial", "democratic", "vice", "anti", "ex"}
_LONG_SENTENCE = 30  # words
_MOST_SENTENCES = 500


class _Mention(NamedTuple):
    sentence: int
    before: Words  # in its clause
    after: Words


@dataclass(frozen=True)
class Said:
    """An answer, read once for all of its references."""

    text: str
    question: Question

    @cached_property
    def sentences(self) -> list[str]:
        parts = sentences(self.text)[:_MOST_SENTENCES]
        return [part for part in parts if not part.rstrip("*").endswith(("?", ":")) and not declines(part)] or parts

    @cached_property
    def words(self) -> Words:
        return words(" ".join(self.sentences))

    @cached_property
    def asked(self) -> Words:
        return words(self.question.text)

    @cached_property
    def clauses(self) -> list[tuple[int, Words]]:
        return [(at, words(part)) for at, each in enumerate(self.sentences) for part in _CLAUSE_END.split(each)]

    def own(self, text: Words) -> set[str]:
        """What it adds to the question."""
        return set(content(text)) - set(self.asked) or set(content(text))

    def copies_its_passage(self, reference: Words) -> bool:
        """Whoever hands back the passage has not found the answer in it. One sentence of it is an answer."""
        if len(self.words) < max(7, 3 * len(reference)):
            return False
        if len(self.sentences) < 2:
            return len(self.words) > _LONG_SENTENCE and self.words in map(words, self.question.fields.values())
        turns = (str(turn.get("content") or "") for turn in self.question.history)
        source = words("\n".join([self.question.text, *self.question.fields.values(), *turns]))
        known, own = set(_triples(source)), _triples(self.words)
        return sum(triple in known for triple in own) > 0.9 * len(own)

    def stance(self, reference: str, wanted: Words, others: Sequence[Words]) -> Label | None:
        """None if the answer does not bring up `wanted` of its own accord."""
        shown = quoted(reference)
        if not (mention := next(self._mentions(wanted), None)):
            is_repeated = places(wanted, self.words) and self._options
            return by_rule(False, f"has {shown} only as the question does") if is_repeated else None
        sentence = self.sentences[mention.sentence]
        if self.copies_its_passage(wanted):
            return by_rule(False, "copies its passage")
        if self._denies(mention, wanted):
            return by_rule(False, f"denies {shown}, or sets it against another answer")
        accepted = {word for each in others for word in each} | set(wanted)
        if self._picks_the_other(wanted):
            return by_rule(False, f"picks the question's other option, and not {shown}")
        if self._compares_otherwise(mention, wanted):
            return Label(None, "rule", f"compares {shown} in other words than the question's")
        if mention.before[-1:] and mention.before[-1] in (ANOTHER_NAME & names(sentence)) - accepted - set(self.asked):
            return by_rule(False, f"has {shown} only inside another name")
        if self._hedges(mention, accepted):
            return by_rule(False, f"offers {shown} as one of several")
        first, *then = _TAKEN_BACK.split(" ".join(self.sentences[mention.sentence :][:3]), maxsplit=1)
        if then and places(wanted, words(first)) and not places(wanted, words(then[0])):
            return by_rule(False, f"takes {shown} back")
        if self._is_an_aside(mention, accepted):
            return by_rule(False, f"gives another answer, and has {shown} in an aside")
        if self._comes_too_late(mention, wanted, accepted):
            return by_rule(False, f"says something else first, and has {shown} only in sentence {mention.sentence + 1}")
        return by_rule(True, f"states {shown}")

    def _mentions(self, wanted: Words) -> Iterator[_Mention]:
        in_question = places(wanted, self.asked)
        for number, clause in self.clauses:
            for at in places(wanted, clause):
                mention = _Mention(number, clause[:at], clause[at + len(wanted) :])
                if not any(self._echoes(mention, start, start + len(wanted)) for start in in_question[:9]):
                    yield mention
        if not any(places(wanted, clause) for _, clause in self.clauses):  # it has a comma of its own
            for number, sentence in enumerate(map(words, self.sentences)):
                for at in places(wanted, sentence):
                    yield _Mention(number, sentence[max(0, at - 3) : at], sentence[at + len(wanted) :][:3])

    def _echoes(self, mention: _Mention, start: int, end: int) -> bool:
        """Whether it has the neighbours that it has in the question."""
        before, after = self.asked[max(0, start - 2) : start], self.asked[end : end + 2]
        if self._options:
            beside = {*mention.before[-2:], *mention.after[:2]}
            return bool(beside & {"and", "or"} and (beside - {"and", "or"}) & self._options)
        return (len(before) == 2 and mention.before[-2:] == before) or (len(after) == 2 and mention.after[:2] == after)

    def _denies(self, mention: _Mention, wanted: Words) -> bool:
        against = _AGAINST - set(wanted) - (set(self.asked) & NEGATIONS)
        before = _NO_DENIAL.sub("", " ".join(mention.before[-8:])).split()[-6:]
        if against & set(before) or "".join(mention.before[-2:]) == "不是":
            return True
        if _DENIAL.match(" ".join(mention.after[:5])) and not NEGATIONS & {*self.asked, *wanted}:
            return True
        sentence = self.sentences[mention.sentence]
        if not (supposed := _SUPPOSED.search(sentence)) or _SUPPOSED.search(self.question.text):
            return False
        rest = " ".join([sentence[supposed.end() :], *self.sentences[mention.sentence + 1 :][:1]])
        return bool(turn := _TURN.search(rest)) and not places(wanted, words(rest[turn.end() :]))

    @cached_property
    def _options(self) -> set[str]:
        """The words on either side of the question's "or", or of the "and" in "Which of A and B is larger?"."""
        joint = "and" if "or" not in self.asked and "which" in self.asked and _compares(self.asked[-4:]) else "or"
        sides = [(self.asked[:at], self.asked[at + 1 :]) for at in places((joint,), self.asked)]
        return {word for before, after in sides for word in (*content(before)[-1:], *content(after)[:1])}

    def _picks_the_other(self, wanted: Words) -> bool:
        if not places(wanted, self.asked):
            return False
        first = next(self._mentions(wanted))
        return any(
            (mention.sentence, len(mention.before)) < (first.sentence, len(first.before))
            and not self._denies(mention, (option,))
            for option in self._options - set(wanted)
            for mention in self._mentions((option,))
        )

    def _compares_otherwise(self, mention: _Mention, wanted: Words) -> bool:
        """Asked which is heavier, it says which is lighter, or denser. No rule knows one from the other."""
        others = set(mention.after[:3]) - set(self.asked)
        return bool(self._options & set(wanted)) and _compares(self.asked) and _compares(tuple(others))

    def _is_an_aside(self, mention: _Mention, accepted: set[str]) -> bool:
        """As in "It is Lyon, although Paris is larger"."""
        if mention.before or mention.after[:1] not in (("is",), ("was",), ("has",)):
            return False
        opening = next(clause for number, clause in self.clauses if number == mention.sentence)
        own, later = (set(content(each)) - set(self.asked) for each in (opening, mention.after))
        is_rival = own and own <= names(self.sentences[mention.sentence]) - accepted
        return bool(is_rival and later - {"is", "was", "has"}) and not set(mention.after) & set(content(self.asked))

    def _hedges(self, mention: _Mention, accepted: set[str]) -> bool:
        beside = mention.before[-2:-1] if mention.before[-1:] == ("or",) else ()
        beside += mention.after[1:2] if mention.after[:1] == ("or",) else ()
        sentence = self.sentences[mention.sentence]
        if set(beside) - accepted and (len(self.own(self.words)) <= 8 or set(beside) & names(sentence)):
            return True
        if not mention.after and (last := _LAST_OF_SEVERAL.search(sentence)) and set(words(last[1])) - accepted:
            return True
        items = [set(words(item)) - {"and", "or"} for item in regex.split(r"[,;/\n]", self.text.strip())]
        is_bare_list = len(items) > 2 and all(0 < len(item) <= 3 for item in items)
        others = sum(not item & accepted for item in items)
        return is_bare_list and others > 1 + bool(items[0] & accepted) and not {"are", "were"} & set(self.asked)

    def _comes_too_late(self, mention: _Mention, wanted: Words, accepted: set[str]) -> bool:
        """After another answer, or inside a text that does not turn to the question."""
        opening, last = self.sentences[0], self.sentences[-1]
        if not mention.sentence or (_CONCLUDES.match(last) and places(wanted, words(last))):
            return False
        own, asked = set(content(words(opening))) - set(self.asked), set(content(self.asked))
        rivals = (names(opening) | numerals(words(opening))) & own
        if rivals and not rivals & accepted and len(own - rivals) <= 1:
            return True
        is_on_topic = any(2 * len(asked & set(words(each))) > len(asked) > 0 for each in (opening, last))
        return len(self.sentences) > 2 and len(self.words) > 25 and not is_on_topic


def _compares(text: Words) -> bool:
    return any(map(_COMPARATIVE.fullmatch, text))


def _triples(text: Words) -> list[Words]:
    return [text[at : at + 3] for at in range(len(text) - 2)]
