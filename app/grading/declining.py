"""Whether a model itself says that it does not know."""

import regex

_OPENING_CHARACTERS = 300
_KNOWING = r"(?:know|answer|say|tell|determine|find|provide|help|recall|remember|confirm|verify)"
_SOURCE = r"(?:passages?|context|text|documents?|articles?|sources?|information)"
_DECLINES = regex.compile(
    rf"""(?:(?:i(?:'m|\ am)\ (?:sorry|afraid)|i\ apologi[sz]e|sorry|unfortunately|as\ an\ ai[\w\ ]*)[,.]?\ (?:but\ )?)*
    (?:(?:based\ on|according\ to|from)\ [\w\ ]{{1,40}},\ )?
    (?: i\ (?:really\ |honestly\ )?(?:do\ not|don'?t|cannot|can'?t|can\ not|could\ not|couldn'?t)
            \ (?:really\ )?(?:{_KNOWING}
            |have\ (?:\w+\ ){{0,2}}(?:information|access|answer|idea|context|data|knowledge))
            (?!\ falling|\ myself)
      | (?:i(?:'m|\ am)\ |it\ is\ |it's\ )?(?:not\ able|unable|not\ possible|impossible)\ to\ {_KNOWING}
      | i(?:'m|\ am)\ (?:not\ (?:sure|certain|aware)|unsure) | i\ have\ no\ (?:idea|information|knowledge|way)
      | (?:there\ is|there's)\ (?:no|not\ enough|insufficient)\ (?:\w+\ )?(?:information|mention)
      | (?:the|this|these)\ (?:\w+\ )?{_SOURCE}\ (?:\w+\ )?(?:do(?:es)?\ not|doesn't|don't)
            \ (?:say|mention|state|specify|provide|contain|give|include|answer)
      | (?:unknown|unanswerable|n/a|no\ idea|no\ answer|not\ sure|do(?:n't|\ not)\ know|cannot\ be\ determined
            |not\ (?:mentioned|stated|specified|given|provided|enough\ information)[\w\ ]{{0,30}})\W*$
    )(?!\w)""",
    regex.VERBOSE,
)
_GOES_ON_TO_ANSWER = regex.compile(
    r"\b(?:but|however|though)\b,?+ (?!(?:you|please|if you (?:can|could|give|provide)"
    r"|i (?:can|could) (?:help|try|suggest)"
    r"|i(?:'d| would|'m| am)? (?:recommend|suggest|be happy|happy|here))\b)"
)


def declines(answer: str) -> bool:
    """By how an English answer opens."""
    opening = " ".join(answer[:_OPENING_CHARACTERS].casefold().replace("\u2019", "'").split()).lstrip("*\"' ")
    return bool(found := _DECLINES.match(opening)) and not _GOES_ON_TO_ANSWER.search(opening, found.end())
