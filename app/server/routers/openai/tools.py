"""What a chat's tools ask of the service. A call that is demanded or strict is written as JSON under a schema."""

from typing import TYPE_CHECKING, Any

from ....api.messages import Function
from ....core.errors import InvalidInput
from ....model.grammar import Opening
from .requests import ChatRequest

if TYPE_CHECKING:
    from ....model.text import TextCodec


def tool_parameters(body: ChatRequest, codec: "TextCodec") -> dict[str, Any]:
    parameters = {"tools": body.offered_tools}
    if not codec.responses.calls_tools:
        for index, message in enumerate(body.messages):
            if message.role == "tool":  # the template would drop it without a word
                raise InvalidInput("tools are not supported by this model", f"messages[{index}].role")
        return parameters  # the service refuses any
    if not (body.demanded_tools or body.holds_calls):
        return parameters
    if body.ignore_eos or body.continue_final_message:
        field = "tool_choice" if body.demanded_tools else "tools"
        raise InvalidInput("a call cannot be demanded or strict with ignore_eos or continue_final_message", field)
    if not (body.demanded_tools or codec.responses.call_opening):
        cause = "cannot be strict or go with response_format, since this model opens a call with no tag of its own"
        raise InvalidInput(cause, "tools")
    calls = [
        _call_of(tool.function, index, checked=bool(body.demanded_tools or tool.function.strict))
        for index, tool in enumerate(body.demanded_tools or body.tools)
    ]
    return parameters | {"response_format": {"type": "json_schema", "json_schema": {"schema": {"anyOf": calls}}}}


def strict_opening(body: ChatRequest, codec: "TextCodec") -> Opening | None:
    """Where the model may choose between an answer and a call that is held to its schema."""
    tag = codec.responses.call_opening
    return Opening(tag, body.answer_schema) if tag and body.holds_calls and not body.demanded_tools else None


def _call_of(function: Function, index: int, checked: bool) -> dict[str, Any]:
    arguments: dict[str, Any] = {"type": "object"}
    if checked:
        # With an $id of their own, the parameters' references still start from the parameters.
        arguments = {"$id": f"tool-{index}"} | arguments | (function.parameters or {})
        # A tool has no use for arguments that it does not name, and a small model would invent them without end.
        if not arguments.keys() & {"$ref", "allOf", "anyOf", "oneOf"}:
            arguments.setdefault("additionalProperties", False)
    return {
        "type": "object",
        "properties": {"name": {"const": function.name}, "arguments": arguments},
        "required": ["name", "arguments"],
        "additionalProperties": False,
    }
