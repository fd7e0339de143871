"""Numbers and formulas, compared by value."""

from fractions import Fraction
from typing import NamedTuple

import regex

from . import formulas
from .labels import Label, by_rule, quoted
from .numbers import QUANTITY, value_of
from .stated import boxed, stated, unwrapped
from .words import MONTHS, plain, sentences

_TIDYING = [
    (regex.compile(pattern), replacement)
    for pattern, replacement in [
        (r"(?<=\d)(?:,\\! ?|\{,\}|\\,|[\u202f\u2009\xa0])(?=\d{3})", ","),
        (r"(?<![\w)] ?)(\d{1,3})((?: \d{3})+)(?!\d)", lambda found: found[1] + found[2].replace(" ", ",")),
        (r"(?<=\p{L}{2}|\bm|\p{L}\})(?:\^\{?[23]\}?|[²³])", ""),  # of a unit
        (r"(?<=[\d)a-z])([²³])", lambda found: "^" + plain(found[1])),
        (r"\^\{?\\circ\}?|°", " degrees"),
        (r"(\d+(?:\.\d+)?) ?(?:[x\xd7*]|\\times|\\cdot) ?10\^\{?(-?\d{1,3})\}?", r"\1e\2"),
        (r"(\d?) ?\\[dt]?frac ?(?:\{(\d+)\}|(\d)) ?(?:\{(\d+)\}|(\d))", r"\1 \2\3/\4\5"),
        (r"(?<![\w)] ?)- (?=\d+/)", "-"),
        (r"\\(?=[$%])|\\[!,; ]|\\[()\[\]]|<<[^<>]{1,99}>>|\*\*", ""),
        (r"\$(?!\d)", ""),
    ]
]
_NUMBER = regex.compile(
    rf"(?<![\p{{Latin}}\d:]|\d\.)(?P<number>{QUANTITY}|\b(?:once|twice)\b)"
    r"(?![:.]?\d|[kKM]\b|(?<=\d0)'?s\b)(?P<share> ?(?:%|percent))?"
)
_ALONE = regex.compile(rf"(?P<number>{QUANTITY})(?P<share> ?%)?(?: degrees)?\.?")
_IN_BRACKETS = regex.compile(r"\(\p{Sc}?([\d,.]+)\)")  # as accountants write a negative number
_DECIMAL_COMMA = regex.compile(r"-?\d+,\d\d?")
_FORMULA_SIGN = regex.compile(r"\\[a-z]{2,}|[\^√π∞]|\d_|\d[xyzni]\b|\b[xyz] ?[-+*/]|^[(\[] ?-?[\d./]+, ?-?\d")
_IS_FORMULA = regex.compile(
    r"\\[a-z{]|[\^=√π]|\d_|\d[a-z]\b(?<!\ds)|\b[a-z](?: ?[+*/] ?| - )\w|\d ?\+ ?\d"
    r"|^[(\[-]*[\d./]+(?:, ?-?[\d./]+)+[)\]]?$"
)
_OPERATION = regex.compile(r"[\d)] ?[-+*/x\xd7÷] ?[\p{Sc}(]?\d[^=\n]{0,80}=|\w = \p{Sc}?-?\d")
_PLEASANTRY = regex.compile(r"\b(?:i hope|hope (?:this|that)|let me know|feel free)\b", regex.I)
_CONCLUSION = regex.compile(r"\W*(?:so|therefore|thus|hence|in total|finally|in all|altogether|that means)\b", regex.I)
_DENIED = regex.compile(
    r"(?:\bnot|n't|\bnever|\binstead of|\bthan)(?: (?:be|have|equal|exactly|in|to)){0,2} $", regex.I
)
_ONE_OF_SEVERAL = regex.compile(
    r"\d\w{0,9}(?: \w+)?,? or (?:\w+ )?\p{Sc}?\d|\d(?: to |[-\u2013])\p{Sc}?\d|between \S*\d"
)
_PRONOUN = regex.compile(r"\b(?:(?:the|this|that|no|which|each) one|one (?:of|can|could|might|another))\b", regex.I)
_DAY = regex.compile(r"\b(?:\d\d?(?:st|nd|rd|th)?(?: of)? \L<m>|\L<m> \d\d?(?:st|nd|rd|th)?)\b", regex.I, m=MONTHS)


class Number(NamedTuple):
    value: Fraction
    is_share: bool = False
    currency: str = ""

    @property
    def is_year(self) -> bool:
        return self.value.denominator == 1 and 1000 <= self.value <= 2100

    def equals(self, other: "Number") -> bool:
        """50% is 50, and 0.5. A third may be written with six digits."""
        if self.currency and other.currency and self.currency != other.currency:
            return False
        pairs = [(self.value, other.value)]
        if self.is_share != other.is_share:
            pairs.append((self.value / 100, other.value) if self.is_share else (self.value, other.value / 100))
        return any(
            a == b or (_repeats(a) != _repeats(b) and abs(a - b) * 10**5 < min(abs(a), Fraction(1))) for a, b in pairs
        )


def _repeats(value: Fraction) -> bool:
    return pow(10, 400, value.denominator) != 0


def _tidy(text: str) -> str:
    for pattern, replacement in _TIDYING:
        text = pattern.sub(replacement, text)
    return " ".join(plain(unwrapped(text)).split())


def _number(found: regex.Match[str]) -> Number:
    text = {"once": "1", "twice": "2"}.get(found["number"], found["number"])
    return Number(value_of(text), bool(found["share"]), "".join(regex.findall(r"\p{Sc}", text)))


def as_number(text: str) -> Number | None:
    """If it is a number and nothing else. A unit in LaTeX's `\\text` is left aside."""
    text = _tidy(regex.sub(r"(?<=[\d}] ?)\\(?:text|mbox)\{[a-z .]+\}(?:\^\d)?$", "", text.strip()))
    if negative := _IN_BRACKETS.fullmatch(text):
        text = f"-{negative[1]}"
    return _number(found) if (found := _ALONE.fullmatch(text)) else None


def is_formula(text: str) -> bool:
    """Ranges, scores and names such as 1914-18, 3-1 and B-52 are not."""
    bare = regex.sub(r"\\(?:begin|end|text|mbox)\{[^}]*\}|\\[a-z]+|\b(?:sin|cos|tan|log|ln|sqrt|pi|exp)\b", " ", text)
    if regex.search(r"\p{L}{3}|[^\p{Latin}\p{Greek}\P{L}]", bare) or not regex.search(
        r"[\w\\]", regex.sub(r"\\text\{[^}]*\}", "", text)
    ):
        return False
    return bool(_IS_FORMULA.search(text))


def result_of(answer: str, question: str) -> tuple[str, bool]:
    """The part of an answer that holds its number, and whether the answer is worked out towards it."""
    if (part := stated(answer)) and (boxed(answer) or _NUMBER.search(_tidy(part)) or is_formula(part)):
        return sentences(part)[0].rpartition("=")[2] if not boxed(answer) else part, False
    asked, parts = _numbers(question), sentences(answer)
    numbered = [part for part in parts if _numbers(part) and not _PLEASANTRY.search(part)] or parts
    is_sum = sum(not each.is_year for each in asked) > 1
    if is_sum or _OPERATION.search(_tidy(answer)) or (len(parts) > 1 and _CONCLUSION.match(numbered[-1])):
        return (numbered[0] if as_number(numbered[0]) and not regex.match(r"1\.", answer) else numbered[-1]), True
    return next((part for part in numbered if set(_numbers(part)) - set(asked)), numbered[0]), False


def _numbers(text: str) -> list[Number]:
    return [_number(found) for found in _NUMBER.finditer(_tidy(text))]


def offered(answer: str, question: str, like: Number | None = None) -> list[Number]:
    """The numbers that may be the answer's result. `like` tells a year from a count."""
    part, is_worked = result_of(answer, question)
    if alone := as_number(part):
        return [alone]
    text = _PRONOUN.sub(" ", _DAY.sub(" ", _tidy(part)))
    if "=" in text:
        text = text.rpartition("=")[2]
    outside = regex.sub(r"\([^()]*\)", "", text)
    text = outside if _NUMBER.search(outside) else text
    found = [
        each for each in _NUMBER.finditer(text) if not _DENIED.search(text[max(0, each.start() - 30) : each.start()])
    ]
    numbers = list(map(_number, found))
    asked = _numbers(question)
    numbers = [each for each in numbers if each not in asked] or numbers
    if like and not is_worked:
        numbers = [each for each in numbers if each.is_year == like.is_year] or numbers
    if len(numbers) > 1 and not _ONE_OF_SEVERAL.search(text) and (is_worked or stated(answer)):
        return [numbers[-1] if is_worked and "=" not in part else numbers[0]]
    return list(dict.fromkeys(numbers))


def by_value(answer: str, reference: str, question: str) -> Label:
    """`reference` is a number or a formula."""
    wanted, (part, _) = as_number(reference), result_of(answer, question)
    if _DECIMAL_COMMA.fullmatch(reference) and as_number(reference.replace(",", ".")) in offered(answer, question):
        return by_rule(True, f"equals {quoted(reference)}, read with a decimal comma")
    if wanted is None or (not as_number(part) and _FORMULA_SIGN.search(_tidy(part).rpartition("=")[2].strip())):
        return _by_formula(answer, reference)
    numbers = offered(answer, question, wanted)
    said = " and ".join(quoted(str(each.value)) for each in numbers[:3]) or "no number"
    if not any(map(wanted.equals, numbers)):
        return by_rule(False, f"gives {said}")
    if all(map(wanted.equals, numbers)):
        return by_rule(True, f"gives {said}, which equals {quoted(reference)}")
    if _ONE_OF_SEVERAL.search(_tidy(part)):
        return by_rule(False, f"leaves the choice between {said}")
    return Label(None, "rule", f"gives {said}, and it is not clear which is its answer")


def formula_of(answer: str) -> str | None:
    """The formula that an answer ends with, where it is set off from the words."""
    if inside := boxed(answer):
        return inside
    part = sentences(stated(answer) or answer)[0 if stated(answer) else -1].strip().removesuffix(".")
    if marked := regex.findall(r"\$+([^$]+)\$|\\\((.{1,500}?)\\\)|\\\[(.{1,500}?)\\\]", part):
        return "".join(marked[-1]) if not regex.search(r"\$,? or \$|\b(?:not|than) \$", part) else None
    if regex.search(r"\b(?:not|or|than)\b", part):
        return None
    tail = regex.split(r"\b(?:is|are|equals?|get|gives|be|to)\b:?|: ", part)[-1].strip()
    return tail if is_formula(tail) or as_number(tail) else None


def compact(formula: str) -> str:
    return regex.sub(r"\\left|\\right|\\[!,; ]|[\s$]", "", formula).replace(r"\dfrac", r"\frac")


def _by_formula(answer: str, reference: str) -> Label:
    if not (formula := formula_of(answer)):
        return by_rule(False, "ends with no one formula")
    is_equal = compact(formula) == compact(reference) or formulas.equal(
        _latex(reference), f"\\boxed{{{_latex(formula)}}}"
    )
    if is_equal is None:
        return Label(None, "rule", f"{quoted(formula)} is too large to compare in {formulas.SECONDS} seconds")
    return by_rule(is_equal, f"{quoted(formula)} {'equals' if is_equal else 'differs from'} {quoted(reference)}")


def _latex(formula: str) -> str:
    formula = regex.sub(r"(?<!\\)\$", "", formula).replace("²", "^2").replace("³", "^3").replace("**", "^")
    formula = regex.sub(r"√(\w+)|(?:√|(?<!\\)sqrt)\(([^()]*)\)", r"\\sqrt{\1\2}", formula)
    return regex.sub(r"π|(?<![\\a-z])pi\b", r"\\pi ", formula)
