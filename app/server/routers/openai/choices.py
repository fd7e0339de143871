"""Turns rows and deltas into OpenAI's choices. A plain choice is built as a stream's would be, in one piece."""

import time
import uuid
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, Any

from ....service.results import Delta, Row, Token, best_rows
from ...foreign import as_inputs
from ...gateway import Stream
from .decisions import ABSTENTION, read_model
from .messages import Reader, reader_for
from .requests import ChatRequest, CompletionRequest, GenerationRequest

if TYPE_CHECKING:
    from ....service import Call, Service

Json = dict[str, Any]
_TOLD = {
    "answer": ("reason", "confidence", "answered_by", "samples", "tokens_spent"),
    "check": ("reason", "confidence", "answered_by", "accepted", "spans"),
}


class _Completion(Stream):
    """One call's reply, whole or streamed."""

    id_prefix: str
    reply_object: str
    chunk_object: str

    def __init__(self, body: GenerationRequest, service: "Service", call: "Call") -> None:
        self._options = body
        self._text = service.text
        self._call = call
        self._ended: dict[int, Row] = {}
        self._calls = Counter[int]()  # the tools that each row has called
        self._scores: dict[int, list[float]] = defaultdict(list)  # of each row's tokens since its last chunk
        self._deciding = read_model(body.model, service)
        self.model = body.model if self._deciding else service.settings.model
        self._head = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "object": self.chunk_object if body.stream else self.reply_object,
            "created": int(time.time()),
            "model": self.model,
        }

    def reply(self) -> Json:
        rows = enumerate(self._call.rows())
        choices = [self._choice(index, row.text, row.tokens, row) for index, row in rows]
        return self._head | {"choices": choices, "usage": self._usage()} | self._verdict()

    def events(self, delta: Delta) -> Iterator[Json]:
        if delta.score is not None:
            self._scores[delta.index].append(delta.score)
        if choice := self._choice(delta.index, delta.text, [delta.token] if delta.token else [], delta.row):
            yield self._head | {"choices": [choice]} | self._verdict()

    def closing_events(self) -> Iterator[Json | bytes]:
        if self._options.stream_options.include_usage:
            yield self._head | {"choices": [], "usage": self._usage()}
        yield b"[DONE]"

    def _choice(self, index: int, text: str, tokens: Sequence[Token], ended: Row | None) -> Json | None:
        cut = ended and ended.hit_cap
        if self._deciding and ended and (decision := ended.decision):
            cut = decision.cut and decision.answer is not None  # clients would raise, and not show the abstention
            told = {name: getattr(decision, name) for name in _TOLD[self._deciding.mode]}
            content: Json | None = self._decided(decision.answer) | {"logprobs": None} | told
        else:
            content = self._content(index, text, tokens, ended)
        if content is None:
            return None
        choice: Json = {"index": index, **content, "finish_reason": None}
        if self._options.token_scores:
            choice["token_scores"] = (
                ended.token_scores if ended and not self._options.stream else self._scores.pop(index, [])
            )
        if ended:
            self._ended[index] = ended
            choice["finish_reason"] = "length" if cut else "tool_calls" if self._calls[index] else "stop"
            if self._options.return_hidden:
                choice |= {
                    "hidden": ended.hidden,
                    "hit_cap": int(ended.decision.cut) if ended.decision else ended.hit_cap,
                }
            if self._options.verifier or self._deciding:
                choice["score"] = ended.score
            if self._options.verifiers:
                choice["scores_by_verifier"] = ended.scores_by_verifier
            if self._options.prune:  # OpenAI's clients know no such finish_reason
                choice["pruned"] = ended.finish_reason == "pruned"
            if ended.answer_id:
                choice["answer_id"] = ended.answer_id
            if ended.unfamiliar is not None:
                choice["unfamiliar"] = ended.unfamiliar
        return choice

    def _content(self, index: int, text: str, tokens: Sequence[Token], ended: Row | None) -> Json | None:
        """What the next piece of a row adds to its choice, or None while there is nothing to send."""
        raise NotImplementedError

    def _decided(self, answer: str | None) -> Json:
        """A whole choice of answer or check mode."""
        raise NotImplementedError

    def _verdict(self) -> Json:
        """Once the last choice has ended: a verifier's pick for each input, and any warning."""
        n = self._options.n
        if len(self._ended) < n * len(self._call.prompts):
            return {}
        verdict: Json = {"warning": self._call.warning} if self._call.warning else {}
        if self._call.ranks:
            verdict["best"] = best_rows([self._ended[index] for index in sorted(self._ended)], n)
        return verdict

    def _usage(self) -> Json:
        prompt = sum(map(len, self._call.prompts))
        completion = self._call.generated_tokens
        return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


class TextCompletion(_Completion):
    id_prefix = "cmpl"
    reply_object = chunk_object = "text_completion"

    def __init__(self, body: CompletionRequest, service: "Service", call: "Call") -> None:
        super().__init__(body, service, call)
        self._body = body
        self._prompts = as_inputs(body.prompt)
        self._offsets: dict[int, int] = {}  # per row that has begun, where its next token starts

    def _content(self, index: int, text: str, tokens: Sequence[Token], ended: Row | None) -> Json | None:
        scored = self._body.logprobs is not None
        if self._body.echo and scored:  # the prompt's scores come with the finished row
            if ended is None:
                return None
            text = "".join(token.text for token in ended.prompt_tokens) + ended.text
            tokens = [*ended.prompt_tokens, *ended.tokens]
        elif self._body.echo and index not in self._offsets:
            prompt = self._prompts[index // self._body.n]
            text = (prompt if isinstance(prompt, str) else self._text.decode(prompt)) + text
        *offsets, self._offsets[index] = accumulate(
            (len(token.text) for token in tokens), initial=self._offsets.get(index, 0)
        )
        if not scored:
            return {"text": text, "logprobs": None} if text or ended else None
        logprobs = {
            "tokens": [token.text for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": (None if token.logprob is None else _by_text(token) for token in tokens),
            "text_offset": offsets,
        }
        return {"text": text, "logprobs": logprobs}

    def _decided(self, answer: str | None) -> Json:
        return {"text": ABSTENTION, "refusal": ABSTENTION} if answer is None else {"text": answer, "refusal": None}


class ChatCompletion(_Completion):
    id_prefix = "chatcmpl"
    reply_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, body: ChatRequest, service: "Service", call: "Call") -> None:
        super().__init__(body, service, call)
        self._body = body
        self._readers: dict[int, Reader] = {}

    def _content(self, index: int, text: str, tokens: Sequence[Token], ended: Row | None) -> Json | None:
        message: Json = {}
        if index not in self._readers:
            self._readers[index] = reader_for(self._body, self._text, self._call.prompts[0])
            message = {"role": "assistant", "content": ""}
        parts = self._readers[index].feed(text, ended.finish_reason if ended else None)
        if parts.reasoning:
            message["reasoning_content"] = message["reasoning"] = parts.reasoning
        if parts.content:
            message["content"] = parts.content
        if calls := parts.tool_calls:
            if self._body.stream:
                message["tool_calls"] = [call | {"index": at} for at, call in enumerate(calls, self._calls[index])]
            else:
                message |= {"tool_calls": calls, "content": parts.content or None}
            self._calls[index] += len(calls)
        logprobs = None
        if self._body.logprobs:
            entries = (_entry(token) | {"top_logprobs": list(map(_entry, token.top))} for token in tokens)
            logprobs = {"content": entries}
        if not (message or logprobs or ended):
            return None
        return {"delta" if self._body.stream else "message": message, "logprobs": logprobs}

    def _decided(self, answer: str | None) -> Json:
        """Clients show `refusal` as a blank, or raise. That is right only where they would parse the text as JSON."""
        message = {"role": "assistant", "content": answer, "refusal": None}
        if answer is None:
            message["content" if self._body.answer_schema is None else "refusal"] = ABSTENTION
        return {"delta" if self._body.stream else "message": message}


def _by_text(token: Token) -> dict[str, float | None]:
    """Tokens can share a text. The likeliest keeps it, or lm-eval would take a worse one for the greedy choice."""
    alternatives: dict[str, float | None] = {}
    for each in (*token.top, token):
        alternatives.setdefault(each.text, each.logprob)
    return alternatives


def _entry(token: Token) -> Json:
    return {"token": token.text, "logprob": token.logprob, "bytes": [*token.raw]}
