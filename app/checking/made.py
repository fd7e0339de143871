"""Supported and unsupported answers, made from the user's own passages, for a start with no labels."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import regex

from ..core.errors import InvalidInput
from ..data.question import Question
from ..data.spans import MarkedSpan
from .features import sentence_ends, source_texts

PAIRS = 2  # of a supported and an unsupported answer, for each passage

_SHORTEST, _LONGEST = 25, 400  # characters of a sentence that an answer may use
_FACT = regex.compile(r"(?<![\w.,])\d+(?:[.,]\d+)*(?!\w)|(?<=[\p{Ll},] )\p{Lu}\p{Ll}{2,}(?: \p{Lu}\p{Ll}{2,})*")
_HEADING = regex.compile(r"^\W*(?:\w+ ?\d+ ?:|\d+[.)\]]?\s)\s*")  # as in "passage 2:"
_OPENINGS = ("", "", "According to the passages: ", "Based on the information given, here is the answer.\n\n")


@dataclass(frozen=True)
class Made:
    index: int  # of the question that it was made from
    question: Question  # whose passage may have lost some sentences
    answer: str
    spans: list[MarkedSpan]  # none in a supported answer


def made_answers(questions: Sequence[Question], seed: int = 0) -> Iterator[Made]:
    """A supported answer is some of its passage's sentences.

    Its unsupported twin has a number or a name changed, or a sentence that was taken out of the passage, which is on
    the subject and cannot be found there. A passage too short for that borrows one from another.
    """
    passages = [max(source_texts(question)[:-1], key=len, default="") for question in questions]
    usable = [_sentences(passage) for passage in passages]
    pool = [sentence for each in usable for sentence in each]
    if not pool:
        raise InvalidInput("Examples are made from passages, and no row has one: give the dataset a column context")
    facts = [fact for sentence in pool for fact in _FACT.findall(sentence)]
    for index, (question, passage, own) in enumerate(zip(questions, passages, usable, strict=True)):
        chance = random.Random(f"{seed} {index}")
        withheld = chance.sample(own, min(PAIRS, len(own) // 3))
        if not (kept := [each for each in own if each not in withheld]):
            continue
        shorter = passage
        for sentence in withheld:
            shorter = shorter.replace(sentence, "")
        asked = _with_passage(question, passage, shorter)
        foreign = withheld + [each for each in chance.sample(pool, min(len(pool), 20)) if each not in passage]
        made: dict[str, list[MarkedSpan]] = {}
        for pair in range(PAIRS):
            opening, parts = chance.choice(_OPENINGS), _chosen(kept, question.text, chance)
            made[opening + " ".join(parts)] = []
            at = chance.randrange(len(parts))
            changed = _changed(parts[at], facts, shorter, chance) if pair % 2 or not foreign[pair:] else None
            if changed or foreign[pair:]:
                sentence, start, end = changed or (foreign[pair], 0, len(foreign[pair]))
                before = opening + "".join(f"{each} " for each in parts[:at])
                answer = before + " ".join([sentence, *parts[at + 1 :]])
                made[answer] = [MarkedSpan(start=len(before) + start, end=len(before) + end)]
        yield from (Made(index, asked, answer, spans) for answer, spans in made.items())


def _sentences(passage: str) -> list[str]:
    ends = sentence_ends(passage)
    parts = (_HEADING.sub("", passage[start:end].strip()) for start, end in zip([0, *ends], ends, strict=False))
    return list(dict.fromkeys(part for part in parts if _SHORTEST <= len(part) <= _LONGEST))


def _chosen(sentences: list[str], question: str, chance: random.Random) -> list[str]:
    """One to three, of those nearest to the question."""
    asked = set(regex.findall(r"\w{4,}", question.casefold()))
    nearest = sorted(sentences, key=lambda each: -len(asked & set(regex.findall(r"\w+", each.casefold()))))[:6]
    return chance.sample(nearest, chance.randint(1, min(3, len(nearest))))


def _changed(sentence: str, facts: list[str], passage: str, chance: random.Random) -> tuple[str, int, int] | None:
    if not (found := list(_FACT.finditer(sentence))):
        return None
    fact = chance.choice(found)
    if fact[0][0].isdigit():
        others = [f"{fact[0][:-1]}{digit}" for digit in chance.sample(range(10), 10)]
    else:
        others = [each for each in chance.sample(facts, min(len(facts), 50)) if not each[0].isdigit()]
    if not (other := next((each for each in others if not regex.search(rf"\b{regex.escape(each)}\b", passage)), None)):
        return None
    return sentence[: fact.start()] + other + sentence[fact.end() :], fact.start(), fact.start() + len(other)


def _with_passage(question: Question, old: str, new: str) -> Question:
    fields = {name: new if text == old else text for name, text in question.fields.items()}
    history = [turn | {"content": new} if turn.get("content") == old else turn for turn in question.history]
    return replace(question, fields=fields, history=history)
