"""The request and reply of `/predict`."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    StrictInt,
    Tag,
    ValidationError,
    field_validator,
    model_validator,
)

from .errors import InvalidInput

Position = Literal["final", "text", "prompt"]
FinishReason = Literal["eos_token", "stop_sequence", "length"]
_Model = TypeVar("_Model", bound=BaseModel)
_SHOWN_ERRORS = 5
_SEED_STRIDE = 0x9E3779B97F4A7C15


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("Input should be a number, not true or false")
    return value


def _encodable(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"Text holds a lone surrogate at character {error.start}") from None
    return text


def _shape(value: Any) -> str | None:
    """Picks a union's member up front, so that an error speaks of one shape and not of all."""
    if isinstance(value, str):
        return "<text>"
    if isinstance(value, list):
        return "<messages>" if value and isinstance(value[0], dict | Message) else "<ids>"
    return None


def _one_of(expected: str) -> Discriminator:
    return Discriminator(_shape, custom_error_type="shape", custom_error_message=f"Input should be {expected}")


Integer = Annotated[int, BeforeValidator(_not_boolean)]
Number = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_not_boolean)]
Text = Annotated[str, AfterValidator(_encodable)]
FilledText = Annotated[str, Field(min_length=1), AfterValidator(_encodable)]
TokenIds = Annotated[list[Annotated[StrictInt, Field(ge=0)]], Field(min_length=1, fail_fast=True)]
Seed = Annotated[int, Field(ge=0, lt=2**64), BeforeValidator(_not_boolean)]


class Strict(BaseModel):
    """Unknown keys are errors, and null means the default."""

    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {key: value for key, value in data.items() if value is not None or key not in cls.model_fields}


class Message(Strict):
    role: FilledText
    content: Text
    name: Text | None = None
    reasoning_content: Text | None = None


Input = Annotated[
    Annotated[FilledText, Tag("<text>")]
    | Annotated[list[Message], Field(fail_fast=True), Tag("<messages>")]
    | Annotated[TokenIds, Tag("<ids>")],
    _one_of("a string, a list of chat messages or a list of token ids"),
]
Answer = Annotated[
    Annotated[Text, Tag("<text>")] | Annotated[TokenIds, Tag("<ids>")], _one_of("a string or a list of token ids")
]


class Parameters(Strict):
    mode: Literal["generate", "embed"] = Field("generate", description="embed returns the state of the given text.")
    max_new_tokens: Integer = Field(16384, ge=0, description="Bounded by the room left in the context.")
    max_length: Integer = Field(32768, ge=1, description="embed keeps the first so many tokens.")
    n: Integer = Field(1, ge=1, description="Answers per input.")
    temperature: Number = Field(0, ge=0, description="0 is greedy.")
    chat: bool = Field(True, description="Wrap a string as a user turn. Unset, only if the model has a template.")
    enable_thinking: bool | None = Field(None, description="Handed to the chat template.")
    top_p: Number | None = Field(None, gt=0, le=1)
    top_k: Integer | None = Field(None, ge=0, description="0 is off.")
    repetition_penalty: Number | None = Field(None, gt=0)
    seed: Seed | list[Seed] | None = Field(None, description="One for the request, or one per input.")
    stop: list[FilledText] = Field([], description="Strings that end an answer and are left out of it.")
    answers: list[Answer] | None = Field(None, description="embed only: one per input, as if the model wrote it.")
    position: Position = Field("final", description="Which token's state is returned.")
    layers: list[Integer] = Field([], description="More states, numbered as transformers' hidden_states.")
    final_norm: bool = Field(True, description="false gives the last layer before the model's own final norm.")
    encoding: Literal["float", "base64"] = Field("float", description="base64 is little-endian float32.")
    return_token_ids: bool = False
    logprobs: bool = Field(False, description="Of each generated token, before temperature and penalties.")
    return_prompt_state: bool = Field(False, description="Adds the state of each prompt's last token.")
    verifier: FilledText | None = Field(None, description="A trained verifier's name; adds score and best.")
    do_sample: bool | None = Field(None, description="true with no temperature means temperature 1.")
    details: bool = Field(False, description="Adds text-generation details for a single string.")
    return_full_text: bool = Field(False, description="generated_text starts with the input.")
    truncate: Integer | None = Field(None, ge=1, description="generate keeps the last so many prompt tokens.")

    @field_validator("stop", "answers", mode="before")
    @classmethod
    def _one_string_is_a_list(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @model_validator(mode="after")
    def _fit_the_mode(self) -> Self:
        if self.mode == "generate" and self.answers is not None:
            raise ValueError('answers needs "mode": "embed"')
        if self.mode == "embed" and self.n > 1:
            raise ValueError("n must be 1 in embed mode, where each input has one state")
        return self

    @property
    def sampling_temperature(self) -> float:
        return 1.0 if self.do_sample and "temperature" not in self.model_fields_set else self.temperature


class PredictRequest(Strict):
    model_config = ConfigDict(
        json_schema_extra={
            "examples": [
                {"inputs": "What is the capital of France?", "parameters": {"max_new_tokens": 32}},
                {"inputs": ["A cat sat.", "A dog ran."], "parameters": {"mode": "embed", "layers": [1]}},
            ]
        }
    )

    inputs: Annotated[
        Annotated[FilledText, Tag("<text>")]
        | Annotated[list[Message], Field(fail_fast=True), Tag("<messages>")]
        | Annotated[list[Input], Field(min_length=1, fail_fast=True), Tag("<ids>")],
        _one_of("a string or a list"),
    ] = Field(description="A string, one conversation, or a list of strings, conversations and token-id lists.")
    parameters: Parameters = Parameters()
    stream: bool = Field(False, description="Send the answer as server-sent events.")
    priority: Literal["live", "bulk"] = Field("live", description="bulk work gives way to live requests.")

    @property
    def items(self) -> Sequence[Any]:
        """The inputs, one per group of `n` rows."""
        return [self.inputs] if isinstance(self.inputs, str) or isinstance(self.inputs[0], Message) else self.inputs


Vector = list[float] | str


class PredictReply(BaseModel):
    """Lists are flat, with `n` rows per input, grouped by input."""

    generated: list[str] | None = Field(None, description="Absent in embed mode.")
    hidden: list[Vector]
    n_tokens: list[int] = Field(description="Generated tokens with the end token; in embed mode, tokens read.")
    hit_cap: list[Literal[0, 1]] = Field(description="1 where the answer, or the embedded input, was cut off.")
    layer: int
    normalized: Literal[False]
    finish_reason: list[FinishReason]
    position: Position
    final_norm: bool
    dtype: str
    model: str
    fingerprint: str = Field(description="Identifies the config, tokenizer and weights, whatever their name.")
    hidden_by_layer: dict[str, list[Vector]] | None = Field(None, description="Keyed by the numbers as asked.")
    prompt_hidden: list[Vector] | None = Field(None, description="One per input.")
    prompt_token_ids: list[list[int]] | None = None
    token_ids: list[list[int]] | None = None
    logprobs: list[list[float]] | None = None
    greedy: list[bool] | None = Field(None, description="embed with logprobs: every scored token was the likeliest.")
    score: list[float | None] | None = Field(None, description="The verifier's; null for a row that was cut off.")
    best: list[int] | None = Field(None, description="For each input, its best row, counted from 0 to n - 1.")
    warning: str | None = None
    generated_text: str | None = Field(None, description="For a single string, as InferenceClient expects.")
    details: dict[str, Any] | None = None


def input_seeds(seed: int | list[int], count: int) -> list[int]:
    """One seed per input. The stride keeps requests with neighbouring seeds from sharing streams."""
    return seed if isinstance(seed, list) else [(seed + index * _SEED_STRIDE) % 2**64 for index in range(count)]


def describe(errors: Sequence[Mapping[str, Any]]) -> str:
    """One line that names each bad field."""
    lines = []
    for error in errors[:_SHOWN_ERRORS]:
        parts = [part for part in error["loc"] if not str(part).startswith(("<", "function-", "list["))]
        field = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in parts).lstrip(".")
        message = "unknown field" if error["type"] == "extra_forbidden" else error["msg"].removeprefix("Value error, ")
        if error["type"] in ("literal_error", "string_unicode"):
            message += f", got {error['input']!a:.60}"
        lines.append(f"{field[:200] or 'body'}: {message}")
    return "; ".join(lines)


def parse(model: type[_Model], data: Any) -> _Model:
    try:
        return model.model_validate(data)
    except ValidationError as error:
        raise InvalidInput(describe(error.errors())) from None
