"""Numbers as people write them."""

from fractions import Fraction

import regex

_SMALL = """zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen
    seventeen eighteen nineteen"""
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_NAMED = {word: number for number, word in enumerate(_SMALL.split())}
_NAMED |= {word: 10 * number for number, word in enumerate(_TENS.split(), 2)}
_SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}

_SCALE = rf"(?i:{'|'.join(_SCALES)})\b"
_BELOW_100 = (
    rf"(?i:(?:{'|'.join(_TENS.split())})(?:[- ](?:{'|'.join(_SMALL.split()[1:10])}))?|{'|'.join(_SMALL.split())})\b"
)
_DIGITS = (
    r"\d{1,99} \d{1,3}/[1-9]\d{0,2}(?![\d/])|(?<![\d/])\d{1,99}/[1-9]\d{0,99}(?![\d/])"
    r"|(?:\d{1,3}(?:,\d{3}){1,30}(?!\d)|\d{1,200})(?:\.\d{1,200})?(?:[eE][-+]?\d{1,3}(?!\w))?|(?<![\w.])\.\d{1,200}"
)
# A minus sign counts, unless it joins two things as in "2-3" or "B-52".
QUANTITY = (
    r"(?:(?<![\w)])-|\b(?i:minus|negative) )?\p{Sc}?"
    rf"(?:(?:{_DIGITS})(?: {_SCALE})?|\b(?:{_BELOW_100}|(?i:a)(?= {_SCALE}))"
    rf"(?: {_SCALE}(?: (?:and )?{_BELOW_100})?){{0,6}})"
    r"(?: and a half\b)?"
)


def value_of(quantity: str) -> Fraction:
    """Of a text that `QUANTITY` matches."""
    text, minus = regex.subn(r"^(?:-|minus |negative )", "", regex.sub(r"[\p{Sc},]", "", quantity.lower()))
    text = regex.sub(r"^a ", "one ", text).replace("and a half", "1/2")
    total = part = Fraction(0)
    for word in regex.split(r" (?:and )?|(?<!\de)-", text):
        if word not in _SCALES:
            part += _NAMED[word] if word in _NAMED else Fraction(word)
        elif _SCALES[word] <= 100:
            part *= _SCALES[word]
        else:
            total, part = total + part * _SCALES[word], Fraction(0)
    return -(total + part) if minus else total + part
