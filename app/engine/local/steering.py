"""What changes a row's logits before its token is chosen: bias, penalties, `min_tokens` and a grammar."""

from collections.abc import Collection, Mapping
from itertools import chain
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from ...core.errors import InvalidInput
from ...model.grammar import Follower
from ..sampling import Sampling
from .sampler import clamped, only, sent_to
from .sequence import Sequence

_KEPT_ROWS = 512  # past this, rows that wait give up their counts, and count again when they are back


class Steering:
    """Catches up with a row's answer whenever it sees the row, so forks, preemption and retries need no care."""

    def __init__(self) -> None:
        self._counts = _TokenCounts()
        self._followers: WeakKeyDictionary[Sequence, Follower] = WeakKeyDictionary()

    def apply(self, logits: Tensor, sequences: list[Sequence]) -> tuple[Tensor, dict[Sequence, InvalidInput]]:
        """The logits to choose from, and the rows whose grammar failed. `logits` are left as they are."""
        rows = list(enumerate(sequences))
        biased = {row: each.sampling.bias_arrays for row, each in rows if each.sampling.logit_bias}
        penalised = {row: each for row, each in rows if _has_penalty(each.sampling)}
        early = {row: each.sampling.end_tokens for row, each in rows if len(each.output) < each.sampling.min_tokens}
        guided = {row: each for row, each in rows if each.sampling.grammar}
        if not (biased or penalised or early or guided):
            return logits, {}
        logits = logits.clone(memory_format=torch.contiguous_format)
        if biased:
            tokens, amounts = zip(*biased.values(), strict=True)
            places = np.repeat(list(biased), list(map(len, tokens))) * logits.shape[1] + np.concatenate(tokens)
            logits.view(-1).index_add_(0, sent_to(logits, places), sent_to(logits, np.concatenate(amounts)))
        if penalised:
            self._penalise(logits, penalised)
        if early:  # finite, so that a grammar which allows nothing else can still end
            logits.view(-1).index_fill_(0, _places(early, logits), torch.finfo(logits.dtype).min)
        return logits, self._guide(logits, guided) if guided else {}

    def _penalise(self, logits: Tensor, rows: dict[int, Sequence]) -> None:
        samplings = [sequence.sampling for sequence in rows.values()]
        factors = [(clamped(s.repetition_penalty), s.frequency_penalty, s.presence_penalty) for s in samplings]
        repetition, frequency, presence = sent_to(logits, np.array(factors, np.float32)).T[..., None]
        tallies, values = self._counts.of(list(rows.values()), logits), only(logits, list(rows))
        if any(sampling.repetition_penalty != 1 for sampling in samplings):
            scales = torch.lerp(torch.ones_like(repetition), repetition, tallies.sign())  # `where` branches on a CPU
            negative = values.clamp(max=0).mul_(scales)
            values.clamp_(min=0).div_(scales).add_(negative)
        if any(sampling.frequency_penalty or sampling.presence_penalty for sampling in samplings):
            counts = tallies.floor_()
            values.addcmul_(counts, frequency, value=-1).addcmul_(counts.clamp_(max=1), presence, value=-1)
        if values is not logits:
            logits[sent_to(logits, np.array(list(rows)))] = values

    def _guide(self, logits: Tensor, rows: dict[int, Sequence]) -> dict[Sequence, InvalidInput]:
        width = logits.shape[1]
        masks, refused = np.full((len(logits), (width + 7) // 8), 255, np.uint8), {}
        for row, sequence in rows.items():
            assert sequence.sampling.grammar
            if sequence not in self._followers:
                self._followers[sequence] = sequence.sampling.grammar.follow()
            try:
                mask = self._followers[sequence].allowed(sequence.output)
                masks[row] = np.frombuffer(mask.ljust(masks.shape[1], b"\0"), np.uint8, masks.shape[1])
            except InvalidInput as error:
                refused[sequence] = error
        bits = sent_to(logits, masks)[..., None] & sent_to(logits, 1 << np.arange(8, dtype=np.uint8))
        logits.masked_fill_(bits.flatten(1)[:, :width] == 0, -torch.inf)
        return refused


class _TokenCounts:
    """A table on the device with a line for each row: how often each token is in its answer, and 0.5 if in its prompt.

    A step adds one token to each line, so it costs the same at any length.
    """

    def __init__(self) -> None:
        self._table = torch.empty(0, 0)
        self._lines: WeakKeyDictionary[Sequence, tuple[int, int]] = WeakKeyDictionary()  # its line, tokens counted

    def of(self, sequences: list[Sequence], logits: Tensor) -> Tensor:
        """A copy of these rows' lines."""
        if new := [sequence for sequence in sequences if sequence not in self._lines]:
            self._admit(dict(zip(new, self._free_lines(len(new), sequences, logits), strict=False)))
        held = [(sequence, *self._lines[sequence]) for sequence in sequences]
        added = _places({line: sequence.output[counted:] for sequence, line, counted in held}, logits)
        self._table.view(-1).index_add_(0, added, logits.new_ones(len(added)))
        self._lines.update((sequence, (line, len(sequence.output))) for sequence, line, _ in held)
        return self._table[sent_to(logits, np.array([line for _, line, _ in held]))]

    def _admit(self, lines: dict[Sequence, int]) -> None:
        self._table.index_fill_(0, sent_to(self._table, np.array(list(lines.values()))), 0)
        prompts = {line: each.prompt for each, line in lines.items() if each.sampling.repetition_penalty != 1}
        self._table.view(-1).index_fill_(0, _places(prompts, self._table), 0.5)
        self._lines.update((sequence, (line, 0)) for sequence, line in lines.items())

    def _free_lines(self, count: int, present: list[Sequence], logits: Tensor) -> list[int]:
        if len(self._lines) + count > max(len(self._table), _KEPT_ROWS):
            self._lines = WeakKeyDictionary({each: self._lines[each] for each in present if each in self._lines})
        taken = {line for line, _ in self._lines.values()}
        if (short := len(taken) + count - len(self._table)) > 0:
            more = logits.new_empty(max(short, len(self._table)), logits.shape[1])
            self._table = torch.cat([self._table, more]) if len(self._table) else more
        return [line for line in range(len(self._table)) if line not in taken]


def _has_penalty(sampling: Sampling) -> bool:
    return bool(sampling.repetition_penalty != 1 or sampling.frequency_penalty or sampling.presence_penalty)


def _places(tokens: Mapping[int, Collection[int]], matrix: Tensor) -> Tensor:
    """Where each row's tokens lie in the flattened matrix. Assigning by a pair of indices would wait for the device."""
    rows = np.repeat(np.fromiter(tokens, np.int64), list(map(len, tokens.values())))
    return sent_to(matrix, rows * matrix.shape[1] + np.fromiter(chain.from_iterable(tokens.values()), np.int64))
