"""What a model is asked, whether it came from a dataset's row or from a request."""

import hashlib
import json
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import regex

from ..core.errors import InvalidInput
from .cells import as_text
from .choices import Choices, listed, read_choices, unlisted
from .conversations import Turn, read_conversation
from .tables import column_key

# Punctuation says nothing of which question it is, except inside a number.
_TELLING = regex.compile(r"\d+(?:[-.,:/*]\d+)+|[\p{L}\p{N}\p{M}]+|[\p{Sm}\p{Sc}#%]")
_ACCENTS_AND_INVISIBLES = regex.compile(r"[\u0300-\u036f\ufe00-\ufe0f\p{Cf}]")
_NUMBERING = regex.compile(r"^\s*(?:q(?:uestion)?\s*\d*\s*[.:)]|\d+[.)]\s)")
_CONTRACTED = regex.compile(r"\b(what|who|where|when|how)['\u2019]?s\b")
_FILLERS = {"a", "an", "the", "please", "pls", "thanks", "hi", "hello", "hey"}
_MAX_DEPTH = 8


@dataclass(frozen=True)
class Question:
    """All that one row brings to its prompt. A recipe adds what every prompt shares."""

    text: str
    fields: Mapping[str, str] = field(default_factory=dict)  # for the template, by `column_key`
    choices: Choices | None = None
    history: Sequence[Turn] = ()  # the turns before it, a system turn included

    @classmethod
    def of(cls, value: str | Sequence[Turn] | Mapping[str, Any]) -> Self:
        """From text, a conversation that ends in the user's turn, or an object of fields.

        In an object, `question` (or `messages`), `choices` and `system` are what they are in a dataset.
        """
        if isinstance(value, str):
            return cls(value)
        if not isinstance(value, Mapping):
            conversation = read_conversation(list(value))
            if conversation.answer is not None:
                raise InvalidInput("the last message must be the user's, since it is the question")
            return cls(conversation.question, history=conversation.history)
        given = {column_key(name): each for name, each in value.items() if each is not None}
        if given.keys() >= {"question", "messages"}:
            raise InvalidInput("give question or messages, and not both")
        own = given.pop("messages") if "messages" in given else given.pop("question", "")
        question = cls.of(own if isinstance(own, list) else as_text("question", own))
        question = question.under(as_text("system", given.pop("system", "")))
        choices = read_choices(given.pop("choices")) if "choices" in given else None
        fields = {path: as_field(path, leaf) for name, each in given.items() for path, leaf in _leaves(name, each)}
        return replace(question, fields=fields, choices=choices)

    def under(self, system: str | None) -> Self:
        """With that system turn, unless it has one of its own."""
        if not system or (self.history and self.history[0]["role"] == "system"):
            return self
        return replace(self, history=[{"role": "system", "content": system}, *self.history])

    def with_listed_choices(self) -> Self:
        """With the lines "A. text" that end its text as its choices."""
        text, choices = (self.text, self.choices) if self.choices else unlisted(self.text)
        return replace(self, text=text, choices=choices)

    def as_input(self) -> dict[str, Any]:
        """The object of fields from which `of` gives it back."""
        own = {"messages": [*self.history, {"role": "user", "content": self.text}]}
        choices = {"choices": self.choices} if self.choices else {}
        return {**self.fields, **(own if self.history else {"question": self.text}), **choices}

    @property
    def shown(self) -> str:
        """For a person: the text, and under it the choices."""
        return f"{self.text}\n{listed(self.choices)}" if self.choices else self.text

    @property
    def parts(self) -> list[str]:
        """What it has beside its text: its fields' names, `choices`, `system` and `messages`."""
        turns = ("system" if turn["role"] == "system" else "messages" for turn in self.history)
        return list(dict.fromkeys([*self.fields, *(["choices"] if self.choices else []), *turns]))

    @property
    def key(self) -> str:
        """The same for two questions when a recipe gives them the same prompt."""
        text = unicodedata.normalize("NFC", self.shown.strip())
        rest = json.dumps([self.fields, self.history], sort_keys=True) if self.fields or self.history else ""
        return _digest(text + rest)

    @property
    def likeness(self) -> str:
        """The same for near copies: a question as it is retyped, or with its choices in another order."""
        fields = [self.fields[name] for name in sorted(self.fields)]
        turns = [str(turn.get("content") or "") for turn in self.history]
        choices = sorted(map(_gist, (self.choices or {}).values()))
        return _digest("\n".join([*map(_gist, [self.text, *fields, *turns]), *choices]))


def as_field(name: str, value: Any) -> str:
    """A value as a prompt has it. A list has a line for each item."""
    if isinstance(value, list):
        return "\n".join(as_field(name, item) for item in value)
    if isinstance(value, dict):
        raise InvalidInput(f"{{{name}}} is an object with {', '.join(value):.200}: name one field, as {{{name}.FIELD}}")
    return "" if value is None else as_text(name, value)


def _leaves(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    """By dotted path, as a dataset's nested cells are named."""
    if isinstance(value, list) and value and all(isinstance(each, dict) for each in value):
        value = {name: [each.get(name) for each in value] for name in value[0]}
    if isinstance(value, dict) and path.count(".") < _MAX_DEPTH:
        for name, inner in value.items():
            yield from _leaves(f"{path}.{column_key(name)}", inner)
    else:
        yield path, value


def _gist(text: str) -> str:
    plain = _ACCENTS_AND_INVISIBLES.sub("", unicodedata.normalize("NFKD", text.casefold()))
    words = _TELLING.findall(_CONTRACTED.sub(r"\1 is", _NUMBERING.sub("", plain)))
    return "".join(word for word in words if word not in _FILLERS) or text.strip()


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]
