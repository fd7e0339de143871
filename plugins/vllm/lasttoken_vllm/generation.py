"""Runs the rows of one request, and merges what they yield into one stream."""

import asyncio
import json
import logging
import math
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from vllm import SamplingParams
from vllm.exceptions import GracefulHTTPError, VLLMClientError
from vllm.inputs import tokens_input
from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams

from . import NAME
from .schemas import Body, Prompt, Sampling, Wanted, row_name

logger = logging.getLogger(f"vllm.{__name__}")

_SILENT_SECONDS = 1  # a caller that has left may only be noticed by a write
_UNSTREAMED_TOKENS = 64  # to a line, where nobody watches them arrive
# Past these, vLLM's sampler raises inside the worker, which ends the engine.
_MOST_BIASES, _MOST_HELD_BACK = 1024, 96


class Interrupted(Exception):
    """The same row can succeed later."""


class Readings:
    """Takes readings off the engine's outputs as they arrive: where vLLM merges outputs, it keeps only the last's."""

    def __init__(self, engine: Any) -> None:
        self._by_row: dict[str, list[str]] = {}
        process = engine.output_processor.process_outputs

        def take_and_process(outputs: list[Any], *args: Any, **kwargs: Any) -> Any:
            for output in outputs:
                if output.kv_transfer_params and (found := output.kv_transfer_params.get(NAME, {}).get("readings")):
                    self._by_row.get(found[0], []).append(found[1])
            return process(outputs, *args, **kwargs)

        engine.output_processor.process_outputs = take_and_process

    @contextmanager
    def of(self, name: str) -> Iterator[list[str]]:
        try:
            yield self._by_row.setdefault(name, [])
        finally:
            self._by_row.pop(name, None)


class Generation:
    """Each line is a list of updates: a row's new tokens and readings, and at last its `end`; or an `error`."""

    def __init__(self, engine: Any, readings: Readings, layers: list[int], body: Body) -> None:
        self._engine, self._readings, self._layers, self._body = engine, readings, layers, body
        self._updates: list[dict[str, Any]] = []
        self._updated = asyncio.Event()
        self._open_rows = sum(len(prompt.seeds) for prompt in body.prompts)

    async def lines(self) -> AsyncGenerator[str, None]:
        """Closing it aborts the rows."""
        rows = enumerate((prompt, seed) for prompt in self._body.prompts for seed in prompt.seeds)
        # Enough to keep every batch full, and few enough that other requests need not wait for all of this one.
        config = self._engine.vllm_config
        at_once = 2 * config.scheduler_config.max_num_seqs * config.parallel_config.data_parallel_size
        tasks = [asyncio.create_task(self._run(rows)) for _ in range(min(at_once, self._open_rows))]
        try:
            while self._open_rows > 0 or self._updates:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._updated.wait(), _SILENT_SECONDS)
                self._updated.clear()
                updates, self._updates = self._updates, []
                yield json.dumps(updates, separators=(",", ":")) + "\n"
        finally:
            for task in tasks:
                task.cancel()

    async def _run(self, rows: Iterator[tuple[int, tuple[Prompt, int | None]]]) -> None:
        try:
            for row, (prompt, seed) in rows:
                with self._readings.of(row_name(self._body.name, row)) as readings:
                    await self._run_row(row, prompt, seed, readings)
        except Exception as error:
            self._open_rows = 0
            self._send(self._failure(error))

    async def _run_row(self, row: int, prompt: Prompt, seed: int | None, readings: list[str]) -> None:
        name = row_name(self._body.name, row)
        outputs = self._engine.generate(
            tokens_input(prompt.tokens, cache_salt=self._body.cache_salt),
            self._parameters(name, prompt, self._body.samplings[prompt.sampling], seed),
            name,
            priority=int(self._body.bulk),
            reasoning_ended=True,  # the grammar has its own rule for reasoning
        )
        answer: list[int] = []
        async for output in outputs:
            (new,) = output.outputs
            tokens = new.token_ids[:-1] if output.finished else new.token_ids
            update: dict[str, Any] = {"row": row, "tokens": tokens}
            if new.logprobs:
                update["logprobs"] = _scored(tokens, new.logprobs, prompt.top_logprobs)
            if output.prompt_logprobs and not answer:
                scored = slice(prompt.logprobs_from, None)
                tokens_and_scores = prompt.tokens[scored], output.prompt_logprobs[scored]
                update["prompt_logprobs"] = _scored(*tokens_and_scores, prompt.top_logprobs)
            if readings:
                update["readings"] = readings.copy()
                readings.clear()
            answer += tokens
            if output.finished:
                update["end"] = _end(output, answer)
                self._open_rows -= 1
            self._send(update)

    def _parameters(self, name: str, prompt: Prompt, sampling: Sampling, seed: int | None) -> Any:
        length, given = len(prompt.tokens), vars(prompt) | vars(sampling) | sampling.options | {"name": name}
        if prompt.span and prompt.projection is not None:
            given["span"] = prompt.span.model_copy(update={"projection": self._body.projections[prompt.projection]})
        wanted = Wanted(**{field: given[field] for field in Wanted.model_fields if field in given})
        if missing := wanted.layers_read - set(self._layers):
            raise ValueError(f"the layers {sorted(missing)} are not on offer")
        if length + wanted.max_new_tokens >= self._engine.model_config.max_model_len:
            raise ValueError("the context has no room for the answer and one token more")
        if len(sampling.logit_bias) > _MOST_BIASES:
            raise ValueError(f"logit_bias takes at most {_MOST_BIASES} tokens")
        if wanted.min_tokens and len(sampling.end_tokens) > _MOST_HELD_BACK:
            raise ValueError(f"min_tokens takes at most {_MOST_HELD_BACK} end tokens and stop_token_ids")
        scored = prompt.logprobs_from
        scores_prompt = scored is not None and scored < length
        first_read = min([*wanted.positions, wanted.span.start if wanted.span else length])
        watched = self._body.streamed or prompt.projection is not None  # a reading may call for pruning
        parameters = SamplingParams(
            **sampling.options,
            n=1,
            seed=seed,
            logit_bias=sampling.logit_bias or None,
            structured_outputs=StructuredOutputsParams(grammar=sampling.grammar) if sampling.grammar else None,
            # vLLM itself must not end the row: its last token has yet to be fed.
            max_tokens=wanted.max_new_tokens + 1,
            ignore_eos=True,
            detokenize=False,
            logprobs=prompt.top_logprobs if scored is not None and wanted.max_new_tokens else None,
            prompt_logprobs=prompt.top_logprobs if scores_prompt else None,
            # A cached position is never computed. The prompt's last always is.
            skip_reading_prefix_cache=scores_prompt or first_read < length - 1,
            output_kind=RequestOutputKind.DELTA,
            stream_interval=None if watched else _UNSTREAMED_TOKENS,
            extra_args={NAME: wanted.model_dump()},
            skip_clone=True,
        )
        parameters.all_stop_token_ids.update(sampling.end_tokens)  # those that min_tokens holds back
        return parameters

    def _send(self, update: dict[str, Any]) -> None:
        self._updates.append(update)
        self._updated.set()

    def _failure(self, error: Exception) -> dict[str, str]:
        if self._engine.errored or isinstance(error, GracefulHTTPError | Interrupted):
            return {"error": str(error), "kind": "unavailable"}
        if isinstance(error, VLLMClientError | ValueError):
            return {"error": str(error), "kind": "invalid"}
        logger.error("A row failed", exc_info=error)
        return {"error": repr(error.__cause__ or error), "kind": "failed"}


def _end(output: Any, answer: list[int]) -> dict[str, Any]:
    news = (output.kv_transfer_params or {}).get(NAME, {})
    if fault := news.get("fault"):
        raise RuntimeError(fault)
    result = news.get("end")
    if (reason := output.outputs[0].finish_reason) == "abort":
        raise Interrupted("it aborted a row")
    if result is None:
        raise RuntimeError(f"a row ended with no state, for the reason {reason}; see vLLM's log")
    if result.pop("tokens") != answer:  # vLLM can drop a step in flight and draw again
        raise Interrupted("it took back a step of a row")
    return result | {"cached": output.num_cached_tokens or 0}


def _scored(tokens: list[int], scores: list[dict[int, Any]], top: int) -> list[tuple[float, list[tuple[int, float]]]]:
    """Each token's logprob, and the likeliest tokens in its place. A grammar leaves the others at minus infinity."""

    def best(entries: dict[int, Any]) -> list[tuple[int, float]]:
        possible = [(token, entry.logprob) for token, entry in entries.items() if entry.logprob > -math.inf]
        return sorted(possible, key=lambda pair: -pair[1])[:top]

    return [(entries[token].logprob, best(entries)) for token, entries in zip(tokens, scores, strict=False)]
