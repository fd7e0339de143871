"""A request's inputs as the questions of a recipe, and those as inputs again."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from ..api.messages import Message
from ..core.errors import InvalidInput
from ..data.choices import listed
from ..data.question import Question
from ..data.template import Template
from ..verifier.recipe import Recipe

_MARK = "\0"


def is_conversation(item: Any) -> bool:
    return isinstance(item, list) and isinstance(item[0], Message)


def is_token_ids(item: Any) -> bool:
    return isinstance(item, list) and not isinstance(item[0], Message)


def plain(item: Any) -> Any:
    """As JSON."""
    return [message.for_template() for message in item] if is_conversation(item) else item


def as_input(rendered: str | list[Any]) -> str | list[Message]:
    return rendered if isinstance(rendered, str) else list(map(Message.model_validate, rendered))


@contextmanager
def naming(field: str) -> Iterator[None]:
    try:
        yield
    except InvalidInput as error:
        raise type(error)(error.args[0] if not error.field else str(error), field) from None


class Unwrapper:
    """Finds the question in a text that the caller has put through a recipe's template."""

    def __init__(self, recipe: Recipe) -> None:
        self._template = template = Template(recipe.prompt_template)
        self._has_choices = "choices" in recipe.from_rows
        marked = {name: f"{_MARK}{name}{_MARK}" for name in template.names}
        choices = {"A": marked["choices"]} if "choices" in marked else None
        question = Question(
            marked.get(template.own or "", ""), {name: marked[name] for name in template.fields}, choices
        )
        text = template.fill(question)
        pieces = (text.replace(listed(choices), choices["A"]) if choices else text).split(_MARK)
        self.literals, self._names = pieces[::2], pieces[1::2]
        self.is_telling = bool(template.fields or self.literals[0].strip())
        """Whether a bare question cannot be taken for a filled template."""

    def unwrapped(self, question: Question) -> Question | None:
        """None for one that is not inside the template."""
        first, *between, last = self.literals if self._names else [*self.literals, ""]
        text = question.text
        if question.fields or len(text) < len(first + last) or not (text.startswith(first) and text.endswith(last)):
            return None
        rest, values = text[len(first) : len(text) - len(last)], []
        for literal in between:
            value, found, rest = rest.partition(literal) if literal else ("", "-", rest)
            if not found:
                return None
            values.append(value)
        parts = dict(zip(self._names, [*values, rest], strict=False))
        own = "\n".join(parts.pop(name) for name in (self._template.own, "choices") if name in parts)
        inner = replace(question, text=own, fields=parts)
        return inner.with_listed_choices() if self._has_choices else inner
