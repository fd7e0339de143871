"""The request and reply of `/predict`."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self, TypeVar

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
    ValidationInfo,
    create_model,
    field_validator,
    model_validator,
)
from pydantic_core import PydanticCustomError, from_json

from ..core.errors import InvalidInput
from .sampling import Options

Position = Literal["final", "text", "prompt", "mean"]  # each gives one vector a row
AnyPosition = Literal[Position, "all"]
FinishReason = Literal["eos_token", "stop_sequence", "length", "pruned"]
_Model = TypeVar("_Model", bound=BaseModel)
_SHOWN_ERRORS = 5
_MAX_FIELDS = 1024  # each unknown one is an error that takes a kilobyte; lists fail fast for the same reason
_AROUND_A_SCHEMA = ("schema", "name", "description", "strict")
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


def _plain_json(value: Any) -> Any:
    try:
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except (TypeError, ValueError, RecursionError):
        raise ValueError("Input should be JSON, with no NaN, infinity or lone surrogate") from None
    return value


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
TokenId = Annotated[Integer, Field(ge=0)]
JsonObject = Annotated[dict[str, Any], AfterValidator(_plain_json)]
Neutral = dict[str, list[Any]]


class Strict(BaseModel):
    """Unknown keys are errors, unless they are null. Null means the default."""

    model_config = ConfigDict(extra="forbid")

    neutral_values: ClassVar[Neutral] = {}
    """Other servers' options that cannot be honoured, with the values at which they ask for nothing."""
    ignored: ClassVar[set[str]] = set()
    """Labels and hints, which ask nothing of the model at any value."""

    @model_validator(mode="before")
    @classmethod
    def _drop_what_asks_for_nothing(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        if len(data) > _MAX_FIELDS:
            raise ValueError(f"{len(data)} fields are over the limit of {_MAX_FIELDS}")
        kept = {}
        for name, value in data.items():
            if value is None or name in cls.ignored:
                continue
            if (neutral := cls.neutral_values.get(name)) is None:
                kept[name] = value
            elif value not in neutral:
                hint = f", or set it to {json.dumps(neutral[0])}" if neutral else ""
                kind = PydanticCustomError("unsupported", f"not supported; leave it out{hint}")
                raise ValidationError.from_exception_data(name, [{"type": kind, "loc": (name,), "input": value}])
        return cls.respelt(kept)

    @classmethod
    def respelt(cls, data: dict[str, Any]) -> dict[str, Any]:
        """The place to turn other clients' spellings into this model's."""
        return data


class TextPart(Strict):
    neutral_values: ClassVar[Neutral] = {"annotations": [[]], "citations": [[]], "logprobs": [[]]}
    ignored: ClassVar[set[str]] = {"cache_control", "prompt_cache_breakpoint", "id", "index"}

    type: Literal["text", "input_text", "output_text"] = "text"
    text: Text

    @classmethod
    def respelt(cls, data: dict[str, Any]) -> dict[str, Any]:
        if not str(kind := data.get("type", "text")).endswith("text"):
            raise ValueError(f"{kind!a:.60} parts are not supported, only text")
        return data


class CalledFunction(Strict):
    neutral_values: ClassVar[Neutral] = {"description": [""]}
    ignored: ClassVar[set[str]] = {"parsed_arguments"}

    name: FilledText
    arguments: JsonObject = {}

    @field_validator("arguments", mode="before", json_schema_input_type=str | dict[str, Any])
    @classmethod
    def _templates_take_an_object(cls, value: Any) -> Any:
        return from_json(value or "{}") if isinstance(value, str) else value


class ToolCall(Strict):
    ignored: ClassVar[set[str]] = {"index", "provider_specific_fields"}

    id: Text | None = None
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(Strict):
    """It takes a reply as any client holds it, so that the reply can be sent back as history."""

    neutral_values: ClassVar[Neutral] = {
        "function_call": [],
        "audio": [],
        "prefix": [False],
        "type": ["text", "message"],
        **{name: [[]] for name in ("annotations", "images", "thinking_blocks", "reasoning_details", "reasoning_items")},
    }
    ignored: ClassVar[set[str]] = {"parsed", "provider_specific_fields", "cache_control", "id"}

    role: FilledText
    content: Annotated[list[TextPart], Field(fail_fast=True)]
    name: Text | None = None
    reasoning_content: Text | None = Field(None, description="Also read as reasoning.")
    tool_calls: list[ToolCall] = Field([], fail_fast=True)
    tool_call_id: Text | None = None

    @classmethod
    def respelt(cls, data: dict[str, Any]) -> dict[str, Any]:
        if refusal := data.pop("refusal", None):  # it is what the assistant said
            data["content"] = data.get("content") or refusal
        if "reasoning" in data:
            data.setdefault("reasoning_content", data.pop("reasoning"))
        return {"content": ""} | data if data.get("role") == "assistant" else data

    @field_validator("content", mode="before", json_schema_input_type=str | list[TextPart])
    @classmethod
    def _a_string_is_one_part(cls, value: Any) -> Any:
        return [{"text": value}] if isinstance(value, str) else value

    def for_template(self, reasoning_names: Sequence[str] = ()) -> dict[str, Any]:
        """Its reasoning also goes under each of these names."""
        message = self.model_dump(
            exclude={"content"} if self.tool_calls else {"content", "tool_calls"}, exclude_none=True
        )
        if self.reasoning_content is not None:
            message |= dict.fromkeys(reasoning_names, self.reasoning_content)
        return message | {"content": "\n".join(part.text for part in self.content)}


Input = Annotated[
    Annotated[FilledText, Tag("<text>")]
    | Annotated[list[Message], Field(fail_fast=True), Tag("<messages>")]
    | Annotated[TokenIds, Tag("<ids>")],
    _one_of("a string, a list of chat messages or a list of token ids"),
]
Answer = Annotated[
    Annotated[Text, Tag("<text>")] | Annotated[TokenIds, Tag("<ids>")], _one_of("a string or a list of token ids")
]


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
        stop: list[str] = []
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


class Function(Strict):
    name: FilledText
    description: Text | None = None
    parameters: JsonObject | None = None
    strict: bool | None = Field(None, description="Enforced only in a call that tool_choice demands.")


class Tool(Strict):
    ignored: ClassVar[set[str]] = {"cache_control"}

    type: Literal["function"] = "function"
    function: Function


class TemplateOptions(Strict):
    """How messages become a prompt."""

    chat_template_kwargs: JsonObject = Field({}, description="Variables for the chat template.")
    continue_final_message: bool = Field(False, description="The answer goes on from the last message's text.")
    add_generation_prompt: bool | None = Field(None, description="Open the model's turn. Default: to answer in it.")
    tools: list[Tool] = Field([], fail_fast=True, description="For a model that declares how it calls them.")

    @field_validator("chat_template_kwargs")
    @classmethod
    def _null_leaves_a_variable_unset(cls, variables: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in variables.items() if value is not None}

    @field_validator("add_generation_prompt")
    @classmethod
    def _continue_or_open(cls, wanted: bool, info: ValidationInfo) -> bool:
        if wanted and info.data.get("continue_final_message"):
            raise ValueError("cannot be true together with continue_final_message")
        return wanted


class Parameters(TemplateOptions, SamplingOptions):
    neutral_values: ClassVar[Neutral] = {
        "watermark": [False],
        "decoder_input_details": [False],
        "top_n_tokens": [0],
        "adapter_id": [],
        "num_beams": [1],
    }

    mode: Literal["generate", "embed", "answer"] = Field(
        "generate", description="embed returns the state of the given text; answer, one answer or an abstention."
    )
    max_new_tokens: Integer = Field(16384, ge=0, description="Bounded by the room left in the context.")
    max_length: Integer = Field(32768, ge=1, description="embed keeps the first so many tokens.")
    n: Integer = Field(1, ge=1, description="Answers per input; in answer mode, the most that are drawn.")
    best_of: Integer = Field(1, ge=1, description="Draws so many, and returns the n with the best score or logprob.")
    chat: bool = Field(True, description="Wrap a string as a user turn. Unset, only if the model has a template.")
    enable_thinking: bool | None = Field(None, description="Handed to the chat template.")
    add_special_tokens: bool = Field(True, description="false adds no begin or closing token to a raw string.")
    seed: Seed | Annotated[list[Seed], Field(fail_fast=True)] | None = Field(
        None, description="One for the request, or one per input."
    )
    answers: list[Answer] | None = Field(
        None, fail_fast=True, description="embed only: one per input, as if the model wrote it."
    )
    position: AnyPosition = Field("final", description="Which token's state is returned; or the mean, or all.")
    every: Integer = Field(1, ge=1, description="With position all: the k-th, 2k-th, ... token, and the last.")
    layers: list[Integer] = Field(
        [], fail_fast=True, description="More states, numbered as transformers' hidden_states."
    )
    final_norm: bool = Field(True, description="false gives the last layer before the model's own final norm.")
    encoding: Literal["float", "base64", "safetensors"] = Field(
        "float", description="base64 is little-endian float32. safetensors makes the whole reply such a file."
    )
    return_token_ids: bool = False
    logprobs: bool = Field(False, description="Of each generated token, before temperature and penalties.")
    return_prompt_state: bool = Field(False, description="Adds the state of each prompt's last token.")
    verifier: FilledText | None = Field(None, description="A trained verifier's name; adds score and best.")
    verifiers: list[FilledText] = Field([], max_length=64, description="More names; adds scores_by_verifier.")
    token_scores: bool = Field(False, description="Adds the verifier's running score after each token.")
    prune: bool = Field(False, description="Ends the answers whose running score has fallen behind their input's best.")
    prune_horizon: Integer | None = Field(None, ge=1, description="From this length only the leader goes on.")
    accuracy: Number | None = Field(None, gt=0, le=1, description="answer only: this share of given answers is right.")
    do_sample: bool | None = Field(None, description="true with no temperature means temperature 1.")
    details: bool = Field(False, description="Adds text-generation details for a single string.")
    return_full_text: bool = Field(False, description="generated_text starts with the input.")
    truncate: Integer | None = Field(None, ge=1, description="generate keeps the last so many prompt tokens.")
    keep_begin_token: bool | None = Field(None, description="truncate cuts after the begin token, and keeps it.")

    @classmethod
    def respelt(cls, data: dict[str, Any]) -> dict[str, Any]:
        for theirs, ours in (("stop_sequences", "stop"), ("grammar", "response_format")):  # InferenceClient's
            if (value := data.pop(theirs, None)) and data.get(ours):
                raise ValueError(f"{theirs} is another name for {ours}: give one of them")
            if value:
                data[ours] = value
        return data

    @field_validator("answers", mode="before")
    @classmethod
    def _one_string_is_a_list(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @model_validator(mode="after")
    def _fit_the_mode(self) -> Self:
        if self.mode != "embed" and self.answers is not None:
            raise ValueError('answers needs "mode": "embed"')
        if self.every > 1 and self.position != "all":
            raise ValueError('every needs "position": "all"')
        if self.mode != "answer" and self.accuracy is not None:
            raise ValueError('accuracy needs "mode": "answer"')
        if self.mode == "answer" and not self.verifier:
            raise ValueError("answer mode needs a verifier")
        if not self.verifier and (self.token_scores or self.prune):
            raise ValueError(f"{'prune' if self.prune else 'token_scores'} needs verifier, whose running head it uses")
        if self.prune and self.mode == "embed":
            raise ValueError("prune has nothing to stop in embed mode")
        if self.prune_horizon and not self.prune:
            raise ValueError('prune_horizon needs "prune": true')
        if self.mode == "answer" and self.best_of > 1:
            raise ValueError("answer mode picks the best by itself: use n for the most samples, not best_of")
        if self.mode == "embed" and self.drawn > 1:
            name = "n" if self.n > 1 else "best_of"
            raise ValueError(f"{name} must be 1 in embed mode, where each input has one state")
        return self

    @property
    def sampling_temperature(self) -> float:
        return float(bool(self.do_sample)) if self.temperature is None else self.temperature

    @property
    def drawn(self) -> int:
        """The answers that are generated for each input, of which `n` are returned."""
        return max(self.n, self.best_of)


class PredictRequest(Strict):
    ignored: ClassVar[set[str]] = {"model", "options"}  # the Hub's clients name a model, and how to wait for it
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
Score = float | dict[str, float] | None  # a probe for classes gives each one's probability


class PredictReply(BaseModel):
    """Lists are flat, with `n` rows per input, grouped by input."""

    answer: list[str | None] | None = Field(None, description="answer mode, with a row per input: null abstains.")
    confidence: list[float | None] | None = Field(None, description="answer mode: what accuracy sets a threshold on.")
    samples: list[int] | None = Field(None, description="answer mode: the candidates that were drawn.")
    tokens_spent: list[int] | None = Field(None, description="answer mode: generated in all of them.")
    generated: list[str] | None = Field(None, description="Absent in embed mode.")
    hidden: list[Vector | list[Vector]] = Field(description="With position all, a list of vectors for each row.")
    n_tokens: list[int] = Field(description="Generated tokens with the end token; in embed mode, tokens read.")
    hit_cap: list[Literal[0, 1]] = Field(description="1 where the answer, or the embedded input, was cut off.")
    layer: int
    normalized: Literal[False]
    finish_reason: list[FinishReason]
    position: AnyPosition
    final_norm: bool
    dtype: str
    model: str
    fingerprint: str = Field(description="Identifies the config, tokenizer and weights, whatever their name.")
    hidden_by_layer: dict[str, list[Vector | list[Vector]]] | None = Field(None, description="Keyed as asked.")
    positions: list[list[int]] | None = Field(None, description="With position all: each vector's token, from 0.")
    prompt_hidden: list[Vector] | None = Field(None, description="One per input.")
    prompt_token_ids: list[list[int]] | None = None
    token_ids: list[list[int]] | None = None
    logprobs: list[list[float]] | None = None
    greedy: list[bool] | None = Field(None, description="embed with logprobs: every scored token was the likeliest.")
    score: list[Score] | None = Field(None, description="For a row that was cut off, its running score or null.")
    scores_by_verifier: dict[str, list[Score]] | None = None
    token_scores: list[list[float]] | None = Field(None, description="After each token. The last is the row's score.")
    unfamiliar: list[Literal[0, 1]] | None = Field(None, description="1 for a state unlike the verifier's training.")
    best: list[int] | None = Field(None, description="For each input, its best row, counted from 0 to n - 1.")
    warning: str | None = None
    generated_text: str | None = Field(None, description="For a single string, as InferenceClient expects.")
    details: dict[str, Any] | None = None


def input_seeds(seed: int | list[int], count: int) -> list[int]:
    """One seed per input. The stride keeps requests with neighbouring seeds from sharing streams."""
    return seed if isinstance(seed, list) else [(seed + index * _SEED_STRIDE) % 2**64 for index in range(count)]


def refusal(errors: Sequence[Mapping[str, Any]]) -> InvalidInput:
    """One line that names each bad field. The error's own field is the first."""
    (field, message), *others = map(_named, errors[:_SHOWN_ERRORS])
    return InvalidInput("; ".join([message, *map(": ".join, others)]), field)


def describe(errors: Sequence[Mapping[str, Any]]) -> str:
    return str(refusal(errors))


def _named(error: Mapping[str, Any]) -> tuple[str, str]:
    parts = [part for part in error["loc"] if not str(part).startswith(("<", "function-", "list[", "[key]"))]
    field = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in parts).lstrip(".")
    message = "unknown field" if error["type"] == "extra_forbidden" else error["msg"].removeprefix("Value error, ")
    if error["type"] in ("literal_error", "string_unicode"):
        message += f", got {error['input']!a:.60}"
    return field[:200] or "body", message


def parse(model: type[_Model], data: Any) -> _Model:
    try:
        return model.model_validate(data)
    except ValidationError as error:
        raise refusal(error.errors()) from None
