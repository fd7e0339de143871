"""Sorts an answer's text into reasoning, content and tool calls, whole or as it streams."""

import json
import uuid
from collections import defaultdict
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from ....api.reply import FinishReason
from ....model.reasoning import PROMPT_END_TOKENS, ReasoningSplitter
from ....model.responses import REASONING_FIELDS
from .requests import ChatRequest
from .tools import strict_opening

if TYPE_CHECKING:
    from ....model.text import TextCodec


_MALFORMED = (ValueError, KeyError, TypeError, AttributeError, RecursionError)


@dataclass
class Parts:
    """What a piece of an answer adds to its message."""

    reasoning: str = ""
    content: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)


class Reader(Protocol):
    def feed(self, text: str, ended: FinishReason | None) -> Parts: ...


def reader_for(body: ChatRequest, codec: "TextCodec", prompt: list[int]) -> Reader:
    opening = strict_opening(body, codec)
    if body.demanded_tools or opening:
        return JsonCallReader(MarkedReader(body, codec, prompt), opening.tag if opening else "")
    # Under a schema the model cannot write the markup that its declaration expects.
    declared = (body.offered_tools or codec.responses.declares_reasoning) and body.answer_schema is None
    return DeclaredReader(body, codec, prompt) if declared else MarkedReader(body, codec, prompt)


class MarkedReader:
    """Knows reasoning by its markers, and nothing of tools."""

    def __init__(self, body: ChatRequest, codec: "TextCodec", prompt: list[int]) -> None:
        prefill = body.messages[-1].for_template()["content"].strip() if body.continue_final_message else ""
        before = codec.decode(prompt).rpartition(prefill)[0] if prefill else codec.decode(prompt[-PROMPT_END_TOKENS:])
        self._splitter = ReasoningSplitter(before, codec.responses.markers)
        if prefill:
            self._splitter.feed(prefill, last=True)

    def feed(self, text: str, ended: FinishReason | None) -> Parts:
        return Parts(*self._splitter.feed(text, last=ended is not None))


class JsonCallReader:
    """All that follows the reasoning, or the tag `opening`, is one call in JSON. If unfinished, it is content."""

    def __init__(self, marked: MarkedReader, opening: str) -> None:
        self._marked = marked
        self._opening = opening
        self._held = ""

    def feed(self, text: str, ended: FinishReason | None) -> Parts:
        parts = self._marked.feed(text, ended)
        text, opening = self._held + parts.content, self._opening
        if (start := text.find(opening)) < 0:
            start = len(text) - max(size for size in range(len(opening)) if text.endswith(opening[:size]))
        content = text[:start].rstrip()
        self._held = text[len(content) :]
        if not ended:
            return Parts(parts.reasoning, content)
        try:
            call = _as_openai(json.loads(text[start + len(opening) :]))
        except _MALFORMED:
            return Parts(parts.reasoning, text)
        return Parts(parts.reasoning, content, [call])


class DeclaredReader:
    """Reads by the tokenizer's `response_template`, with transformers' parser.

    No text is lost: a call that is malformed, cut off or not asked for is content, as the model wrote it.
    """

    def __init__(self, body: ChatRequest, codec: "TextCodec", prompt: list[int]) -> None:
        tools = [tool.model_dump(exclude_none=True) for tool in body.offered_tools]
        self._fields = codec.responses.fields
        self._calls_left = (float("inf") if body.parallel_tool_calls else 1) if tools else 0
        self._text = ""
        self._finished = False
        self._read = 0  # how much of the text has been sent, or was markup
        self._begun: set[str] = set()  # the fields that have shown more than white space
        self._blank: dict[str, str] = defaultdict(str)  # white space that is dropped if its field ends there
        try:
            self._parser = codec.tokenizer.get_response_parser(
                codec.responses.template, prefix=codec.decode(prompt), tools=tools
            )
            self._begun.update(event["field"] for event in self._parser.initial_events if event.get("text", "").strip())
        except _MALFORMED:  # a prefill with a malformed call
            self._parser = None

    def feed(self, text: str, ended: FinishReason | None) -> Parts:
        parts, start = Parts(), len(self._text)
        self._text += text
        try:
            # One character at a time, since a parser that raises drops the events of that whole call.
            for end in range(start + 1, len(self._text) + 1) if self._parser else ():
                self._take(self._parser.feed(self._text[end - 1]), end, parts)
            if ended and self._parser:
                self._finished = True
                self._take(self._parser.finalize()[1], len(self._text), parts, whole=ended == "eos_token")
        except _MALFORMED:
            self._parser = None
        if self._parser is None or (ended and not self._read):
            parts.content += self._blank.pop("content", "") + self._text[self._read :]
            self._read = len(self._text)
        return parts

    def _take(self, events: list[dict[str, Any]], end: int, parts: Parts, whole: bool = True) -> None:
        for event in events:
            name, kind = event["field"], event["type"]
            if kind == "region_chunk" and not event["dirty"] and name != "tool_calls":
                self._read = max(self._read, self._text.find(event["text"], self._read) + len(event["text"]))
                if name in REASONING_FIELDS:
                    parts.reasoning += self._stripped(name, event["text"])
                else:
                    parts.content += self._stripped(name, event["text"])
            elif kind == "region_close" and name == "tool_calls":
                calls = event["value"] if isinstance(event["value"], list) else [event["value"]]
                if not whole or len(calls) > self._calls_left:
                    raise ValueError("not a call to report")
                parts.tool_calls += list(map(_as_openai, calls))
                self._calls_left -= len(calls)
                self._read = self._past_markup(name, "close", end)
            elif name in REASONING_FIELDS and kind != "region_chunk":
                self._read = self._past_markup(name, kind.removeprefix("region_"), end)
            elif kind == "region_close" and not isinstance(event["value"], str):
                raise ValueError("a structured field, which OpenAI's message has no place for")

    def _past_markup(self, name: str, side: str, end: int) -> int:
        """A pattern, unlike a literal, is known to have ended only at the character after it."""
        return end - (f"{side}_pattern" in self._fields[name] and not self._finished)

    def _stripped(self, name: str, text: str) -> str:
        """As `str.strip` on the field's whole text, which is what transformers does unless the template says not."""
        if not self._fields[name].get("content_args", {}).get("strip", True):
            return text
        text = self._blank[name] + text if name in self._begun else text.lstrip()
        shown = text.rstrip()
        self._blank[name] = text[len(shown) :]
        if shown:
            self._begun.add(name)
        return shown


def _as_openai(call: dict[str, Any]) -> dict[str, Any]:
    function = call.get("function", call)
    name = function["name"]
    if not isinstance(name, str):
        raise TypeError("a call with no name")
    arguments = function.get("arguments", {})
    # As ASCII, since parsed arguments may hold a lone surrogate.
    arguments = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return {
        "id": f"call_{uuid.uuid4().hex[:24]}",
        "type": "function",
        "function": {"name": name, "arguments": arguments},
    }
