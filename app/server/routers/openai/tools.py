"""What a chat's tools ask of the service. A call that is demanded is written as JSON under a schema."""

from typing import TYPE_CHECKING, Any

from ....api.schemas import Function
from ....core.errors import InvalidInput
from ....model.grammar import Grammar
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
    if body.offered_tools and body.answer_schema is not None:
        raise InvalidInput("JSON cannot be enforced together with tools", "response_format")
    if not body.demanded_tools:
        return parameters
    if body.ignore_eos or body.continue_final_message:
        raise InvalidInput("a call cannot be demanded with ignore_eos or continue_final_message", "tool_choice")
    schema = {"anyOf": [_call_of(tool.function, index) for index, tool in enumerate(body.demanded_tools)]}
    try:
        Grammar(codec.grammar_vocabulary, schema)
    except InvalidInput as error:
        error.field = "tools"
        raise
    return parameters | {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def _call_of(function: Function, index: int) -> dict[str, Any]:
    # With an $id of their own, the parameters' references still start from the parameters.
    arguments = {"$id": f"tool-{index}", "type": "object"} | (function.parameters or {})
    # A tool has no use for arguments that it does not name, and a small model would invent them without end.
    if not arguments.keys() & {"$ref", "allOf", "anyOf", "oneOf"}:
        arguments.setdefault("additionalProperties", False)
    return {
        "type": "object",
        "properties": {"name": {"const": function.name}, "arguments": arguments},
        "required": ["name", "arguments"],
        "additionalProperties": False,
    }
