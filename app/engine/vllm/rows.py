"""From the plugin's updates to events."""

import base64
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ...core.errors import InvalidInput, NonFiniteOutput, StepFailed
from ...model.detokenizer import Detokenizer
from ..protocol import ByLayer, EndReason, Event, Floats, NewToken, Prompt, Readings, RowEnd, TokenLogprob

Decode = Callable[[list[int]], str]


class RowReader:
    """Makes the text here, and so finds the row's end a second time. Both must agree, or the states are another's."""

    def __init__(self, row: int, prompt: Prompt, decode: Decode, width: int) -> None:
        self._row, self._prompt, self._width = row, prompt, width
        sampling = prompt.sampling
        self._answer = Detokenizer(decode, prompt.tokens, sampling.stop, sampling.min_tokens)
        self._tokens: list[int] = []
        self._readings = 0
        self._reason: EndReason | None = None if sampling.max_new_tokens else "length"
        self._prompt_logprobs: list[TokenLogprob] = []

    def read(self, update: dict[str, Any]) -> Iterator[Event]:
        self._prompt_logprobs += map(self._logprob, update.get("prompt_logprobs", ()))
        scores = map(self._logprob, update.get("logprobs", ()))
        for token in update["tokens"]:
            yield self._append(token, next(scores, None))
        for encoded in update.get("readings", ()):
            yield self._read(encoded)
        if "end" in update:
            yield self._end(update["end"])

    def _append(self, token: int, logprob: TokenLogprob | None) -> NewToken:
        if self._reason:
            raise self._disagreement("went on past its end")
        sampling, answer, shown = self._prompt.sampling, self._answer, self._answer.released
        self._tokens.append(token)
        if token in sampling.end_tokens:
            self._reason = "eos_token"
            self._check_grammar()
        elif answer.push(token):
            self._reason = "stop_sequence"
        elif len(self._tokens) == sampling.max_new_tokens:
            self._reason = "length"
        if self._reason:
            answer.close()
        return NewToken(self._row, token, answer.text[shown : answer.released], logprob, self._reason is not None)

    def _check_grammar(self) -> None:
        """Where its matcher gives up, vLLM ends the answer as if it were whole."""
        *before, end = self._tokens
        if (grammar := self._prompt.sampling.grammar) and not grammar.follow().allowed(before)[end // 8] >> end % 8 & 1:
            raise InvalidInput("vLLM could not follow the schema to its end", "parameters.response_format")

    def _read(self, encoded: str) -> Readings:
        span = self._prompt.wanted.span
        assert span
        values = self._floats(encoded).reshape(-1, next(iter(span.projection.values())).shape[1])
        self._readings += len(values)
        return Readings(self._row, values)

    def _end(self, end: dict[str, Any]) -> RowEnd:
        if end["pruned"]:
            self._reason = "pruned"
            self._answer.close()
        if self._reason is None:
            raise self._disagreement("ended early")
        wanted, length, sent = self._prompt.wanted, len(self._prompt.tokens), end["states"]
        last, text_position = length - 1 + len(self._tokens), length - 1 + self._answer.tokens_inside
        positions = {*wanted.positions, *[last] * wanted.final, *[text_position] * wanted.text}
        if span := wanted.span:
            spanned = range(span.start, last + 1)
            if end["spanned"] != len(spanned) or (span.projection and self._readings != len(spanned)):
                raise self._disagreement("lacks a token of its span")
            positions.update([*spanned[span.every - 1 :: span.every], *spanned[-1:]] if span.every else ())
        if missing := [position for position in positions if str(position) not in sent]:
            raise self._disagreement(f"has no state at position {missing[0]}")
        if wanted.logprobs_from and len(self._prompt_logprobs) != max(0, length - wanted.logprobs_from):
            raise self._disagreement("lacks logprobs of its prompt")
        states = {position: self._by_layer(sent[str(position)]) for position in sorted(positions)}
        mean = self._by_layer(end["mean"]) if "mean" in end else None
        return RowEnd(self._row, self._reason, self._answer.text, text_position, states, mean, self._prompt_logprobs)

    def _by_layer(self, encoded: str) -> ByLayer:
        values, layers = self._floats(encoded), self._prompt.wanted.layers
        if len(values) != len(layers) * self._width:
            raise self._disagreement(f"has {len(values)} values for {len(layers)} layers of width {self._width}")
        return dict(zip(layers, values.reshape(len(layers), self._width), strict=True))

    def _floats(self, encoded: str) -> Floats:
        values = np.frombuffer(bytearray(base64.b64decode(encoded)), "<f4")
        if not np.isfinite(values).all():
            raise self._overflow()
        return values

    def _logprob(self, scored: list[Any]) -> TokenLogprob:
        logprob, top = scored
        if math.isnan(logprob):
            raise self._overflow()
        return TokenLogprob(logprob, tuple(map(tuple, top)))

    def _overflow(self) -> NonFiniteOutput:
        cause = f"the model gave a non-finite state or logits for row {self._row}; try a wider dtype"
        return NonFiniteOutput(cause, "inputs")

    def _disagreement(self, what: str) -> StepFailed:
        return StepFailed(f"vLLM's row {self._row} {what}")
