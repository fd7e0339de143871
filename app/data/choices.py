"""Multiple choice: a row's options, and which of them is right."""

from collections import Counter
from itertools import takewhile
from string import ascii_uppercase
from typing import Any, Literal

import regex

from ..core.errors import InvalidInput
from .cells import as_list, as_text
from .tables import MISSING, Record, column_key, nested

ChoiceKey = Literal["auto", "letter", "from_0", "from_1", "text"]
Choices = dict[str, str]
"""Each option's text, by the label that the prompt shows."""

_ROWS_TO_EXPECT_A_ZERO = 6
_LISTED = regex.compile(r"\s*\(?(\w{1,2})[.)]\s(.*)")


def lettered_columns(record: Record) -> list[Any] | None:
    """The options of a table that has the columns A, B, C, ..."""
    options: list[Any] = []
    while len(options) < len(ascii_uppercase) and (value := record.get(ascii_uppercase[len(options)])) is not MISSING:
        options.append(value)
    return options if len(options) > 2 else None


def read_choices(value: Any) -> Choices:
    """A list of texts or of `{label, text}`; ARC's `{label: [...], text: [...]}`; or `{"A": text, ...}`."""
    value = nested(value)
    if isinstance(value, list) and value and all(isinstance(each, dict) for each in value):
        value = {key: [each.get(key) for each in value] for key in value[0]}
    if isinstance(value, dict):
        fields = {column_key(str(key)): each for key, each in value.items()}
        if "text" not in fields and any(len(key) > 2 for key in fields):
            raise InvalidInput(f"the choices have the fields {', '.join(fields):.200}: give columns a dotted path")
        texts = as_list("choices", fields.get("text", list(value.values())))
        labels = as_list("choices", fields.get("label", []) if "text" in fields else list(value))
    else:
        texts, labels = as_list("choices", value), []
    options = [as_text("choices", "" if text is None else text).strip() for text in texts]
    while options and not options[-1]:  # a table has as many columns as its longest row needs
        options.pop()
    if not 2 <= len(options) <= len(ascii_uppercase):
        raise InvalidInput(f"a row has 2 to {len(ascii_uppercase)} choices, and this one has {len(options)}")
    choices = dict(zip((as_text("choices", each).strip() for each in labels or ascii_uppercase), options, strict=False))
    if len(choices) != len(options):
        raise InvalidInput("each of the choices needs a label of its own")
    return choices


def listed(choices: Choices) -> str:
    return "\n".join(f"{label}. {text}" for label, text in choices.items())


def unlisted(text: str) -> tuple[str, Choices | None]:
    """The text before a list of choices that ends it, and those."""
    lines = text.rstrip().split("\n")
    found = list(takewhile(bool, map(_LISTED.fullmatch, reversed(lines[1:][-len(ascii_uppercase) :]))))
    labels = [each[1].upper() for each in found if each]
    count = next((place for place, label in enumerate(labels, 1) if label in ("A", "1")), len(labels))
    choices = {each[1]: each[2].strip() for each in reversed(found[:count]) if each}
    return ("\n".join(lines[:-count]), choices) if len(choices) == count > 1 else (text, None)


class AnswerKeys:
    """Reads which choice is right, and watches a whole file for signs that it counts from 1."""

    def __init__(self, reading: ChoiceKey) -> None:
        self._reading = reading
        self._indexes = Counter[int]()
        self._has_one_too_many = False

    def right(self, value: Any, choices: Choices) -> list[str]:
        keys = [value] if value in choices.values() else as_list("answers", value)
        return [self._choice(key, choices) for key in keys]

    def check_counting(self, source: str) -> None:
        """Each row of a file that counts from 1 would be graded against the next choice."""
        advice = "no answer is 0. If the file counts choices from 1, set choice_key to from_1; if not, to from_0"
        if self._reading != "auto" or not self._indexes or self._indexes[0]:
            return
        if self._has_one_too_many or self._indexes.total() >= _ROWS_TO_EXPECT_A_ZERO:
            raise InvalidInput(f"{source}: {advice}")

    def _choice(self, key: Any, choices: Choices) -> str:
        name, texts, reading = as_text("answer", key).strip(), list(choices.values()), self._reading
        bare = name.strip("().").removesuffix(".0").upper()
        number = int(bare) if bare.isdecimal() and len(bare) < 4 else -1
        readings: dict[ChoiceKey, str | None] = {
            "letter": next((text for label, text in choices.items() if label.upper() == bare), None),
            "from_0": texts[number] if 0 <= number < len(texts) else None,
            "from_1": texts[number - 1] if 1 <= number <= len(texts) else None,
            "text": next((text for text in texts if text.casefold() == name.casefold()), None),
        }
        if reading == "auto":
            by_place: ChoiceKey = "from_0" if readings["letter"] is None else "letter"
            is_index = not isinstance(key, str | bool) and number >= 0
            reading = by_place if is_index or readings["text"] is None else "text"
            if reading == "text" and readings[by_place] not in (None, readings["text"]):
                raise InvalidInput(
                    f"the answer {name!r} is one choice's place and another's text: "
                    f"set choice_key to {by_place} or text"
                )
        if (text := readings[reading]) is None:
            self._has_one_too_many |= number == len(texts)
            advice = ". If the file counts from 1, set choice_key to from_1" if number == len(texts) else ""
            raise InvalidInput(f"the answer {name!r:.80} is none of the {len(texts)} choices{advice}")
        if reading == "from_0":
            self._indexes[number] += 1
        return text
