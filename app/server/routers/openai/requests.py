"""OpenAI's request bodies."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, ConfigDict, Field, ValidationInfo, field_validator

from ....schemas import FilledText, Integer, Number, Strict, Text
from ...foreign import ForeignRequest, Texts

MAX_TOP_LOGPROBS = 20

Neutral = dict[str, list[Any]]
TokenCount = Annotated[Integer, Field(ge=0)]
Alternatives = Annotated[Integer, Field(ge=0, le=MAX_TOP_LOGPROBS)]


def _example(**body: Any) -> ConfigDict:
    return ConfigDict(json_schema_extra={"examples": [{"model": "any", **body}]})


class _Request(ForeignRequest):
    model: Text | None = Field(None, description="Any name: the server has one model, and the reply names it.")
    verifier: FilledText | None = Field(None, description="A trained verifier's name. Adds score and best.")
    user: Text | None = Field(None, description="A label; not used or kept.")


class StreamOptions(ForeignRequest):
    neutral_values: ClassVar[Neutral] = {"include_obfuscation": [False], "continuous_usage_stats": [False]}

    include_usage: bool = False


class GenerationRequest(_Request):
    neutral_values: ClassVar[Neutral] = {
        "frequency_penalty": [0],
        "presence_penalty": [0],
        "logit_bias": [{}],
        "min_p": [0],
        "response_format": [{"type": "text"}],
    }

    n: Annotated[Integer, Field(ge=1)] = 1
    temperature: Annotated[Number, Field(ge=0, description="0 is greedy.")] = 0
    top_p: Annotated[Number, Field(gt=0, le=1)] | None = None
    top_k: Annotated[Integer, Field(ge=-1)] = Field(0, description="0 and -1 are off.")
    repetition_penalty: Annotated[Number, Field(gt=0)] | None = None
    seed: Annotated[Integer, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: list[FilledText] = Field([], fail_fast=True)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_hidden: bool = Field(False, description="Adds hidden and hit_cap to each choice, or to its last chunk.")

    @field_validator("stop", mode="before", json_schema_input_type=FilledText | list[FilledText])
    @classmethod
    def _a_string_is_one_stop(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    def parameters(self) -> dict[str, Any]:
        """As `/predict`'s parameters."""
        same = self.model_dump(include={"n", "temperature", "top_p", "repetition_penalty", "stop", "verifier"})
        return same | {"top_k": max(self.top_k, 0), "seed": self.seed and self.seed % 2**64}


class CompletionRequest(GenerationRequest):
    model_config = _example(prompt="The capital of France is", max_tokens=8, return_hidden=True)
    neutral_values: ClassVar[Neutral] = GenerationRequest.neutral_values | {"best_of": [1], "suffix": [""]}

    prompt: Texts
    max_tokens: TokenCount = 16
    echo: bool = Field(False, description="The text, and the logprobs, start with the prompt.")
    logprobs: Alternatives | None = Field(None, description="Score each token, with so many alternatives.")


def _text_part(part: Any) -> Any:
    if isinstance(part, dict) and (kind := part.get("type")) not in ("text", None):
        raise ValueError(f"{kind!a:.60} parts are not supported, only text")
    return part


class TextPart(Strict):
    type: Literal["text"]
    text: Text


class ChatMessage(ForeignRequest):
    """The neutral values let a client send back a message as it received it."""

    neutral_values: ClassVar[Neutral] = {
        "tool_calls": [[]],
        "tool_call_id": [],
        "function_call": [],
        "audio": [],
        "refusal": [],
        "annotations": [[]],
        "type": ["text"],
    }

    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[list[Annotated[TextPart, BeforeValidator(_text_part)]], Field(fail_fast=True)]
    name: Text | None = None
    reasoning_content: Text | None = None

    @field_validator("content", mode="before", json_schema_input_type=str | list[TextPart])
    @classmethod
    def _a_string_is_one_part(cls, value: Any) -> Any:
        return [{"type": "text", "text": value}] if isinstance(value, str) else value

    def as_message(self) -> dict[str, Any]:
        return {
            "role": "system" if self.role == "developer" else self.role,
            "content": "\n".join(part.text for part in self.content),
            "name": self.name,
            "reasoning_content": self.reasoning_content,
        }


class TemplateOptions(Strict):
    enable_thinking: bool | None = None


class ChatRequest(GenerationRequest):
    model_config = _example(
        messages=[{"role": "user", "content": "What is the capital of France?"}], max_tokens=32, return_hidden=True
    )
    neutral_values: ClassVar[Neutral] = GenerationRequest.neutral_values | {
        "tools": [[]],
        "tool_choice": ["none", "auto"],
        "parallel_tool_calls": [True, False],
        "functions": [[]],
        "function_call": ["none", "auto"],
        "modalities": [["text"]],
        "audio": [],
        "prediction": [],
        "reasoning_effort": [],
        "verbosity": ["medium"],
        "web_search_options": [],
        "service_tier": ["auto", "default"],
        "store": [False],
        "metadata": [{}],
    }

    messages: list[ChatMessage] = Field(min_length=1, fail_fast=True)
    max_completion_tokens: TokenCount | None = Field(None, description="Default: as max_new_tokens of /predict.")
    max_tokens: TokenCount | None = Field(None, description="The older name of max_completion_tokens.")
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    safety_identifier: Text | None = Field(None, description="As user.")
    prompt_cache_key: Text | None = Field(None, description="As user; the prefix cache needs no key.")
    chat_template_kwargs: TemplateOptions = TemplateOptions()

    @field_validator("top_logprobs")
    @classmethod
    def _alternatives_need_logprobs(cls, count: int, info: ValidationInfo) -> int:
        if count and not info.data.get("logprobs"):
            raise ValueError('needs "logprobs": true')
        return count


class EmbeddingRequest(_Request):
    model_config = _example(input=["A cat sat.", "A dog ran."])
    neutral_values: ClassVar[Neutral] = {"dimensions": []}

    input: Texts
    encoding_format: Literal["float", "base64"] = "float"
