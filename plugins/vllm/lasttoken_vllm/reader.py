"""Takes the wanted states out of each step, after the compiled and graphed forward has returned."""

import logging
from collections.abc import Collection, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from . import NAME
from .last_layer import Finish
from .rows import Row
from .schemas import Wanted
from .spans import encoded
from .stops import Decode

logger = logging.getLogger(f"vllm.{__name__}")

# For the scheduler, by request: its `length` once that is known, new `readings`, and once its last is fed, its `end`.
# A row whose states could not be read has a `fault` instead.
News = dict[str, dict[str, Any]]


@dataclass(frozen=True, slots=True)
class Chunk:
    request: str
    row: Row
    positions: list[int]  # of its candidates
    last: int  # the position that a token may be drawn from
    offset: int  # of its candidates among the step's


@dataclass(frozen=True)
class Gathered:
    chunks: list[Chunk]
    states: dict[int, torch.Tensor]  # by layer: [candidates, width], on the device
    faults: News = field(default_factory=dict)


class StateReader:
    """`gather` may run a step ahead of `pick`, on another thread. Only `pick` moves a row on.

    Neither raises, which would end vLLM for all its callers: the rows of the step fail instead.
    """

    def __init__(self, layers: list[int], width: int, decode: Decode, finish: Finish, device: torch.device) -> None:
        self._layers, self._width, self._decode, self._device = layers, width, decode, device
        self._finish = finish
        self._rows: dict[str, Row] = {}
        self._faults: dict[str, str] = {}  # by request, until it ends
        # On the main stream a copy would wait for the next step, which is queued by then.
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def admit(self, scheduled: Any) -> None:
        for request in scheduled.finished_req_ids:
            self._rows.pop(request, None)
            self._faults.pop(request, None)
        for new in scheduled.scheduled_new_reqs:  # a preempted request may come as new again
            asked = (new.sampling_params.extra_args or {}).get(NAME)
            # vLLM's own routes can set this key too, and an exception here would end the engine.
            if asked and new.req_id not in self._rows and new.prompt_token_ids:
                with suppress(ValueError):
                    wanted = Wanted.model_validate(asked)
                    if wanted.layers_read.issubset(self._layers):
                        self._rows[new.req_id] = Row(wanted, new.prompt_token_ids, self._decode, self._width)

    def prune(self, names: Collection[str]) -> None:
        for row in self._rows.values():
            if row.wanted.name in names:
                row.prune()

    def gather(self, scheduled: Any, order: Sequence[str], layers: Sequence[torch.Tensor]) -> Gathered | None:
        """Copies candidates out of buffers that the next step overwrites. It does not wait for the device."""
        try:
            gathered = self._gather(scheduled, order, layers)
        except Exception as error:
            gathered = None
            self._fail([request for request in order if request in self._rows], error)
        if faults := self._told(order):
            gathered = gathered or Gathered([], {})
            gathered.faults.update(faults)
        return gathered

    def pick(self, gathered: Gathered, drawn: dict[str, list[int]]) -> News:
        """Call it once the step's tokens are on the host. Only what is kept or spanned leaves the device."""
        requests = [chunk.request for chunk in gathered.chunks]
        try:
            news = self._pick(gathered, drawn)
        except Exception as error:
            news = {}
            self._fail(requests, error)
        return news | gathered.faults | self._told(requests)

    def _fail(self, requests: list[str], error: Exception) -> None:
        logger.error("The states of a step could not be read", exc_info=error)
        self._faults |= dict.fromkeys(requests, str(error) or type(error).__name__)

    def _told(self, requests: Sequence[str]) -> News:
        """With no length, a row ends at its next token."""
        return {each: {"length": 0, "fault": fault} for each in requests if (fault := self._faults.get(each))}

    @torch.inference_mode()
    def _gather(self, scheduled: Any, order: Sequence[str], layers: Sequence[torch.Tensor]) -> Gathered | None:
        cached = scheduled.scheduled_cached_reqs
        starts = dict(zip(cached.req_ids, cached.num_computed_tokens, strict=True))
        starts |= {new.req_id: new.num_computed_tokens for new in scheduled.scheduled_new_reqs}
        chunks, indices, read, offset = [], [], set(), 0
        for request in order:
            start, count = starts[request], scheduled.num_scheduled_tokens[request]
            row = None if request in self._faults else self._rows.get(request)
            if row and (positions := row.candidates(start, start + count)):
                chunks.append(Chunk(request, row, positions, start + count - 1, len(indices)))
                indices += [offset + position - start for position in positions]
                read |= row.layers_read
            offset += count
        if not chunks:
            return None
        if len(layers) != len(self._layers) or any(
            len(each) < offset or each.shape[1:] != (self._width,) for each in layers
        ):
            raise ValueError(f"--layers: the model did not give each token's state for the layers {self._layers}")
        index = torch.tensor(indices, pin_memory=self._stream is not None).to(self._device, non_blocking=True)
        by_layer = dict(zip(self._layers, layers, strict=True))
        states = {layer: by_layer[layer].index_select(0, index) for layer in read}
        if (last := self._layers[0]) in states:
            states[last] = self._finish(states[last])
        return Gathered(chunks, states)

    @torch.inference_mode()
    def _pick(self, gathered: Gathered, drawn: dict[str, list[int]]) -> News:
        indices: list[int] = []
        kept: list[tuple[Row, int, int]] = []
        spanned: list[tuple[Row, slice]] = []
        moved: list[tuple[Chunk, bool]] = []
        for chunk in gathered.chunks:
            row, final, tokens = chunk.row, chunk.row.final, drawn.get(chunk.request)
            places = {}
            for index, position in enumerate(chunk.positions, chunk.offset):
                if position > final:  # scheduled before its end was known
                    break
                keeps = row.keeps(position, tokens[0] if tokens and position == chunk.last else None)
                if keeps or (row.span and position >= row.span.next):
                    places[position] = len(indices)
                    kept += [(row, position, len(indices))] * keeps
                    indices.append(index)
            if row.span and row.span.next in places:
                spanned.append((row, slice(places[row.span.next], len(indices))))
            if tokens and chunk.last <= final:
                moved.append((chunk, row.final < final))

        if indices:
            with torch.cuda.stream(self._stream) if self._stream else nullcontext():
                states = {layer: tensor[indices].cpu().float().numpy() for layer, tensor in gathered.states.items()}
            for row, position, place in kept:
                row.states[position] = encoded(np.array([states[layer][place] for layer in row.wanted.layers]))
            for row, rows in spanned:
                row.span.read(states, rows)
        return {chunk.request: news for chunk, sooner in moved if (news := chunk.row.news(chunk.last, sooner))}
