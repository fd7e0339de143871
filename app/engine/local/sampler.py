"""From logits to tokens and their scores. Nothing of one row reaches another, and only `read` waits for the device."""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..protocol import TokenLogprob
from ..sampling import Sampling
from .sequence import Sequence

_FEW = 512  # finding so many of the best tokens is quicker than sorting the vocabulary
_EXTREME = 1e15  # factors are clamped to this and its inverse, so that float32 neither overflows nor divides by zero
_UNSEEDED = np.random.default_rng()


class Pick(NamedTuple):
    token: int
    logprob: TokenLogprob | None
    finite: bool  # if its logits were not, the rest means nothing


def choose(logits: Tensor, sequences: list[Sequence]) -> Tensor:
    """The next token for each row of float32 `logits`, which are left as they are."""
    drawing = [row for row, sequence in enumerate(sequences) if sequence.sampling.temperature > 0]
    if len(drawing) == len(sequences):
        return _draw(logits, sequences)
    # numpy's argmax is vectorised; torch's, on a CPU, is not.
    tokens = torch.from_numpy(logits.numpy().argmax(-1)) if logits.is_cpu else logits.argmax(-1)
    if drawing:
        rows = sent_to(logits, np.array(drawing))
        tokens[rows] = _draw(logits[rows], [sequences[row] for row in drawing])
    return tokens


def read(logits: Tensor, rows: list[int], tokens: Tensor, top: list[int | None]) -> list[Pick]:
    """Brings each token to the host. With a `top`, it is scored in its row beside so many likeliest alternatives."""
    counts = {at: count for at, count in enumerate(top) if count is not None}
    parts = [logits.amax(-1), tokens.float()]  # float32 holds any token id exactly, so one copy carries everything
    if counts:
        logprobs = only(logits, [rows[at] for at in counts]).log_softmax(-1)
        best = logprobs.topk(min(max(counts.values()), logits.shape[1]))
        own = logprobs.gather(1, only(tokens, list(counts))[:, None])
        parts.append(torch.cat([own, best.values, best.indices.float()], 1).flatten())
    flat, split = torch.cat(parts).cpu().numpy(), len(logits) + len(rows)

    scores = {}
    for (at, count), line in zip(counts.items(), flat[split:].reshape(len(counts) or 1, -1).tolist(), strict=False):
        ids = map(int, line[len(line) // 2 + 1 :])
        scores[at] = TokenLogprob(line[0], tuple(zip(ids, line[1 : 1 + min(count, len(line) // 2)], strict=False)))
    found, finite = flat[len(logits) : split].astype(np.int64).tolist(), np.isfinite(flat[rows]).tolist()
    return [Pick(token, scores.get(at), finite[at]) for at, token in enumerate(found)]


def only(values: Tensor, rows: list[int]) -> Tensor:
    return values if rows == list(range(len(values))) else values[sent_to(values, np.array(rows))]


def clamped(factor: float) -> float:
    return min(max(factor, 1 / _EXTREME), _EXTREME)


def sent_to(like: Tensor, values: NDArray) -> Tensor:
    """On the device of `like`, with no wait for the work queued there."""
    tensor = torch.from_numpy(values)
    return (tensor.pin_memory() if like.is_cuda else tensor).to(like.device, non_blocking=True)


def _draw(logits: Tensor, sequences: list[Sequence]) -> Tensor:
    """An exponential race among runs of the vocabulary, then another inside the winning run.

    That is an exact draw from 2 * sqrt(vocabulary) random numbers. Unlike a search of the cumulative sum,
    it is moved by rounding in the logits only at a near tie, so a seeded text survives a change of batch.
    """
    rows, vocabulary = logits.shape
    side = math.isqrt(vocabulary - 1) + 1
    weights = logits.new_empty(rows, side * side)
    weights[:, vocabulary:].zero_()
    samplings = [sequence.sampling for sequence in sequences]
    temperatures = _column(logits, [clamped(sampling.temperature) for sampling in samplings])
    torch.sub(logits, logits.amax(-1, keepdim=True), out=weights[:, :vocabulary]).div_(temperatures).exp_()
    for wanted, dropped in _FILTERS:
        if chosen := [row for row, sampling in enumerate(samplings) if wanted(sampling)]:
            index = slice(None) if len(chosen) == rows else sent_to(logits, np.array(chosen))
            part = weights[index]
            weights[index] = part.masked_fill_(dropped(part, [samplings[row] for row in chosen]), 0)

    clocks = sent_to(logits, _noise(sequences, side)).clamp_(min=1 / _EXTREME)
    runs = weights.view(rows, side, side)
    run = (runs.sum(-1) / clocks[:, 0]).argmax(-1)
    tokens = run * side + (runs[torch.arange(rows, device=run.device), run] / clocks[:, 1]).argmax(-1)
    return tokens.clamp_(max=vocabulary - 1)  # logits that are not finite can let the padding win


def _noise(sequences: list[Sequence], side: int) -> NDArray[np.float32]:
    """A seeded row reads its own stream, so that its text is the same on any device. The others share one draw."""
    noise = np.empty((len(sequences), 2, side), np.float32)
    shared = []
    for row, sequence in enumerate(sequences):
        if sequence.random:
            sequence.random.standard_exponential(dtype=np.float32, out=noise[row])
        else:
            shared.append(row)
    if shared:
        noise[shared] = _UNSEEDED.standard_exponential((len(shared), 2, side), dtype=np.float32)
    return noise


def _column(like: Tensor, values: list[float]) -> Tensor:
    return sent_to(like, np.array(values, np.float32)[:, None])


def _past_the_top(weights: Tensor, samplings: list[Sampling]) -> Tensor:
    """top_k first, then top_p among what is left."""
    width = weights.shape[1]
    sizes = [sampling.top_k if 0 < sampling.top_k < width else width for sampling in samplings]
    if max(sizes) <= _FEW:
        best = weights.topk(max(sizes)).values
    elif weights.is_cpu:  # numpy's sort is vectorised too
        best = torch.from_numpy(np.sort(weights.numpy())).flip(-1)
    else:
        best = weights.sort(descending=True).values
    last, shares = sent_to(weights, np.array(sizes)[:, None] - 1), _column(weights, [s.top_p for s in samplings])
    masses = best.cumsum(-1)
    nucleus = torch.searchsorted(masses, shares * masses.gather(1, last)).clamp_(max=last)
    return weights < best.gather(1, torch.where(shares < 1, nucleus, last))


def _unlikely(weights: Tensor, samplings: list[Sampling]) -> Tensor:
    return weights < _column(weights, [sampling.min_p for sampling in samplings])  # the best token's weight is 1


def _untypical(weights: Tensor, samplings: list[Sampling]) -> Tensor:
    """A token is the more typical, the nearer its surprise is to the entropy."""
    shares = weights / weights.sum(-1, keepdim=True)
    distances = (shares.log() + torch.special.entr(shares).sum(-1, keepdim=True)).abs_()
    ranked, order = distances.sort()
    wanted = _column(weights, [sampling.typical_p for sampling in samplings])
    last = torch.searchsorted(shares.gather(1, order).cumsum(-1), wanted).clamp_(max=weights.shape[1] - 1)
    return distances > ranked.gather(1, last)


# In transformers' order: which rows ask for each, and the tokens that it drops from them.
_FILTERS = (
    (lambda sampling: sampling.top_k > 0 or sampling.top_p < 1, _past_the_top),
    (lambda sampling: sampling.min_p > 0, _unlikely),
    (lambda sampling: sampling.typical_p < 1, _untypical),
)
