"""Each running sequence's blocks and state slot, and the prefixes that spare it work.

Attention can go on from any stored block. A recurrent layer can go on only where its state was saved, so a state is
saved where prompts are seen to part, at a prompt's last whole block, and at the end of a prompt with several answers.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from ..sequence import Sequence
from ..step import BLOCK_TOKENS, Chunk, blocks_for
from .blocks import BlockPool, prefix_key

_SAVED_FRACTION = 8  # of the slots, this part is never given to running rows


@dataclass(eq=False)
class Lease:
    sequence: Sequence
    bulk: bool
    blocks: list[int] = field(default_factory=list)
    slot: int = 0
    saves: set[int] = field(default_factory=set)  # after so many tokens, its state is saved
    promised: list[bytes] = field(default_factory=list)  # the prefixes that others may wait for
    awaited: tuple["Lease", int] | None = None  # who will save a state that it can go on from, and where


@dataclass
class _Hit:
    """A sequence can go on from `end`."""

    end: int
    blocks: list[int]  # the whole ones up to there, from the block that the sequence has reached
    tail: int | None = None  # a block that holds the rest
    state: int | None = None
    stored: int = 0  # how far the blocks alone would reach


class Memory:
    def __init__(self, blocks: int, slots: int = 0, paged: bool = True) -> None:
        """A runner that is not `paged` keeps a cache of its own, which the blocks and slots only count."""
        self.blocks, self.slots, self.paged = BlockPool(blocks), BlockPool(slots), paged
        self.max_rows = max(1, slots - paged * max(1, slots // _SAVED_FRACTION)) if slots else blocks
        self.leases: dict[Sequence, Lease] = {}
        self.cached_tokens = 0
        self._saving = paged and slots > 0
        self._promises: dict[bytes, Lease] = {}

    def shortfalls(self, sequence: Sequence, victims: Iterable[Sequence]) -> Iterator[int]:
        """The blocks that a waiting sequence lacks: now, and then as each victim goes.

        Every running sequence is left one block to grow into.
        """
        holders, shared = self.blocks.holders, set(self._find(sequence).blocks)
        lacking = self.needed(sequence) - sum(holders[block] > 0 for block in shared)
        lacking += len(self.leases) - self.blocks.free
        yield lacking
        dropped: Counter[int] = Counter()
        for victim in victims:
            blocks = [block for block in self.leases[victim].blocks if block not in shared]
            dropped.update(blocks)
            lacking -= 1 + sum(dropped[block] == holders[block] for block in blocks)
            yield lacking

    def needed(self, sequence: Sequence) -> int:
        """Only a runner with its own cache is given a sequence larger than the store, which then runs alone."""
        return min(blocks_for(sequence.num_tokens), self.blocks.size)

    def acquire(self, sequence: Sequence, bulk: bool) -> None:
        lease = self.leases[sequence] = Lease(sequence, bulk)
        hit = self._find(sequence)
        self._share(lease, hit)
        lease.blocks += [self.blocks.allocate() for _ in range(self.needed(sequence) - len(lease.blocks))]
        if self.slots.size:
            self.slots.touch(hit.state)
            lease.slot = self.slots.allocate()
        self._go_on_from(lease, hit)
        if self._saving:
            self._plan_saves(lease, hit)

    def grow(self, sequence: Sequence) -> bool:
        """Finds room for a new token, if there is any."""
        blocks = self.leases[sequence].blocks
        if len(blocks) < self.needed(sequence):
            if not self.blocks.free:
                return False
            blocks.append(self.blocks.allocate())
        return True

    def room_ahead(self, sequence: Sequence, wanted: int) -> int:
        """How many tokens past its last a sequence has room for. It takes a block only where others lack none."""
        blocks = self.leases[sequence].blocks
        if len(blocks) < blocks_for(sequence.num_tokens + wanted) and self.blocks.free > len(self.leases):
            blocks.append(self.blocks.allocate())
        return len(blocks) * BLOCK_TOKENS - sequence.num_tokens

    def release(self, sequence: Sequence) -> None:
        lease = self.leases.pop(sequence)
        while lease.blocks:  # the last first, so that a prefix is evicted from its end
            self.blocks.release(lease.blocks.pop())
        if self.slots.size:
            self.slots.release(lease.slot)
        for key in lease.promised:
            if self._promises.get(key) is lease:
                del self._promises[key]
        lease.awaited, sequence.num_computed_tokens = None, 0

    def waits(self, sequence: Sequence) -> bool:
        """Whether another sequence is still on its way to a state that this one will go on from."""
        lease = self.leases[sequence]
        if lease.awaited:
            other, end = lease.awaited
            if other.blocks and other.sequence.num_computed_tokens < end:
                return True
            lease.awaited = None
            self.catch_up(sequence)
        return False

    def catch_up(self, sequence: Sequence) -> None:
        """Skips what others have computed since this sequence began."""
        hit = self._find(sequence)
        if hit.end > sequence.num_computed_tokens:
            self._share(self.leases[sequence], hit)
            self._go_on_from(self.leases[sequence], hit)

    def chunk(self, sequence: Sequence, most: int) -> Chunk:
        lease, start = self.leases[sequence], sequence.num_computed_tokens
        end = min(sequence.num_tokens, start + most, *(save for save in lease.saves if save > start))
        # Published before it is computed: a layer writes the whole step's keys before it reads any,
        # so later chunks of this same step can share the block.
        self._publish(lease, start, end)
        return Chunk(sequence, start, end, lease.blocks, lease.slot, lease.bulk)

    def keep_prefix(self, chunk: Chunk, forked: bool) -> None:
        """After a step: lets others go on from where this chunk ended."""
        sequence, end = chunk.sequence, chunk.end
        lease = self.leases[sequence]
        sequence.counted_tokens = max(sequence.counted_tokens, end)
        self._publish(lease, end, sequence.num_computed_tokens)  # the part of a draft that was kept
        if not self.paged or not (forked or end in lease.saves):
            return
        key = prefix_key(sequence, end)
        if end % BLOCK_TOKENS:
            self.blocks.publish(lease.blocks[end // BLOCK_TOKENS], key)
        if self.slots.free and self.slots.find(key) is None:
            saved = self.slots.allocate()
            self.slots.copy(lease.slot, saved)
            self.slots.publish(saved, key)
            self.slots.release(saved)

    def forget_prefixes(self) -> None:
        self.blocks.forget_prefixes()
        self.slots.forget_prefixes()

    def _publish(self, lease: Lease, start: int, end: int) -> None:
        for index in range(start // BLOCK_TOKENS, end // BLOCK_TOKENS if self.paged else 0):
            self.blocks.publish(lease.blocks[index], prefix_key(lease.sequence, (index + 1) * BLOCK_TOKENS))

    def _find(self, sequence: Sequence) -> _Hit:
        computed, limit, prompt = sequence.num_computed_tokens, sequence.first_needed(), len(sequence.prompt)
        first = stored = computed - computed % BLOCK_TOKENS
        blocks: list[int] = []
        while self.paged and stored + BLOCK_TOKENS <= limit:
            if (block := self.blocks.find(prefix_key(sequence, stored + BLOCK_TOKENS))) is None:
                break
            blocks.append(block)
            stored += BLOCK_TOKENS

        ends = list(range(first + BLOCK_TOKENS, stored + 1, BLOCK_TOKENS))
        tail = None
        if self.paged and stored < prompt <= min(limit, stored + BLOCK_TOKENS - 1):
            tail = self.blocks.find(prefix_key(sequence, prompt))
        for end in reversed(ends if tail is None else [*ends, prompt]):
            state = self.slots.find(prefix_key(sequence, end))
            if state is not None or not self.slots.size:
                whole = blocks[: (end - first) // BLOCK_TOKENS]
                return _Hit(end, whole, tail if end > stored else None, state, stored)
        return _Hit(computed, [], stored=stored)

    def _share(self, lease: Lease, hit: _Hit) -> None:
        first = lease.sequence.num_computed_tokens // BLOCK_TOKENS
        own = lease.blocks[first : first + len(hit.blocks)]
        lease.blocks[first : first + len(hit.blocks)] = hit.blocks
        for block in hit.blocks:
            self.blocks.hold(block)
        for block in own:
            self.blocks.release(block)

    def _go_on_from(self, lease: Lease, hit: _Hit) -> None:
        sequence = lease.sequence
        if hit.tail is not None:
            self.blocks.copy(hit.tail, lease.blocks[hit.end // BLOCK_TOKENS])
        if self._saving:
            self.slots.copy(hit.state, lease.slot)
        # What a row finds again after preemption is no hit.
        self.cached_tokens += max(0, min(hit.end, len(sequence.prompt)) - sequence.counted_tokens)
        sequence.num_computed_tokens, sequence.counted_tokens = hit.end, max(sequence.counted_tokens, hit.end)

    def _plan_saves(self, lease: Lease, hit: _Hit) -> None:
        sequence = lease.sequence
        last = (len(sequence.prompt) - 1) // BLOCK_TOKENS * BLOCK_TOKENS
        lease.saves = {hit.stored, last}
        needed = sequence.first_needed()
        for end in range(last, hit.end, -BLOCK_TOKENS):
            key = prefix_key(sequence, end)
            other = self._promises.get(key)
            # Live work does not wait for bulk work, which is slow beside it.
            if other and other.sequence.num_computed_tokens < end <= needed and lease.bulk >= other.bulk:
                other.saves.add(end)
                lease.awaited = other, end
                return
            self._promises[key] = lease
            lease.promised.append(key)
