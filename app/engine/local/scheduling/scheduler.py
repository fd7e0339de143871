"""Continuous batching: shares each step's tokens among the running sequences."""

from collections import deque
from collections.abc import Container, Iterable, Mapping
from itertools import count

from ..sequence import Sequence
from ..step import BLOCK_TOKENS, Chunk, Step
from .admission import Admission
from .groups import SequenceGroup
from .memory import Memory

# Beside live work, bulk work gets this fraction of a step, and no more: it moves, and barely slows the live rows.
BULK_FRACTION = 32


class Scheduler:
    def __init__(self, max_tokens: int, max_rows: int, memory: Memory, max_scored: int | None = None) -> None:
        """`max_scored` bounds the prompt tokens that a step gives logits for, where a runner holds them all at once."""
        self.max_tokens = max_tokens
        self.memory = memory
        self.admission = Admission(memory)
        self.groups, self.running = self.admission.groups, self.admission.running
        self._max_rows = max_rows
        self._max_scored = max_scored
        self._turns = count()
        self._bulk_credit = 0.0  # in tokens; a prompt that cannot be cut leaves a debt
        self._clock = count()

    @property
    def capacity_tokens(self) -> int:
        return self.memory.blocks.size * BLOCK_TOKENS

    @property
    def used_tokens(self) -> int:
        return self.capacity_tokens - self.memory.blocks.free * BLOCK_TOKENS

    def add(self, sequences: Iterable[Sequence], bulk: bool = False) -> SequenceGroup:
        group = SequenceGroup(bulk, deque(sequences))
        self.admission.add(group)
        return group

    def schedule(self) -> Step:
        """The next step, never empty while there are groups."""
        self.admission.admit(min(self._max_rows, self.max_tokens))
        running = dict.fromkeys(self.running.values())
        parties = deque([{group for group in running if not group.doubted}, *({g} for g in running if g.doubted)])
        parties.rotate(-next(self._turns))
        chunks = next(filter(None, map(self._share_out, parties)), [])
        return Step(chunks, self.memory.blocks.take_copies(), self.memory.slots.take_copies())

    def complete(self, step: Step, forks: Mapping[Sequence, list[Sequence]]) -> None:
        """Call it after a step, whether or not that ran to its end."""
        for chunk in step.chunks:
            sequence, group, twins = chunk.sequence, self.running[chunk.sequence], forks.get(chunk.sequence, [])
            group.waiting.extendleft(reversed(twins))
            if group.doubted and sequence.num_computed_tokens >= group.doubted.get(sequence, 0):
                group.doubted.pop(sequence, None)
            self.memory.keep_prefix(chunk, bool(twins))

    def finish(self, sequence: Sequence, group: SequenceGroup) -> None:
        group.doubted.pop(sequence, None)
        if sequence in self.running:
            self.admission.stop(sequence)
        else:
            group.waiting.remove(sequence)

    def remove(self, group: SequenceGroup) -> None:
        for sequence in list(group.running):
            self.admission.stop(sequence)
        del self.groups[group]

    def start_again(self, doubted: Iterable[Chunk] = ()) -> None:
        """After a step that did not run to its end, so that nothing half written is ever read.

        The groups of the `doubted` chunks compute them again in steps of their own, so a fault shows whose it is.
        """
        for chunk in doubted:
            if group := self.running.get(chunk.sequence):
                group.doubted[chunk.sequence] = chunk.end
        for sequence in reversed(list(self.running)):
            self.admission.preempt(sequence)
        self.memory.forget_prefixes()

    def _share_out(self, groups: set[SequenceGroup]) -> list[Chunk]:
        chunks: list[Chunk] = []
        if any(not group.bulk for group in groups):
            share = self.max_tokens / BULK_FRACTION
            self._bulk_credit = min(self._bulk_credit, 1) + share
            bulk = self._fill(chunks, groups, int(self._bulk_credit), bulk=True)
            live = self._fill(chunks, groups, self.max_tokens - (bulk if self.memory.paged else 0), bulk=False)
            self._bulk_credit += max(0, live / BULK_FRACTION - share) - bulk
        else:
            self._fill(chunks, groups, self.max_tokens, bulk=True)
        return chunks

    def _fill(self, chunks: list[Chunk], groups: Container[SequenceGroup], budget: int, bulk: bool) -> int:
        """Decoding rows go first; then the requests take turns at prefill. Returns the tokens taken.

        A runner with its own cache takes all its decoding rows together, and each prompt whole.
        """
        memory, taken = self.memory, 0
        if budget <= 0:
            return 0
        prefilling: dict[SequenceGroup, list[Sequence]] = {}
        for sequence, group in self.running.items():
            if group.bulk != bulk or group not in groups or memory.waits(sequence):
                continue
            if sequence.num_tokens - sequence.num_computed_tokens > 1:
                prefilling.setdefault(group, []).append(sequence)
            elif taken < budget or not memory.paged:
                chunks.append(memory.chunk(sequence, 1))
                taken += 1
        scorable = self._max_scored or budget
        for group in sorted(prefilling, key=lambda group: group.last_prefill):
            for sequence in prefilling[group]:
                if taken >= budget:
                    return taken
                memory.catch_up(sequence)
                start, most = sequence.num_computed_tokens, budget - taken if memory.paged else sequence.num_tokens
                if self._max_scored and len(scored := sequence.logit_positions(start, start + most)) > 1:
                    most = min(most, scored.start - start + scorable)
                    scorable = max(0, scorable - len(scored))
                    if not most:
                        continue
                chunks.append(memory.chunk(sequence, most))
                taken += chunks[-1].end - chunks[-1].start
                group.last_prefill = next(self._clock)
        return taken
