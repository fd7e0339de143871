"""Continuous batching for the packed runner: decides what each step computes, and touches no tensors."""

from itertools import count

from ..sequence import Sequence
from ..step import Chunk, Step
from .blocks import BLOCK_TOKENS, BlockPool, block_key, blocks_for
from .scheduler import Scheduler, SequenceGroup

# Beside live work, bulk work gets this fraction of a step: enough to move, too little to slow the live rows much.
_BULK_FRACTION = 32


class PackedScheduler(Scheduler):
    def __init__(self, max_tokens: int, max_rows: int, blocks: int) -> None:
        super().__init__(max_tokens, max_rows, blocks * BLOCK_TOKENS)
        self.pool = BlockPool(blocks)
        self._clock = count()

    @property
    def used_tokens(self) -> int:
        return (self.pool.size - self.pool.free) * BLOCK_TOKENS

    def forget_prefixes(self) -> None:
        self.pool.forget_prefixes()

    def schedule(self) -> Step:
        self._admit()
        self._grow()
        chunks: list[Chunk] = []
        left = self._fill(chunks, self.max_tokens, bulk=False)
        self._fill(chunks, min(left, max(1, self.max_tokens // _BULK_FRACTION)) if chunks else left, bulk=True)
        return Step(chunks)

    def _admit(self) -> None:
        """Stops at the first sequence that does not fit, so that short ones cannot pass a long one for ever."""
        while group := min(
            (group for group in self.groups if group.waiting), key=lambda group: group.share, default=None
        ):
            if len(self.running) < self.max_rows and self._reserve(group.waiting[0]):
                group.waiting[0].ticket = next(self._clock)
                self._start(group.waiting[0], group)
                continue
            richest = max((other for other in self.groups if other.running), key=lambda other: other.share)
            if richest.share <= (group.bulk, len(group.running) + 1):
                return
            self.preempt(richest.running[-1])

    def _reserve(self, sequence: Sequence) -> bool:
        """Take blocks for the tokens known now, leaving one for each running sequence to grow into."""
        reused = self._reuse_prefix(sequence)
        missing = blocks_for(sequence.num_tokens) - len(sequence.blocks)
        if missing + len(self.running) > self.pool.free:
            self._release(sequence)
            return False
        sequence.blocks += [self.pool.allocate() for _ in range(missing)]
        self.cached_tokens += reused
        return True

    def _grow(self) -> None:
        """Find room for each new token. The youngest gives way, so the oldest always ends."""
        for sequence in [s for s in self.running if len(s.blocks) * BLOCK_TOKENS < s.num_tokens]:
            while sequence in self.running and not self.pool.free:
                self.preempt(max(self.running, key=lambda other: (self.running[other].bulk, other.ticket)))
            if sequence in self.running:
                sequence.blocks.append(self.pool.allocate())

    def _fill(self, chunks: list[Chunk], budget: int, bulk: bool) -> int:
        """Decoding rows go first; then the requests take turns at prefill. Returns what is left of the budget."""
        prefilling: dict[SequenceGroup, list[Sequence]] = {}
        for sequence, group in self.running.items():
            if group.bulk != bulk:
                continue
            if sequence.num_tokens - sequence.num_computed_tokens > 1:
                prefilling.setdefault(group, []).append(sequence)
            elif budget:
                budget -= self._take(chunks, sequence, 1)
        for group in sorted(prefilling, key=lambda group: group.last_prefill):
            for sequence in prefilling[group]:
                if not budget:
                    return 0
                self.cached_tokens += self._reuse_prefix(sequence)
                budget -= self._take(chunks, sequence, budget)
                group.last_prefill = next(self._clock)
        return budget

    def _take(self, chunks: list[Chunk], sequence: Sequence, budget: int) -> int:
        start, end = sequence.num_computed_tokens, min(sequence.num_tokens, sequence.num_computed_tokens + budget)
        chunks.append(Chunk(sequence, start, end))
        # Published before it is computed: a layer writes the whole step's keys before it reads any,
        # so later chunks of this same step can share the block.
        for index in range(start // BLOCK_TOKENS, end // BLOCK_TOKENS):
            self.pool.publish(sequence.blocks[index], block_key(sequence, index))
        return end - start

    def _reuse_prefix(self, sequence: Sequence) -> int:
        """Swap the blocks ahead for ones already computed. Returns the tokens saved."""
        before = sequence.num_computed_tokens
        for index in range(before // BLOCK_TOKENS, sequence.first_needed() // BLOCK_TOKENS):
            block = self.pool.share(block_key(sequence, index))
            if block is None:
                break
            if index < len(sequence.blocks):
                self.pool.release(sequence.blocks[index])
            sequence.blocks[index : index + 1] = [block]
            sequence.num_computed_tokens = (index + 1) * BLOCK_TOKENS
        return sequence.num_computed_tokens - before

    def _stop(self, sequence: Sequence) -> SequenceGroup:
        self._release(sequence)
        return super()._stop(sequence)

    def _release(self, sequence: Sequence) -> None:
        # Last block first, so that a prefix is evicted from its end.
        while sequence.blocks:
            self.pool.release(sequence.blocks.pop())
        sequence.num_computed_tokens = 0
