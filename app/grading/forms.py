"""An answer as `contains`, `exact` and `number` read it: two answers are the same when their forms are."""

import unicodedata
from fractions import Fraction
from typing import Literal

import regex

Matching = Literal["contains", "exact", "number"]

# A minus sign, unless it joins two things as in "2-3" or "B-52".
_SIGN = r"(?:(?<![\w)])-)?"
# Scripts written without spaces have no word borders to respect, so each character is a word.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_LETTER = rf"[[\w--_]--[{_UNSPACED}]]"
_WORD = regex.compile(
    rf"{_SIGN}\d+(?:[.,]\d+)*+(?!{_LETTER})|{_LETTER}+(?:\+\+|#)?|[{_UNSPACED}\p{{Sm}}\p{{Sc}}\p{{So}}]", regex.V1
)
THOUSANDS = regex.compile(r"(?<=\d)(?:,|\{,\})(?=\d{3}(?!\d))")
_LATEX_FRACTION = regex.compile(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}")
_NUMBER = regex.compile(rf"{_SIGN}\p{{Sc}}?(?:\d+/[1-9]\d*|\d+(?:\.\d+)?|(?<![\w.])\.\d+)")
_LONGEST_NUMBER = 1000


def normal_form(text: str, matching: Matching) -> str:
    """The text's last number, or its words without case and punctuation. Empty when it has none."""
    text = THOUSANDS.sub("", unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-"))
    if matching != "number":
        return " ".join(_WORD.findall(text.casefold()))
    numbers = _NUMBER.findall(_LATEX_FRACTION.sub(r"\1/\2", text).replace("\N{FRACTION SLASH}", "/"))
    if not numbers or len(numbers[-1]) > _LONGEST_NUMBER:
        return ""
    return str(Fraction(regex.sub(r"\p{Sc}", "", numbers[-1])))
