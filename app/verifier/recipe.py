"""How a verifier's training answers were asked for. Its scores hold for answers that are asked for in the same way."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from ..api.options import DrawOptions, PromptOptions
from ..core.errors import InvalidInput
from ..core.strict import FilledText, Integer, JsonObject, Number
from ..data.conversations import Turn
from ..data.question import Question
from ..data.template import Template
from ..grading.grader import DEFAULT_GRADING, Grading
from ..store.sample import Sample

Mode = Literal["generate", "embed"]
Subject = Literal["generated answers", "supplied answers", "texts"]

SAMPLING_TEMPERATURE = 0.8
_NOT_FOR_PREDICT = {"prompt_template", "system_prompt", "grading", "mode"}
_FOR_EMBED = {*PromptOptions.model_fields, "stop"} - {"truncate"}
_ON_CONVERSATIONS = "collect and train on whole conversations, in a column `messages`"
_PARTS = {
    "choices": ('choices (a line "A. text" for each)', "collect and train on rows with choices"),
    "system": ("a system prompt", f"{_ON_CONVERSATIONS} or with system_prompt"),
    "messages": ("earlier messages", _ON_CONVERSATIONS),
}


class Prompting(PromptOptions, DrawOptions):
    """The settings of `collect` that decide an answer and its state."""

    prompt_template: FilledText | None = Field(
        None, description="Wraps each row; {question} or {text} is the row's own, and {name} any column."
    )
    system_prompt: FilledText | None = Field(None, description="A system turn before each question.")
    grading: Grading = Field(DEFAULT_GRADING, description="How a generated answer is compared with the references.")
    mode: Mode | None = Field(None, description="Default: embed the rows that have a label, and generate the rest.")

    max_new_tokens: Integer = Field(256, ge=1, description="An answer cut off here gets no label.")
    temperature: Number | None = Field(None, ge=0, description="Default: 0.8 when n is above 1, else 0.")
    chat_template_kwargs: JsonObject | None = Field(  # type: ignore[assignment]
        None, description="Variables for the chat template."
    )

    @field_validator("chat_template_kwargs")
    @classmethod
    def _null_leaves_a_variable_unset(cls, variables: Any) -> Any:
        """Stored recipes hold null where there are none."""
        return {name: value for name, value in (variables or {}).items() if value is not None} or None

    @model_validator(mode="after")
    def _prompt_can_be_built(self) -> Self:
        if self.prompt_template and not Template(self.prompt_template).names:
            raise ValueError("prompt_template needs {question} or {text}, or the {name} of another column")
        if self.system_prompt and self.chat is False:
            raise ValueError("system_prompt needs chat; without it, put that text in prompt_template")
        return self

    @property
    def sampling_temperature(self) -> float:
        return (SAMPLING_TEMPERATURE if self.n > 1 else 0) if self.temperature is None else self.temperature

    def render(self, question: Question) -> str | list[Turn]:
        """As an input of `/predict`. The question's own system turn wins."""
        prompt, history = Template(self.prompt_template).fill(question), question.under(self.system_prompt).history
        return [*history, {"role": "user", "content": prompt}] if history else prompt

    def parameters(self, mode: Mode) -> dict[str, Any]:
        """For `/predict`."""
        if mode == "embed":
            return self.model_dump(include=_FOR_EMBED, exclude_none=True) | {"mode": mode}
        own = self.model_dump(
            include=Prompting.model_fields.keys() - _NOT_FOR_PREDICT - {"max_length"}, exclude_none=True
        )
        return own | {"mode": mode, "temperature": self.sampling_temperature}


class Recipe(Prompting):
    entailment_model: str | None = Field(None, description="That pooled the answers by meaning.")
    from_rows: list[str] = Field(
        [],
        exclude_if=lambda parts: not parts,
        description="What each row brought to its prompt beside the question: fields, choices, system or messages.",
    )
    optional: list[str] = Field([], exclude_if=lambda parts: not parts, description="Those that some rows lacked.")

    @staticmethod
    def among(settings: Mapping[str, Any]) -> "Recipe | None":
        """From a store's settings. A store that `collect` did not write has none."""
        if "prompt_template" not in settings:
            return None
        own = {name: settings[name] for name in Recipe.model_fields.keys() & settings.keys()}
        return Recipe.model_validate({"grading": "contains"} | own)

    def identity(self, generating: bool) -> str:
        """The same for two recipes that differ only in their number of samples, or in what their rows brought."""
        own = self.parameters("generate" if generating else "embed") | {"n": None}
        grading = self.grading if generating else None
        return json.dumps([self.prompt_template, self.system_prompt, grading, own], sort_keys=True)

    def fitted_to(self, samples: Sequence[Sample]) -> Self:
        """With what these show: the parts that some lack, and a system turn that all share."""
        questions = [each.asked for each in samples]
        # A row of version 2 does not hold its turns.
        known = [each.parts for each, one in zip(questions, samples, strict=True) if not one.prompt_digest]
        optional = [part for part in self.from_rows if part in _PARTS and any(part not in each for each in known)]
        first, *others = {_system(each.under(self.system_prompt)) for each in questions}
        if others or not first or len(known) < len(samples):
            return self.model_copy(update={"optional": optional})
        parts, optional = ([part for part in each if part != "system"] for each in (self.from_rows, optional))
        return self.model_copy(update={"system_prompt": first, "from_rows": parts, "optional": optional})

    def takes_all_of(self, other: "Recipe") -> bool:
        """Whether it can render every question that the other can."""
        needed, others = ({*each.from_rows} - {*each.optional} for each in (self, other))
        same_system = other.system_prompt in (None, self.system_prompt) or "system" in self.from_rows
        return same_system and needed <= others and {*other.from_rows} <= {*self.from_rows}

    def question(self, value: str | Sequence[Turn] | Mapping[str, Any]) -> Question:
        """A request's input. Text may bring its choices as lines "A. text"."""
        question = Question.of(value)
        return question.with_listed_choices() if "choices" in self.from_rows else question

    def render(self, question: Question) -> str | list[Turn]:
        """Refuses a question with more or less to it than those that the verifier knows."""
        brought = {*question.parts} - ({"system"} if _system(question) == self.system_prompt else set())
        for part, (called, remedy) in _PARTS.items():
            if part in brought and part not in self.from_rows:
                other = "another system prompt" if part == "system" and self.system_prompt else called
                raise InvalidInput(f"this has {other}, unlike the verifier's questions: leave it out, or {remedy}")
            if part in self.from_rows and part not in (*self.optional, *question.parts):
                raise InvalidInput(f"this lacks {called}, which each of the verifier's questions had")
        return super().render(question)


def _system(question: Question) -> str | None:
    turn = question.history[0] if question.history else {}
    return turn.get("content") if turn.get("role") == "system" else None
