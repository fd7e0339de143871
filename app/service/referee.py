"""Follows the rows of one input as they are generated, and says which have fallen behind."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from ..answer.pruning import Pruning
from ..engine.protocol import NewToken, RowEnd
from .scoring import RowScores


class Referee:
    """Rows are compared at equal lengths, once all have come that far, so the verdicts do not depend on the engine.

    A row can run ahead of its verdict: by a draft, past a row that was preempted, or while the word travels to vLLM.
    So its end waits here, and counts as pruned if it came later than the verdict allowed.
    """

    def __init__(
        self,
        rule: Pruning,
        rival: float,
        scores: Mapping[int, RowScores],
        tokens: Sequence[Sequence[NewToken]],
        ends: Mapping[int, RowEnd],
        on_end: Callable[[RowEnd], None],
    ) -> None:
        self._rule = rule
        self._best = rival  # of the answers that ended well
        self._scores, self._tokens = scores, tokens  # by row
        self._ends, self._on_end = ends, on_end  # for each end that has been judged
        self._unjudged: dict[int, RowEnd] = {}
        self._allowed: dict[int, int] = {}  # the tokens of each row that fell behind
        self._counted: set[int] = set()
        self._length = rule.stride

    def hear(self, end: RowEnd) -> None:
        self._unjudged[end.row] = end

    def behind(self, final: Callable[[int], float]) -> list[int]:
        """The rows to prune now. `final` gives the score of a row that has ended."""
        found: list[int] = []
        while True:
            self._judge_ends()
            length = self._length
            left = [row for row in self._scores if row not in self._counted and self._may_count(row)]
            over = [row for row in left if row in self._ends and len(self._tokens[row]) <= length]
            going = [row for row in left if row not in over]
            if not going or not all(map(self._has_come_past, going)):
                return found
            self._counted.update(over)
            well = [row for row in over if self._ends[row].reason in ("eos_token", "stop_sequence")]
            self._best = max([self._best, *map(final, well)])
            running = {row: self._scores[row].running()[length - 1] for row in going}
            for row in self._rule.behind(length, running, self._best):
                self._allowed[row] = length + 1  # a token's state comes with the next token
                found.append(row)
            self._length += self._rule.stride

    def _may_count(self, row: int) -> bool:
        """A row that fell behind still does if it ended with the last token that it was allowed."""
        return row not in self._allowed or self._tokens[row][self._allowed[row] - 1].last

    def _has_come_past(self, row: int) -> bool:
        return len(self._tokens[row]) > self._length and self._scores[row].heard >= self._length

    def _judge_ends(self) -> None:
        for row, end in list(self._unjudged.items()):
            in_time = len(self._tokens[row]) <= self._allowed.get(row, self._length + 1)
            if in_time or row in self._allowed:
                self._on_end(end if in_time else replace(end, reason="pruned"))
                del self._unjudged[row]
