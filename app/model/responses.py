"""How a model marks its reasoning and its tool calls."""

from collections.abc import Mapping
from typing import Any

USUAL_MARKERS = {"<think>": "</think>", "[THINK]": "[/THINK]", "<seed:think>": "</seed:think>"}
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
PROMPT_END_TOKENS = 16  # more than any reasoning marker and the blank after it take


class ResponseLayout:
    """What a tokenizer's `response_template` declares. Most have none, and then only the usual markers are known."""

    def __init__(self, tokenizer: Any) -> None:
        self.fields: dict[str, Any] = (getattr(tokenizer, "response_template", None) or {}).get("fields", {})
        self.calls_tools = "tool_calls" in self.fields
        declared = [name for name in REASONING_FIELDS if name in self.fields]
        self.reasoning_names = ["reasoning", *declared]  # what a chat template may call it, beside reasoning_content
        reasoning = [self.fields[name] for name in declared]
        self.declares_reasoning = bool(reasoning)
        pairs = [(field.get("open"), field.get("close")) for field in reasoning]
        self.markers = USUAL_MARKERS | {a.strip(): b for a, b in pairs if isinstance(a, str) and isinstance(b, str)}


def awaited_marker(prompt_end: str, markers: Mapping[str, str]) -> str | None:
    """The closing marker, where a prompt ends by opening the model's reasoning."""
    return next((closing for opening, closing in markers.items() if prompt_end.rstrip().endswith(opening)), None)
