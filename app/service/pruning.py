"""Follows the rows of one input as they are generated, and says which have fallen behind."""

from collections.abc import Callable, Mapping, Sequence, Sized

from ..engine.protocol import RowEnd
from ..verifiers.pruning import Pruning
from .scoring import RowScores


class Referee:
    """Rows are compared at equal lengths, once all have come that far, so the outcome does not depend on the batch."""

    def __init__(self, rule: Pruning, scores: Mapping[int, RowScores], rival: float) -> None:
        self._rule = rule
        self._scores = scores  # by row
        self._open = list(scores)
        self._best = rival  # of the answers that ended well
        self._counted: set[int] = set()
        self._length = rule.stride

    def behind(self, tokens: Sequence[Sized], ends: Mapping[int, RowEnd], final: Callable[[int], float]) -> list[int]:
        """The rows to prune now. `final` gives the score of a row that has ended."""
        found: list[int] = []
        while self._open:
            length = self._length
            over = {row for row in self._scores if row in ends and len(tokens[row]) <= length}
            going = [row for row in self._open if row not in over]
            if any(self._scores[row].heard < length or len(tokens[row]) <= length for row in going):
                break
            well = [row for row in over - self._counted if ends[row].reason in ("eos_token", "stop_sequence")]
            self._best, self._counted = max([self._best, *map(final, well)]), over
            running = {row: self._scores[row].running()[length - 1] for row in going}
            found += self._rule.behind(length, running, self._best) if running else []
            self._open = [row for row in going if row not in found]
            self._length += self._rule.stride
        return found
