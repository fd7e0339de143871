"""Yes and no."""

from collections.abc import Iterable

import regex

from .labels import Label, by_rule
from .words import words

_WORDS = {"yes": True, "yeah": True, "yep": True, "true": True, "no": False, "nope": False, "false": False}
_OPENING = regex.compile(
    rf"\W*+(?:\w+ly,? )?({'|'.join(_WORDS)})\**"
    r"(?:\s*$|\s*[-,.!:;\n\u2013\u2014]|\s+(?:it|there|you|they|he|she|we|i)\b)",
    regex.I,
)
ASKS_YES_OR_NO = regex.compile(
    r"\W*(?:is|are|was|were|do|does|did|can|could|will|would|should|has|have|may|must)\b", regex.I
)


def polarity(text: str) -> bool | None:
    """By how it opens."""
    return _WORDS[found[1].casefold()] if (found := _OPENING.match(text)) else None


def bare_polarity(reference: str) -> bool | None:
    """Of a reference that says no more than that."""
    return (
        polarity(reference)
        if words(reference)[-1:] and words(reference)[-1] in _WORDS and len(words(reference)) <= 2
        else None
    )


def by_polarity(answer: str, references: Iterable[str]) -> Label | None:
    wanted = {text: each for text in references if (each := polarity(text)) is not None}
    if not wanted or (given := polarity(answer)) is None:
        return None
    reason = f"says {'yes' if given else 'no'}"
    if given not in wanted.values():
        return by_rule(False, reason)
    return by_rule(True, reason) if len(words(answer)) == 1 or given in map(bare_polarity, wanted) else None
