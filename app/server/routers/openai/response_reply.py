"""A chat's one choice as the items and events of `/v1/responses`. A plain reply is what its stream would end with."""

import time
import uuid
from collections.abc import Iterator
from itertools import count
from typing import TYPE_CHECKING, Any

from ....service.results import Delta
from ...gateway import Stream
from ...json_reply import NamedEvent
from .choices import ChatCompletion, Json
from .requests import ChatRequest
from .response_request import ResponseRequest
from .spelt_ids import message_id, trailer_id

if TYPE_CHECKING:
    from ....service import Call, Service

# For each type of part: the list that holds it, the key of its text, and the stems of its own and its text's events.
_PARTS = {
    "output_text": ("content", "text", "content_part", "output_text"),
    "refusal": ("content", "refusal", "content_part", "refusal"),
    "reasoning_text": ("content", "text", "content_part", "reasoning_text"),
    "summary_text": ("summary", "text", "reasoning_summary_part", "reasoning_summary_text"),
}
_CHATS_OWN = {"id", "object", "created", "choices", "usage", "index", "message", "delta", "logprobs", "finish_reason"}


class ResponseReply(Stream):
    def __init__(self, body: ResponseRequest, chat: ChatRequest, service: "Service", call: "Call") -> None:
        self._chat = ChatCompletion(chat, service, call)
        self._codec = service.text
        self._reasoning_part = "summary_text" if body.reasoning.summary else "reasoning_text"
        self._numbers = count()
        self._items: list[Json] = []
        self._part: Json = {}  # the last item's, while it is being written
        self._logprobs: list[Json] = []  # of the tokens since the last text
        self._reasoning_tokens = 0
        self._begun = False
        self._expects_a_store = "store" not in body.model_fields_set
        choice = body.tool_choice
        self._response: Json = {
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "model": self._chat.model,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "store": False,
            "tools": [tool.model_dump() | {"type": "function"} for tool in body.tools],
            "tool_choice": choice if isinstance(choice, str) else {"type": "function", "name": choice.name},
            **body.model_dump(include={"instructions", "max_output_tokens", "parallel_tool_calls"}),
            **body.model_dump(include={"temperature", "top_p"}),
        }

    def reply(self) -> Json:
        for _ in self._take(self._chat.reply()):
            pass
        return self._response

    def events(self, delta: Delta) -> Iterator[Json]:
        for chunk in self._chat.events(delta):
            yield from self._take(chunk)

    def closing_events(self) -> Iterator[Json]:
        for chunk in self._chat.closing_events():
            yield from self._take(chunk) if isinstance(chunk, dict) else ()
        yield self._event(self._response["status"], response=self._response)

    def failure(self, body: Json) -> Json:
        """OpenAI's reference has the error's keys at the top, and its client looks for them under `error`."""
        return NamedEvent(body | body["error"], type="error", sequence_number=next(self._numbers))

    def _take(self, chunk: Json) -> Iterator[Json]:
        if not self._begun:
            self._begun = True
            yield from (self._event(stage, response=dict(self._response)) for stage in ("created", "in_progress"))
        for choice in chunk["choices"]:
            yield from self._take_choice(choice)
        for source in (chunk, *chunk["choices"]):
            for name in source.keys() - _CHATS_OWN:
                earlier = self._response.get(name, []) if name == "token_scores" else None
                self._response[name] = source[name] if earlier is None else earlier + source[name]
        if usage := chunk.get("usage"):
            self._response["usage"] = {
                "input_tokens": usage["prompt_tokens"],
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": usage["completion_tokens"],
                "output_tokens_details": {"reasoning_tokens": min(self._reasoning_tokens, usage["completion_tokens"])},
                "total_tokens": usage["total_tokens"],
            }

    def _take_choice(self, choice: Json) -> Iterator[Json]:
        message, ended = choice.get("message") or choice.get("delta") or {}, choice["finish_reason"]
        self._logprobs += (choice["logprobs"] or {}).get("content", [])
        for key, kind in (("reasoning", self._reasoning_part), ("content", "output_text"), ("refusal", "refusal")):
            if text := message.get(key):
                yield from self._write(kind, text, whole=bool(ended))
        for call in message.get("tool_calls") or ():
            yield from self._add_call(call)
        if ended:
            if not self._items:
                yield from self._write("output_text", "", whole=True)
            if self._part.get("type") == "output_text":
                self._part["logprobs"] += self._logprobs
            status = "incomplete" if ended == "length" else "completed"
            yield from self._close(status)
            details = {"reason": "max_output_tokens"} if ended == "length" else None
            self._response |= {"status": status, "incomplete_details": details, "output": self._items}

    def _write(self, kind: str, text: str, whole: bool) -> Iterator[Json]:
        holder, key, part_stem, text_stem = _PARTS[kind]
        if self._part.get("type") != kind:
            if kind == self._reasoning_part:
                yield from self._open(type="reasoning", id=f"rs_{uuid.uuid4().hex}", summary=[], content=[])
            else:
                yield from self._open(
                    type="message", id=message_id(text if whole else None), role="assistant", content=[]
                )
            self._part = {"type": kind, key: ""} | (
                {"annotations": [], "logprobs": []} if kind == "output_text" else {}
            )
            self._items[-1][holder] = [self._part]
            yield self._part_event(f"{part_stem}.added", part=dict(self._part))
        self._part[key] += text
        scored: Json = {}
        if kind == "output_text":
            scored, self._logprobs = {"logprobs": self._logprobs}, []
            self._part["logprobs"] += scored["logprobs"]
        yield self._part_event(f"{text_stem}.delta", delta=text, **scored)

    def _add_call(self, call: Json) -> Iterator[Json]:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        id = f"fc_{uuid.uuid4().hex}"
        yield from self._open(type="function_call", id=id, call_id=call["id"], name=name, arguments="")
        item = self._items[-1]
        yield self._item_event("function_call_arguments.delta", item_id=id, delta=arguments)
        yield self._item_event("function_call_arguments.done", item_id=id, name=name, arguments=arguments)
        item |= {"arguments": arguments, "status": "completed"}
        yield self._item_event("output_item.done", item=item)

    def _open(self, **item: Any) -> Iterator[Json]:
        yield from self._close("completed")
        self._items.append(item | {"status": "in_progress"})
        yield self._item_event("output_item.added", item=dict(self._items[-1]))

    def _close(self, status: str) -> Iterator[Json]:
        if part := self._part:
            _, key, part_stem, text_stem = _PARTS[part["type"]]
            if part["type"] == self._reasoning_part:
                self._reasoning_tokens += len(self._codec.encode(part[key], add_special_tokens=False))
            whole = {name: part[name] for name in part.keys() & {key, "logprobs"}}
            yield self._part_event(f"{text_stem}.done", **whole)
            yield self._part_event(f"{part_stem}.done", part=part)
            self._part, self._items[-1]["status"] = {}, status
            yield self._item_event("output_item.done", item=self._items[-1])
            sends_ids = self._expects_a_store and "ai-sdk" in self.user_agent and self._items[-1]["type"] == "message"
            if sends_ids and (id := trailer_id(self._items[-1]["id"], part[key])):
                yield from self._open(type="reasoning", id=id, summary=[])
                self._items[-1]["status"] = "completed"
                yield self._item_event("output_item.done", item=self._items[-1])

    def _part_event(self, kind: str, /, **fields: Any) -> Json:
        place = {"item_id": self._items[-1]["id"], f"{_PARTS[self._part['type']][0]}_index": 0}
        return self._item_event(kind, **place, **fields)

    def _item_event(self, kind: str, /, **fields: Any) -> Json:
        return self._event(kind, output_index=len(self._items) - 1, **fields)

    def _event(self, kind: str, /, **fields: Any) -> Json:
        return NamedEvent(type=f"response.{kind}", sequence_number=next(self._numbers), **fields)
