"""Prompt lookup: guesses that a row will go on as it did the last time that it ended in the same tokens.

A step of few rows spends its time reading weights, so it can compute a few guesses, its *draft*, almost for nothing.
Tokens are then chosen one position at a time, as they would be without it, for as long as they agree with the draft.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import cycle, islice
from weakref import WeakKeyDictionary

import torch

from .runners.base import StepOutput
from .scheduling.memory import Memory
from .sequence import Sequence
from .step import Chunk, Step

_LONGEST_DRAFT = 7
_LONGEST_MATCH = 16
_SUREST = 0.95


class Speculation:
    """Drafts a token only if its chance of being kept is worth its share of the step's time.

    `fixed_cost` is what a step costs with no tokens, counted in tokens. No clock is read, so runs repeat.
    """

    def __init__(self, memory: Memory, fixed_cost: int) -> None:
        self._memory = memory
        self._fixed_cost = fixed_cost
        self._lookups: WeakKeyDictionary[Sequence, _Lookup] = WeakKeyDictionary()

    def drafted(self, step: Step, max_tokens: int) -> Step:
        rows = len(step.chunks)
        if step.tokens > rows or rows > 2 * self._fixed_cost:
            return step
        # In a batch the arithmetic is the bound, and a kept guess also costs its own turn of the sampler.
        few = 2 * rows <= self._fixed_cost
        cost = rows if few else 2 * rows
        least_chance, room = cost / (self._fixed_cost + cost), (max_tokens - rows) // rows
        only_bulk, chunks = all(chunk.bulk for chunk in step.chunks), []
        for chunk in step.chunks:
            sequence, draft = chunk.sequence, []
            decoding = sequence.output and chunk.end == sequence.num_tokens and not sequence.finish_reason
            if decoding and (only_bulk or not chunk.bulk) and (few or not sequence.sampling.temperature):
                if sequence not in self._lookups:
                    self._lookups[sequence] = _Lookup(sequence.prompt)
                most = min(room, sequence.sampling.max_new_tokens - len(sequence.output))
                draft = self._lookups[sequence].draft(sequence, least_chance)[:most]
                del draft[self._memory.room_ahead(sequence, len(draft)) :]
            chunks.append(replace(chunk, end=chunk.end + len(draft), draft=draft) if draft else chunk)
        return replace(step, chunks=chunks)


def token_by_token(step: Step, output: StepOutput) -> Iterator[tuple[Step, StepOutput]]:
    """The steps that a drafted one stands for. Record each before taking the next: a row leaves where it disagrees."""
    if not any(chunk.draft for chunk in step.chunks):
        yield step, output
        return
    state_rows = {place: row for row, place in enumerate(step.state_places())}
    logit_rows = {place: row for row, place in enumerate(step.logit_places())}
    (logits, *more) = output.logits
    logits = torch.cat([logits, *more]) if more else logits
    going = [(chunk, chunk.start) for chunk in step.chunks]
    while going:
        part = Step([Chunk(chunk.sequence, at, at + 1, chunk.blocks) for chunk, at in going])
        states = {layer: _rows(output.states[layer], state_rows, part.state_places()) for layer in part.layers}
        yield part, StepOutput(states, [_rows(logits, logit_rows, part.logit_places())])
        going = [
            (chunk, at + 1)
            for chunk, at in going
            if at + 1 < chunk.end and chunk.sequence.tokens(at + 1, at + 2) == [chunk.draft[at - chunk.start]]
        ]


def _rows(
    values: torch.Tensor, rows: dict[tuple[Sequence, int], int], places: Iterable[tuple[Sequence, int]]
) -> torch.Tensor:
    return values.index_select(0, torch.tensor([rows[place] for place in places], dtype=torch.long))


class _Lookup:
    """One row's guesses. Each is judged, drafted or not, so the row learns for nothing how far to trust them."""

    def __init__(self, prompt: Iterable[int]) -> None:
        self._text = _as_text(prompt)  # a character for each token, which `rfind` searches at C's speed
        self._guesses = ""
        self._matched = 0
        self._right = self._expected = 2.0

    def draft(self, sequence: Sequence, least_chance: float) -> list[int]:
        self._hear(_as_text(sequence.tokens(len(self._text), sequence.num_tokens)))
        self._guess()
        draft, chance = [], 1.0
        for matched, guess in enumerate(self._guesses, self._matched):
            chance *= min(_SUREST, _usual_chance(matched) * self._right / self._expected)
            if chance < least_chance:
                break
            draft.append(ord(guess))
        return draft

    def _hear(self, tokens: str) -> None:
        for matched, (guess, token) in enumerate(zip(self._guesses, tokens, strict=False), self._matched):
            self._expected += _usual_chance(matched)
            if guess != token:
                break
            self._right += 1
        self._text += tokens

    def _guess(self) -> None:
        """What followed the latest earlier copy of the longest ending that has one."""
        text, self._matched, end = self._text, 0, len(self._text) - 1
        while self._matched < _LONGEST_MATCH and (start := text.rfind(text[-self._matched - 1 :], 0, end)) >= 0:
            self._matched += 1
            end = start + self._matched
        following = text[end : end + _LONGEST_DRAFT] if self._matched else ""
        self._guesses = "".join(islice(cycle(following), _LONGEST_DRAFT))  # a short loop goes round again


def _as_text(tokens: Iterable[int]) -> str:
    return "".join(map(chr, tokens))


def _usual_chance(matched: int) -> float:
    return matched / (matched + 2)
