"""Hands a step's states and logits to the sequences that asked for them."""

import numpy as np
import torch

from . import sampler
from .runners.base import StepOutput
from .sequence import Sequence, Step


def record(step: Step, output: StepOutput) -> set[Sequence]:
    """Moves every sequence of the step on. Returns those whose numbers were not finite."""
    broken = _keep_states(step, output)
    for chunk in step.chunks:
        chunk.sequence.num_computed_tokens = chunk.end
    rows = [(chunk.sequence, position) for chunk in step.chunks for position in chunk.logit_positions]
    if rows:
        broken |= _use_logits(rows, output.logits.float())
    return broken


def _keep_states(step: Step, output: StepOutput) -> set[Sequence]:
    states = {layer: tensor.float().cpu().numpy() for layer, tensor in output.states.items()}
    broken = set()
    rows = ((chunk.sequence, position) for chunk in step.chunks for position in chunk.state_positions)
    for row, (sequence, position) in enumerate(rows):
        by_layer = {layer: states[layer][row].copy() for layer in sequence.wanted.layers}
        sequence.keep_state(position, by_layer)
        if not all(np.isfinite(state).all() for state in by_layer.values()):
            broken.add(sequence)
    return broken


def _use_logits(rows: list[tuple[Sequence, int]], logits: torch.Tensor) -> set[Sequence]:
    def only(chosen: list[int]) -> torch.Tensor:
        return logits if len(chosen) == len(rows) else logits[chosen]

    finite = logits.amax(-1).isfinite().tolist()
    broken = {sequence for (sequence, _), ok in zip(rows, finite, strict=True) if not ok}
    sound = [row for row, (sequence, _) in enumerate(rows) if sequence not in broken]
    tokens = {row: rows[row][0].tokens[rows[row][1] + 1] for row in sound if not _is_last(*rows[row])}

    sampling = [row for row in sound if row not in tokens]
    if sampling:
        tokens.update(zip(sampling, sampler.choose(only(sampling), [rows[row][0] for row in sampling]), strict=True))
    scoring = [row for row in sound if rows[row][0].wanted.logprobs_from is not None]
    if scoring:
        top = [rows[row][0].wanted.top_logprobs for row in scoring]
        for row, score in zip(scoring, sampler.score(only(scoring), [tokens[r] for r in scoring], top), strict=True):
            rows[row][0].scores.append(score)
    for row in sampling:
        rows[row][0].append(tokens[row])
    return broken


def _is_last(sequence: Sequence, position: int) -> bool:
    return position == len(sequence.tokens) - 1
