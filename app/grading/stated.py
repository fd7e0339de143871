"""The part of an answer that it sets off as its result."""

import regex

LONGEST_READ = 20_000  # characters

_BOXED = regex.compile(r"\\(?:boxed|fbox)\s*(?=\{)")
_MARKED = regex.compile(
    r"(?:^####(?= *[-$]?\d)|^A:|\b(?i:answer)\**(?: is(?! not| no longer)\b:?|:)"
    r"|答案\s*[是为為:\uff1a]+)[\s*]*+([^\n]+)",
    regex.M,
)
_WRAPPED = regex.compile(r"\\(?:text|textbf|textrm|mathrm|mathbf|mbox)\s*\{([^{}]*)\}")


def within_limit(answer: str) -> str:
    """A longer answer is read by its start and its end."""
    half = LONGEST_READ // 2
    return answer if len(answer) <= LONGEST_READ else f"{answer[:half]}\n{answer[-half:]}"


def boxed(answer: str) -> str | None:
    if not (starts := [found.end() for found in _BOXED.finditer(answer)]):
        return None
    depth = 0
    for brace in regex.finditer(r"(?<!\\)[{}]", answer, pos=starts[-1]):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return answer[starts[-1] + 1 : brace.start()].strip()
    return None


def stated(answer: str) -> str | None:
    """The last `\\boxed{…}`, or else the rest of the line after the last `####`, `A:` or "the answer is"."""
    return boxed(answer) or next(reversed(_MARKED.findall(answer)), None)


def unwrapped(text: str) -> str:
    """Without LaTeX's marks around words."""
    return _WRAPPED.sub(r" \1 ", text).strip()
