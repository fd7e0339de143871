"""Text as the rules of `meaning` read it: words without case, accents, articles or plurals, and numbers by value."""

import calendar
import unicodedata
from functools import lru_cache

import regex

from .numbers import QUANTITY, value_of

Words = tuple[str, ...]

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_LETTER = rf"[[\w--_]--[{_UNSPACED}]]"
_TOKEN = regex.compile(
    rf"(?P<time>\d{{1,3}}(?::\d{{1,3}})+|\d{{1,3}}0s\b|\d+(?:\.\d+){{2,}})|(?P<number>{QUANTITY})(?i:st|nd|rd|th)?(?!\d)"
    rf"|{_LETTER}+(?:\+\+|#)?|[{_UNSPACED}\p{{Sm}}\p{{So}}]",
    regex.V1,
)
_ACCENT = regex.compile(r"(?<=[\p{Latin}\p{Greek}]\p{M}{0,3})\p{M}|\p{Cf}")
_UNACCENTED = str.maketrans({"ø": "o", "ł": "l", "đ": "d", "\u0131": "i", "æ": "ae", "œ": "oe", "ё": "\u0435"})
_ARTICLE = regex.compile(r"(?:\b(?:(?i:the|an)|a)|(?<=(?:^|[.:!?\n])\W{0,3})A(?! (?:is|or|and)\b))(?=[ \t]+[\"'*]*\w)")
_ISO_DATE = regex.compile(r"\b(\d{4})-(0[1-9]|1[0-2])-(\d\d)\b")
_REWRITES = [
    (regex.compile(pattern, regex.I), replacement)
    for pattern, replacement in [
        (r"\b(?:can't|cannot)", "can not"),
        (r"\bwon't", "will not"),
        (r"n't\b", " not"),
        (r"(?<!\d)'s\b|(?<=\w)'(?=\p{L})", ""),
        (r"(?<=\b\p{L})\.(?=\p{L}\b)", ""),  # U.S.A. and p.m.
        (r"(?<=\d):00(?= ?[ap]m\b)", ""),
        (r"&", " and "),
        (r"%|\bper cent\b", " percent "),
    ]
]
_SENTENCE_END = regex.compile(
    r"(?<=[.!?][\"')*]{0,2})(?<!\b(?:\p{Lu}|Mrs?|Ms|Dr|St|Mt|Jr|Sr|vs|Inc|Co|Gen|Rev|e\.g|i\.e|[ap]\.m)\.|^ ?\d\d?\.)"
    r"\s+(?![\p{Ll}\s])|\s*\n\s*|(?<=[\u3002\uff01\uff1f])",
    regex.M,
)
# Korean writes a noun's particles and "is" onto it.
_PARTICLES = regex.compile(
    r"(?<=\p{Hangul}{2})(?:입니다|이에요|예요|이었습니다|였습니다|이었다|였다|이다|이고|이며|에서|으로|[은는을를의에])(?!\w)"
)
_ORDINALS = "first second third fourth fifth sixth seventh eighth ninth tenth eleventh twelfth"
_ALIASES = (
    {word: str(number) for number, word in enumerate(_ORDINALS.split(), 1)}
    | {name[:3].lower(): name.lower() for name in calendar.month_name[1:]}
    | {"st": "saint", "mt": "mount", "ave": "avenue", "km": "kilometer", "kg": "kilogram", "cm": "centimeter"}
    | {"metre": "meter", "kilometre": "kilometer", "centimetre": "centimeter", "ft": "feet", "foot": "feet"}
)
MONTHS = {name.lower() for name in calendar.month_name[1:]}
NEGATIONS = {"not", "no", "non", "never", "neither", "nor", "none", "nothing", "nobody", "without"}
FILLERS = set(
    regex.findall(
        r"\w+",
        """it its they them their he his she her i we our you your this that these those there is are was were be been
        being has have had do does did will would of in on at to by for from with as and then also so what which who
        whom whose when where why how answer correct called named known located think believe please""",
    )
)


def plain(text: str) -> str:
    text = unicodedata.normalize("NFKC", regex.sub(r"(?<=\d)(?=[¼-¾⅐-⅞])", " ", text))
    return text.replace("\u2019", "'").replace("\N{MINUS SIGN}", "-").replace("\N{FRACTION SLASH}", "/")


@lru_cache(4096)
def words(text: str) -> Words:
    text = _ARTICLE.sub("", _PARTICLES.sub("", plain(text)))
    text = _ISO_DATE.sub(lambda date: f"{calendar.month_name[int(date[2])]} {date[3]} {date[1]}", text)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    text = unicodedata.normalize("NFD", text.casefold().translate(_UNACCENTED))
    return tuple(map(_word, _TOKEN.finditer(unicodedata.normalize("NFC", _ACCENT.sub("", text)))))


def _word(token: regex.Match[str]) -> str:
    if token["number"]:
        return str(value_of(token["number"]))
    word = token[0].removeprefix("0") if token["time"] else token[0]
    if len(word) > 3 and word.isascii() and word not in FILLERS and not word.endswith(("ss", "us", "is")):
        word = word[:-3] + "y" if word.endswith("ies") and len(word) > 4 else word.removesuffix("s")
    return _ALIASES.get(word, word)


def content(text: Words) -> Words:
    return tuple(word for word in text if word not in FILLERS) or text


def numerals(text: Words) -> set[str]:
    return {word for word in text if word.lstrip("-")[:1].isdecimal()}


def names(text: str) -> set[str]:
    """The words with a capital, but for one that has it only because it opens a sentence."""
    found = set()
    for sentence in sentences(text):
        parts = regex.findall(r"\p{L}[\p{L}\p{M}'\u2019]*", sentence)
        opens_as_name = len(parts) == 1 or (len(parts) > 1 and parts[1][0].isupper())
        found |= {word for part in parts[0 if opens_as_name else 1 :] if part[0].isupper() for word in words(part)}
    return found - FILLERS - NEGATIONS - {"the", "a", "an"}


def sentences(text: str) -> list[str]:
    return [part for part in _SENTENCE_END.split(text) if any(map(str.isalnum, part))] or [text]


def places(part: Words, whole: Words) -> list[int]:
    return (
        [at for at, word in enumerate(whole) if word == part[0] and whole[at : at + len(part)] == part] if part else []
    )
