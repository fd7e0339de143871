"""Which sequences run. One policy for every runner.

- The group with the fewest running rows goes first, and live work before bulk work.
- A sequence that does not fit is passed by those that do.
- It may take the place of rows of a group that has more, or of bulk work, but only if it then fits.
- Once its group has stood still for `PATIENCE` steps, it may also take the place of every row that passed it.
- Up to an eighth of the rows and of the blocks, bulk work counts as live.
"""

import heapq
import math
from itertools import count

from ..sequence import Sequence
from .groups import SequenceGroup
from .memory import Memory

PATIENCE = 32
_BULK_FLOOR_FRACTION = 8


class Admission:
    def __init__(self, memory: Memory) -> None:
        self.groups: dict[SequenceGroup, None] = {}
        self.running: dict[Sequence, SequenceGroup] = {}
        self.preemptions = 0
        self._memory = memory
        self._max_rows = 0
        self._step = 0
        self._tickets = count(1)
        self._overdue: set[Sequence] = set()  # admitted after a long wait, so that only an older row may displace them

    def add(self, group: SequenceGroup) -> None:
        self.groups[group] = None
        group.last_running = self._step
        self._ticket(group)

    def admit(self, max_rows: int) -> None:
        self._step += 1
        self._max_rows = min(max_rows, self._memory.max_rows)
        self._grow()
        queue = [(self._rank(group), group) for group in self.groups if group.waiting]
        heapq.heapify(queue)
        # With many callers waiting, one refusal answers for every larger sequence of the same standing.
        refused: dict[tuple[bool, bool, int], float] = {}
        while queue:
            rank, group = heapq.heappop(queue)
            if rank == self._rank(group):
                size = group.waiting[0].num_tokens
                if not group.running and size >= refused.get(rank[:3], math.inf):
                    continue
                if not self._try(group):
                    refused[rank[:3]] = size if len(self.running) < self._max_rows else 0
                    continue
            if group.waiting:
                heapq.heappush(queue, (self._rank(group), group))

    def preempt(self, sequence: Sequence) -> None:
        """Gives up a sequence's memory. It keeps its tokens, its results and its ticket, and is recomputed later."""
        self.stop(sequence).waiting.appendleft(sequence)
        self.preemptions += 1

    def stop(self, sequence: Sequence) -> SequenceGroup:
        group = self.running.pop(sequence)
        group.running.remove(sequence)
        group.last_running = self._step
        self._overdue.discard(sequence)
        self._memory.release(sequence)
        return group

    def _grow(self) -> None:
        """Finds room for each new token. The youngest gives way, so the oldest always ends."""
        for sequence in list(self.running):
            while sequence in self.running and not self._memory.grow(sequence):
                safe = self._protected()
                self.preempt(
                    max(self.running, key=lambda row: (self.running[row].bulk and row not in safe, row.ticket))
                )

    def _try(self, group: SequenceGroup) -> bool:
        sequence = group.waiting[0]
        # A prompt's other answers will need their rows before the group's next prompt does.
        excess = len(self.running) + sum(row.forks for row in group.running) + 1 - self._max_rows
        if excess > 0 or next(self._memory.shortfalls(sequence, ())) > 0:
            victims = self._victims(group)
            shortfalls = enumerate(self._memory.shortfalls(sequence, victims)) if len(victims) >= excess else ()
            needed = next((gone for gone, lacking in shortfalls if gone >= excess and lacking <= 0), None)
            if needed is None:
                return False
            for victim in victims[:needed]:
                self.preempt(victim)
        if self._is_overdue(group):
            self._overdue.add(sequence)
        group.running.append(group.waiting.popleft())
        self.running[sequence] = group
        self._memory.acquire(sequence, group.bulk)
        return True

    def _victims(self, group: SequenceGroup) -> list[Sequence]:
        """The rows whose place this group's next sequence may take, the first to go first."""
        claim, safe = self._share(group), self._protected()
        places = [
            (other.bulk, place, row.ticket, row)
            for other in dict.fromkeys(self.running.values())
            for place, row in enumerate(other.running)
            if other is not group and (other.bulk, place) > claim and row not in safe
        ]
        victims = [row for *_, row in sorted(places, reverse=True)]
        if self._is_overdue(group):
            passers = (row for row in self.running if row.ticket > group.waiting[0].ticket)
            victims += sorted(passers, key=lambda row: -row.ticket)
        return list(dict.fromkeys(victims))

    def _rank(self, group: SequenceGroup) -> tuple[bool, bool, int, int]:
        return not self._is_overdue(group), *self._share(group), self._ticket(group)

    def _share(self, group: SequenceGroup) -> tuple[bool, int]:
        """Whether its next row would be bulk work above the floor, and how many rows it has."""
        if not group.bulk:
            return False, len(group.running)
        rows = [*self._bulk_rows(), group.waiting[0]]
        return len(self._within_floor(rows)) < len(rows), len(group.running)

    def _protected(self) -> set[Sequence]:
        return self._overdue.union(self._within_floor(self._bulk_rows()))

    def _bulk_rows(self) -> list[Sequence]:
        return [row for row, group in self.running.items() if group.bulk]

    def _within_floor(self, rows: list[Sequence]) -> list[Sequence]:
        most = min(self._max_rows - 1, max(1, self._max_rows // _BULK_FLOOR_FRACTION))
        room = self._memory.blocks.size // _BULK_FLOOR_FRACTION
        return [row for row in rows[:most] if (room := room - self._memory.needed(row)) >= 0]

    def _is_overdue(self, group: SequenceGroup) -> bool:
        return not group.running and self._step - group.last_running > PATIENCE

    def _ticket(self, group: SequenceGroup) -> int:
        """A sequence's age counts from when it first stood at the head of its group."""
        head = group.waiting[0]
        head.ticket = head.ticket or next(self._tickets)
        return head.ticket
