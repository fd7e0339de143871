"""A request's options, in groups. Requests, recipes and job settings are put together from these, and stay flat."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    Discriminator,
    Field,
    StrictInt,
    Tag,
    ValidationInfo,
    create_model,
    field_validator,
    model_validator,
)
from pydantic_core import from_json

from ..core.strict import FilledText, Integer, JsonObject, Number, Strict, Text
from .messages import Tool
from .sampling import Options

Position = Literal["final", "text", "prompt", "mean"]  # each gives one vector a row
AnyPosition = Literal[Position, "all"]
TokenId = Annotated[Integer, Field(ge=0)]
TokenIds = Annotated[list[Annotated[StrictInt, Field(ge=0)]], Field(min_length=1, fail_fast=True)]
Answer = Annotated[
    Annotated[Text, Tag("<text>")] | Annotated[TokenIds, Tag("<ids>")],
    Discriminator(
        lambda value: {str: "<text>", list: "<ids>"}.get(type(value)),
        custom_error_type="shape",
        custom_error_message="Input should be a string or a list of token ids",
    ),
]
_AROUND_A_SCHEMA = ("schema", "name", "description", "strict")


def _declared_options() -> dict[str, Any]:
    """`sampling.Options` as fields of a request, in which an option that is left out stays unset."""
    bias = Annotated[dict[TokenId, Annotated[Number, Field(ge=-100, le=100)]], Field(fail_fast=True)]
    optional: dict[Any, Any] = {float: Number, int: Integer, Mapping[int, float]: bias}
    return {
        option.name: (list[FilledText], Field([], fail_fast=True, **option.metadata))
        if option.type == tuple[str, ...]
        else (optional[option.type] | None, Field(None, **option.metadata))
        for option in dataclasses.fields(Options)
    }


def _response_format(given: dict[str, Any]) -> dict[str, Any]:
    """Any client's way to ask for JSON, in OpenAI's."""
    given = {name: value for name, value in given.items() if value is not None}
    kind = given.pop("type", None if given else "text")
    if kind not in ("text", "json_object", "json_schema", "json"):
        raise ValueError(f'type should be "text", "json_object" or "json_schema", got {kind!a:.60}')
    if kind == "text" and not given:
        return {"type": "text"}
    if kind == "text" or len(given) > 1 or given.keys() - {"json_schema", "schema", "value"}:
        raise ValueError(f"type {kind} does not go with {', '.join(given)!a:.200}")
    if not given and kind != "json_schema":
        return {"type": "json_object"}
    schema = next(iter(given.values()), None)
    if "json_schema" in given or (kind == "json_schema" and isinstance(schema, dict) and "schema" in schema):
        wrapper = schema if isinstance(schema, dict) else {}
        if unknown := [name for name, value in wrapper.items() if value is not None and name not in _AROUND_A_SCHEMA]:
            raise ValueError(f"json_schema takes {', '.join(_AROUND_A_SCHEMA)}, and not {unknown[0]!a:.60}")
        schema = wrapper.get("schema")
    if not isinstance(schema := from_json(schema) if isinstance(schema, str) else schema, dict):
        raise ValueError("json_schema.schema should be a JSON schema, as an object")
    return {"type": "json_schema", "json_schema": {"schema": schema}}


if TYPE_CHECKING:

    class _DeclaredOptions(Strict):
        temperature: float | None = None
        stop: list[str] = Field([])
else:
    _DeclaredOptions = create_model("DeclaredOptions", __base__=Strict, **_declared_options())


class SamplingOptions(_DeclaredOptions):
    """What every way to generate takes: the engines' options, and those that the service works out for them."""

    stop_token_ids: list[TokenId] | None = Field(None, fail_fast=True, description="More tokens that end an answer.")
    ignore_eos: bool | None = Field(None, description="The model's own end tokens do not end the answer.")
    response_format: Annotated[JsonObject, AfterValidator(_response_format)] | None = Field(
        None, description='{"type": "json_object"}, or {"type": "json_schema", "json_schema": {"schema": ...}}.'
    )

    @field_validator("stop", mode="before", json_schema_input_type=list[FilledText] | FilledText)
    @classmethod
    def _one_string_is_one_stop(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @property
    def answer_schema(self) -> dict[str, Any] | None:
        """The JSON schema that an answer must follow."""
        if not self.response_format or self.response_format["type"] == "text":
            return None
        return self.response_format.get("json_schema", {}).get("schema", {"type": "object"})


class DrawOptions(SamplingOptions):
    """How each input's answers are drawn, and how many."""

    n: Integer = Field(1, ge=1, description="Answers per input; in answer mode, the most that are drawn.")
    max_new_tokens: Integer = Field(16384, ge=0, description="Bounded by the room left in the context.")


class _TemplateVariables(Strict):
    chat_template_kwargs: JsonObject = Field({}, description="Variables for the chat template.")

    @field_validator("chat_template_kwargs")
    @classmethod
    def _null_leaves_a_variable_unset(cls, variables: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in variables.items() if value is not None}


class TemplateOptions(_TemplateVariables):
    """How messages become a prompt."""

    continue_final_message: bool = Field(False, description="The answer goes on from the last message's text.")
    add_generation_prompt: bool | None = Field(None, description="Open the model's turn. Default: to answer in it.")
    tools: list[Tool] = Field([], fail_fast=True, description="For a model that declares how it calls them.")

    @field_validator("add_generation_prompt")
    @classmethod
    def _continue_or_open(cls, wanted: bool, info: ValidationInfo) -> bool:
        if wanted and info.data.get("continue_final_message"):
            raise ValueError("cannot be true together with continue_final_message")
        return wanted


class PromptOptions(_TemplateVariables):
    """How any input becomes the tokens that the model reads."""

    chat: bool | None = Field(None, description="Wrap a string as a user turn. Default: if there is a template.")
    enable_thinking: bool | None = Field(None, description="Handed to the chat template.")
    truncate: Integer | None = Field(None, ge=1, description="generate keeps the last so many prompt tokens.")
    max_length: Integer = Field(32768, ge=1, description="embed keeps the first so many tokens.")


class PruneOptions(Strict):
    prune: bool = Field(False, description="Ends the answers whose running score has fallen behind their input's best.")
    prune_horizon: Integer | None = Field(None, ge=1, description="From this length only the leader goes on.")


class Conditions(PruneOptions, PromptOptions, TemplateOptions, DrawOptions):
    """All that decides an answer and its state. An accuracy is served only under those that it was calibrated in."""

    add_special_tokens: bool = Field(True, description="false adds no begin or closing token to a raw string.")
    do_sample: bool | None = Field(None, description="true with no temperature means temperature 1.")

    @property
    def sampling_temperature(self) -> float:
        return float(bool(self.do_sample)) if self.temperature is None else self.temperature


class StateOptions(Strict):
    """Which states are kept."""

    position: AnyPosition = Field("final", description="Which token's state is returned; or the mean, or all.")
    every: Integer = Field(1, ge=1, description="With position all: the k-th, 2k-th, ... token, and the last.")
    layers: list[Integer] = Field(
        [], fail_fast=True, description="More states, numbered as transformers' hidden_states."
    )
    final_norm: bool = Field(True, description="false gives the last layer before the model's own final norm.")

    @model_validator(mode="after")
    def _every_is_of_all(self) -> Self:
        if self.every > 1 and self.position != "all":
            raise ValueError('every needs "position": "all"')
        return self


class ScoreOptions(Strict):
    verifier: FilledText | None = Field(None, description="A trained verifier's name; adds score and best.")
    verifiers: list[FilledText] = Field([], max_length=64, description="More names; adds scores_by_verifier.")
    token_scores: bool = Field(False, description="Adds the verifier's running score after each token.")


class ReplyOptions(Strict):
    """What the reply holds, and in which form."""

    encoding: Literal["float", "base64", "safetensors"] = Field(
        "float", description="base64 is little-endian float32. safetensors makes the whole reply such a file."
    )
    return_token_ids: bool = False
    logprobs: bool = Field(False, description="Of each generated token, before temperature and penalties.")
    return_prompt_state: bool = Field(False, description="Adds the state of each prompt's last token.")
    details: bool = Field(False, description="Adds text-generation details for a single string.")
    return_full_text: bool = Field(False, description="generated_text starts with the input.")


class PickOptions(Strict):
    best_of: Integer = Field(1, ge=1, description="Draws so many, and returns the n with the best score or logprob.")


class SuppliedAnswers(Strict):
    answers: list[Answer] | None = Field(
        None, fail_fast=True, description="embed and check: one per input, read as if the model wrote it."
    )

    @field_validator("answers", mode="before")
    @classmethod
    def _one_string_is_a_list(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value


class PromiseOptions(Strict):
    accuracy: Number | None = Field(
        None, gt=0, le=1, description="answer and check: this share of the answers that are let through is right."
    )


class FallbackOptions(Strict):
    fallback: FilledText | None = Field(None, description="answer: the upstream that is asked after an abstention.")
