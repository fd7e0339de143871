"""How a model marks its reasoning and its tool calls."""

import re
from copy import deepcopy
from types import SimpleNamespace
from typing import Any

from .reasoning import Markers

REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_TAG = re.compile(r"\s*(<[\w|\uff5c\u2581:]+>|\[\w+\])")


class ResponseLayout:
    """What the tokenizer's `response_template` declares, or else what transformers knows of the family."""

    def __init__(self, tokenizer: Any, model_type: str | None = None) -> None:
        own = getattr(tokenizer, "response_template", None)
        self.template: dict[str, Any] = own or _family_template(tokenizer, model_type)
        self.fields: dict[str, Any] = self.template.get("fields", {})
        self.calls_tools = "tool_calls" in self.fields
        declared = [name for name in REASONING_FIELDS if name in self.fields]
        self.reasoning_names = ["reasoning", *declared]  # what a chat template may call it, beside reasoning_content
        self.declares_reasoning = bool(own and declared)
        self.markers = Markers(self.fields[name] for name in declared)
        self.call_opening = _call_opening(self.fields) if self.calls_tools else None
        """The tag with which the model starts a call, if it has one for that alone."""


def _call_opening(fields: dict[str, Any]) -> str | None:
    def first_tags(field: dict[str, Any]) -> set[str]:
        words = field.get("open") or [field.get("open_pattern", "").removeprefix(r"\s*").replace("\\", "")]
        return {tag[1] for word in ([words] if isinstance(words, str) else words) if (tag := _TAG.match(word))}

    others = (first_tags(field) for name, field in fields.items() if name != "tool_calls")
    tags = first_tags(fields["tool_calls"]).difference(*others)
    return tags.pop() if len(tags) == 1 else None


def _family_template(tokenizer: Any, model_type: str | None) -> dict[str, Any]:
    # A model of a known family may have been tuned to another format, or to none.
    chat = str(tokenizer.chat_template or "")
    if model_type is None or "tool_call" not in chat:
        return {}
    from transformers.cli.serving.utils import get_response_template

    family = SimpleNamespace(model_type=model_type.removesuffix("_text"))
    template = deepcopy(get_response_template(tokenizer, family) or {})
    if pattern := (calls := template.get("fields", {}).get("tool_calls", {})).get("open_pattern"):
        calls["open_pattern"] = pattern.replace(r"(?P<name>\w+)", r"(?P<name>[\w.-]+)")  # as OpenAI's and MCP's are
    anchors = template.get("start_anchor", [])
    anchors = [anchors] if isinstance(anchors, str) else anchors
    return template if any(anchor.partition(">")[0] in chat for anchor in anchors) else {}
