"""What is known of a token beside its state: how likely it was, and how much of its wording the prompt has."""

from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
import regex
from numpy.typing import NDArray

from ..data.question import Question
from .reading import Reading

Floats = NDArray[np.float64]

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_WORD = regex.compile(rf"[{_UNSPACED}]|[\w--[{_UNSPACED}]]+", regex.V1)
_SENTENCE_END = regex.compile(
    r"(?<=[\p{L}\d)\"'%]{2}[.!?][\"')]?)(?=\s+[^\p{Ll}\s])|(?<=[\u3002\uff01\uff1f\u0964])|(?<=\S) ?(?=\n)"
)
_STEM, _SHORT = 5, 3  # letters that tell a word, and the length up to which it is probably a function word
_WINDOW = 9  # tokens
_SHARES = ("new_words", "new_numbers", "new_names", "known_pairs", "known_triples", "asked_words")
NAMES = (*_SHARES, "surprise")


def source_texts(question: Question) -> list[str]:
    turns = (str(turn.get("content") or "") for turn in question.history)
    return [*question.fields.values(), *turns, question.shown]


def sentence_ends(text: str) -> list[int]:
    return [*(found.start() for found in _SENTENCE_END.finditer(text)), len(text)]


def _stem(word: str) -> str:
    return word.casefold() if word[0].isdigit() else word.casefold().removesuffix("s")[:_STEM]


@lru_cache(8)
def _grams(text: str) -> set[tuple[str, ...]]:
    stems = list(map(_stem, _WORD.findall(text)))
    return {tuple(stems[at : at + size]) for size in (1, 2, 3) for at in range(len(stems))}


class _Word(NamedTuple):
    start: int
    end: int
    values: list[bool]


class TokenLayout:
    """Where an answer's tokens lie among its words and sentences."""

    def __init__(self, reading: Reading) -> None:
        self._reading, self.bounds = reading, reading.bounds
        self.sentence = np.unique(
            np.searchsorted(sentence_ends(reading.answer), self.bounds[:, 1]), return_inverse=True
        )[1]

    @cached_property
    def own(self) -> Floats:
        """`[tokens, len(NAMES)]`."""
        reading = self._reading
        shares = np.zeros((len(reading.answer) + 1, len(_SHARES)))
        for word in self._words():
            shares[word.start + 1 : word.end + 1] = word.values
        surprise = np.log1p(-np.clip(np.asarray(reading.logprobs, np.float64), -50, 0))
        return np.column_stack([shares[self.bounds[:, 1]], surprise])

    def in_context(self, values: Floats) -> Floats:
        """Each column as it is, and its means over the nearby tokens, the sentence and the answer; then two sizes."""
        count, sizes = len(values), np.bincount(self.sentence)
        sums, at = np.vstack([np.zeros(values.shape[1]), values.cumsum(0)]), np.arange(count)
        low, high = np.maximum(at - _WINDOW // 2, 0), np.minimum(at + _WINDOW // 2 + 1, count)
        nearby = (sums[high] - sums[low]) / (high - low)[:, None]
        by_sentence = np.diff(sums[[0, *sizes.cumsum()]], axis=0) / sizes[:, None]
        whole = np.broadcast_to(sums[-1] / count, values.shape)
        lengths = [np.log(sizes)[self.sentence], np.full(count, np.log(count))]
        return np.column_stack([values, nearby, by_sentence[self.sentence], whole, *lengths])

    def _words(self) -> list[_Word]:
        question, answer = self._reading.question, self._reading.answer
        known, asked = _grams("\n".join(source_texts(question))), _grams(question.text)
        found = list(_WORD.finditer(answer))
        stems, words = [_stem(each[0]) for each in found], []
        for at, (each, stem) in enumerate(zip(found, stems, strict=True)):
            is_new, is_long = (stem,) not in known, len(each[0]) > _SHORT or not each[0].isascii()
            opens = not answer[max(0, each.start() - 2) : each.start()].strip(" \n.:*-!?")
            is_item_number = opens and answer[each.end() : each.end() + 1] in (".", ")")
            in_run = [
                any(
                    tuple(stems[start : start + size]) in known
                    for start in range(max(0, at - size + 1), min(at, len(stems) - size) + 1)
                )
                for size in (2, 3)
            ]
            is_number, is_name = stem[:1].isdigit() and not is_item_number, each[0][0].isupper() and not opens
            values = [
                is_new and is_long,
                is_new and is_number,
                is_new and is_name,
                *in_run,
                is_long and (stem,) in asked,
            ]
            words.append(_Word(each.start(), each.end(), values))
        return words
