"""A shell passes '\\n' on as a backslash and an n."""

import re
from collections.abc import Iterable

_ESCAPE = re.compile(r"\\([nrt])(?![a-z])")  # not LaTeX's \times or \neq
_MEANT = {"n": "a line break", "r": "a carriage return", "t": "a tab"}


def escape_hint(name: str, texts: Iterable[str]) -> str | None:
    if not (found := next(filter(None, map(_ESCAPE.search, texts)), None)):
        return None
    return (
        f"{name} holds {found[0]} as a backslash and the letter {found[1]}. "
        f"For {_MEANT[found[1]]}, write $'{found[0]}' in a shell, or \"{found[0]}\" in JSON or Python"
    )
