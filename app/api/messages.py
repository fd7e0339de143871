"""Chat messages and tools, as any client writes them."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, field_validator
from pydantic_core import from_json

from ..core.strict import FilledText, JsonObject, Neutral, Strict, Text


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
    arguments: JsonObject = Field({})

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


class Function(Strict):
    name: FilledText
    description: Text | None = None
    parameters: JsonObject | None = None
    strict: bool | None = Field(None, description="Its arguments must follow the parameters' schema.")


class Tool(Strict):
    ignored: ClassVar[set[str]] = {"cache_control"}

    type: Literal["function"] = "function"
    function: Function
