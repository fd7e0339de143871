"""How a verifier's training answers were asked for. Its scores hold for answers that are asked for in the same way."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from ..api.schemas import FilledText, Integer, JsonObject, Number, Parameters, SamplingOptions
from ..grading.forms import Grading, after_reasoning, normal_form

Mode = Literal["generate", "embed"]
Subject = Literal["generated answers", "supplied answers", "texts"]

SAMPLING_TEMPERATURE = 0.8
PLACEHOLDER = re.compile(r"\{([^\W\d][\w .-]*)\}")
_NOT_FOR_PREDICT = {"prompt_template", "system_prompt", "grading", "mode"}
_FOR_EMBED = {"chat", "enable_thinking", "chat_template_kwargs", "stop", "max_length"}


def _as_in_predict(name: str) -> Any:
    return Parameters.model_fields[name]


class Prompting(SamplingOptions):
    """The settings of `collect` that decide an answer and its state."""

    prompt_template: FilledText | None = Field(
        None, description="Wraps each row; {question} or {text} is the row's own, and {name} any column."
    )
    system_prompt: FilledText | None = Field(None, description="A system turn before each question.")
    grading: Grading = Field("contains", description="How a generated answer is compared with the references.")
    mode: Mode | None = Field(None, description="Default: embed the rows that have a label, and generate the rest.")

    n: Integer = _as_in_predict("n")
    max_new_tokens: Integer = Field(256, ge=1, description="An answer cut off here gets no label.")
    temperature: Number | None = Field(None, ge=0, description="Default: 0.8 when n is above 1, else 0.")
    truncate: Integer | None = _as_in_predict("truncate")
    max_length: Integer = _as_in_predict("max_length")
    chat: bool | None = Field(None, description="Wrap a question as a user turn. Default: if there is a template.")
    enable_thinking: bool | None = _as_in_predict("enable_thinking")
    chat_template_kwargs: JsonObject | None = Field(None, description="Variables for the chat template.")

    @model_validator(mode="after")
    def _prompt_can_be_built(self) -> Self:
        if self.prompt_template and not PLACEHOLDER.search(self.prompt_template):
            raise ValueError("prompt_template needs {question} or {text}, or the {name} of another column")
        if self.system_prompt and self.chat is False:
            raise ValueError("system_prompt needs chat; without it, put that text in prompt_template")
        return self

    @property
    def sampling_temperature(self) -> float:
        return (SAMPLING_TEMPERATURE if self.n > 1 else 0) if self.temperature is None else self.temperature

    def form(self, answer: str) -> str:
        """Answers of one form are the same answer."""
        return normal_form(after_reasoning(answer), self.grading) or answer

    def input_for(self, prompt: str, history: Sequence[dict[str, Any]] = ()) -> str | list[dict[str, Any]]:
        """A question that is inside the template, as an input of `/predict`. A system turn in `history` wins."""
        if self.system_prompt and not (history and history[0]["role"] == "system"):
            history = [{"role": "system", "content": self.system_prompt}, *history]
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
    from_rows: list[str] = Field(
        [],
        exclude_if=lambda parts: not parts,
        description="What each row brought to its prompt beside the question: columns, choices, system or messages.",
    )

    @property
    def template_columns(self) -> list[str]:
        """What the template needs beside the question. Where there are any, only the caller can fill it."""
        return [name for name in self.from_rows if name in PLACEHOLDER.findall(self.prompt_template or "")]

    def wraps(self, text: str, inside: bool = False) -> bool:
        """Whether the template was applied. With `inside`, the text may go on before and after it."""
        pieces = PLACEHOLDER.split(self.prompt_template or "")
        parts, names = pieces[::2], {name.casefold() for name in pieces[1::2]}
        choices_follow = "choices" in self.from_rows and not names & {"choices", "question"}
        ends = inside or (text.startswith(parts[0]) and (choices_follow or text.endswith(parts[-1])))
        return ends and all(part in text for part in parts)

    @staticmethod
    def among(settings: Mapping[str, Any]) -> "Recipe | None":
        """From a store's settings. A store that `collect` did not write has none."""
        if "prompt_template" not in settings:
            return None
        return Recipe.model_validate({name: settings[name] for name in Recipe.model_fields.keys() & settings.keys()})
