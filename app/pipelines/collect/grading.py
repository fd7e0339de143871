"""Is a generated answer right?"""

from collections.abc import Sequence

import regex

from ...errors import InvalidInput
from ...verifiers.forms import THOUSANDS, Grading, normal_form

_DECIMAL_COMMA = regex.compile(r"-?[\d. ]+,\d+")


def reference_form(reference: str, grading: Grading) -> str:
    if grading == "number" and _DECIMAL_COMMA.fullmatch(THOUSANDS.sub("", reference).strip()):
        raise InvalidInput(f"the reference {reference!r} is not one number: write decimals with a point")
    if not (form := normal_form(reference, grading)):
        raise InvalidInput(f"the reference {reference!r:.80} holds no {'number' if grading == 'number' else 'word'}")
    return form


def is_right(answer: str, references: Sequence[str], grading: Grading) -> bool:
    """Both sides are in their normal form."""
    if grading == "contains":
        return any(f" {reference} " in f" {answer} " for reference in references)
    return answer in references
