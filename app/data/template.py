"""`prompt_template`: the one place where a question becomes a prompt's text."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property

from ..core.errors import InvalidInput
from .choices import listed
from .question import Question
from .tables import column_key

OWN = ("question", "text")
"""Either stands for the row's own text, unless the row has a field of that name beside it."""
_NAME_IN_BRACES = re.compile(r"(?<!\{)(\{++)([^\W\d][\w .-]*+)(\}++)")


@dataclass(frozen=True)
class Template:
    """`{name}` is filled, in any letter case, and `{{name}}` is the text "{name}". Other braces are text."""

    text: str | None = None

    @cached_property
    def names(self) -> list[str]:
        """By `column_key`."""
        found = _NAME_IN_BRACES.finditer(self.text or "{question}")
        return list(dict.fromkeys(column_key(each[2]) for each in found if _pairs(each) % 2))

    @property
    def own(self) -> str | None:
        return next((name for name in OWN if name in self.names), None)

    @property
    def fields(self) -> list[str]:
        """What a question must bring beside its text and choices."""
        return [name for name in self.names if name not in (self.own, "choices")]

    def fill(self, question: Question) -> str:
        """In one pass, so that braces in a question stay text. Nothing of the question may be left out."""
        if lacking := [name for name in self.fields if name not in question.fields]:
            raise InvalidInput(f"the prompt_template needs the field {', '.join(lacking)} beside the question")
        if unused := [name for name in question.fields if name not in self.fields]:
            raise InvalidInput(f"the prompt_template has no place for the field {', '.join(unused):.200}")
        if self.own and not question.text.strip():
            raise InvalidInput(f"the {self.own} is empty")
        values = dict(question.fields)
        if "choices" in self.names:
            if not question.choices:
                raise InvalidInput("the prompt_template needs choices beside the question")
            values["choices"] = listed(question.choices)
        if self.own:
            values[self.own] = question.text if "choices" in values else question.shown
        prompt = _NAME_IN_BRACES.sub(lambda found: _filled(found, values), self.text or "{question}")
        has_place = self.own or "choices" in values
        return prompt if has_place or not question.choices else f"{prompt}\n{listed(question.choices)}"

    def renamed(self, old: str, new: str) -> "Template":
        def rename(found: re.Match[str]) -> str:
            return found[1] + new + found[3] if column_key(found[2]) == old and _pairs(found) % 2 else found[0]

        return Template(self.text and _NAME_IN_BRACES.sub(rename, self.text))


def upgraded_template(text: str | None, from_rows: Collection[str]) -> str | None:
    """A template of a store or verifier of version 1 or 2, where a name that the rows lacked was text."""
    filled = {*OWN, *map(column_key, from_rows)}

    def escape(found: re.Match[str]) -> str:
        more = _pairs(found) - (column_key(found[2]) in filled)
        return "{" * more + found[0] + "}" * more

    return text and _NAME_IN_BRACES.sub(escape, text)


def _pairs(found: re.Match[str]) -> int:
    return min(len(found[1]), len(found[3]))


def _filled(found: re.Match[str], values: Mapping[str, str]) -> str:
    pairs = _pairs(found)
    dropped = pairs - pairs // 2
    return found[1][dropped:] + (values[column_key(found[2])] if pairs % 2 else found[2]) + found[3][dropped:]
