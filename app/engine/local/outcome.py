"""Hands a step's states and logits to the sequences that asked for them."""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from ...core.errors import InvalidInput
from ..protocol import Event, Readings
from . import sampler
from .runners.base import StepOutput
from .sequence import Sequence
from .steering import Steering
from .step import Step

_ROWS_DRAWN_AT_ONCE = 128
_Entry = tuple[int, Sequence, Sequence]  # a row of logits, a sequence, and the one that it came from


@dataclass
class Outcome:
    """Keyed by the sequences of the step. A fork's events stand under the sequence that it came from."""

    events: dict[Sequence, list[Event]] = field(default_factory=lambda: defaultdict(list))
    forks: dict[Sequence, list[Sequence]] = field(default_factory=dict)
    broken: set[Sequence] = field(default_factory=set)  # their numbers were not finite
    refused: dict[Sequence, InvalidInput] = field(default_factory=dict)  # their grammar failed
    generated: int = 0


def record(outcome: Outcome, step: Step, output: StepOutput, steering: Steering) -> None:
    """Moves every sequence of the step on. If it fails midway, `outcome` holds what was done."""
    _use_states(outcome, step, output.states)
    places = step.logit_places()
    for logits in output.logits:
        if len(logits):
            _use_logits(outcome, list(islice(places, len(logits))), logits.float(), steering)
    for chunk in step.chunks:
        sequence, sequence.num_computed_tokens = chunk.sequence, chunk.end
        if sequence.forks and sequence.satisfied:
            _fork(outcome, sequence)


def _use_states(outcome: Outcome, step: Step, tensors: dict[int, Tensor]) -> None:
    states = {layer: tensor.float().cpu().numpy() for layer, tensor in tensors.items()}
    finite = np.logical_and.reduce([np.isfinite(layer).all(1) for layer in states.values()])
    all_finite = finite.all()
    projected: dict[int, list[tuple[Sequence, slice]]] = defaultdict(list)  # a request's rows share one product
    end = 0
    for chunk in (chunk for chunk in step.chunks if chunk.state_positions):
        sequence, start, end = chunk.sequence, end, end + len(chunk.state_positions)
        if not all_finite and not finite[start:end].all():
            outcome.broken.add(sequence)
            continue
        for row, position in enumerate(chunk.state_positions, start):
            if sequence.keeps(position):
                sequence.keep_state(position, {layer: states[layer][row].copy() for layer in sequence.wanted.layers})
        if (span := sequence.span) and span.next < chunk.end:
            rows = slice(end - (chunk.end - span.next), end)
            span.read(states, rows)
            if span.projection:
                projected[id(span.projection)].append((sequence, rows))
    for members in projected.values():
        _project(outcome, states, members)


def _project(outcome: Outcome, states: dict[int, np.ndarray], members: list[tuple[Sequence, slice]]) -> None:
    span = members[0][0].span
    assert span
    chosen = [row for _, rows in members for row in range(rows.start, rows.stop)]
    # einsum, since a BLAS call would wake a second pool of threads to spin beside the kernels'.
    values = np.sum([np.einsum("tw,wk->tk", states[n][chosen], matrix) for n, matrix in span.projection.items()], 0)
    end = 0
    for sequence, rows in members:
        start, end = end, end + rows.stop - rows.start
        sharers = range(sequence.row, sequence.row + 1 + sequence.forks)
        outcome.events[sequence] += [Readings(row, values[start:end]) for row in sharers]


def _use_logits(outcome: Outcome, places: list[tuple[Sequence, int]], logits: Tensor, steering: Steering) -> None:
    scoring: list[_Entry] = []
    drawing: list[_Entry] = []
    known: list[int] = []
    for row, (sequence, position) in enumerate(places):
        if sequence in outcome.broken:
            continue
        if position < sequence.num_tokens - 1:
            scoring.append((row, sequence, sequence))
            known.append(sequence.prompt[position + 1])
        else:
            drawing += [(row, each, sequence) for each in (sequence, *_fork(outcome, sequence))]
    # Each fork needs a copy of its row of logits, and a step can have thousands of forks.
    size = max(len(logits), _ROWS_DRAWN_AT_ONCE)
    for start in range(0, max(len(drawing), bool(scoring)), size):
        _pick(outcome, scoring, known, drawing[start : start + size], logits, steering)
        scoring, known = [], []


def _pick(
    outcome: Outcome, scoring: list[_Entry], known: list[int], drawing: list[_Entry], logits: Tensor, steering: Steering
) -> None:
    entries = scoring + drawing
    tokens = [sampler.sent_to(logits, np.array(known))] if known else []
    if drawing:
        rows, sequences, origins = map(list, zip(*drawing, strict=True))
        steered, refused = steering.apply(sampler.only(logits, rows), sequences)
        outcome.refused |= {origins[sequences.index(sequence)]: error for sequence, error in refused.items()}
        tokens.append(sampler.choose(steered, sequences))
    top = [None if each.wanted.logprobs_from is None else each.wanted.top_logprobs for _, each, _ in entries]
    picks = sampler.read(logits, [row for row, _, _ in entries], torch.cat(tokens), top)

    for at, ((_, sequence, origin), pick) in enumerate(zip(entries, picks, strict=True)):
        if not pick.finite:
            outcome.broken.add(origin)
        if at >= len(scoring):
            outcome.events[origin].append(sequence.append(pick.token, pick.logprob))
        elif pick.logprob:
            sequence.prompt_logprobs.append(pick.logprob)
    outcome.generated += len(drawing)


def _fork(outcome: Outcome, sequence: Sequence) -> list[Sequence]:
    if twins := sequence.fork():
        outcome.forks[sequence] = twins
    return twins
