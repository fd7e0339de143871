"""A shell passes '\\n' on as a backslash and an n."""

import re
from collections.abc import Sequence

_LATEX = r"n(?:eq?|abla|u|ot|otin|eg|ewline)|t(?:imes|heta|anh?|au|op?|frac|ilde|riangle)|r(?:ho|angle|m|floor|ceil)"
_ESCAPE = re.compile(rf"\\(?!(?:{_LATEX})(?![a-z])|text|right)([nrt])")
_MEANT = {"n": "a line break", "r": "a carriage return", "t": "a tab"}


def escape_hint(name: str, texts: Sequence[str]) -> str | None:
    """None where there is a real line break too: whoever could type that means the backslash."""
    if any("\n" in text for text in texts) or not (found := next(filter(None, map(_ESCAPE.search, texts)), None)):
        return None
    return (
        f"{name} holds {found[0]} as a backslash and the letter {found[1]}. "
        f"For {_MEANT[found[1]]}, write $'{found[0]}' in a shell, or \"{found[0]}\" in JSON or Python"
    )
