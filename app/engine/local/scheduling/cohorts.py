"""Batching for the stock runner, whose cache can lose rows but not gain them."""

from collections import deque
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from ..sequence import Sequence
from ..step import Chunk, Step
from .scheduler import Scheduler, SequenceGroup

# A cohort's prompts go through in one pass, which may be this many times a step's token budget.
_PREFILL_STEPS = 8


@dataclass(eq=False)
class _Cohort:
    sequences: list[Sequence]
    memory: dict[str, Any] = field(default_factory=dict)


class CohortScheduler(Scheduler):
    """Sequences of similar length start together. Cohorts take turns, and one may form in each round."""

    def __init__(self, max_tokens: int, max_rows: int, capacity_tokens: int, spread: float, cohort_rows: int) -> None:
        super().__init__(max_tokens, max_rows, capacity_tokens)
        self._spread = spread  # the longest member over the shortest; 1 means no padding
        self._cohort_rows = cohort_rows
        self._cohorts: dict[Sequence, _Cohort] = {}
        self._round: deque[_Cohort] = deque()

    @property
    def used_tokens(self) -> int:
        return sum(sequence.num_tokens for sequence in self.running)

    def forget_prefixes(self) -> None:
        """None are kept."""

    def schedule(self) -> Step:
        while not (self._round and self._round[0].sequences):
            if self._round:
                self._round.popleft()
            else:
                self._form_cohort()
                self._round.extend(dict.fromkeys(self._cohorts.values()))
        cohort = self._round.popleft()
        return Step([Chunk(s, s.num_computed_tokens, s.num_tokens) for s in cohort.sequences], cohort.memory)

    def _form_cohort(self) -> None:
        cohort, lengths = _Cohort([]), []
        free_tokens = self.capacity_tokens - self.used_tokens
        for sequence, group in self._candidates():
            lengths.append(sequence.num_tokens)
            padded = max(lengths) * len(lengths)
            if self.running and padded > free_tokens:
                break
            if cohort.sequences and (
                max(lengths) > self._spread * min(lengths) or padded > _PREFILL_STEPS * self.max_tokens
            ):
                lengths.pop()
                continue
            self._start(sequence, group)
            self._cohorts[sequence] = cohort
            cohort.sequences.append(sequence)
            if len(cohort.sequences) == self._cohort_rows:
                break

    def _candidates(self) -> list[tuple[Sequence, SequenceGroup]]:
        """Half of the rows are kept for requests with nothing running, so a large one cannot shut them out."""
        half = max(1, self.max_rows // 2)
        room = self.max_rows - len(self.running)
        candidates: list[tuple[Sequence, SequenceGroup]] = []
        for group in sorted((group for group in self.groups if group.waiting), key=lambda group: group.share):
            # Topping up one row at a time would end in cohorts of one.
            if len(group.running) <= half // 2:
                rows = min(half - len(group.running), room - len(candidates))
                candidates += [(sequence, group) for sequence in islice(group.waiting, rows)]
        return candidates

    def _stop(self, sequence: Sequence) -> SequenceGroup:
        cohort = self._cohorts.pop(sequence)
        cohort.sequences.remove(sequence)
        if not cohort.sequences:
            cohort.memory.clear()
        return super()._stop(sequence)
