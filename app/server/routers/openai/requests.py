"""OpenAI's request bodies."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import ConfigDict, Discriminator, Field, Tag, ValidationInfo, field_validator

from ....api.messages import Message, Tool
from ....api.options import SamplingOptions, TemplateOptions
from ....api.request import Parameters
from ....core.strict import FilledText, Integer, JsonObject, Neutral, Strict, Text
from ...foreign import Texts

MAX_TOP_LOGPROBS = 20

TokenCount = Annotated[Integer, Field(ge=0)]
Alternatives = Annotated[Integer, Field(ge=0, le=MAX_TOP_LOGPROBS)]
Verbosity = Annotated[Literal["low", "medium", "high"], Field(description="It has no effect, and a warning says so.")]


def example(**body: Any) -> ConfigDict:
    return ConfigDict(json_schema_extra={"examples": [{"model": "any", **body}]})


def _as_in_predict(name: str) -> Any:
    return Parameters.model_fields[name]


class _Request(Strict):
    ignored: ClassVar[set[str]] = {
        "user",
        "safety_identifier",
        "metadata",
        "prompt_cache_key",
        "prompt_cache_retention",
        "prompt_cache_options",
    }

    model: Text | None = Field(None, description="Any name, or answer: or check:VERIFIER[@ACCURACY][+UPSTREAM].")
    verifier: FilledText | None = Field(None, description="A trained verifier's name. Adds score and best.")
    verifiers: list[FilledText] = _as_in_predict("verifiers")
    token_scores: bool = _as_in_predict("token_scores")
    add_special_tokens: bool = _as_in_predict("add_special_tokens")


class StreamOptions(Strict):
    neutral_values: ClassVar[Neutral] = {"include_obfuscation": [False], "continuous_usage_stats": [False]}

    include_usage: bool = False


class GenerationRequest(_Request, SamplingOptions):
    neutral_values: ClassVar[Neutral] = {
        "use_beam_search": [False],
        "length_penalty": [1],
        "include_stop_str_in_output": [False],
        "skip_special_tokens": [False],
        "bad_words": [[]],
    }

    n: Integer = _as_in_predict("n")
    best_of: Integer = _as_in_predict("best_of")
    prune: bool = _as_in_predict("prune")
    prune_horizon: Integer | None = _as_in_predict("prune_horizon")
    seed: Annotated[Integer, Field(ge=-(2**63), lt=2**64)] | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    fields: JsonObject = Field({}, description="For answer: and check: models, a question's other fields.")
    return_hidden: bool = Field(False, description="Adds hidden and hit_cap to each choice, or to its last chunk.")

    def parameters(self) -> dict[str, Any]:
        """Those that `/predict` has under the same name."""
        same = {name: getattr(self, name) for name in self.model_fields_set & Parameters.model_fields.keys()}
        return same | {"seed": self.seed and self.seed % 2**64}


class CompletionRequest(GenerationRequest):
    model_config = example(prompt="The capital of France is", max_tokens=8, return_hidden=True)
    neutral_values: ClassVar[Neutral] = GenerationRequest.neutral_values | {
        "suffix": [""],
        "chat_template_kwargs": [{}],
    }

    prompt: Texts
    max_tokens: TokenCount = 16
    echo: bool = Field(False, description="The text, and the logprobs, start with the prompt.")
    logprobs: Alternatives | None = Field(None, description="Score each token, with so many alternatives.")

    @classmethod
    def respelt(cls, data: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in data.items() if not (name == "logprobs" and value is False)}


class ChatMessage(Message):
    role: Literal["system", "developer", "user", "assistant", "tool"]

    @field_validator("role")
    @classmethod
    def _templates_know_no_developer(cls, role: str) -> str:
        return "system" if role == "developer" else role


class FunctionName(Strict):
    name: FilledText


class NamedTool(Strict):
    type: Literal["function"] = "function"
    function: FunctionName


ToolChoice = Annotated[
    Annotated[Literal["auto", "none", "required"], Tag("<word>")] | Annotated[NamedTool, Tag("<named>")],
    Discriminator(lambda choice: "<named>" if isinstance(choice, dict | NamedTool) else "<word>"),
]


def _demanded(choice: str | NamedTool, tools: list[Tool]) -> list[Tool]:
    if isinstance(choice, NamedTool):
        return [tool for tool in tools if tool.function.name == choice.function.name]
    return tools if choice == "required" else []


class ChatOptions(GenerationRequest):
    """What chat completions and responses take under the same names."""

    neutral_values: ClassVar[Neutral] = GenerationRequest.neutral_values | {
        "echo": [False],
        "functions": [[]],
        "function_call": ["none", "auto"],
        "modalities": [["text"]],
        "audio": [],
        "prediction": [],
        "moderation": [],
        "tool_prompt": [""],
        "web_search_options": [],
        "service_tier": ["auto", "default"],
    }

    chat_template_kwargs: JsonObject = _as_in_predict("chat_template_kwargs")
    parallel_tool_calls: bool = Field(True, description="false reports only the first call.")


class ChatRequest(ChatOptions, TemplateOptions):
    model_config = example(
        messages=[{"role": "user", "content": "What is the capital of France?"}], max_tokens=32, return_hidden=True
    )
    neutral_values: ClassVar[Neutral] = ChatOptions.neutral_values | {"store": [False]}

    messages: list[ChatMessage] = Field(min_length=1, fail_fast=True)
    max_completion_tokens: TokenCount | None = Field(None, description="Default: as max_new_tokens of /predict.")
    max_tokens: TokenCount | None = Field(None, description="The older name of max_completion_tokens.")
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tool_choice: ToolChoice = Field("auto", description="required, or a named function, gives exactly one call.")
    reasoning_effort: FilledText | None = Field(None, description="For a chat template that reads it; or none.")
    verbosity: Verbosity = "medium"

    @property
    def offered_tools(self) -> list[Tool]:
        return [] if self.tool_choice == "none" else self.tools

    @property
    def demanded_tools(self) -> list[Tool]:
        """The answer must be a call of one of these, if there are any."""
        return _demanded(self.tool_choice, self.tools)

    @property
    def holds_calls(self) -> bool:
        """Whether a call that the model chooses to make is held to a schema."""
        tools = self.offered_tools
        return any(tool.function.strict for tool in tools) or bool(tools and self.answer_schema is not None)

    @field_validator("tool_choice")
    @classmethod
    def _choice_is_among_the_tools(cls, choice: str | NamedTool, info: ValidationInfo) -> str | NamedTool:
        if choice not in ("auto", "none") and "tools" in info.data and not _demanded(choice, info.data["tools"]):
            raise ValueError("needs tools" if choice == "required" else "names a function that is not among the tools")
        return choice

    @field_validator("top_logprobs")
    @classmethod
    def _alternatives_need_logprobs(cls, count: int, info: ValidationInfo) -> int:
        if count and not info.data.get("logprobs"):
            raise ValueError('needs "logprobs": true')
        return count


class EmbeddingRequest(_Request):
    model_config = example(input=["A cat sat.", "A dog ran."])

    input: Texts
    encoding_format: Literal["float", "base64"] = "float"
    position: Literal["final", "mean"] = Field("final", description="The last token's state, or the mean of all.")
    dimensions: Integer | None = Field(None, description="Only the model's own width.")
