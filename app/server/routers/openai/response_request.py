"""The body of `/v1/responses`, and the chat request that it stands for."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Discriminator, Field, Tag, field_validator

from ....api.messages import CalledFunction, Function, TextPart
from ....core.errors import InvalidInput
from ....core.strict import FilledText, JsonObject, Neutral, Strict, Text, parse
from .requests import Alternatives, ChatMessage, ChatOptions, ChatRequest, TokenCount, Verbosity, example
from .spelt_ids import spelt_texts

CHAT_NAMES = {
    "messages.*": "input",  # whose items are numbered otherwise
    "max_completion_tokens": "max_output_tokens",
    "response_format": "text.format",
    "reasoning_effort": "reasoning.effort",
}
_LOGPROBS = "message.output_text.logprobs"
_STORED = "needs stored state, which this server does not keep"


class _Item(Strict):
    ignored: ClassVar[set[str]] = {"id", "status", "type"}


class MessageItem(ChatMessage):
    ignored: ClassVar[set[str]] = ChatMessage.ignored | {"status", "phase"}

    @classmethod
    def respelt(cls, data: dict[str, Any]) -> dict[str, Any]:
        if isinstance(parts := data.get("content"), list):
            data["content"] = list(map(_as_text_part, parts))
        return super().respelt(data)


def _as_text_part(part: Any) -> Any:
    """A part of an earlier reply, without what only a reply has."""
    if not isinstance(part, dict):
        return part
    if part.get("type") == "refusal":
        return {"text": part.get("refusal")}
    return part | {"logprobs": None, "parsed": None}


class CallItem(CalledFunction):
    ignored: ClassVar[set[str]] = CalledFunction.ignored | _Item.ignored

    call_id: Text


class ResultItem(_Item):
    call_id: Text
    output: Annotated[list[TextPart], Field(fail_fast=True)]

    @field_validator("output", mode="before", json_schema_input_type=str | list[TextPart])
    @classmethod
    def _a_string_is_one_part(cls, value: Any) -> Any:
        return [{"text": value}] if isinstance(value, str) else value


class ReasoningPart(_Item):
    text: Text


class ReasoningItem(_Item):
    ignored: ClassVar[set[str]] = _Item.ignored | {"encrypted_content"}

    content: list[ReasoningPart] = Field([], fail_fast=True)
    summary: list[ReasoningPart] = Field([], fail_fast=True)


class ReferenceItem(Strict):
    type: Literal["item_reference"]
    id: Text


Item = Annotated[
    Annotated[MessageItem, Tag("<message>")]
    | Annotated[CallItem, Tag("<function_call>")]
    | Annotated[ResultItem, Tag("<function_call_output>")]
    | Annotated[ReasoningItem, Tag("<reasoning>")]
    | Annotated[ReferenceItem, Tag("<item_reference>")],
    Discriminator(
        lambda item: f"<{item.get('type') or 'message'!s:.40}>" if isinstance(item, dict) else None,
        custom_error_type="item",
        custom_error_message="type should be message, function_call, function_call_output or reasoning",
    ),
]


class FunctionTool(Function):
    neutral_values: ClassVar[Neutral] = {"defer_loading": [False], "allowed_callers": [["direct"]]}
    ignored: ClassVar[set[str]] = {"output_schema"}

    @classmethod
    def respelt(cls, data: dict[str, Any]) -> dict[str, Any]:
        if (kind := data.pop("type", "function")) != "function":
            raise ValueError(f"{kind!a:.60} tools are not supported, only functions")
        return data


class TextOptions(Strict):
    verbosity: Verbosity = "medium"
    format: JsonObject | None = Field(None, description='Such as {"type": "json_schema", "schema": ...}.')


class ReasoningOptions(Strict):
    effort: FilledText | None = Field(None, description="For a chat template that reads it; or none.")
    summary: FilledText | None = Field(None, description="Gives the whole reasoning as the summary.")


class ResponseRequest(ChatOptions):
    model_config = example(input="What is the capital of France?", max_output_tokens=32, return_hidden=True)
    neutral_values: ClassVar[Neutral] = ChatOptions.neutral_values | {"truncation": ["disabled"]}
    ignored: ClassVar[set[str]] = ChatOptions.ignored | {"max_tool_calls"}  # of built-in tools

    n: Literal[1] = 1
    input: list[Item] = Field(min_length=1, fail_fast=True)
    instructions: Text | None = None
    max_output_tokens: TokenCount | None = Field(None, description="Default: as max_new_tokens of /predict.")
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    tools: list[FunctionTool] = Field([], fail_fast=True)
    tool_choice: Literal["auto", "none", "required"] | FunctionTool = "auto"
    include: list[Literal["message.output_text.logprobs", "reasoning.encrypted_content"]] = Field([], fail_fast=True)
    top_logprobs: Alternatives = 0
    store: Any = Field(None, description="Refused, as are the next four: nothing is stored.")
    previous_response_id: Any = None
    conversation: Any = None
    background: Any = None
    prompt: Any = None

    @field_validator("input", mode="before", json_schema_input_type=str | list[Item])
    @classmethod
    def _a_string_is_the_users(cls, value: Any) -> Any:
        return [{"role": "user", "content": value}] if isinstance(value, str) else value

    @field_validator("store", "previous_response_id", "conversation", "background", "prompt")
    @classmethod
    def _nothing_is_stored(cls, value: Any) -> None:
        if value:
            raise ValueError(f"{_STORED}: leave it out, and send the whole conversation as input")

    def as_chat(self) -> ChatRequest:
        choice, shape = self.tool_choice, dict(self.text.format or {})
        own: dict[str, Any] = {
            "messages": self._messages(),
            "max_completion_tokens": self.max_output_tokens,
            "reasoning_effort": self.reasoning.effort,
            "verbosity": self.text.verbosity,
            "tools": [{"function": tool} for tool in self.tools] or None,
            "tool_choice": choice if isinstance(choice, str) else {"function": {"name": choice.name}},
            "logprobs": _LOGPROBS in self.include or bool(self.top_logprobs),
            "top_logprobs": self.top_logprobs,
            "stream_options": {"include_usage": True},
        }
        if shape:
            own["response_format"] = {"type": shape.pop("type", None), "json_schema": shape or None}
        shared = {name: getattr(self, name) for name in self.model_fields_set & ChatOptions.model_fields.keys()}
        return parse(ChatRequest, shared | own)

    def _messages(self) -> list[dict[str, Any]]:
        """What the model wrote in one turn is several items here, and one message in a chat."""
        messages: list[dict[str, Any]] = [{"role": "system", "content": self.instructions}] if self.instructions else []

        def turn(*after: str) -> dict[str, Any]:
            if not messages or messages[-1]["role"] != "assistant" or any(map(messages[-1].get, after)):
                messages.append({"role": "assistant"})
            return messages[-1]

        texts = spelt_texts([item.id for item in self.input if isinstance(item, ReferenceItem)])
        for index, item in enumerate(self.input):
            match item:
                case MessageItem(role="assistant"):
                    turn("content").update(item.model_dump(exclude_unset=True))
                case MessageItem():
                    messages.append(item.model_dump(exclude_unset=True))
                case ReferenceItem() if item.id in texts:
                    turn("content")["content"] = texts[item.id]
                case ReferenceItem() if not item.id.startswith("rs_"):  # a conversation goes on without its reasoning
                    advice = "send the item itself (in Vercel's AI SDK, providerOptions: { openai: { store: false } })"
                    raise InvalidInput(f"an item_reference {_STORED}: {advice}", f"input[{index}].id")
                case ReasoningItem() if parts := item.content or item.summary:
                    turn("content", "tool_calls")["reasoning_content"] = "\n".join(part.text for part in parts)
                case CallItem():
                    call = {"id": item.call_id, "function": item.model_dump(exclude={"call_id"})}
                    turn().setdefault("tool_calls", []).append(call)
                case ResultItem():
                    messages.append({"role": "tool", "tool_call_id": item.call_id, "content": item.output})
        return messages
