"""From logits to tokens and their scores. Nothing of one row reaches another."""

import math

import numpy as np
import torch
from torch import Tensor

from ..protocol import TokenLogprob
from ..sampling import Sampling
from .sequence import Sequence

_NUCLEUS_GUESS = 512  # top_p rarely reaches past so many tokens, and sorting the vocabulary is slow
_EXTREME = 1e15  # factors are clamped to this and its inverse, so that float32 neither overflows nor divides by zero


def choose(logits: Tensor, sequences: list[Sequence]) -> list[int]:
    """The next token for each row of float32 `logits`, which are left as they are."""
    if any(sequence.sampling.repetition_penalty != 1 for sequence in sequences):
        logits = torch.stack([_penalised(row, sequence) for row, sequence in zip(logits, sequences, strict=True)])
    drawing = [row for row, sequence in enumerate(sequences) if sequence.sampling.temperature > 0]
    if len(drawing) == len(sequences):
        return _draw(logits, sequences).tolist()
    # numpy's argmax is vectorised; torch's, on a CPU, is not.
    tokens = torch.from_numpy(logits.numpy().argmax(-1)) if logits.is_cpu else logits.argmax(-1)
    if drawing:
        tokens[drawing] = _draw(logits[drawing], [sequences[row] for row in drawing])
    return tokens.tolist()


def score(logits: Tensor, tokens: list[int], top: list[int]) -> list[TokenLogprob]:
    """Each row's logprob of its token, with its `top` likeliest alternatives."""
    logprobs = logits.log_softmax(-1)
    chosen = logprobs.gather(1, torch.tensor(tokens, device=logits.device)[:, None])[:, 0].tolist()
    values, ids = (part.tolist() for part in logprobs.topk(min(max(top), logits.shape[1])))
    return [
        TokenLogprob(chosen[row], tuple(zip(ids[row][:count], values[row][:count], strict=True)))
        for row, count in enumerate(top)
    ]


def _clamped(factor: float) -> float:
    return min(max(factor, 1 / _EXTREME), _EXTREME)


def _penalised(logits: Tensor, sequence: Sequence) -> Tensor:
    penalty = _clamped(sequence.sampling.repetition_penalty)
    if penalty == 1:
        return logits
    seen = torch.tensor(sequence.tokens(0, sequence.num_tokens), device=logits.device)
    values = logits[seen]
    return logits.scatter(0, seen, torch.where(values < 0, values * penalty, values / penalty))


def _draw(logits: Tensor, sequences: list[Sequence]) -> Tensor:
    """An exponential race among runs of the vocabulary, then another inside the winning run.

    That is an exact draw from 2 * sqrt(vocabulary) random numbers. Unlike a search of the cumulative sum,
    it is moved by rounding in the logits only at a near tie, so a seeded text survives a change of batch.
    """
    rows, vocabulary = logits.shape
    side = math.isqrt(vocabulary - 1) + 1
    weights = logits.new_empty(rows, side * side)
    weights[:, vocabulary:] = 0
    temperatures = logits.new_tensor([_clamped(sequence.sampling.temperature) for sequence in sequences])
    torch.sub(logits, logits.amax(-1, keepdim=True), out=weights[:, :vocabulary]).div_(temperatures[:, None]).exp_()
    for row, sequence in enumerate(sequences):
        if sequence.sampling.top_k or sequence.sampling.top_p < 1:
            weights[row].masked_fill_(weights[row] < _smallest_kept(weights[row], sequence.sampling), 0)

    noise = np.stack([sequence.random.standard_exponential((2, side), dtype=np.float32) for sequence in sequences])
    clocks = torch.from_numpy(noise).to(logits.device).clamp_(min=1 / _EXTREME)
    runs = weights.view(rows, side, side)
    run = (runs.sum(-1) / clocks[:, 0]).argmax(-1)
    return run * side + (runs[torch.arange(rows), run] / clocks[:, 1]).argmax(-1)


def _smallest_kept(weights: Tensor, sampling: Sampling) -> Tensor:
    """top_k first, then top_p among what is left, as transformers does."""
    best = weights.topk(min(sampling.top_k or _NUCLEUS_GUESS, len(weights))).values
    if sampling.top_p == 1:
        return best[-1]
    mass = sampling.top_p * (best if sampling.top_k else weights).sum()
    if not sampling.top_k and best.sum() < mass:
        best = weights.sort(descending=True).values
    return best[(best.cumsum(0) < mass).sum().clamp(max=len(best) - 1)]
