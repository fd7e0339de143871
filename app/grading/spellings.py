"""The ways in which an answer may write a reference: shortened, in another order, or a letter off."""

from difflib import SequenceMatcher

import regex

from .mentions import Said
from .words import MONTHS, NEGATIONS, Words, content, names, numerals, places, words

_LAST_SYLLABLES = "이가도로와과요야다은는을를의에"  # particles that a Korean noun may also end in


def asks_who(said: Said) -> bool:
    return bool({"who", "whom", "whose"} & set(said.asked))


def same_person(short: Words, full: Words) -> bool:
    """A surname alone, or a name without its middle."""
    ends_alike = 0 < len(short) < len(full) and short[-1] == full[-1] and short[-1].isalpha() and len(short[-1]) > 3
    return ends_alike and short[:-1] in ((), full[:1]) and "and" not in full


def without_remarks(reference: str) -> str:
    """Those in brackets. The brackets of O(n) are none."""
    return regex.sub(r"(?<!\b\p{L})\([^()]*\)", " ", reference).strip()


def spellings(reference: str, said: Said) -> list[Words]:
    """The runs of the answer's words that spell the reference, in full or as it is commonly shortened."""
    main = words(without_remarks(reference)) or words(reference)
    if found := [each for each in dict.fromkeys([words(reference), main]) if places(each, said.words)]:
        return found
    run = _rearranged(reference, main, said) or _initials(reference, main, said) or _respelt(main, said)
    return [run] if run else []


def _rearranged(reference: str, main: Words, said: Said) -> Words:
    """Without what the question says, or with a word between. Only dates and lists may change their order."""
    needed, own = set(content(main)) - set(said.asked), said.own(said.words)
    if not needed or not (own <= needed or 1 < len(needed) <= 4):
        return ()
    order = [word for word in dict.fromkeys(main) if word in needed]
    for start in [at for at, word in enumerate(said.words) if word in needed][:50]:
        if not needed <= set(window := said.words[start : start + len(main) + 2]):
            continue
        run = window[: max(map(window.index, needed)) + 1]
        in_order = needed & MONTHS or "and" in main or [word for word in dict.fromkeys(run) if word in needed] == order
        lacks_middle_names = asks_who(said) and is_a_name(reference) and not any(len(word) == 1 for word in main)
        is_tight = set(content(run)) <= needed | set(said.asked) or lacks_middle_names
        if in_order and is_tight and not (NEGATIONS & set(run)) - needed:
            return run
    return ()


def _initials(reference: str, main: Words, said: Said) -> Words:
    initials = "".join(word[0] for word in content(main))
    if len(initials) < 2 or not initials.isalpha() or initials in said.asked or not is_a_name(reference):
        return ()
    return (initials,) if regex.search(rf"\b{initials.upper()}\b", said.text.replace(".", "")) else ()


def _respelt(main: Words, said: Said) -> Words:
    joined = "".join(main)
    if regex.fullmatch(r"\p{Hangul}+", joined):
        runs = ((*main[:-1], main[-1] + ending) for ending in _LAST_SYLLABLES)
        return next((run for run in runs if places(run, said.words)), ())
    for size in range(1, min(len(main) + 2, 6)) if 4 < len(joined) < 60 and not numerals(main) else ():
        for start in range(min(len(said.words), 200) - size + 1):
            run = said.words[start : start + size]
            if "".join(run) == joined or (size == len(main) > 1 and len(joined) >= 10 and _is_a_letter_off(run, main)):
                return run
    return ()


def _is_a_letter_off(run: Words, main: Words) -> bool:
    """As Micky Dolenz is from Mickey Dolenz."""
    pairs = [(a, b) for a, b in zip(run, main, strict=True) if a != b]
    return len(pairs) == 1 and all(a[:3] == b[:3] and SequenceMatcher(None, a, b).ratio() > 0.9 for a, b in pairs)


def is_a_name(reference: str) -> bool:
    own = set(content(words(reference))) - numerals(words(reference))
    return bool(own) and len(own - names(reference)) <= len(own) // 3
